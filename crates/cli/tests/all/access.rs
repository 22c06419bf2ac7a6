//! Who may call a node, what a caller can make it do, and what it lets out.

use base64::{Engine, prelude::BASE64_STANDARD};
use serde_json::json;

use crate::{
    sagas::{order, shop},
    support::*,
};

on_every_database!(no_secret_reaches_a_log_an_error_the_api_or_the_database);

#[tokio::test(flavor = "multi_thread")]
async fn the_token_guards_all_but_the_probes_and_the_read_token_changes_nothing() {
    let endpoint = Endpoint::accepting();
    let (project, _) = shop(Database::new(Kind::Sqlite).await, &endpoint, &order("")).await;
    for (config, cause) in [
        ("read_token = 'a'", "needs a `token`"),
        ("token = 'a'\nread_token = 'a'", "must differ"),
        ("token = \"a\\n\"", "no line break"),
    ] {
        project.configure(config);
        project.estorno("check").await.fails(2, cause);
    }
    project.write("open.toml", "database = 'sqlite://shop.db'\nlisten = '0.0.0.0:0'");
    project.estorno("run -c open.toml").await.fails(2, "beyond loopback needs a `token`");

    project.configure("token = 'writer'\nread_token = 'reader'");
    let node = project.start().await;
    let send = async |method, path, token: &str| {
        request(method, &format!("{}/v1/{path}", node.url), &[("authorization", token)], "").await
    };
    for wrong in ["", "Bearer ", "Bearer write", "Bearer writers", "Basic writer"] {
        send("GET", "sagas/order/1", wrong).await.assert_problem(401, "Bearer");
    }
    let changes =
        ["sagas/order/1/abort", "sagas/order/1/signals/go", "saga-repairs/retry", "replies", "replies/a"];
    for (method, path) in changes.map(|path| ("POST", path)).into_iter().chain([("PUT", "sagas/order/1")]) {
        send(method, path, "").await.assert_problem(401, "Bearer");
        send(method, path, "Bearer reader").await.assert_problem(403, "can only GET");
    }
    send("GET", "sagas/order/1", "Bearer reader").await.assert_problem(404, "no saga");
    assert_eq!(send("PUT", "sagas/order/1?wait=60s", "Bearer writer").await.status, 200);
    assert_eq!(send("GET", "sagas/order/1", "Bearer reader").await.json()["state"], "completed");
    assert_eq!([node.get("/healthz").await.status, node.get("/readyz").await.status], [200, 200]);
}

#[tokio::test(flavor = "multi_thread")]
async fn without_a_token_another_sites_page_is_refused() {
    let (project, _) = Project::new(Database::new(Kind::Sqlite).await, "").await;
    let node = project.start().await;
    let put = async |header| request("PUT", &format!("{}/v1/sagas/a/1", node.url), &[header], "").await;
    for origin in ["https://other.example", "null", "http://127.0.0.1:1"] {
        put(("origin", origin)).await.assert_problem(403, "loopback");
    }
    for host in ["rebound.example", "localhost.example", "127.0.0.1.example"] {
        put(("host", host)).await.assert_problem(403, "loopback");
    }
    put(("origin", &node.url)).await.assert_problem(404, "no saga is named");
}

#[tokio::test(flavor = "multi_thread")]
async fn input_stays_text_in_a_calls_path_query_header_and_body() {
    let (endpoint, other) = (Endpoint::accepting(), Endpoint::accepting());
    let saga = r#"[[step]]
        name = "a"
        read_only = true
        [step.action]
        url = "${SHOP}/items/{{ input.text }}/hold?note={{ input.text }}"
        headers = { Note = "{{ input.text }}" }
        body = "{'note': input.text, 'key': '${KEY}'}""#;
    let (mut project, _) = shop(Database::new(Kind::Sqlite).await, &endpoint, saga).await;
    project.environment.push(("KEY", "the-secret".into()));
    let node = project.start().await;
    let start = async |id, text: &str| {
        node.put(&format!("order/{id}?wait=60s"), json!({"text": text}).to_string()).await.json()
    };

    let elsewhere = other.url.replace("http://", "@");
    let texts =
        [&*other.url, &elsewhere, "../admin", r"..\admin", "%2e%2e", "a?b=c&d#e", "${KEY}", "{{ input }}"];
    for (id, text) in texts.into_iter().enumerate() {
        assert_eq!(start(id, text).await["state"], "completed");
        let call = endpoint.calls().remove(id);
        let url = url::Url::parse(&format!("http://shop{}", call.path)).unwrap();
        let decode = |segment| percent_encoding::percent_decode_str(segment).decode_utf8_lossy();
        assert_eq!(Vec::from_iter(url.path_segments().unwrap().map(decode)), ["items", text, "hold"]);
        assert_eq!(Vec::from_iter(url.query_pairs()), [("note".into(), text.into())]);
        assert_eq!(call.header("note"), text);
        assert_eq!(
            serde_json::from_slice::<serde_json::Value>(&call.body).unwrap(),
            json!({"note": text, "key": "the-secret"})
        );
    }
    for (id, (text, cause)) in
        (100..).zip([("..", "path segment"), ("", "path segment"), ("a\r\nAdmin: yes", "control")])
    {
        assert_has(&start(id, text).await["cause"], cause);
    }
    assert_eq!((endpoint.calls().len(), other.calls().len()), (texts.len(), 0));
}

async fn no_secret_reaches_a_log_an_error_the_api_or_the_database(database: Database) {
    const MARK: &str = "c4nary";
    let echo = Endpoint::new(|call| {
        let said = json!([
            call.path,
            call.header("authorization"),
            call.header("x-key"),
            "harmless",
            String::from_utf8_lossy(&call.body)
        ]);
        Reply::Body(if call.path.starts_with("/done") { 200 } else { 400 }, said.to_string())
    });
    let (mut project, app) = Project::new(database, "").await;
    let with_password = |url: &str| url.replace("://", &format!("://me:{MARK}-password@"));
    project
        .environment
        .extend(["TOKEN", "READ", "KEY", "SIGNING"].map(|name| (name, format!("{MARK}-{name}"))));
    project.environment.extend([
        ("ECHO", with_password(&echo.url)),
        ("HOOK", format!("{}/hook/{MARK}-path?key={MARK}-query", with_password(&echo.url))),
        ("DOWN", with_password(&Endpoint::down().url)),
        ("ESTORNO_LOG", "estorno=trace".into()),
    ]);
    if project.database.kind == Kind::Postgres {
        project.environment.push(("DATABASE", format!("{}?password={MARK}", project.database.url)));
        project.database.url = "${DATABASE}".into();
    }
    project.configure(&format!(
        "token = '${{TOKEN}}'\nread_token = '${{READ}}'
         [[route]]\nname = 'echo'\nto = '${{HOOK}}'\nsecret = '${{SIGNING}}'\nheaders.X-Key = '${{KEY}}'\nretry.attempts = 1
         [[route]]\nname = 'down'\nto = '${{DOWN}}'
         [[proxy]]\nlisten = '127.0.0.1:0'\nupstream = '{}'",
        Endpoint::down().url
    ));
    let step = |name| {
        format!(
            "[[step]]\nname = '{name}'\nread_only = true\nsecret = '${{SIGNING}}'\n[step.action]
             url = '${{ECHO}}/{name}?key=${{KEY}}'\nheaders.X-Key = '${{KEY}}'\nbody = \"{{'key': '${{KEY}}'}}\"\n"
        )
    };
    project.write("sagas/order.toml", step("done") + &step("refused"));
    let node = project.start().await;
    app.emit("e1", "k").await;
    project.wait_for_state("parked", 1).await;

    let (token, mut said) = (format!("Bearer {MARK}-TOKEN"), Vec::new());
    let proxied = format!("http://{}/pay?key={MARK}", crate::proxy::address(&node));
    let saga = format!("{}/v1/sagas/order/1", node.url);
    let calls = [
        ("PUT", format!("{saga}?wait=60s")),
        ("GET", format!("{saga}/history")),
        ("GET", format!("{saga}/graph")),
        ("POST", proxied),
    ];
    for (method, url) in calls {
        let answer = request(method, &url, &[("authorization", &token), ("idempotency-key", "k")], "").await;
        said.push(String::from_utf8(answer.body.into()).unwrap());
    }
    assert_has(&said[0], r#""output":[null,null,null,"harmless",null]"#);
    for command in [
        "check",
        "status",
        "routes list",
        "events list",
        "events show e1",
        "sagas show order 1",
        "idempotency show",
    ] {
        said.push(format!("{:?}", project.estorno(command).await));
    }
    let dump = &match project.database.kind {
        Kind::Postgres => r#"pg_dump "$DATABASE""#.to_owned(),
        Kind::MySql | Kind::MariaDb => {
            format!("mysqldump {} --no-tablespaces", project.database.mysql_arguments())
        }
        Kind::Sqlite => "sqlite3 shop.db .dump".to_owned(),
    };
    said.extend([project.shell(dump).await.ok(), node.log()]);
    assert!(echo.calls().iter().all(|call| call.header("x-key").contains(MARK)));
    for text in said {
        assert!(
            !text.contains(MARK) && !text.contains(&BASE64_STANDARD.encode(format!("me:{MARK}"))),
            "{text}"
        );
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn an_output_keeps_a_plain_variable_and_never_passes_on_a_changed_value() {
    let endpoint = Endpoint::new(|call| match (&*call.path, call.header("saga-id")) {
        ("/charge", quoted) => {
            Reply::Body(200, json!({"id": format!("{}-1", call.header(quoted))}).to_string())
        }
        (path, _) => Reply::Status(if path == "/ship" { 422 } else { 200 }),
    });
    let saga = "[[step]]\nname = 'charge'\ncompensate = '${SHOP}/refund/{{ steps.charge.id }}'
        action = { url = '${SHOP}/charge', headers = { Merchant = '${WHO}', Authorization = '${PROOF}' } }
        [[step]]\nname = 'ship'\npivot = true\naction = '${SHOP}/ship'";
    let (mut project, _) = shop(Database::new(Kind::Sqlite).await, &endpoint, saga).await;
    project.environment.extend([("WHO", "acme-shop".into()), ("PROOF", "sk_live_123".into())]);
    let node = project.start().await;
    assert_eq!(node.put("order/merchant?wait=60s", "").await.json()["state"], "compensated");
    node.put("order/authorization", "").await;
    assert_eq!(node.wait_for("authorization", "/stuck", true).await["steps"][0]["output"], json!({}));
    assert_eq!(endpoint.paths(), ["/charge", "/ship", "/refund/acme-shop-1", "/charge", "/ship"]);
}
