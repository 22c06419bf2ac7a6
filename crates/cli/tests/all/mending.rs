//! Seeing what a running saga will call, and moving it to a corrected file.

use crate::{sagas::*, support::*};

on_every_database!(
    a_wrong_compensation_is_shown_and_an_upgrade_mends_it,
    a_step_that_was_never_tried_is_passed_only_on_an_explicit_word,
);

const MISTYPED: &str = r#"
[[step]]
name = "charge"
action = "${SHOP}/charge"
retry = { attempts = 1, backoff = "1h" }

[step.compensate]
url = "${SHOP}/refnud/{{ input.id }}?api_key=in-the-url"
headers = { Authorization = "Bearer ${SHOP_KEY}", X-Token = "in-the-file" }
body = "{'cents': input.cents, 'password': 'in-the-body'}"

[[step]]
name = "ship"
pivot = true
action = "${SHOP}/ship"
"#;

async fn a_wrong_compensation_is_shown_and_an_upgrade_mends_it(database: Database) {
    let endpoint = Endpoint::new(|call| match &call.path[..5] {
        "/ship" => Reply::Status(422),
        "/refn" => Reply::Status(404),
        _ => Reply::OK,
    });
    let (mut project, _) = shop(database, &endpoint, MISTYPED).await;
    project.environment.push(("SHOP_KEY", "in-the-variable".into()));
    let mut node = project.start().await;
    for id in ["1", "2", "3"] {
        node.put(&format!("order/{id}"), format!(r#"{{"id": {id}, "cents": 19.90}}"#)).await;
        node.wait_for(id, "/stuck", true).await;
    }
    let page = String::from_utf8_lossy(&node.get("/saga?name=order&id=1").await.body).into_owned();
    let over_http = node.get("/v1/sagas/order/1/next").await.json().to_string();
    for shown in [project.estorno("sagas show order 1").await.ok(), page, over_http] {
        assert_has(&shown, "POST ${SHOP}/refnud/1?api_key=(hidden)");
        assert_has(&shown, "Bearer ${SHOP_KEY}");
        assert!(!shown.contains("in-the-"), "{shown}");
    }

    let corrected = MISTYPED.replace("refnud", "refund").replace("'cents'", "'amount'");
    let first = "[[step]]\nname = 'first'\nsleep = '1s'";
    for (file, cause) in [
        (format!("{first}{corrected}"), "`charge` has begun, and it has moved from position 1 to 2"),
        (corrected.replace("name = \"charge\"", "name = 'pay'"), "`charge` has begun, and it is gone"),
    ] {
        project.write("sagas/order.toml", file);
        project.estorno("sagas upgrade order").await.fails(1, cause);
        let shown = project.estorno("sagas show order 1").await.ok();
        assert!(shown.contains(cause) && !shown.contains("sagas upgrade"), "{shown}");
        assert_has(
            String::from_utf8_lossy(&node.get("/saga?name=order&id=1").await.body),
            "cannot be upgraded",
        );
    }
    project.write("sagas/order.toml", &corrected);
    assert_has(project.estorno("sagas show order 1").await.ok(), "estorno sagas upgrade order 1");
    assert_has(
        project.estorno("sagas upgrade order 1").await.ok(),
        "Next it calls the compensation of `charge`.",
    );
    assert_eq!(node.ended("1").await["state"], "compensated");
    let calls = Vec::from_iter(endpoint.calls().into_iter().filter(|call| call.header("saga-id") == "1"));
    assert_eq!(calls[3].path, "/refund/1?api_key=in-the-url");
    assert_eq!(calls[3].body, r#"{"amount":19.90,"password":"in-the-body"}"#);
    assert_eq!(calls[3].header("saga-step-id"), calls[0].header("saga-step-id"));

    node.stop().await;
    assert_has(project.estorno("sagas upgrade order 2").await.ok(), "pending");
    node = project.start().await;
    assert_eq!(node.post("/v1/sagas/order/3/upgrade", "").await.status, 200);
    for id in ["2", "3"] {
        assert_eq!(node.ended(id).await["state"], "compensated");
    }
}

async fn a_step_that_was_never_tried_is_passed_only_on_an_explicit_word(database: Database) {
    let endpoint = Endpoint::accepting();
    let saga = "[[step]]\nname = 'charge'\npivot = true\naction = '${SHOP}/charge'
        [[step]]\nname = 'ship'\naction = '${SHOP}/ship/{{ steps.charge.id }}'";
    let (project, _) = shop(database, &endpoint, saga).await;
    let node = project.start().await;
    for id in ["by-hand", "with-output", "upgraded"] {
        node.put(&format!("order/{id}"), "{}").await;
        assert_has(
            &node.wait_for(id, "/stuck", true).await["stuck_reason"],
            "the step `charge` has no output",
        );
    }
    let resolve =
        async |rest: &str| project.estorno(&format!("sagas resolve --as done --note why {rest}")).await;
    resolve("--stuck --step ship").await.fails(1, "`ship` was never tried");
    let body = r#"{"step": "ship", "as": "done", "note": "why"}"#;
    node.post("/v1/sagas/order/by-hand/resolve", body).await.assert_problem(409, "never tried");
    assert_has(
        resolve("order by-hand --step ship --untried").await.ok(),
        "`ship` counts as done, and Estorno will not call its action. The saga ends as completed, with no more calls.",
    );
    assert_has(
        resolve(r#"order with-output --step charge --output '{"id": 7}'"#).await.ok(),
        "Next it calls the action of `ship`.",
    );
    node.ended("with-output").await;
    project.write("sagas/order.toml", saga.replace("steps.charge.id", "saga.id"));
    assert_has(project.estorno("sagas upgrade order").await.ok(), "Applied to 1 saga.");
    node.ended("upgraded").await;
    assert_eq!(endpoint.paths()[3..], ["/ship/7", "/ship/upgraded"]);
}

#[tokio::test(flavor = "multi_thread")]
async fn an_empty_input_is_refused_and_a_name_is_the_same_however_its_accents_are_written() {
    let (endpoint, decomposed) =
        (Endpoint::new(|_| Reply::Body(200, r#"{"preço": 1}"#.into())), "cobranc\u{327}a");
    let (project, _) = shop(Database::new(Kind::Sqlite).await, &endpoint, &order("")).await;
    for empty in ["", "\u{feff}\r\n"] {
        project.write("input.json", empty);
        project.estorno("sagas start order 1 --input-file input.json").await.fails(2, "the input is empty");
    }
    project.estorno("sagas start order 1 --input ''").await.fails(2, "the input is empty");
    project.configure(&format!("[[route]]\nname = '{decomposed}'\nto = 'saga:{decomposed}'"));
    let saga = format!(
        "output = 'steps.{decomposed}.preço'\n[[step]]\nname = '{decomposed}'\npivot = true\naction = '${{SHOP}}'"
    );
    project.write(&format!("sagas/{decomposed}.toml"), saga);
    let _node = project.start().await;
    for name in ["cobrança", decomposed] {
        assert_eq!(project.json(&format!("sagas start {name} 1 --wait 60s")).await["output"], 1);
        project.estorno(&format!("routes pause {name}")).await.ok();
    }
    assert_eq!(endpoint.calls().len(), 1);
}
