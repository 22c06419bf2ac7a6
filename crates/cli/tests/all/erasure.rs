//! Erasing one person's data. Each test searches a whole dump, or SQLite's files, for it.

use serde_json::{Value, json};

use crate::{consuming::route, proxy::address, sagas::shop, support::*};

on_every_server!(a_key_is_erased_wherever_it_was_stored_and_repeats_still_take_effect_once);
on_every_database!(
    what_is_owed_or_running_is_named_and_erased_only_if_given_up,
    a_saga_and_a_correlation_id_are_erased_through_the_api,
    a_held_message_is_erased_and_never_sent,
    a_key_takes_its_own_sagas_and_their_signals_from_a_shared_correlation_id,
);

/// Each person's data has their name, and their key has their address.
fn data(name: &str) -> String {
    json!({"name": name, "boxes": [name], "essay": format!("{}{name}", " ".repeat(5000))}).to_string()
}

/// In one form or another, every byte that the database has.
pub async fn contents(project: &Project) -> String {
    let database = &project.database;
    let dump = match database.kind {
        Kind::Postgres => format!("PGOPTIONS=-cbytea_output=escape pg_dump {}", database.url),
        Kind::MySql | Kind::MariaDb => format!(
            "mysqldump {} --no-tablespaces --skip-lock-tables --column-statistics=0 --set-gtid-purged=OFF",
            database.mysql_arguments()
        ),
        Kind::Sqlite => "cat shop.db*".into(),
    };
    project.shell(&format!("set -o pipefail; {dump} | tr -cd '[:print:]\\n'")).await.ok()
}

#[track_caller]
pub fn assert_lacks(contents: &str, text: &str) {
    let place = contents.find(text).map(|at| &contents[at.saturating_sub(300)..at + text.len()]);
    assert_eq!(place, None, "`{text}` is still stored");
}

const ORDER: &str = "
output = 'input.name'
[[step]]
name = 'charge'
action = '${SHOP}/charge'
compensate = '${SHOP}/refund'
retry = { attempts = 1000, backoff = '1ms', max_backoff = '1ms' }
[[step]]
name = 'pack'
for_each = 'input.boxes'
action = '${SHOP}/pack/{{ item }}'
compensate = '${SHOP}/unpack'
[[step]]
name = 'review'
signal = 'reviewed'
";

const ROUTES: &str = "
[[route]]
name = 'start'
topics = ['orders']
to = 'saga:order'
saga_id = 'event.id'
[[route]]
name = 'hook'
topics = ['orders', 'notes', 'estorno.saga.*']
to = '${SHOP}/hook'
retry.attempts = 1
[[proxy]]
listen = '127.0.0.1:0'
upstream = '${SHOP}'
";

/// It echoes each request. A saga's first charges fail, so that its history is long, and so does every note.
async fn echoing_shop(database: Database) -> (Project, Session, Endpoint) {
    let mut charges = 0;
    let endpoint = Endpoint::new(move |call| {
        charges += usize::from(call.path == "/charge");
        let is_early = call.path == "/charge" && charges % 40 != 0;
        let status = if is_early {
            500
        } else if call.id().starts_with("note") {
            422
        } else {
            200
        };
        Reply::Body(status, String::from_utf8_lossy(&call.body).into())
    });
    let (project, app) = shop(database, &endpoint, ORDER).await;
    project.configure(ROUTES);
    project.write(
        "flows/order.toml",
        "start = 'orders'\ndeadline = '1d'\ndone = ['Shipped']\n[next]\norders = ['Shipped']",
    );
    (project, app, endpoint)
}

async fn emit(app: &Session, table: &str, id: &str, topic: &str, name: &str) {
    let (due, time) =
        if table == "scheduled" { (", deliver_at", ", '2037-01-01T00:00:00Z'") } else { ("", "") };
    app.run(&format!(
        r#"INSERT INTO estorno.{table} (id, topic, key, headers, payload{due})
           VALUES ('{id}', '{topic}', '{name}@example.com', '{{"for": "{name}"}}', '{}'{time})"#,
        data(name)
    ))
    .await;
}

async fn pay(node: &Node, key: &str, name: &str) -> Answer {
    request("POST", &format!("http://{}/pay/{name}", address(node)), &[("idempotency-key", key)], data(name))
        .await
}

/// Leaves a completed saga with this id, and all that can go with one.
async fn buy(project: &Project, app: &Session, node: &Node, id: &str, name: &str) {
    emit(app, "outbox", id, "orders", name).await;
    emit(app, "outbox", &format!("note-{id}"), "notes", name).await;
    node.wait_for(id, "/steps/2/state", "running").await;
    let signal = format!("/v1/sagas/order/{id}/signals/reviewed");
    assert_eq!(node.post(&signal, &data(name)).await.status, 200);
    assert_eq!(node.ended(id).await["output"], name);
    node.post(&signal, &json!({"again": name}).to_string()).await;
    node.wait_for_history(id, "again").await;
    project.wait_for_state("parked", 1).await;
    project.estorno(&format!("events discard note-{id}")).await.ok();
    assert_eq!(pay(node, id, name).await.status, 200);
    let nonce = app.column(&format!("SELECT nonce FROM estorno.sagas WHERE id = '{id}'")).await.remove(0);
    assert_eq!(pay(node, &format!("{nonce}-0-action"), name).await.status, 200);
    app.run(&format!(
        "INSERT INTO estorno.steps (step_id, action_status, action_body) VALUES ('{nonce}-1.0', 200, '{}')",
        data(name)
    ))
    .await;
    let resolve = format!("flows resolve order {id} --as done --note 'called {name}'");
    eventually("the flow is resolved", async || project.estorno(&resolve).await.status == 0).await;
    project.wait_until_drained().await;
}

async fn a_key_is_erased_wherever_it_was_stored_and_repeats_still_take_effect_once(database: Database) {
    let (project, app, endpoint) = echoing_shop(database).await;
    let node = project.start().await;
    buy(&project, &app, &node, "order-number-1", "Anastasia").await;
    buy(&project, &app, &node, "order-number-2", "Ruiberto").await;
    for table in ["history", "parts", "strays"] {
        assert!(app.number(&format!("SELECT count(*) FROM estorno.{table}")).await >= 2, "{table}");
    }
    let found = "3 events, 1 saga, 1 stray, 3 stored answers, 1 flow instance.";
    let shown = project.estorno("erase --key Anastasia@example.com").await.ok();
    assert_has(&shown, &format!("Found {found}"));
    assert_has(&shown, "backups");
    assert_has(contents(&project).await, "Anastasia");
    let bystander = node.ended("order-number-2").await;

    let erase = "erase --key Anastasia@example.com --yes --by dpo --note";
    project.estorno(&format!("{erase} 'for Anastasia@example.com'")).await.fails(2, "must not name");
    assert_has(project.estorno(&format!("{erase} 'ticket 7'")).await.ok(), &format!("Erased {found}"));
    assert_lacks(&contents(&project).await, "Anastasia");
    assert_has(project.estorno("erase --key Ruiberto@example.com").await.ok(), &format!("Found {found}"));
    assert_has(project.estorno("erase --key Anastasia@example.com").await.ok(), "Found nothing.");
    assert_eq!(node.ended("order-number-2").await, bystander);
    let record = &project.json("erase --list").await[0];
    assert_eq!(
        [&record["by"], &record["note"], &record["amounts"]["events"], &record["is_finished"]],
        [&json!("dpo"), &json!("ticket 7"), &json!(3), &json!(true)]
    );

    let calls = endpoint.calls().len();
    assert_eq!(node.put("order/order-number-1", data("Anastasia")).await.json()["state"], "completed");
    app.start_saga("order", "order-number-1", &data("Anastasia")).await.unwrap();
    assert!(app.start_saga("order", "order-number-2", "{}").await.is_err());
    let repeat = pay(&node, "order-number-1", "Anastasia").await;
    assert_eq!(
        (repeat.status, repeat.is_replay(), repeat.json()),
        (200, true, json!({"estorno_erased": true}))
    );
    assert!(
        app.try_rows("INSERT INTO estorno.outbox (id, topic) VALUES ('order-number-1', 'orders')")
            .await
            .is_err()
    );
    node.post("/v1/sagas/order/order-number-1/signals/reviewed", &data("Anastasia")).await;
    node.wait_for_history("order-number-1", "estorno_erased").await;
    project.estorno("events replay order-number-1").await.fails(1, "no matching event");
    assert_eq!(endpoint.calls().len(), calls);

    node.stop().await;
    project.configure(&format!(
        "{ROUTES}[[route]]\nname = 'new'\ntopics = ['orders']\nstart = 'earliest'\nto = '${{SHOP}}/new'"
    ));
    let _node = project.start().await;
    project.wait_until_drained().await;
    assert_eq!(endpoint.ids()[calls..], ["order-number-2"]);
    if project.database.kind == Kind::Sqlite {
        // The late signal passed through a row of mail, which leaves a trace in the file.
        app.run("VACUUM; PRAGMA wal_checkpoint(TRUNCATE)").await;
    }
    assert_lacks(&contents(&project).await, "Anastasia");
}

async fn what_is_owed_or_running_is_named_and_erased_only_if_given_up(database: Database) {
    let (project, app, endpoint) = echoing_shop(database).await;
    project.configure(&format!("stalled_after = '1s'\n{ROUTES}"));
    project.write("sagas/order.toml", ORDER.replace("1ms", "200ms"));
    endpoint.answer(|call| {
        let status = if call.path == "/charge" {
            500
        } else if call.id() == "note" {
            422
        } else {
            200
        };
        Reply::Body(status, String::from_utf8_lossy(&call.body).into())
    });
    let node = project.start().await;
    for (id, topic) in
        [("order-number-1", "orders"), ("note", "notes"), ("behind", "notes"), ("lost", "typo")]
    {
        emit(&app, "outbox", id, topic, "Anastasia").await;
    }
    emit(&app, "scheduled", "later", "notes", "Anastasia").await;
    project.wait_for_state("waiting", 1).await;
    eventually("the saga is reported", async || {
        project.estorno("status").await.stdout.contains("keeps failing")
    })
    .await;

    let erase = "erase --key Anastasia@example.com --yes";
    let refusal = project.estorno(erase).await.fails(1, "Nothing was changed").stdout;
    for obstacle in [
        "note is parked on the route hook",
        "behind is waiting",
        "lost is unrouted",
        "later is delayed",
        "order/order-number-1 has not ended",
    ] {
        assert_has(&refusal, obstacle);
    }
    assert_eq!(project.json("erase --list").await, json!([]));
    assert_eq!(node.get("/v1/sagas/order/order-number-1").await.json()["input"]["name"], "Anastasia");

    assert_eq!(project.json(&format!("{erase} --give-up")).await["erasure"]["given_up"], 5);
    let saga = node.ended("order-number-1").await;
    assert_eq!((&saga["state"], &saga["steps"][0]["in_doubt"]), (&json!("abandoned"), &json!(true)));
    eventually("nothing is reported", async || project.estorno("status").await.status == 0).await;
    eventually("the owner has read its mail", async || {
        app.number("SELECT count(*) FROM estorno.mail").await == 0
    })
    .await;
    // The node's report of the failing step had the data too.
    assert_lacks(&contents(&project).await, "Anastasia");

    let calls = endpoint.calls().len();
    emit(&app, "outbox", "after", "notes", "Anastasia").await;
    assert_eq!(endpoint.wait_for_event("after").await.len(), calls + 1);
    assert!(
        !endpoint.ids().contains(&"behind".to_owned()) && !endpoint.paths().contains(&"/refund".to_owned())
    );
}

async fn a_saga_and_a_correlation_id_are_erased_through_the_api(database: Database) {
    let (project, app, _endpoint) = echoing_shop(database).await;
    let node = project.start().await;
    buy(&project, &app, &node, "order-number-1", "Anastasia").await;
    buy(&project, &app, &node, "order-number-2", "Ruiberto").await;
    let erase = async |body: Value| node.post("/v1/erasures", &body.to_string()).await;
    erase(json!({"key": "a", "saga": "order/order-number-1"})).await.assert_problem(400, "exactly one");
    erase(json!({"saga": "order-number-1"})).await.assert_problem(400, "NAME/ID");
    erase(json!({"saga": "ordr/1"})).await.assert_problem(404, "did you mean `order`");
    erase(json!({"key": ""})).await.assert_problem(400, "empty");
    erase(json!({"saga": "order/order-number-1", "yes": true})).await.assert_problem(400, "who erases");
    node.put("order/open", data("Open")).await;
    erase(json!({"saga": "order/open", "yes": true, "by": "dpo"}))
        .await
        .assert_problem(409, "order/open has not ended");

    assert_eq!(erase(json!({"saga": "order/order-number-1"})).await.json()["erasure"], Value::Null);
    for (name, value) in [("saga", "order/order-number-1"), ("correlation_id", "order-number-2")] {
        let report = erase(json!({name: value, "yes": true, "by": "dpo"})).await.json();
        let found = json!({"events": 2, "delayed_events": 0, "held_messages": 0, "sagas": 1, "strays": 1, "stored_answers": 3, "flows": 1});
        assert_eq!((&report["found"], &report["erasure"]["named_by"]), (&found, &json!(name)));
    }
    // Nothing but their keys links the two notes to those people.
    let left = app.column("SELECT id FROM estorno.outbox WHERE payload IS NOT NULL ORDER BY seq").await;
    assert_eq!(left, ["note-order-number-1", "note-order-number-2"]);
    for id in left {
        assert_eq!(erase(json!({"correlation_id": id, "yes": true, "by": "dpo"})).await.status, 200);
    }
    let contents = contents(&project).await;
    assert_lacks(&contents, "Anastasia");
    assert_lacks(&contents, "Ruiberto");

    let first = node.get("/v1/erasures?limit=3").await.json();
    let rest = node.get(&format!("/v1/erasures?cursor={}", first["next"].as_str().unwrap())).await.json();
    assert_eq!(rest["items"].as_array().unwrap().len(), 1);
    assert_eq!(rest["items"][0]["named_by"], "saga");
}

async fn a_held_message_is_erased_and_never_sent(database: Database) {
    let broker = Broker::any(BrokerKind::Redis).await;
    let endpoint = Endpoint::new(|call| Reply::Body(422, String::from_utf8_lossy(&call.body).into()));
    let (mut project, _) = Project::new(
        database,
        &route(&broker, &endpoint.url, "event_key = 'event.payload.name'\nretry.attempts = 1"),
    )
    .await;
    project.environment = broker.environment(PASSWORD);
    broker.write(["Anastasia", "Anastasia", "Ruiberto"].map(data)).await;
    let _node = project.start().await;
    project.wait_for_state("parked", 2).await;
    project.wait_for_state("waiting", 1).await;
    project.estorno("erase --key Anastasia --yes").await.fails(1, "is parked on the route main");
    assert_has(
        project.estorno("erase --key Anastasia --yes --give-up").await.ok(),
        "Erased 2 held messages.",
    );
    let contents = contents(&project).await;
    assert_lacks(&contents, "Anastasia");
    assert_has(contents, "Ruiberto");

    endpoint.answer(|_| Reply::OK);
    project.estorno("events retry --route main").await.ok();
    project.estorno("events replay --route main --since 1h").await;
    project.wait_until_drained().await;
    assert_eq!(Vec::from_iter(endpoint.calls()[2..].iter().map(Call::key)), ["Ruiberto"]);
}

async fn a_key_takes_its_own_sagas_and_their_signals_from_a_shared_correlation_id(database: Database) {
    let endpoint = Endpoint::new(|call| Reply::Status(if call.path == "/unsure" { 502 } else { 200 }));
    let (project, app) = shop(database, &endpoint, "[[step]]\nname = 'pay'\nsignal = 'paid'").await;
    project.write("sagas/mail.toml", "[[step]]\nname = 'send'\naction = '${SHOP}/mail'\nread_only = true");
    project.configure(
        "route = [
            { name = 'start', topics = ['orders'], to = 'saga:order', saga_id = 'event.payload.order' },
            { name = 'paid', topics = ['payments'], to = 'saga:order', saga_id = 'event.key', signal = 'paid' },
            { name = 'next', topics = ['estorno.saga.order.completed'], to = 'saga:mail' },
        ]
        proxy = [{ listen = '127.0.0.1:0', upstream = '${SHOP}' }]",
    );
    let node = project.start().await;
    for (order, name) in [("7", "Anastasia"), ("8", "Ruiberto")] {
        let payload = json!({"order": order, "name": name});
        app.run(&format!("INSERT INTO estorno.outbox (topic, key, correlation_id, payload) VALUES ('orders', '{name}-customer', 'import', '{payload}')")).await;
        node.wait_for(order, "/state", "running").await;
        app.run(&format!(
            "INSERT INTO estorno.outbox (topic, key, payload) VALUES ('payments', '{order}', '{payload}')"
        ))
        .await;
    }
    let keyed = async |path: &str, key| {
        request("POST", &format!("http://{}{path}", address(&node)), &[("idempotency-key", key)], "").await
    };
    assert_eq!(keyed("/somebody-elses", "7").await.status, 200);
    keyed("/unsure", "Anastasia-customer").await;
    eventually("the sagas have ended", async || {
        app.number("SELECT count(ended_at) FROM estorno.sagas").await == 4
    })
    .await;
    project.wait_until_drained().await;
    // As retention would, or as if it had come from a broker.
    app.run("DELETE FROM estorno.outbox WHERE key = 'Anastasia-customer'").await;

    let report = project.estorno("erase --key Anastasia-customer --yes").await.ok();
    assert_has(&report, "Erased 2 events, 2 sagas, 1 stored answer.");
    assert_has(&report, "the saga order/8");
    let contents = contents(&project).await;
    assert_lacks(&contents.replace("Anastasia-customer", ""), "Anastasia");
    assert_lacks(&contents, "/unsure");
    assert_has(&contents, "/somebody-elses");
    assert_has(project.estorno("erase --key Ruiberto-customer").await.ok(), "Found 3 events, 2 sagas.");
}
