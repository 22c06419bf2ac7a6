//! Signing in, the keyboard, users' text, empty pages and the demo.

use serde_json::json;
use tokio::io::{AsyncBufReadExt, BufReader};

use super::{route, with_failing_refunds};
use crate::{
    sagas::{QUICK_RETRIES, order, shop},
    support::*,
};

const SECTIONS: [&str; 11] =
    ["", "routes", "events", "scheduled", "sagas", "strays", "flows", "trace", "keys", "nodes", "erase"];
const MARKUP: &str = r#""><img src=x onerror=alert(1)></pre></title><script>alert(2)</script>"#;

#[tokio::test(flavor = "multi_thread")]
async fn an_operator_signs_in_finds_a_stuck_saga_and_resolves_it() {
    let endpoint = with_failing_refunds("the bank is closed");
    let saga = order("retry = { attempts = 1, backoff = '1h', max_backoff = '1h' }");
    let (project, _) = shop(Database::new(Kind::Postgres).await, &endpoint, &saga).await;
    project.configure("token = 'writer'\nread_token = 'reader'");
    let node = project.start().await;
    let page = node.get("/sagas").await;
    assert!(page.status == 401 && !String::from_utf8_lossy(&page.body).contains(&project.database.name()));

    let browser = Browser::open(&node.url).await;
    browser.wait_until("document.activeElement.name == 'token'").await;
    browser.press(&format!("wrong{}", Browser::ENTER)).await;
    browser.sees("That token is not right.").await;
    browser.press(&format!("reader{}", Browser::ENTER)).await;
    browser.sees("Nothing needs attention.").await;

    // The open page learns of it by itself.
    project.estorno("sagas start order 42").await.ok();
    browser.sees("the bank is closed").await;
    browser.click("order 42").await;
    browser.sees("Timeline").await;
    assert_eq!(
        browser
            .evaluate("[...document.querySelectorAll('.action button')].some(each => each.checkVisibility())")
            .await,
        false
    );
    let drawn = "[...document.querySelectorAll('.shape')].map(each => each.classList[1] + ' ' + each.querySelector('title').textContent)";
    assert_eq!(
        browser.evaluate(drawn).await,
        json!(["good reserve: done", "bad charge: stuck", "bad ship: refused"])
    );

    // The link can be shared: it leads through the sign-in to the same page.
    let link = browser.evaluate("location.href").await;
    browser.click("Sign out").await;
    browser.visit(link.as_str().unwrap()).await;
    browser.wait_until("document.activeElement.name == 'token'").await;
    browser.press(&format!("writer{}", Browser::ENTER)).await;
    browser.click("Resolve…").await;
    browser.click("Refused: it had no effect, and never will").await;
    browser.click("How do you know?").await;
    browser.press(&format!("refunded by hand{}", Browser::ENTER)).await;
    browser.sees("is known to have taken effect").await;
    browser.click("Compensated: its effect has been undone").await;
    browser.click("Resolve").await;
    browser.wait_until("document.querySelector('h1').innerText.includes('compensated')").await;
    browser.sees("refunded by hand").await;
    assert_eq!(project.json("sagas show order 42").await["state"], "compensated");
    assert_eq!(endpoint.paths(), ["/reserve", "/charge", "/ship", "/refund", "/release"]);
    assert!(browser.complaints().await.is_empty());
}

#[tokio::test(flavor = "multi_thread")]
async fn a_parked_event_is_retried_by_keyboard_and_discarded_only_after_a_question() {
    let endpoint = with_failing_refunds("no such customer");
    let (project, app) = Project::new(Database::new(Kind::Sqlite).await, &route(&endpoint)).await;
    let node = project.start().await;
    app.emit("e1", "a").await;
    app.emit("e2", "b").await;
    project.wait_for_state("parked", 2).await;
    endpoint.answer(|_| Reply::OK);

    let browser = Browser::open(&node.url).await;
    browser.sees("has 2 parked events").await;
    browser.click("See events").await;
    browser.sees("no such customer").await;
    browser.wait_until("document.querySelector('h1').innerText == 'Events'").await;
    for _ in 0..40 {
        if browser.evaluate("document.activeElement.innerText").await != "Retry" {
            browser.press(Browser::TAB).await;
        }
    }
    browser.press(Browser::ENTER).await;
    assert_eq!(project.wait_for_state("delivered", 1).await[0]["id"], "e1");
    browser.wait_until("document.querySelectorAll('tbody tr').length == 1").await;

    browser.click("Discard…").await;
    browser.sees("Discard the event e2?").await;
    browser.press(Browser::ENTER).await;
    browser.wait_until("!document.querySelector('dialog').open").await;
    browser.click("Discard…").await;
    browser.press(Browser::ESCAPE).await;
    browser.click("Discard…").await;
    browser.evaluate("history.back()").await;
    browser.wait_until("!document.querySelector('dialog').open").await;
    browser.click("See events").await;
    project.wait_for_state("parked", 1).await;
    browser.click("Discard…").await;
    browser.click("Discard").await;
    browser.sees("No event matches").await;
    assert_eq!(project.wait_for_state("discarded", 1).await[0]["id"], "e2");

    browser.press(&format!("/a{}", Browser::ENTER)).await;
    browser.sees("on the route billing").await;
    node.kill().await;
    browser.sees("This node does not answer").await;
}

#[tokio::test(flavor = "multi_thread")]
async fn markup_in_a_payload_a_key_an_id_or_an_error_stays_text_on_a_phone_too() {
    let endpoint = with_failing_refunds(MARKUP);
    let (project, app) = shop(Database::new(Kind::Sqlite).await, &endpoint, &order(QUICK_RETRIES)).await;
    project.configure(&route(&endpoint));
    project.write(
        "flows/order.toml",
        "start = 'orders'\ndeadline = '1h'\ndone = ['paid']\n[next]\norders = ['paid']",
    );
    let node = project.start().await;
    app.run(&format!(
        "INSERT INTO estorno.outbox (id, topic, key, payload) VALUES ('{MARKUP}', 'orders', '{MARKUP}', '{MARKUP}');
         INSERT INTO estorno.outbox (topic, type, correlation_id) VALUES ('other', '{MARKUP}', '{MARKUP}');
         INSERT INTO estorno.idempotency (key, scope, error, claim) VALUES ('{MARKUP}', '{MARKUP}', '{MARKUP}', 1)"
    ))
    .await;
    let id = percent_encoding::utf8_percent_encode(MARKUP, percent_encoding::NON_ALPHANUMERIC);
    node.put(&format!("order/{id}"), json!({MARKUP: MARKUP}).to_string()).await;
    node.wait_for(&id.to_string(), "/stuck", true).await;
    project.wait_for_state("parked", 2).await;

    let browser = Browser::open(&node.url).await;
    browser.resize(360).await;
    let pages = [
        "",
        "events",
        "event?id=ID",
        "events?key=ID",
        "sagas",
        "saga?name=order&id=ID",
        "trace?id=ID",
        "flows",
        "keys",
        "event?id=ID2",
    ];
    for page in pages {
        browser.visit(&format!("{}/{}", node.url, page.replace("ID", &id.to_string()))).await;
        browser.sees(MARKUP).await;
        let found = browser.evaluate("[document.querySelectorAll('main img, body script').length, document.documentElement.scrollWidth]").await;
        assert!(found[0] == 0 && found[1].as_u64() <= Some(360), "{page}: {found}");
    }
    browser.visit(&format!("{}/keys", node.url)).await;
    browser.click("Release…").await;
    browser.sees(&format!("Release the key {MARKUP}?")).await;
    browser.click("Release").await;
    browser.sees("No key has an unknown outcome").await;
    browser.visit(&format!("{}/keys?key={id}", node.url)).await;
    browser.sees("has been released").await;
    assert!(browser.complaints().await.is_empty());
}

#[tokio::test(flavor = "multi_thread")]
async fn every_page_works_when_empty_and_is_refused_to_another_site() {
    let (project, _) = Project::new(Database::with_wal(Version::Usual).await, "").await;
    let node = project.start().await;
    for section in SECTIONS {
        let url = format!("{}/{section}", node.url);
        let page = request("GET", &url, &[], "").await;
        assert_eq!(page.status, 200, "{section}");
        assert_has(page.headers["content-security-policy"].to_str().unwrap(), "default-src 'none'");
        request("GET", &url, &[("host", "rebound.example")], "").await.assert_problem(403, "loopback");
    }
    for section in SECTIONS {
        let page = node.get(&format!("/{section}?utm_source=mail&state=&id=a&id=b&name=order")).await;
        assert_eq!(page.status, 200, "{section}");
    }
    assert_has(String::from_utf8_lossy(&node.get("/nodes").await.body), "Retained WAL");
    let missing = node.get("/saga?name=order&id=1").await;
    assert_eq!(
        (missing.status, missing.headers["content-type"].to_str().unwrap()),
        (404, "text/html; charset=utf-8")
    );
}

#[tokio::test(flavor = "multi_thread")]
async fn the_served_demo_leaves_things_to_repair_and_a_retry_repairs_them() {
    let project = Project::empty(Database::new(Kind::Sqlite).await);
    let mut command = project.command("estorno");
    let mut demo = command
        .args(["demo", "--serve", "--port", "0"])
        .stdout(std::process::Stdio::piped())
        .process_group(0)
        .spawn()
        .unwrap();
    let group = rustix::process::Pid::from_raw(demo.id().unwrap() as i32).unwrap();
    let line = BufReader::new(demo.stdout.as_mut().unwrap()).lines().next_line().await.unwrap().unwrap();
    let url = line.rsplit(' ').next().unwrap();
    let get = async |path: &str| request("GET", &format!("{url}/v1/{path}"), &[], "").await.json();
    let post = async |path: &str| request("POST", &format!("{url}/v1/{path}"), &[], "").await;
    let mut stuck = json!(null);
    eventually("a saga is stuck, and an event parked", async || {
        stuck = get("sagas?stuck=true").await["items"][0]["id"].clone();
        stuck.is_string() && get("events?state=parked").await["items"][0].is_object()
    })
    .await;
    let saga = format!("sagas/order/{}", stuck.as_str().unwrap());
    eventually("a retry ends the saga", async || {
        post("saga-repairs/retry?stuck=true").await;
        get(&saga).await["state"] == "compensated"
    })
    .await;
    rustix::process::kill_process_group(group, rustix::process::Signal::INT).unwrap();
    assert!(demo.wait().await.unwrap().success());
}
