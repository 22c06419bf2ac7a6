//! Whose key it is, in the proxy and the layer alike. The protocol's own tests cover each kind of header.

use futures_util::future::join_all;

use crate::{layer::Service, proxy, support::*};

on_every_database!(the_proxy_keeps_each_answer_with_its_caller, the_layer_keeps_each_answer_with_its_caller);

const UUID: &str = "0b9d7f52-6d0e-4c0a-9a57-3f1b1e0c8d11";
/// What format 1 stored for `POST /a/201` with no body: with `Authorization: Bearer t1`, and with none.
const FORMAT_1_FINGERPRINT: &str = "QsiHdP3hY5uNYz3deC37HhUgF5LQavyERthhwEWWBRY";
const FORMAT_1_SCOPES: [&str; 2] =
    ["NsV9w55FSLwS6wx1JpNRoueBU3PS8wrCwetdj3MSi5U", "d9Av4hrJ49ZxlJkpyaPUDJv_qvh7WllzBBVxuOH4G8w"];

async fn the_proxy_keeps_each_answer_with_its_caller(database: Database) {
    let upstream = Endpoint::new(|_| Reply::Status(201));
    let (project, app) = proxy::proxied(database, &upstream.url, "").await;
    let node = project.start().await;
    let url = format!("http://{}/a/201", proxy::address(&node));
    tell_callers_apart(&url, &app, "proxy:1:", async || upstream.calls().len()).await;
}

async fn the_layer_keeps_each_answer_with_its_caller(database: Database) {
    let service = Service::new(database, 10).await;
    let url = format!("{}/a/201", service.url);
    tell_callers_apart(&url, &service.app, "", async || service.effects().await.len()).await;
}

async fn tell_callers_apart(url: &str, app: &Session, namespace: &str, effects: impl AsyncFn() -> usize) {
    let send = async |key: &str, headers: &[(&str, &str)], body: String| {
        let answer = request("POST", url, &[&[("idempotency-key", key)], headers].concat(), body).await;
        match answer.status {
            201 if answer.is_replay() => "replay",
            201 => "runs",
            409 if answer.json()["detail"].to_string().contains("scope_header") => "refused",
            422 => "different",
            _ => "other",
        }
    };
    let [token, refreshed] = ["Bearer t1", "Bearer t2"].map(|token| [("authorization", token)]);
    let [ana, bruno] = ["session=ana", "session=bruno"].map(|cookie| [("cookie", cookie)]);
    for (key, scope) in [("old", 0), ("old-and-long-key", 0), ("old-cookie", 1)] {
        app.run(&format!(
            r#"INSERT INTO estorno.idempotency (key, scope, fingerprint, status, headers)
               VALUES ('{key}', '{namespace}{}', '{FORMAT_1_FINGERPRINT}', 201, '[["set-cookie", "session=ana"]]')"#,
            FORMAT_1_SCOPES[scope]
        ))
        .await;
    }
    let requests: [(&str, &[_], &str); 18] = [
        ("1", &ana, "runs"),
        ("1", &bruno, "runs"),
        ("1", &[], "runs"),
        ("1", &[ana[0], ("x-request-id", "2")], "replay"),
        ("1", &[("x-api-key", "a")], "runs"),
        ("1", &[("x-api-key", "b")], "runs"),
        ("1", &[("x-acme", "carla")], "refused"),
        ("1", &token, "runs"),
        ("1", &refreshed, "runs"),
        (UUID, &token, "runs"),
        (UUID, &refreshed, "refused"),
        (UUID, &[], "refused"),
        (UUID, &token, "replay"),
        ("old", &token, "replay"),
        ("old-and-long-key", &token, "replay"),
        ("old-and-long-key", &refreshed, "refused"),
        ("old-cookie", &bruno, "refused"),
        ("old-cookie", &[], "refused"),
    ];
    // MySQL never had format 1.
    let is_possible =
        |(key, ..): &(&str, _, _)| !(key.starts_with("old") && matches!(app, Session::MySql(_)));
    for (key, headers, expected) in requests.into_iter().filter(is_possible) {
        assert_eq!(send(key, headers, String::new()).await, expected, "{key} with {headers:?}");
    }
    for (boundary, file, expected) in [("a1", "x", "runs"), ("b2", "x", "replay"), ("c3", "y", "different")] {
        let body = format!(
            "--{boundary}\r\nContent-Disposition: form-data; name=\"f\"\r\n\r\n{file}\r\n--{boundary}--\r\n"
        );
        let kind = format!("multipart/form-data; boundary={boundary}");
        assert_eq!(send("upload", &[("content-type", &kind)], body).await, expected);
    }
    let race = async |copy| {
        send("racing-with-new-tokens", &[("authorization", &format!("t{copy}"))], String::new()).await
    };
    assert_eq!(join_all((0..30).map(race)).await.into_iter().filter(|told| *told == "runs").count(), 1);
    assert_eq!(effects().await, 10);
}
