//! Sagas through the real binary. The core's own tests cover each rule of the state machine.

use serde_json::{Value, json};
use tokio_util::sync::CancellationToken;

use crate::support::*;

on_every_database!(
    a_saga_maps_data_between_steps_and_sends_the_contracts_headers,
    a_refusal_undoes_the_earlier_steps_in_reverse,
    a_step_whose_replies_are_all_lost_is_compensated,
    a_step_that_was_never_reached_is_not_compensated,
    a_failing_compensation_is_stuck_until_it_succeeds,
    a_crash_leaves_the_step_in_doubt_and_the_saga_on_its_own_definition,
    a_graceful_stop_leaves_no_doubt,
    a_value_that_the_database_refuses_fails_no_other_saga,
    an_event_starts_one_saga_however_often_it_is_sent,
    the_commands_start_list_and_show_sagas,
);

/// The saga `order`: reserve, charge and ship, undone by release, refund and cancel.
pub fn order(settings: &str) -> String {
    let step = |(action, undo)| {
        format!(
            "[[step]]\nname = '{action}'\naction = '${{SHOP}}/{action}'\ncompensate = '${{SHOP}}/{undo}'\n{settings}\n"
        )
    };
    [("reserve", "release"), ("charge", "refund"), ("ship", "cancel")].map(step).concat()
}

pub const QUICK_RETRIES: &str = "retry = { attempts = 3, backoff = '5ms', max_backoff = '50ms' }";

pub async fn shop(database: Database, endpoint: &Endpoint, saga: &str) -> (Project, Session) {
    let (mut project, app) = Project::new(database, "").await;
    project.environment.push(("SHOP", endpoint.url.clone()));
    project.write("sagas/order.toml", saga);
    (project, app)
}

pub fn at(path: &'static str, reply: Reply) -> impl FnMut(&Call) -> Reply {
    move |call| if call.path == path { reply.clone() } else { Reply::OK }
}

pub fn states(saga: &Value) -> Vec<&str> {
    let steps = saga["steps"].as_array().unwrap();
    std::iter::once(saga).chain(steps).map(|each| each["state"].as_str().unwrap()).collect()
}

async fn a_saga_maps_data_between_steps_and_sends_the_contracts_headers(database: Database) {
    let endpoint = Endpoint::new(|_| Reply::Body(201, r#"{"id": "a/b c", "count": 2}"#.into()));
    let saga = r#"
        [[step]]
        name = "reserve"
        action = "${SHOP}/reserve"
        compensate = "${SHOP}/release"
        [[step]]
        name = "gift"
        when = "input.cents > 1000"
        read_only = true
        action = "${SHOP}/gift"
        [[step]]
        name = "ship"
        pivot = true
        action = { method = "PUT", url = "${SHOP}/holds/{{ steps.reserve.id }}", body = "{'n': steps.reserve.count + input.cents}" }
    "#;
    let (project, _) = shop(database, &endpoint, saga).await;
    let node = project.start().await;
    let answer = node.put("order/a%C3%A7%C3%A3o?wait=60s", r#"{"cents": 5}"#).await;
    assert_eq!((answer.status, states(&answer.json())), (200, vec!["completed", "done", "skipped", "done"]));
    assert_eq!(answer.json()["steps"][0]["output"]["count"], 2);

    let [reserve, ship] = &endpoint.calls()[..] else { panic!("{:?}", endpoint.paths()) };
    assert_eq!(reserve.body, r#"{"cents": 5}"#);
    let headers = ["saga-name", "saga-id", "saga-step", "saga-phase", "correlation-id"]
        .map(|name| reserve.header(name));
    assert_eq!(headers, ["order", "a%C3%A7%C3%A3o", "reserve", "action", "a%C3%A7%C3%A3o"]);
    assert_eq!(
        (ship.method.as_str(), ship.path.as_str(), &ship.body[..]),
        ("PUT", "/holds/a%2Fb%20c", &br#"{"n":7}"#[..])
    );
    assert_ne!(reserve.header("saga-step-id"), ship.header("saga-step-id"));
}

async fn a_refusal_undoes_the_earlier_steps_in_reverse(database: Database) {
    let endpoint = Endpoint::new(at("/ship", Reply::Body(422, "out of reach".into())));
    let (project, _) = shop(database, &endpoint, &order("")).await;
    let saga = project.start().await.put("order/1?wait=60s", "{}").await.json();
    assert_eq!(states(&saga), ["compensated", "compensated", "compensated", "refused"]);
    assert_has(&saga["steps"][2]["error"], "out of reach");
    assert_eq!(endpoint.paths(), ["/reserve", "/charge", "/ship", "/refund", "/release"]);
}

async fn a_step_whose_replies_are_all_lost_is_compensated(database: Database) {
    let endpoint = Endpoint::new(at("/charge", Reply::Lost));
    let (project, _) = shop(database, &endpoint, &order(QUICK_RETRIES)).await;
    let saga = project.start().await.put("order/1?wait=60s", "{}").await.json();
    assert_eq!(states(&saga), ["compensated", "compensated", "compensated", "pending"]);
    assert_eq!(endpoint.paths(), ["/reserve", "/charge", "/charge", "/charge", "/refund", "/release"]);
    let calls = endpoint.calls();
    let same_as_first =
        |name| calls[2..5].iter().map(|call| call.header(name) == calls[1].header(name)).collect::<Vec<_>>();
    assert_eq!(same_as_first("saga-step-id"), [true, true, true]);
    assert_eq!(same_as_first("idempotency-key"), [true, true, false]);
}

async fn a_step_that_was_never_reached_is_not_compensated(database: Database) {
    let (endpoint, down) = (Endpoint::accepting(), Endpoint::down());
    let (project, _) =
        shop(database, &endpoint, &order(QUICK_RETRIES).replace("${SHOP}/charge", &down.url)).await;
    let saga = project.start().await.put("order/1?wait=60s", "{}").await.json();
    assert_eq!(states(&saga), ["compensated", "compensated", "failed", "pending"]);
    assert_eq!(endpoint.paths(), ["/reserve", "/release"]);
}

async fn a_failing_compensation_is_stuck_until_it_succeeds(database: Database) {
    let endpoint = Endpoint::new(|call| match call.path.as_str() {
        "/charge" => Reply::Status(402),
        "/release" => Reply::Body(500, "the warehouse is on fire".into()),
        _ => Reply::OK,
    });
    let (project, _) = shop(database, &endpoint, &order(QUICK_RETRIES)).await;
    let node = project.start().await;
    assert_eq!(node.put("order/1", "{}").await.status, 202);
    eventually("it is stuck", async || node.get("/v1/sagas/order/1").await.json()["stuck"] == true).await;
    project.estorno("status").await.fails(1, "1 saga stuck");
    assert_has(project.estorno("sagas list --stuck").await.ok(), "on fire");
    endpoint.answer(|_| Reply::OK);
    let saga = node.ended("1").await;
    assert_eq!((&saga["state"], &saga["stuck"]), (&json!("compensated"), &json!(false)));
}

async fn a_crash_leaves_the_step_in_doubt_and_the_saga_on_its_own_definition(database: Database) {
    let endpoint = Endpoint::new(at("/charge", Reply::Never));
    let (project, _) = shop(database, &endpoint, &order("timeout = '1h'")).await;
    let node = project.start().await;
    node.put("order/1", "{}").await;
    endpoint.wait_for_calls(2).await;
    node.kill().await;

    std::fs::remove_file(project.folder().join("sagas/order.toml")).unwrap();
    endpoint.answer(at("/charge", Reply::Status(402)));
    let node = project.start().await;
    assert_eq!(node.ended("1").await["state"], "compensated");
    assert_eq!(endpoint.paths(), ["/reserve", "/charge", "/charge", "/refund", "/release"]);
    assert_eq!(node.put("order/1", "{}").await.status, 200);
    node.put("order/2", "{}").await.assert_problem(404, "no saga is named `order`");
}

async fn a_graceful_stop_leaves_no_doubt(database: Database) {
    let gate = CancellationToken::new();
    let endpoint = Endpoint::new(at("/charge", Reply::After(gate.clone(), Reply::OK.into())));
    let (project, _) = shop(database, &endpoint, &order("")).await;
    let mut node = project.start().await;
    node.put("order/1", "{}").await;
    endpoint.wait_for_calls(2).await;
    node.signal("TERM").await;
    node.wait_for_log("stopping").await;
    gate.cancel();
    node.exits_cleanly().await;

    project.write("sagas/order.toml", order("").replace("/ship", "/changed"));
    let node = project.start().await;
    assert_eq!(node.ended("1").await["steps"][2]["attempts"], 1);
    node.put("order/2?wait=60s", "{}").await;
    assert_eq!(endpoint.paths(), ["/reserve", "/charge", "/ship", "/reserve", "/charge", "/changed"]);
}

async fn a_value_that_the_database_refuses_fails_no_other_saga(database: Database) {
    let gate = CancellationToken::new();
    let together = gate.clone();
    let endpoint = Endpoint::new(move |call| {
        let output = if call.header("saga-id") == "0" { r#"{"a": "poison"}"# } else { r#"{"a": "\u0000"}"# };
        Reply::After(together.clone(), Reply::Body(200, output.into()).into())
    });
    let (project, app) = shop(database, &endpoint, &order("timeout = '1h'")).await;
    app.run(match project.database.kind {
        Kind::Postgres | Kind::MySql | Kind::MariaDb => {
            "ALTER TABLE estorno.sagas ADD CHECK (progress NOT LIKE '%poison%')"
        }
        Kind::Sqlite => {
            "CREATE TRIGGER fussy BEFORE UPDATE ON estorno.sagas WHEN NEW.progress LIKE '%poison%'
             BEGIN SELECT RAISE(ABORT, 'no'); END"
        }
    })
    .await;
    let node = project.start().await;
    for id in (0..40).map(|id| (id + 20) % 40) {
        node.put(&format!("order/{id}"), "{}").await;
    }
    endpoint.wait_for_calls(40).await;
    gate.cancel();
    for id in 1..40 {
        let step = &node.ended(&id.to_string()).await["steps"][0];
        assert_eq!((&step["attempts"], &step["output"]["a"]), (&json!(1), &json!("\0")));
    }
}

async fn an_event_starts_one_saga_however_often_it_is_sent(database: Database) {
    let endpoint = Endpoint::accepting();
    let (project, app) = shop(database, &endpoint, &order("")).await;
    project.configure("[[route]]\nname = 'main'\nto = 'saga:order'");
    app.run("INSERT INTO estorno.outbox (id, topic, correlation_id, payload) VALUES ('e1', 't', 'c1', '{\"a\": 1}')").await;
    let node = project.start().await;
    project.wait_until_drained().await;
    project.estorno("events replay e1").await.ok();
    project.wait_until_drained().await;
    assert_eq!(node.ended("e1").await["input"], json!({"a": 1}));
    assert_eq!(
        endpoint.calls().iter().map(|call| call.header("correlation-id")).collect::<Vec<_>>(),
        ["c1"; 3]
    );
}

async fn the_commands_start_list_and_show_sagas(database: Database) {
    let endpoint = Endpoint::accepting();
    let (project, _) = shop(database, &endpoint, &order("")).await;
    project.write("in put.json", "\u{feff}{\"nome\": \"João\"}\r\n");
    let early = project.estorno("sagas start order early --input-file 'in put.json'").await;
    assert_has(&early.stderr, "No node is running");
    project.estorno("sagas start order early --input '{}'").await.fails(1, "another input");
    project.estorno("sagas start order --input '{'").await.fails(2, "not JSON");
    project.estorno("sagas start ordr").await.fails(2, "did you mean `order`");

    let node = project.start().await;
    node.ended("early").await;
    endpoint.answer(at("/charge", Reply::Status(402)));
    project.estorno("sagas start order poor --wait 60s").await.fails(1, "compensated");
    assert_eq!(project.json("sagas list --state completed").await[0]["id"], "early");
    assert_eq!(project.json("sagas list --name order").await.as_array().unwrap().len(), 2);
    assert_eq!(project.json("sagas show order early").await["input"]["nome"], "João");
    project.estorno("sagas show order none").await.fails(1, "there is no saga");
}
