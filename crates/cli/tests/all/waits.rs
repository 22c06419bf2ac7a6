//! Signals, sleeps and callbacks.

use serde_json::json;
use tokio_util::sync::CancellationToken;

use crate::{sagas::*, support::*};

on_every_database!(
    a_signal_may_come_early_twice_late_or_never,
    a_signal_by_route_waits_for_its_saga,
    a_sleep_outlasts_a_crash_and_writes_nothing,
    a_callback_may_overtake_its_own_request_and_none_in_time_is_doubt,
);

const RESERVE: &str =
    "[[step]]\nname = 'reserve'\naction = '${SHOP}/reserve'\ncompensate = '${SHOP}/release'\n";

fn approval(settings: &str) -> String {
    format!(
        "output = 'steps'\n{RESERVE}timeout = '1h'\n[[step]]\nname = 'review'\nsignal = 'reviewed'\n{settings}"
    )
}

async fn a_signal_may_come_early_twice_late_or_never(database: Database) {
    let gate = CancellationToken::new();
    let endpoint = Endpoint::new(at("/reserve", Reply::After(gate.clone(), Reply::OK.into())));
    let (project, _) = shop(database, &endpoint, &approval("refused_when = '!signal.ok'")).await;
    project.write("sagas/brief.toml", approval("timeout = '50ms'"));
    project.write("sagas/optional.toml", approval("timeout = '50ms'\non_timeout = 'skip'"));
    let node = project.start().await;
    let signal = async |target: &str, body| node.post(&format!("/v1/sagas/{target}"), body).await;
    node.put("order/early", "{}").await;
    for _ in 0..2 {
        assert!(matches!(signal("order/early/signals/reviewed", r#"{"ok": true}"#).await.status, 200 | 202));
    }
    signal("order/early/signals/reviewed", "{}").await.assert_problem(422, "No such key: ok");
    signal("order/early/signals/viewed", "{}").await.assert_problem(422, "signals are: reviewed");
    signal("order/early/signals/reviewed", "{").await.assert_problem(400, "not JSON");
    signal("order/none/signals/reviewed", "{}").await.assert_problem(404, "no such saga");
    gate.cancel();
    assert_eq!(node.ended("early").await["output"]["review"], json!({"ok": true}));
    signal("order/early/signals/reviewed", r#"{"ok": false}"#).await.assert_problem(409, "another answer");
    assert_eq!(
        node.wait_for_history("early", "ignored").await,
        ["signal", "repeated", "done", "waiting", "done", "ignored"]
    );

    node.put("order/refused", "{}").await;
    node.wait_for("refused", "/steps/1/state", "running").await;
    project.estorno(r#"sagas signal order refused reviewed --data '{"ok": false}' --note 'não'"#).await.ok();
    assert_eq!(states(&node.ended("refused").await), ["compensated", "compensated", "refused"]);
    assert_has(project.estorno("sagas show order refused").await.ok(), "\"não\" the signal `reviewed`");

    assert_has(&node.put("brief/1?wait=60s", "{}").await.json()["cause"], "did not come in time");
    signal("brief/1/signals/reviewed", "{}").await.assert_problem(409, "no longer waiting");
    assert_eq!(states(&node.put("optional/1?wait=60s", "{}").await.json()), ["completed", "done", "skipped"]);
}

async fn a_signal_by_route_waits_for_its_saga(database: Database) {
    let endpoint = Endpoint::accepting();
    let (project, app) = shop(database, &endpoint, &approval("")).await;
    project
        .configure("[[route]]\nname = 'main'\nto = 'saga:order'\nsignal = 'reviewed'\nsaga_id = 'event.key'");
    app.emit("7", "42").await;
    let node = project.start().await;
    assert_has(&project.wait_for_state("held", 1).await[0]["error"], "no saga");
    node.put("order/42", "{}").await;
    assert_eq!(node.ended("42").await["output"]["review"], 7);
}

async fn a_sleep_outlasts_a_crash_and_writes_nothing(database: Database) {
    let endpoint = Endpoint::accepting();
    let (project, app) =
        shop(database, &endpoint, &format!("[[step]]\nname = 'rest'\nsleep = '{{{{ input }}}}'\n{RESERVE}"))
            .await;
    let node = project.start().await;
    node.put("order/long", r#""2999-01-01T00:00:00Z""#).await;
    let until = node.put("order/short", r#""2s""#).await.json()["steps"][0]["waits_until"].clone();
    assert_has(&node.put("order/wrong?wait=60s", r#""soon""#).await.json()["cause"], "not a duration");
    node.kill().await;
    let node = project.start().await;
    let time = |text: &serde_json::Value| {
        text.as_str().unwrap().parse::<jiff::Timestamp>().unwrap().as_millisecond()
    };
    assert!(time(&node.ended("short").await["ended_at"]) >= time(&until));
    assert_eq!(app.number("SELECT version FROM estorno.sagas WHERE id = 'long'").await, 0);
    project.estorno("sagas abort order long").await.ok();
    assert_eq!(states(&node.ended("long").await), ["compensated", "skipped", "pending"]);
    assert_eq!(endpoint.paths(), ["/reserve"]);
}

async fn a_callback_may_overtake_its_own_request_and_none_in_time_is_doubt(database: Database) {
    let gate = CancellationToken::new();
    let endpoint = Endpoint::new(at("/check", Reply::After(gate.clone(), Reply::Status(202).into())));
    let saga = |patience| {
        format!(
            "[[step]]\nname = 'check'\ntimeout = '1h'\nretry.attempts = 2\ncompensate = '${{SHOP}}/forget'
             action = {{ url = '${{SHOP}}/check', callback = '{patience}', body = 'call.key' }}"
        )
    };
    let (project, _) = shop(database, &endpoint, &saga("1h")).await;
    project.write("sagas/brief.toml", saga("50ms"));
    let node = project.start().await;
    let reply_path = async |count: usize| {
        let call = &endpoint.wait_for_calls(count).await[count - 1];
        assert_eq!(call.body, format!("\"{}\"", call.header("idempotency-key")));
        format!("/v1/replies/{}", call.header("idempotency-key"))
    };
    node.put("order/early", "{}").await;
    assert_eq!(node.post(&reply_path(1).await, r#"{"score": 9}"#).await.status, 202);
    node.wait_for_history("early", "deferred").await;
    gate.cancel();
    assert_eq!(node.ended("early").await["steps"][0]["output"]["score"], 9);

    node.put("order/refused", "{}").await;
    let path = reply_path(2).await;
    node.wait_for_history("refused", "accepted").await;
    node.kill().await;
    let node = project.start().await;
    let url = format!("{}{path}", node.url);
    request("POST", &url, &[("saga-status", "no")], "").await.assert_problem(400, "Saga-Status");
    request("POST", &url, &[("saga-status", "422")], "too risky").await;
    let saga = node.ended("refused").await;
    assert_eq!((states(&saga), &saga["steps"][0]["attempts"]), (vec!["compensated", "refused"], &json!(1)));

    assert_has(&node.put("brief/1?wait=60s", "{}").await.json()["cause"], "no reply came in time");
    assert_eq!(endpoint.paths()[2..], ["/check", "/check", "/forget"]);
    node.post("/v1/replies/abc-0-action", "{}").await.assert_problem(404, "no saga has made a call");
    assert_eq!(project.json("sagas strays").await[0]["reply_to"], "abc-0-action");
}
