# promtool test rules alerts.test.yml
rule_files: [alerts.yml]
tests:
  # Each alert fires once. The route e is late too, but its parked events explain that, as being down explains the stall of a.
  - interval: 1m
    input_series:
      - {series: 'estorno_database_up{job="shop", instance="a"}', values: '0x70'}
      - {series: 'estorno_route_down{job="shop", route="a"}', values: '1x70'}
      - {series: 'estorno_route_gap{job="shop", route="a"}', values: '1x70'}
      - {series: 'estorno_stalled_seconds{job="shop", work="route:a"}', values: '90x70'}
      - {series: 'estorno_stalled_seconds{job="shop", work="saga:order"}', values: '90x70'}
      - {series: 'estorno_stall_info{job="shop", work="saga:order", error="HTTP 404"}', values: '1x70'}
      - {series: 'estorno_route_oldest_undelivered_age_seconds{job="shop", route="b"}', values: '400x70'}
      - {series: 'estorno_route_paused{job="shop", route="c"}', values: '1x70'}
      - {series: 'estorno_route_orphaned{job="shop", route="d"}', values: '1x70'}
      - {series: 'estorno_route_events{job="shop", route="e", state="parked"}', values: '2x70'}
      - {series: 'estorno_unrouted_events{job="shop"}', values: '2x70'}
      - {series: 'estorno_sagas_stuck{job="shop"}', values: '2x70'}
      - {series: 'estorno_sagas_unowned{job="shop"}', values: '2x70'}
      - {series: 'estorno_saga_strays{job="shop", kind="signal"}', values: '2x70'}
      - {series: 'estorno_flow_instances{job="shop", flow="order", state="overdue"}', values: '2x70'}
      - {series: 'estorno_flow_blind{job="shop", flow="order"}', values: '1x70'}
      - {series: 'estorno_idempotency_unknown_keys{job="shop"}', values: '2x70'}
      - {series: 'estorno_wal_retained_bytes{job="shop"}', values: '60x70'}
      - {series: 'estorno_capture_problems{job="shop"}', values: '1x70'}
      - {series: 'estorno_wal_retained_limit_bytes{job="shop"}', values: '100x70'}
      - {series: 'estorno_route_oldest_undelivered_age_seconds{job="shop", route="e"}', values: '400x70'}
    alert_rule_test:
      - alertname: EstornoStalled
        eval_time: 65m
        exp_alerts:
          - exp_labels: {job: shop, work: "saga:order", severity: critical}
            exp_annotations:
              summary: "saga:order has not moved for 1m 30s: HTTP 404"
              runbook: "docs/runbooks.md#estornostalled"
    promql_expr_test:
      - expr: count by (alertname) (ALERTS{alertstate="firing"})
        eval_time: 65m
        exp_samples:
          - {labels: '{alertname="EstornoAbsent"}', value: 1}
          - {labels: '{alertname="EstornoDatabaseDown"}', value: 1}
          - {labels: '{alertname="EstornoStalled"}', value: 1}
          - {labels: '{alertname="EstornoRouteDown"}', value: 1}
          - {labels: '{alertname="EstornoRouteGap"}', value: 1}
          - {labels: '{alertname="EstornoRouteLate"}', value: 1}
          - {labels: '{alertname="EstornoRoutePaused"}', value: 1}
          - {labels: '{alertname="EstornoRouteOrphaned"}', value: 1}
          - {labels: '{alertname="EstornoEventsParked"}', value: 1}
          - {labels: '{alertname="EstornoEventsUnrouted"}', value: 1}
          - {labels: '{alertname="EstornoSagasStuck"}', value: 1}
          - {labels: '{alertname="EstornoSignalsUnused"}', value: 1}
          - {labels: '{alertname="EstornoSagasUnowned"}', value: 1}
          - {labels: '{alertname="EstornoFlowOverdue"}', value: 1}
          - {labels: '{alertname="EstornoFlowBlind"}', value: 1}
          - {labels: '{alertname="EstornoKeysUnknown"}', value: 1}
          - {labels: '{alertname="EstornoWalRetained"}', value: 1}
          - {labels: '{alertname="EstornoCaptureFailing"}', value: 1}
  # None fires when all is well.
  - interval: 1m
    input_series:
      - {series: 'estorno_build_info{job="shop"}', values: '1x70'}
      - {series: 'estorno_database_up{job="shop", instance="a"}', values: '1x70'}
      - {series: 'estorno_route_down{job="shop", route="a"}', values: '0x70'}
      - {series: 'estorno_route_oldest_undelivered_age_seconds{job="shop", route="b"}', values: '0x70'}
      - {series: 'estorno_route_paused{job="shop", route="c"}', values: '0x70'}
      - {series: 'estorno_route_orphaned{job="shop", route="d"}', values: '0x70'}
      - {series: 'estorno_route_events{job="shop", route="e", state="parked"}', values: '0x70'}
      - {series: 'estorno_unrouted_events{job="shop"}', values: '0x70'}
      - {series: 'estorno_sagas_stuck{job="shop"}', values: '0x70'}
      - {series: 'estorno_sagas_unowned{job="shop"}', values: '0x70'}
      - {series: 'estorno_saga_strays{job="shop", kind="signal"}', values: '0x70'}
      - {series: 'estorno_flow_instances{job="shop", flow="order", state="overdue"}', values: '0x70'}
      - {series: 'estorno_flow_blind{job="shop", flow="order"}', values: '0x70'}
      - {series: 'estorno_idempotency_unknown_keys{job="shop"}', values: '0x70'}
      - {series: 'estorno_wal_retained_bytes{job="shop"}', values: '0x70'}
      - {series: 'estorno_capture_problems{job="shop"}', values: '0x70'}
      - {series: 'estorno_wal_retained_limit_bytes{job="shop"}', values: '100x70'}
    promql_expr_test:
      - expr: count by (alertname) (ALERTS{alertstate="firing"})
        eval_time: 65m
        exp_samples: []
