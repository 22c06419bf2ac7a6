//! A guard with a forgotten finish, or on a connection with autocommit.

use crate::{
    guards::{GUARDS, Guard, step_begin, step_finish, with_effects},
    support::*,
};

// MySQL cannot refuse a commit, so `mysql.rs` has its own test.
on_postgres_and_sqlite!(
    a_commit_without_the_finish_is_refused,
    a_begin_that_was_committed_unfinished_is_an_error_from_then_on
);

async fn a_commit_without_the_finish_is_refused(database: Database) {
    let app = with_effects(&database).await;
    let cause = if database.kind == Kind::Postgres { "_finish before COMMIT" } else { "FOREIGN KEY" };
    for guard in [Guard::Step, Guard::Key] {
        assert_has(guard.begin(&app, "autocommit").await.unwrap_err(), cause);
        app.run("BEGIN; INSERT INTO effects VALUES ('charge')").await;
        assert_eq!(guard.begin(&app, "1").await.unwrap(), "run");
        assert_has(app.try_rows("COMMIT").await.unwrap_err(), cause);
        app.run("ROLLBACK").await;
        assert_eq!(app.number("SELECT count(*) FROM effects WHERE id = 'charge'").await, 0);
        assert_eq!(guard.attempt(&app, "BEGIN;", "1").await.unwrap(), "run");
    }
    app.run("BEGIN;").await;
    assert_eq!(step_begin(&app, "1", "compensate").await.unwrap(), "run");
    assert_has(app.try_rows("COMMIT").await.unwrap_err(), cause);
}

/// As on SQLite with foreign keys off, or in what format 1 left.
async fn a_begin_that_was_committed_unfinished_is_an_error_from_then_on(database: Database) {
    let (app, unchecked) = (with_effects(&database).await, database.session().await);
    let is_postgres = database.kind == Kind::Postgres;
    unchecked
        .run(if is_postgres { "SET session_replication_role = replica" } else { "PRAGMA foreign_keys = OFF" })
        .await;
    unchecked.run("INSERT INTO estorno.steps (step_id) VALUES ('format 1')").await;
    for guard in [Guard::Step, Guard::Key] {
        assert_eq!(guard.begin(&unchecked, "1").await.unwrap(), "run");
        assert_has(guard.begin(&app, "1").await.unwrap_err(), "with autocommit off");
    }
    for id in ["1", "format 1"] {
        for phase in ["action", "compensate"] {
            assert_has(step_begin(&app, id, phase).await.unwrap_err(), "its effect is unknown");
        }
        step_finish(&app, id, "action", 200).await.unwrap();
        assert_eq!(step_begin(&unchecked, id, "compensate").await.unwrap(), "run");
        assert_has(step_begin(&app, id, "compensate").await.unwrap_err(), "its effect is unknown");
        step_finish(&app, id, "compensate", 200).await.unwrap();
        assert_has(step_begin(&app, id, "compensate").await.unwrap(), "replay");
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn the_inbox_refuses_autocommit_and_takes_every_kind_of_transaction() {
    let database = Database::new(Kind::Postgres).await;
    let app = with_effects(&database).await;
    let Session::Postgres(client) = &app else { unreachable!() };
    let insert = |id: &str| {
        format!("INSERT INTO estorno.inbox (consumer, message_id)\nVALUES ('c', {id}) on conflict do nothing")
    };
    assert_has(app.try_rows(&insert("'month-end commit'")).await.unwrap_err(), "turn autocommit off");
    let bound = client.execute(&insert("$1"), &[&"1"]).await.unwrap_err();
    assert_has(bound.as_db_error().unwrap().message(), "turn autocommit off");
    app.run(&format!("PREPARE claim (text) AS {}", insert("$1"))).await;
    assert_has(app.try_rows("EXECUTE claim('1')").await.unwrap_err(), "turn autocommit off");

    app.run(&format!("BEGIN; {}; COMMIT", insert("'one message'"))).await;
    app.run(&format!(
        "WITH first AS ({} RETURNING 1) INSERT INTO effects SELECT 'a' FROM first",
        insert("'one statement'")
    ))
    .await;
    for end in ["COMMIT", "/* app */ end", "commit transaction;"] {
        client.execute("BEGIN", &[]).await.unwrap();
        client.execute(&insert("$1"), &[&end]).await.unwrap();
        client.execute(end, &[]).await.unwrap();
    }
    assert_eq!(app.number("SELECT count(*) FROM estorno.inbox").await, 5);
    for guard in GUARDS {
        assert_eq!(
            guard.attempt(&app, "BEGIN; SET CONSTRAINTS ALL IMMEDIATE", "immediate").await.unwrap(),
            "run"
        );
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn a_participant_that_forgets_the_finish_leaves_no_charge_in_a_compensated_saga() {
    let database = Database::new(Kind::Postgres).await;
    let (bank, url) = (with_effects(&database).await, database.url.clone());
    let forgetful = async move |headers: http::HeaderMap| {
        let (session, header) = (Session::open(&url).await, |name| headers[name].to_str().unwrap());
        session.run("BEGIN").await;
        if step_begin(&session, header("saga-step-id"), header("saga-phase")).await.unwrap() == "run" {
            session.run("INSERT INTO effects VALUES ('charge')").await;
        }
        session
            .try_rows("COMMIT")
            .await
            .map(drop)
            .map_err(|error| (http::StatusCode::INTERNAL_SERVER_ERROR, error))
    };
    let (url, _server) = crate::layer::serve(axum::Router::new().fallback(forgetful)).await;
    let (project, _) = Project::new(database, "").await;
    let saga = format!(
        "[[step]]\nname = 'charge'\naction = '{url}'\ncompensate = '{url}'\nretry.attempts = 1
         [[step]]\nname = 'never'\nsignal = 'never'\ntimeout = '1ms'"
    );
    project.write("sagas/order.toml", saga);
    let saga = project.start().await.put("order/1?wait=60s", "{}").await.json();
    assert_eq!(
        (&saga["state"], bank.number("SELECT count(*) FROM effects").await),
        (&"compensated".into(), 0)
    );
    assert_has(&saga["cause"], "call step_finish before COMMIT");
}
