//! An outbox row that can never be sent is parked with the cause, and stops nothing else.

use crate::support::*;

on_every_capture!(
    each_bad_row_is_parked_with_its_cause_and_can_be_mended,
    a_payload_that_cannot_start_a_saga_is_parked
);

async fn each_bad_row_is_parked_with_its_cause_and_can_be_mended(database: Database) {
    let text_of = |bytes: usize| match database.kind {
        Kind::Postgres | Kind::MySql | Kind::MariaDb => format!("repeat('x', {bytes})"),
        Kind::Sqlite => format!("hex(zeroblob({}))", bytes / 2),
    };
    let is_mysql = database.kind == Kind::MySql;
    let cases = [
        ("headers", "'{oops'".to_owned(), "`headers` is not a JSON object"),
        ("headers", "'[1]'".to_owned(), "`headers` is not a JSON object"),
        ("headers", r#"'{"a": "x\r\nEvil: 1"}'"#.to_owned(), "HTTP cannot carry"),
        ("headers", r#"'{"Content-Length": "1"}'"#.to_owned(), "which Estorno sets itself"),
        ("key", "'a\nb'".to_owned(), "`key` has a line break"),
        ("type", text_of(100_000), "`type` is over the limit"),
        ("payload", text_of(50_000_000), "the payload is too large: 50000000 bytes"),
        (
            "created_at",
            if is_mysql { "'0000-00-00'" } else { "'infinity'" }.to_owned(),
            "`created_at` is not a time",
        ),
    ];
    let largest = text_of(16 << 20);
    let endpoint = Endpoint::accepting();
    let (project, app) = Project::routing_to(database, &endpoint.url, "").await;
    if is_mysql {
        app.run("SET sql_mode = 'NO_BACKSLASH_ESCAPES'").await;
    }
    for (index, (column, value, _)) in cases.iter().enumerate() {
        app.run(&format!(
            "INSERT INTO estorno.outbox (id, topic, {column}) VALUES ('bad{index}', 't', {value})"
        ))
        .await;
        app.emit(&format!("good{index}"), "k").await;
    }
    app.run(&format!("INSERT INTO estorno.outbox (id, topic, payload) VALUES ('largest', 't', {largest})"))
        .await;
    let _node = project.start().await;
    for (event, (.., cause)) in project.wait_for_state("parked", cases.len()).await.iter().zip(&cases) {
        assert_has(&event["error"], cause);
    }
    let calls = endpoint.wait_for_calls(cases.len() + 1).await;
    assert_eq!(calls.iter().map(|call| call.body.len()).max(), Some(16 << 20));
    assert_has(project.estorno("events show bad6").await.ok(), "too large");

    app.run("UPDATE estorno.outbox SET headers = NULL WHERE id = 'bad0'").await;
    project.estorno("events retry bad0").await.ok();
    assert_eq!(endpoint.wait_for_event("bad0").await.len(), cases.len() + 2);
}

async fn a_payload_that_cannot_start_a_saga_is_parked(database: Database) {
    let endpoint = Endpoint::accepting();
    let (project, app) = Project::routing_to(database, "saga:order", "saga_id = 'event.payload.id'").await;
    project.write(
        "sagas/order.toml",
        format!("[[step]]\nname = 'a'\nread_only = true\naction = '{}'", endpoint.url),
    );
    app.run(
        r#"INSERT INTO estorno.outbox (topic, key, payload) VALUES
           ('t', 'a', 'not json'), ('t', 'b', '{"id": 7}'), ('t', 'b', '{"id": 7, "other": true}')"#,
    )
    .await;
    let node = project.start().await;
    let parked = project.wait_for_state("parked", 2).await;
    assert_has(&parked[0]["error"], "`saga_id`");
    assert_has(&parked[1]["error"], "another input");
    assert_eq!(node.ended("7").await["state"], "completed");
}
