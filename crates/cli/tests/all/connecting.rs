//! Connection strings, certificates and encodings as other tools hand them out. psql is the judge of what should connect.

use crate::{
    sagas::{order, shop},
    support::*,
};

/// As in "Creating Certificates" of Postgres's manual: no alternative names, and version 1 below the root.
const RECIPES: &str = r#"set -e
    request() { openssl req -new -nodes -out $1.csr -keyout $1.key -subj "/CN=$2"; }
    sign() { openssl x509 -req -in $1.csr -days 2 -CA $2.crt -CAkey $2.key -CAcreateserial -out $1.crt $3; }
    echo basicConstraints=critical,CA:TRUE > ca.ext
    for name in own root stranger; do openssl req -new -x509 -days 2 -nodes -out $name.crt -keyout $name.key -subj /CN=localhost; done
    request root root && openssl x509 -req -in root.csr -days 2 -extfile ca.ext -signkey root.key -out root.crt
    request middle middle && sign middle root '-extfile ca.ext'
    request server localhost && sign server middle && cp server.crt leaf.crt && cat middle.crt >> server.crt
    request client certified && sign client root
    request forged localhost && cp server.key leaf.key && sign forged leaf && cat server.crt >> forged.crt
    chmod 600 *.key"#;

fn use_certificate(cluster: &Cluster, name: &str) {
    let [certificate, key, root] =
        [&format!("{name}.crt"), &format!("{name}.key"), "root.crt"].map(|file| cluster.file(file));
    cluster.restart_with(&format!(
        "ssl = on\nssl_cert_file = '{certificate}'\nssl_key_file = '{key}'\nssl_ca_file = '{root}'"
    ));
}

#[tokio::test(flavor = "multi_thread")]
async fn a_string_connects_exactly_where_psql_does_and_the_wal_too() {
    let (mut project, admin) =
        Project::routing_to(Database::with_wal(Version::Usual).await, "stdout:", "").await;
    let (port, name) = (project.database.cluster().port(), project.database.name());
    let files = project.database.cluster().file("");
    for role in ["app", "certified", "plain"] {
        admin.run(&format!("CREATE ROLE {role} LOGIN SUPERUSER PASSWORD '{PASSWORD}'")).await;
    }
    let access = "hostssl all certified all cert\nhostssl all app all scram-sha-256\nhostnossl all plain all scram-sha-256";
    assert!(project.database.cluster().run(&format!("{RECIPES}\necho '{access}' > data/pg_hba.conf")));
    project.write(".pgpass", format!("# hosts\r\nother:*:*:*:no\r\nlocalhost:{port}:*:app:{PASSWORD}\r\n"));
    project
        .write(".pg_service.conf", format!("[shop]\nhost=localhost\nport={port}\nuser=app\ndbname={name}\n"));
    project.shell(&format!("chmod 600 .pgpass; cp {files}/client.key .")).await.ok();
    let url = |user: &str, host: &str, query: &str| format!("postgres://{user}@{host}:{port}/{name}?{query}");
    let app = |host, query: &str| url(&format!("app:{PASSWORD}"), host, query);
    let verify = |mode, root| format!("sslmode={mode}&sslrootcert={files}/{root}.crt");
    let cases = [
        ("own", app("127.0.0.1", ""), "", true),
        ("own", app("localhost", &verify("verify-full", "own")), "", true),
        ("own", app("localhost", &verify("verify-ca", "stranger")), "", false),
        ("forged", app("localhost", &verify("verify-ca", "root")), "", false),
        ("server", app("localhost", &(verify("verify-full", "root") + "&channel_binding=require")), "", true),
        (
            "server",
            app("127.0.0.1", &(verify("verify-ca", "root") + "&ssl_max_protocol_version=TLSv1.2")),
            "",
            true,
        ),
        ("server", app("127.0.0.1", &verify("verify-full", "root")), "", false),
        ("server", app("localhost", &verify("require", "stranger")), "", false),
        ("server", app("localhost", ""), "PGSSLMODE=verify-full", false),
        ("server", app("localhost", "sslmode=allow"), "", true),
        ("server", app("localhost", "sslmode=disable"), "", false),
        ("server", url(&format!("plain:{PASSWORD}"), "localhost", ""), "", true),
        ("server", url(&format!("plain:{PASSWORD}"), "localhost", ""), "PGCHANNELBINDING=require", false),
        (
            "server",
            url("certified", "localhost", &format!("sslcert={files}/client.crt&sslkey=client.key")),
            "",
            true,
        ),
        ("server", url("certified", "localhost", ""), "", false),
        (
            "server",
            format!("postgres:///{name}"),
            &format!("PGHOST=localhost PGPORT={port} PGUSER=app"),
            true,
        ),
        ("server", "service=shop".to_owned(), "", true),
    ];
    let mut served = "";
    for (certificate, url, variables, connects) in &cases {
        if std::mem::replace(&mut served, certificate) != *certificate {
            use_certificate(project.database.cluster(), certificate);
        }
        project.database.url.clone_from(url);
        project.configure("");
        let prepare = format!("export HOME=$PWD {variables}\n");
        let by_psql = project.shell(&format!("{prepare}psql -w '{url}' -c ''")).await;
        let by_estorno = project.shell(&format!("{prepare}estorno migrate")).await;
        assert_eq!(
            [by_psql.status == 0, by_estorno.status == 0],
            [*connects; 2],
            "{url} {by_psql:?} {by_estorno:?}"
        );
        assert_no_password(&by_estorno.stderr);
        if *connects {
            let mut node = project.launch_after(&prepare).await;
            node.wait_for_log("INFO reading the WAL").await;
            node.stop().await;
        }
    }
    let of_prisma =
        format!("schema=public&pgbouncer=true&connection_limit=1&sslaccept=strict&sslcert={files}/root.crt");
    for (url, refusal) in [
        (app("localhost", &of_prisma), None),
        (app("localhost", "ssl=true").replace("postgres:", "postgresql+psycopg:"), None),
        (app("127.0.0.1", &of_prisma), Some("certificate")),
        (app("localhost", "sslmode=disable&ssl=true"), None),
        (app("localhost", "sslmod=require"), Some("did you mean `sslmode`")),
        (app("localhost", "gssencmode=require"), Some("cannot keep what `gssencmode` asks for")),
    ] {
        project.database.url = url;
        project.configure("");
        let output = project.estorno("routes list").await;
        assert_eq!(output.status == 0, refusal.is_none(), "{output:?}");
        assert_has(output.stderr, refusal.unwrap_or_default());
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn a_sqlite_urls_parameters_are_not_part_of_its_file_name() {
    let project = Project::empty(Database::new(Kind::Sqlite).await);
    for (url, file) in
        [("sqlite://a.db?mode=rwc", "a.db"), ("file:./b.db", "b.db"), ("sqlite+aiosqlite:///c.db", "c.db")]
    {
        project
            .shell(&format!("rm -f estorno.toml; estorno init --database '{url}'; test -f {file}"))
            .await
            .ok();
    }
}

async fn encoded(encoding: &str) -> Database {
    let mut database = Database::with_wal(Version::Usual).await;
    let create = format!("CREATE DATABASE narrow ENCODING '{encoding}' TEMPLATE template0");
    database.session().await.run(&create).await;
    database.url = database.url.replace(&database.name(), "narrow");
    database
}

#[tokio::test(flavor = "multi_thread")]
async fn a_character_that_latin1_lacks_repeats_nothing_and_comes_back() {
    let participant = Endpoint::new(|_| Reply::Body(200, r#"{"price": "é 5 € {estorno:41}"}"#.into()));
    let consumer =
        Endpoint::new(
            |call| if call.id() == "bad" { Reply::Body(422, "no — never".into()) } else { Reply::OK },
        );
    let (project, app) = shop(encoded("LATIN1").await, &participant, &order("")).await;
    project.configure(&format!("[[route]]\nname = 'main'\nto = '{}'\nretry.attempts = 1", consumer.url));
    let node = project.start().await;
    node.put("order/%E2%82%AC", r#"{"name": "李"}"#).await;
    let saga = node.ended("%E2%82%AC").await;
    assert_eq!([&saga["state"], &saga["id"], &saga["input"]["name"]], ["completed", "€", "李"]);
    assert_has(&saga, "é 5 € {estorno:41}");
    assert_eq!(participant.calls().len(), saga["steps"].as_array().unwrap().len());
    app.emit("bad", "a").await;
    assert_has(&project.wait_for_state("parked", 1).await[0]["error"], "no — never");
}

#[tokio::test(flavor = "multi_thread")]
async fn a_byte_that_is_not_utf8_stops_no_route_in_a_database_of_bare_bytes() {
    let consumer = Endpoint::accepting();
    let source = "[[source]]\ntable = 't'\nstart = 'now'\ntopic = 'a'\ncolumns.payload = 'body'";
    let (project, app) = Project::routing_to(encoded("SQL_ASCII").await, &consumer.url, source).await;
    app.run("CREATE TABLE t (body text)").await;
    let _node = project.start().await;
    app.run(
        r"INSERT INTO estorno.outbox (topic, payload) VALUES ('a', E'\xe9'); INSERT INTO t VALUES (E'\xe9')",
    )
    .await;
    assert!(consumer.wait_for_calls(2).await.iter().all(|call| call.body[..] == *b"\xe9"));
}

#[tokio::test(flavor = "multi_thread")]
async fn calls_take_the_proxy_that_the_variables_name() {
    let (proxy, direct) = (Endpoint::new(|_| Reply::Status(403)), Endpoint::accepting());
    let routes = [("a", "https://secure.invalid/x"), ("b", "http://plain.invalid/x"), ("c", &direct.url)];
    let routes = routes.map(|(name, to)| format!("[[route]]\nname = '{name}'\nto = '{to}'\n"));
    let (mut project, app) = Project::new(Database::new(Kind::Sqlite).await, &routes.concat()).await;
    project.environment =
        ["HTTPS_PROXY", "HTTP_PROXY"].map(|name| (name, proxy.url.replace("//", "//me:pw@"))).into();
    let _node = project.start().await;
    app.emit("e", "k").await;
    direct.wait_for_event("e").await;
    let has = |calls: &[Call], host: &str| {
        calls
            .iter()
            .any(|call| call.header("host") == host && call.header("proxy-authorization") == "Basic bWU6cHc=")
    };
    proxy.wait(|calls| has(calls, "secure.invalid:443") && has(calls, "plain.invalid")).await;
    let report = project.estorno("doctor").await.stdout;
    assert_has(&report, "plain.invalid:80 takes connections");
    assert_has(&report, "secure.invalid:443: through the proxy");
}
