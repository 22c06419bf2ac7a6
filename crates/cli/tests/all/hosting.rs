//! Postgres as teams run it: behind a pooler, with a standby, and moved to another cluster.

use std::collections::BTreeSet;

use futures_util::future::join_all;
use tokio::net::TcpStream;

use crate::{
    docs::{blocks, repository},
    nodes::wait_for_shares,
    sagas::{order, shop},
    sources::{BARE, BARE_TABLE, apply_printed_ddl, bare_row, numbers},
    support::*,
};

on_each!([behind: (Cluster::new(), 0), ahead: (Cluster::new(), 20_000)] a_dump_restored_into_another_cluster_loses_no_event);

fn route(name: &str, endpoint: &Endpoint) -> String {
    format!("[[route]]\nname = '{name}'\nto = '{}'\nretry.attempts = 1\n", endpoint.url)
}

fn distinct(endpoint: &Endpoint) -> BTreeSet<String> {
    endpoint.ids().into_iter().collect()
}

async fn use_up_transaction_ids(app: &Session, count: usize) {
    app.run("SET synchronous_commit = off").await;
    app.run(&format!(
        "DO $$ BEGIN FOR n IN 1..{count} LOOP PERFORM pg_current_xact_id(); COMMIT; END LOOP; END $$"
    ))
    .await;
    app.run("RESET synchronous_commit").await;
}

#[tokio::test(flavor = "multi_thread")]
async fn nodes_with_the_least_privileges_work_through_pgbouncer_over_tls() {
    let (consumer, participant) = (Endpoint::accepting(), Endpoint::accepting());
    let (mut project, admin) = shop(Database::with_wal(Version::Usual).await, &participant, &order("")).await;
    let page = std::fs::read_to_string(repository().join("docs/operations.md")).unwrap();
    let grants = blocks(&page).find(|(_, text)| text.starts_with("-- with the role estorno_node")).unwrap().1;
    admin.run(&format!("CREATE ROLE estorno_node LOGIN PASSWORD '{PASSWORD}'; {grants}")).await;
    admin.run("CREATE ROLE reader LOGIN REPLICATION").await;
    project.estorno("migrate").await.ok();

    let (cluster, port) = (project.database.cluster(), reserve_port());
    let address = port.local_addr().unwrap();
    let settings = format!(
        "[databases]\n* = host=127.0.0.1 port={}\n[pgbouncer]\nlisten_addr = 127.0.0.1\nlisten_port = {}\nunix_socket_dir =
pool_mode = transaction\ndefault_pool_size = 3\nserver_round_robin = 1\nauth_type = scram-sha-256\nauth_file = users
client_tls_sslmode = require\nclient_tls_cert_file = server.pem\nclient_tls_key_file = server.key",
        cluster.port(),
        address.port()
    );
    assert!(cluster.run(&format!(
        r#"{CERTIFICATES} && echo '{settings}' > pool.ini && echo '"estorno_node" "{PASSWORD}"' > users"#
    )));
    let _pooler = cluster.serve("pgbouncer pool.ini");
    eventually("the pooler listens", async || TcpStream::connect(address).await.is_ok()).await;
    let (direct, name) = (project.database.url.replace("postgres@", "reader@"), project.database.name());
    let pooled = |host| {
        let tls = format!("sslmode=verify-full&sslrootcert={}", cluster.file("ca.pem"));
        format!("postgres://estorno_node:{PASSWORD}@{host}:{}/{name}?{tls}", address.port())
    };
    let config = format!(
        "outbox.wal_database = '{direct}'\n{}[[proxy]]\nlisten = '127.0.0.1:0'\nupstream = '{}'",
        route("main", &consumer),
        participant.url
    );
    let (misnamed, pooled) = (pooled("127.0.0.1"), pooled("localhost"));
    project.database.url = misnamed;
    project.configure(&config);
    assert_no_password(&project.estorno("status").await.fails(1, "certificate").stderr);
    project.database.url = pooled;
    project.configure(&config);

    let nodes = [project.start().await, project.launch().await];
    wait_for_shares(&admin, "sagas:", &["8", "8"]).await;
    admin.emit_many("e", 300, 7).await;
    let sagas =
        join_all((0..40).map(async |id| nodes[id % 2].put(&format!("order/{id}?wait=60s"), "{}").await))
            .await;
    assert!(sagas.iter().all(|answer| answer.json()["state"] == "completed"));
    let pay = async |node| {
        request(
            "POST",
            &format!("http://{}/pay", crate::proxy::address(node)),
            &[("idempotency-key", "k")],
            "",
        )
        .await
    };
    assert_eq!([pay(&nodes[0]).await.is_replay(), pay(&nodes[1]).await.is_replay()], [false, true]);
    project.wait_until_drained().await;
    assert_eq!(distinct(&consumer).len(), 300);
    for command in
        ["events replay e1", "routes pause main", "routes resume main", "purge", "migrate", "status"]
    {
        project.estorno(command).await.ok();
    }
    nodes.iter().for_each(|node| assert_no_password(&node.log()));
}

#[tokio::test(flavor = "multi_thread")]
async fn promoting_a_synchronous_standby_loses_no_event_and_no_saga() {
    let (primary, consumer, participant) = (Cluster::new(), Endpoint::accepting(), Endpoint::accepting());
    let (mut project, _) = shop(primary.database().await, &participant, &order("")).await;
    let standby = primary.standby();
    primary.restart_with("synchronous_standby_names = '*'");
    let (name, app) = (project.database.name(), project.database.session().await);
    let hosts = format!("127.0.0.1:{},127.0.0.1:{}", primary.port(), standby.port());
    project.database.url = format!("postgres://postgres@{hosts}/{name}?target_session_attrs=read-write");
    project.configure(&route("main", &consumer));
    let nodes = [project.start().await, project.start().await];
    let work = async |app: &Session, round: usize| {
        app.emit_many(&format!("{round}-"), 1000, 7).await;
        for id in round * 40..(round + 1) * 40 {
            let put = async || nodes[id % 2].put(&format!("order/{id}"), "{}").await.status != 503;
            eventually("the saga is accepted", put).await;
        }
    };
    work(&app, 0).await;
    work(&app, 1).await;
    primary.crash();
    assert!(standby.run("pg_ctl -D data -w promote"));

    work(&project.database.session().await, 2).await;
    for id in 0..120 {
        assert_eq!(nodes[0].ended(&id.to_string()).await["state"], "completed");
    }
    project.wait_until_drained().await;
    assert_eq!(distinct(&consumer).len(), 3000);
    assert!(nodes.iter().all(|node| !node.log().contains("is a copy")));
}

async fn a_dump_restored_into_another_cluster_loses_no_event(
    (new, ids_used_by_the_target): (Cluster, usize),
) {
    let (old, down) = (Cluster::new(), Endpoint::down());
    let up = Endpoint::new(|call| Reply::Status(if call.id() == "parked" { 400 } else { 200 }));
    let (mut project, app) =
        shop(old.database().await, &up, &format!("[[step]]\nname = 'go'\nsignal = 'go'\n{}", order("")))
            .await;
    let config = route("up", &up) + &route("down", &down);
    project.configure(&config);
    use_up_transaction_ids(&app, 5000).await;
    let (node, late) = (project.start().await, project.database.session().await);
    node.put("order/1", "{}").await;
    app.emit_many("delivered", 20, 3).await;
    app.emit("parked", "k").await;
    late.run("BEGIN").await;
    late.emit("late", "other").await;
    app.emit("overtaking", "another").await;
    up.wait_for_event("overtaking").await;
    up.wait(|calls| calls.iter().filter(|call| call.id().starts_with("delivered")).count() == 20).await;
    project.wait_for_state("parked", 1).await;
    node.stop().await;
    late.run("COMMIT").await;
    app.emit("pending", "k").await;

    let source = std::mem::replace(&mut project.database.url, new.database().await.url);
    let app = project.database.session().await;
    use_up_transaction_ids(&app, ids_used_by_the_target).await;
    project
        .shell(&format!("pg_dump {source} | psql -q -v ON_ERROR_STOP=1 {}", project.database.url))
        .await
        .ok();
    project.configure(&config);
    app.emit("unnoticed", "k").await;
    for command in ["purge", "status"] {
        project.estorno(command).await.fails(1, "was copied from another");
    }

    if ids_used_by_the_target == 0 {
        assert_has(project.estorno("migrate").await.ok(), "This database is a copy");
    }

    let (mut down, earlier) = (down, up.calls().len());
    down.listen();
    up.answer(|_| Reply::OK);
    let nodes = join_all([project.start(), project.start()]).await;
    up.wait_for_event("late").await;
    app.run("VACUUM FULL FREEZE").await;
    project.estorno("events retry parked").await.ok();
    project.wait_until_drained().await;
    // The new cluster now reaches the ids that the old rows had.
    use_up_transaction_ids(&app, 6000).await;
    app.emit("last", "k").await;
    project.wait_until_drained().await;
    let of_the_key = |calls: &[Call]| {
        Vec::from_iter(calls.iter().filter(|call| call.key() == "k").map(Call::id)).join(" ")
    };
    assert_eq!(
        [of_the_key(&up.calls()[earlier..]), of_the_key(&down.calls())],
        ["parked pending unnoticed last"; 2]
    );
    assert!(up.ids()[earlier..].iter().all(|id| !id.starts_with("delivered")));
    assert_eq!((down.calls().len(), distinct(&down).len()), (26, 26));
    nodes[0].post("/v1/sagas/order/1/signals/go", "{}").await;
    assert_eq!(nodes[1].ended("1").await["state"], "completed");
}

#[tokio::test(flavor = "multi_thread")]
async fn a_running_node_follows_a_move_by_logical_replication_that_left_the_sequence_behind() {
    let (old, new, endpoint) = (Cluster::new(), Cluster::new(), Endpoint::accepting());
    let (mut project, app) = Project::new(old.database().await, "").await;
    let (source, name) = (project.database.url.clone(), project.database.name());
    let hosts = format!("127.0.0.1:{},127.0.0.1:{}", old.port(), new.port());
    project.database.url = format!("postgres://postgres@{hosts}/{name}");
    project.lease = "1h";
    project.configure(&route("main", &endpoint));
    use_up_transaction_ids(&app, 5000).await;
    app.run("CREATE PUBLICATION move FOR ALL TABLES; ALTER TABLE estorno.outbox ALTER seq RESTART 1000")
        .await;
    let _node = project.start().await;
    app.emit_many("before", 10, 3).await;
    project.wait_until_drained().await;

    let target = source.replace(&format!(":{}/", old.port()), &format!(":{}/", new.port()));
    Session::open(&target.replace(&name, "postgres")).await.run(&format!("CREATE DATABASE {name}")).await;
    project.shell(&format!("pg_dump -s --no-publications {source} | psql -q {target}")).await.ok();
    let moved = Session::open(&target).await;
    moved.run("ALTER TABLE estorno.outbox ALTER seq RESTART 1").await;
    moved.run(&format!("CREATE SUBSCRIPTION move CONNECTION '{source}' PUBLICATION move")).await;
    let copying = "SELECT count(*) FROM pg_subscription_rel WHERE srsubstate NOT IN ('r', 's')";
    eventually("the tables are copied", async || moved.number(copying).await == 0).await;
    moved.run("DROP SUBSCRIPTION move").await;
    moved.emit("after", "k").await;
    old.crash();
    endpoint.wait_for_event("after").await;
    assert_eq!(distinct(&endpoint).len(), 11);
}

#[tokio::test(flavor = "multi_thread")]
async fn in_a_copy_a_source_that_marks_its_rows_goes_on_and_one_that_does_not_stops_and_says_why() {
    let endpoint = Endpoint::accepting();
    let marked = "[[source]]\ntable = 'marked'\nstart = 'earliest'\ntopic = 'orders'\ndelete_when_sent = true
        columns = { id = 'id', payload = 'id' }\n";
    let config = |bare: &str| format!("{}{marked}{bare}", route("main", &endpoint));
    let (mut project, app) = Project::new(Database::new(Kind::Postgres).await, &config(BARE)).await;
    app.run(&format!("{BARE_TABLE}; CREATE TABLE marked (id text PRIMARY KEY); {}", bare_row(1, 1))).await;
    apply_printed_ddl(&project, &app).await;
    let node = project.start().await;
    endpoint.wait_for_calls(1).await;
    node.stop().await;
    let since = app.column("SELECT to_json(now()) #>> '{}'").await.remove(0);
    app.run(&format!("INSERT INTO marked VALUES ('unsent'); {}", bare_row(1, 2))).await;

    let source = std::mem::replace(&mut project.database.url, Database::new(Kind::Postgres).await.url);
    project.shell(&format!("pg_dump {source} | psql -q {}", project.database.url)).await.ok();
    project.configure(&config(BARE));
    let node = project.start().await;
    endpoint.wait_for_event("unsent").await;
    project.estorno("status").await.fails(1, "cannot tell which rows it has read");
    node.stop().await;
    project.configure(&config(""));
    project.estorno("sources forget outbox").await.ok();
    project.configure(&config(&BARE.replace("earliest", &since)));
    let _node = project.start().await;
    assert_eq!(numbers(&endpoint.wait_for_calls(3).await), [1, 2]);
}

#[tokio::test(flavor = "multi_thread")]
async fn rows_that_are_loaded_into_freshly_installed_tables_are_noticed_too() {
    let (old, endpoint) = (Cluster::new(), Endpoint::accepting());
    let (mut project, app) = Project::new(old.database().await, &route("main", &endpoint)).await;
    use_up_transaction_ids(&app, 5000).await;
    let node = project.start().await;
    app.emit("before", "k").await;
    endpoint.wait_for_event("before").await;
    node.stop().await;

    let new = Cluster::new();
    let source = std::mem::replace(&mut project.database.url, new.database().await.url);
    project.configure(&route("main", &endpoint));
    let load = format!(
        "pg_dump -a -t estorno.outbox* -t estorno.routes {source} | psql -q {}",
        project.database.url
    );
    project.shell(&format!("estorno migrate && {load}")).await.ok();
    project.database.session().await.emit("after", "k").await;
    let _node = project.start().await;
    endpoint.wait_for_event("after").await;
    assert_eq!(endpoint.ids(), ["before", "after"]);
}
