//! A number keeps its digits on every way through the binary. The core's own tests cover the arithmetic.

use rand::{RngExt, SeedableRng, rngs::StdRng};

use crate::{sagas::*, support::*};

on_every_database!(
    a_saga_carries_every_number_with_its_digits,
    a_route_reshapes_an_event_without_rounding,
    amounts_are_computed_exactly_or_the_expression_fails,
);

/// Some that a float cannot hold or would spell otherwise, and some random floats.
fn numbers() -> Vec<String> {
    let chosen =
        "25000000000000000001 12345678901234567.89 19.90 0.00000012 449.49106478873813 -0 1E400 -1.50e-7";
    let mut rng = StdRng::seed_from_u64(1);
    let random = (0..20).map(|_| (rng.random::<f64>() * 1000.0).to_string());
    chosen.split(' ').map(str::to_owned).chain(random).collect()
}

fn text(call: &Call) -> String {
    String::from_utf8(call.body.to_vec()).unwrap()
}

const CARRIER: &str = r#"
output = "[steps.copy.list, steps.paid]"

[[step]]
name = "copy"
read_only = true
action = { url = "${SHOP}/copy", body = "{'list': input.list}" }

[[step]]
name = "each"
for_each = "steps.copy.list"
read_only = true
action = { url = "${SHOP}/each/{{ index }}/{{ item }}", headers = { Amount = "{{ item }}" }, form = "{'n': item}" }

[[step]]
name = "paid"
signal = "paid"
"#;

async fn a_saga_carries_every_number_with_its_digits(database: Database) {
    let endpoint = Endpoint::new(|call| Reply::Body(200, text(call)));
    let (project, _) = shop(database, &endpoint, CARRIER).await;
    let (node, list) = (project.start().await, format!("[{}]", numbers().join(",")));
    let input = format!(r#"{{"list":{list}}}"#);
    assert_eq!(node.put("order/1", input.clone()).await.status, 202);
    assert_eq!(node.put("order/1", input.replace("19.90", " 19.9")).await.status, 202);
    node.put("order/1", input.replace("00000001,", "00000002,")).await.assert_problem(422, "another input");

    let calls = endpoint.wait_for_calls(1 + numbers().len()).await;
    assert_eq!(text(&calls[0]), input);
    for (index, number) in numbers().iter().enumerate() {
        let call = calls.iter().find(|call| call.path == format!("/each/{index}/{number}")).expect(number);
        assert_eq!((call.header("amount"), text(call)), (number.as_str(), format!("n={number}")));
    }
    project.estorno("sagas signal order 1 paid --data 10000000000000000000.10").await.ok();
    let other = node.post("/v1/sagas/order/1/signals/paid", "10000000000000000000.20").await;
    other.assert_problem(409, "another answer");

    let output = format!("[{list},10000000000000000000.10]");
    assert_has(String::from_utf8_lossy(&node.get("/v1/sagas/order/1?wait=60s").await.body), &output);
    assert_has(project.estorno("sagas show order 1 --json").await.ok(), &output);
    assert_has(
        project.estorno("sagas show order 1").await.ok(),
        "[[25000000000000000001,12345678901234567.89,19.90,",
    );
    let page = node.get("/saga?name=order&id=1").await;
    numbers().iter().for_each(|number| assert_has(String::from_utf8_lossy(&page.body), number));
}

async fn a_route_reshapes_an_event_without_rounding(database: Database) {
    let endpoint = Endpoint::accepting();
    let shape = "body = \"{'all': event.payload}\"\nheaders.First = '{{ event.payload[0] }}'";
    let (project, app) = Project::routing_to(database, &endpoint.url, shape).await;
    let list = format!("[{}]", numbers().join(","));
    app.run(&format!(
        r#"INSERT INTO estorno.outbox (topic, headers, payload) VALUES ('orders', '{{"Fee": 0.10}}', '{list}')"#
    ))
    .await;
    let _node = project.start().await;
    let call = endpoint.wait_for_calls(1).await.remove(0);
    assert_eq!(text(&call), format!(r#"{{"all":{list}}}"#));
    assert_eq!((call.header("first"), call.header("fee")), ("25000000000000000001", "0.10"));
}

async fn amounts_are_computed_exactly_or_the_expression_fails(database: Database) {
    let endpoint = Endpoint::accepting();
    let saga = "[[step]]\nname = 'charge'\ncompensate = '${SHOP}/refund'\naction.url = '${SHOP}/charge'
        action.body = '[int(input.amount * 100.0), input.amount * 100, input.amount / input.parts]'";
    let (project, _) = shop(database, &endpoint, saga).await;
    let node = project.start().await;
    let charge = async |id: &str, amount: &str, parts: &str| {
        node.put(&format!("order/{id}?wait=60s"), format!(r#"{{"amount": {amount}, "parts": {parts}}}"#))
            .await
            .json()
    };
    for amount in ["19.99", "20", "100.00"] {
        assert_eq!(charge(amount, amount, "2").await["state"], "completed");
    }
    assert_has(&charge("zero", "1.5", "0.0").await["cause"], "division by zero");
    assert_has(&charge("third", "1.0", "3").await["cause"], "round it");
    let sent = Vec::from_iter(endpoint.calls().iter().map(text));
    assert_eq!(sent, ["[1999,1999,9.995]", "[2000,2000,10]", "[10000,10000,50]"]);
}
