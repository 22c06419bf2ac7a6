//! Work that does not move is reported, whatever the cause.

use crate::{
    sagas::{at, order, shop},
    support::*,
};

on_every_database!(
    a_route_whose_commits_fail_is_named_with_its_error_until_it_moves,
    a_step_that_keeps_failing_is_logged_and_reported,
    a_lost_table_and_an_invalid_configuration_are_reported,
);

const IMPATIENT: &str = "stalled_after = '2s'";

async fn wait_for_problem(project: &Project, text: &str) {
    eventually(&format!("status says `{text}`"), async || {
        project.estorno("status").await.stdout.contains(text)
    })
    .await;
    project.estorno("status").await.fails(1, text);
}

async fn wait_for_health(project: &Project) {
    eventually("status is clean", async || project.estorno("status").await.status == 0).await;
}

/// Makes every such statement on the table fail, until the trigger `refuse` is dropped. Returns the SQL for that.
async fn refuse(app: &Session, change: &str, table: &str) -> String {
    let (create, drop) = match app {
        Session::Postgres(_) => (
            "CREATE FUNCTION refuse() RETURNS trigger LANGUAGE plpgsql AS $$ BEGIN RAISE 'unforeseen'; END $$;
             CREATE TRIGGER refuse BEFORE {} FOR EACH ROW EXECUTE FUNCTION refuse()",
            "DROP FUNCTION refuse CASCADE",
        ),
        // A trigger needs rights that a hosted server withholds, so this refuses only a cursor's move.
        Session::MySql(_) => (
            "ALTER TABLE estorno.routes ADD CONSTRAINT unforeseen CHECK (last_position = 0)",
            "ALTER TABLE estorno.routes DROP CONSTRAINT unforeseen",
        ),
        Session::Sqlite(_) => {
            ("CREATE TRIGGER refuse BEFORE {} BEGIN SELECT RAISE(ABORT, 'unforeseen'); END", "DROP TRIGGER refuse")
        }
    };
    app.run(&create.replace("{}", &format!("{change} ON estorno.{table}"))).await;
    drop.to_owned()
}

async fn a_route_whose_commits_fail_is_named_with_its_error_until_it_moves(database: Database) {
    let endpoint = Endpoint::accepting();
    let config = format!("{IMPATIENT}\n[[route]]\nname = 'main'\nto = '{}'", endpoint.url);
    let (project, app) = Project::new(database, &config).await;
    let node = project.start().await;
    let mend = refuse(&app, "UPDATE OF last_seq", "routes").await;
    app.emit("e", "k").await;
    wait_for_problem(&project, "The route `main` has been stalled for").await;
    wait_for_problem(&project, "unforeseen").await;
    project.estorno("doctor").await.fails(1, "unforeseen");
    let text = async |path| String::from_utf8(node.get(path).await.body.into()).unwrap();
    assert_has(text("/metrics").await, "estorno_stalled_seconds{work=\"route:main\"}");
    assert_has(text("/metrics").await, "unforeseen");
    assert_has(text("/").await, "unforeseen");
    app.run(&mend).await;
    wait_for_health(&project).await;
    assert!(!text("/metrics").await.contains("estorno_stall"));
}

#[tokio::test(flavor = "multi_thread")]
async fn a_frozen_node_that_still_counts_as_running_is_reported_from_the_tables() {
    let endpoint = Endpoint::accepting();
    let (project, app) = shop(Database::new(Kind::Sqlite).await, &endpoint, &order("")).await;
    project.configure(&format!("{IMPATIENT}\n[[route]]\nname = 'main'\nto = '{}'", endpoint.url));
    let node = project.start().await;
    app.run("BEGIN;").await;
    node.freeze().await;
    app.emit("e", "k").await;
    app.start_sagas("", 1, "{}").await;
    app.run("COMMIT").await;
    wait_for_problem(&project, "The route `main` has been stalled for").await;
    wait_for_problem(&project, "A saga `order` has been stalled for").await;
    node.signal("CONT").await;
    wait_for_health(&project).await;
}

#[tokio::test(flavor = "multi_thread")]
async fn one_attempt_that_hangs_and_a_retention_that_fails_are_reported_while_the_route_moves() {
    let endpoint = Endpoint::new(|call| if call.id() == "hangs" { Reply::Never } else { Reply::OK });
    let route = format!("[[route]]\nname = 'main'\nto = '{}'\ntimeout = '1h'", endpoint.url);
    let config = format!("{IMPATIENT}\noutbox.retention = '0s'\n{route}");
    let (project, app) = Project::new(Database::new(Kind::Postgres).await, &config).await;
    refuse(&app, "DELETE", "outbox").await;
    app.emit("first", "a").await;
    app.emit("hangs", "b").await;
    let _node = project.start().await;
    wait_for_problem(&project, "has yet to answer for event hangs").await;
    wait_for_problem(&project, "The work on `retention` has been stalled for").await;
}

async fn a_step_that_keeps_failing_is_logged_and_reported(database: Database) {
    let endpoint = Endpoint::new(at("/charge", Reply::Status(404)));
    let saga = order("retry = { attempts = 100000, backoff = '100ms', max_backoff = '100ms' }");
    let (project, _) = shop(database, &endpoint, &saga).await;
    project.configure(IMPATIENT);
    let mut node = project.start().await;
    node.put("order/42", "{}").await;
    node.wait_for_log("saga order 42 will retry `charge`: HTTP 404").await;
    wait_for_problem(&project, "for the id 42, the step `charge` keeps failing: HTTP 404").await;
    endpoint.answer(|_| Reply::OK);
    wait_for_health(&project).await;
}

async fn a_lost_table_and_an_invalid_configuration_are_reported(database: Database) {
    let (project, app) = Project::routing_to(database, "stdout:", "").await;
    project.estorno("status").await.ok();
    project.configure("[[route]]\nname = 'main'\nto = 'ftp://shop'");
    project.estorno("status").await.fails(1, "No node can start");
    project.configure("[[route]]\nname = 'main'\nto = '${SET_ELSEWHERE}'");
    assert_has(project.estorno("status").await.ok(), "the configuration was not checked in full");

    project.configure("");
    app.run("DROP TABLE estorno.steps").await;
    for command in ["status", "doctor"] {
        assert_has(
            project.estorno(command).await.fails(1, "The database has lost the table").stdout,
            "steps`",
        );
    }
}
