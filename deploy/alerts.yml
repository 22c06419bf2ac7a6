# Prometheus alert rules. They expect one job for each database. docs/runbooks.md has a section for each.
groups:
  - name: estorno
    rules:
      - alert: EstornoAbsent
        expr: absent(estorno_build_info)
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: "No Estorno node is being scraped."
          runbook: "docs/runbooks.md#estornoabsent"
      - alert: EstornoDatabaseDown
        expr: estorno_database_up == 0
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.instance }} cannot read its database."
          runbook: "docs/runbooks.md#estornodatabasedown"
      - alert: EstornoStalled
        expr: >-
          max by (job, work) (estorno_stalled_seconds)
          unless on (job, work) label_replace(estorno_route_down == 1, "work", "route:$1", "route", "(.*)")
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: >-
            {{ $labels.work }} has not moved for {{ $value | humanizeDuration }}:
            {{ with printf "estorno_stall_info{job=%q, work=%q}" $labels.job $labels.work | query }}{{ . | first | label "error" }}{{ end }}
          runbook: "docs/runbooks.md#estornostalled"
      - alert: EstornoRouteDown
        expr: max by (job, route) (estorno_route_down) == 1
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: "The destination of the route {{ $labels.route }} is down."
          runbook: "docs/runbooks.md#estornoroutedown"
      - alert: EstornoRouteGap
        expr: max by (job, route) (estorno_route_gap) == 1
        labels: {severity: critical}
        annotations:
          summary: "The route {{ $labels.route }} may have missed messages of its broker."
          runbook: "docs/runbooks.md#estornoroutegap"
      - alert: EstornoRouteLate
        expr: >-
          max by (job, route) (estorno_route_oldest_undelivered_age_seconds) > 300
          unless max by (job, route) (estorno_route_down + estorno_route_paused + estorno_route_orphaned) > 0
          unless max by (job, route) (estorno_route_events{state="parked"}) > 0
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "The route {{ $labels.route }} owes an event that is over five minutes old."
          runbook: "docs/runbooks.md#estornoroutelate"
      - alert: EstornoRoutePaused
        expr: max by (job, route) (estorno_route_paused) == 1
        for: 1h
        labels: {severity: warning}
        annotations:
          summary: "The route {{ $labels.route }} has been paused for an hour."
          runbook: "docs/runbooks.md#estornoroutepaused"
      - alert: EstornoRouteOrphaned
        expr: max by (job, route) (estorno_route_orphaned) == 1
        for: 1h
        labels: {severity: warning}
        annotations:
          summary: "The route {{ $labels.route }} has left the configuration, and blocks retention."
          runbook: "docs/runbooks.md#estornorouteorphaned"
      - alert: EstornoEventsParked
        expr: max by (job, route) (estorno_route_events{state="parked"}) > 0
        for: 1m
        labels: {severity: critical}
        annotations:
          summary: "The route {{ $labels.route }} has {{ $value }} parked events."
          runbook: "docs/runbooks.md#estornoeventsparked"
      - alert: EstornoEventsUnrouted
        expr: max by (job) (estorno_unrouted_events) > 0
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: "No route matches {{ $value }} events."
          runbook: "docs/runbooks.md#estornoeventsunrouted"
      - alert: EstornoSagasStuck
        expr: max by (job) (estorno_sagas_stuck) > 0
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: "{{ $value }} sagas are stuck."
          runbook: "docs/runbooks.md#estornosagasstuck"
      - alert: EstornoSignalsUnused
        expr: max by (job) (estorno_saga_strays{kind="signal"}) > 0
        labels: {severity: warning}
        annotations:
          summary: "{{ $value }} signals of the last hour came too late, or fitted no step."
          runbook: "docs/runbooks.md#estornosignalsunused"
      - alert: EstornoSagasUnowned
        expr: max by (job) (estorno_sagas_unowned) > 0
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "No running process has the code of {{ $value }} sagas."
          runbook: "docs/runbooks.md#estornosagasunowned"
      - alert: EstornoFlowOverdue
        expr: max by (job, flow) (estorno_flow_instances{state="overdue"}) > 0
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "The flow {{ $labels.flow }} has {{ $value }} overdue instances."
          runbook: "docs/runbooks.md#estornoflowoverdue"
      - alert: EstornoFlowBlind
        expr: max by (job, flow) (estorno_flow_blind) == 1
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "The flow {{ $labels.flow }} cannot read one of its services."
          runbook: "docs/runbooks.md#estornoflowblind"
      - alert: EstornoKeysUnknown
        expr: max by (job) (estorno_idempotency_unknown_keys) > 0
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "The outcome of {{ $value }} idempotency keys is unknown."
          runbook: "docs/runbooks.md#estornokeysunknown"
      - alert: EstornoWalRetained
        expr: max by (job) (estorno_wal_retained_bytes / estorno_wal_retained_limit_bytes) > 0.5
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "The replication slot holds over half of max_retained_wal."
          runbook: "docs/runbooks.md#estornowalretained"
      - alert: EstornoCaptureFailing
        expr: max by (job) (estorno_capture_problems) > 0
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: "The replication slot or a source needs an operator."
          runbook: "docs/runbooks.md#estornocapturefailing"
