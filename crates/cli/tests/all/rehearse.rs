//! `estorno rehearse`, against a wallet with one flaw at a time. `shop` rehearses the sound example services.

use serde_json::Value;
use tokio::{net::TcpStream, process::Child};

use crate::{docs::repository, support::*};

const QUERY: &str = "[[probe]]\nname = 'wallet'\nsql = 'SELECT cents FROM wallet'\n";

struct Wallet {
    project: Project,
    app: Session,
    url: String,
    _running: (Child, tokio::net::TcpSocket),
}

impl Wallet {
    async fn start() -> Self {
        let (project, app) = Project::new(Database::new(Kind::Postgres).await, "").await;
        app.run("CREATE TABLE calls (id text PRIMARY KEY, state text); CREATE TABLE wallet AS SELECT 10000 AS cents").await;
        let (port, mut command) = (reserve_port(), project.command("python3"));
        let address = port.local_addr().unwrap();
        command
            .arg(repository().join("crates/cli/tests/wallet/broken.py"))
            .args([&project.database.url, &address.port().to_string()]);
        let process = command.stderr(std::process::Stdio::null()).spawn().unwrap();
        eventually("the wallet listens", async || TcpStream::connect(address).await.is_ok()).await;
        project.write("input.json", r#"{"order": {{ run }}}"#);
        Self { project, app, url: format!("http://{address}"), _running: (process, port) }
    }

    fn set_up(&self, flaw: &str, probes: &str) {
        let url = format!("{}/{flaw}", self.url);
        self.project
            .configure(&format!("{probes}[[route]]\nname = 'main'\ntopics = ['orders']\nto = '{url}'"));
        let saga = format!(
            "[[step]]\nname = 'charge'\naction = '{url}'\ncompensate = '{url}'\n[[step]]\nname = 'paid'\nsignal = 'paid'"
        );
        self.project.write("sagas/order.toml", saga);
    }

    /// The checks that did not pass: each as its rule, or else its result.
    async fn findings(&self, subject: &str) -> (Vec<String>, Value) {
        let report =
            self.project.json(&format!("rehearse {subject} --input input.json --yes --races 3")).await;
        let checks = report["checks"].as_array().unwrap().iter().filter(|check| {
            check["result"] != "passed" && check["why"] != "the check before it must pass first"
        });
        (
            checks
                .map(|check| check.get("rule").unwrap_or(&check["result"]).as_str().unwrap().to_owned())
                .collect(),
            report,
        )
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn each_broken_participant_gets_its_own_diagnosis_and_a_sound_one_none() {
    let wallet = Wallet::start().await;
    for (flaw, rule) in [
        ("sound", None),
        ("no-guard", Some("no_guard")),
        ("check-then-insert", Some("check_then_insert")),
        ("guard-apart", Some("guard_apart_from_effect")),
        ("refunds-twice", Some("undone_twice")),
        ("refunds-no-charge", Some("undone_without_action")),
        ("late-action", Some("late_action")),
        ("refuses-repeats", Some("repeat_not_answered")),
        ("keeps-a-cent", Some("not_undone")),
    ] {
        wallet.set_up(flaw, QUERY);
        let (findings, report) = wallet.findings("order").await;
        assert_eq!(
            (findings, &report["sound"]),
            (Vec::from_iter(rule.map(String::from)), &rule.is_none().into()),
            "{report:#}"
        );
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn it_asks_first_and_says_who_broke_what_with_the_state_and_the_fix() {
    let wallet = Wallet::start().await;
    wallet.set_up("no-guard", &format!("[[probe]]\nname = 'page'\nurl = '{}'\n", wallet.url));
    for answer in ["true", "echo n"] {
        wallet
            .project
            .shell(&format!("{answer} | estorno rehearse order --input input.json"))
            .await
            .fails(2, &wallet.url)
            .fails(2, "no call was made");
    }
    assert_eq!(wallet.app.number("SELECT count(*) FROM calls").await, 0);
    let said = wallet
        .project
        .shell("echo y | estorno rehearse order --input input.json --races 1")
        .await
        .fails(1, "BROKEN")
        .stdout;
    let who = format!("The step charge ({}) broke a rule: a repeat must not take effect again", wallet.url);
    for part in [&who, "Before:  page: [9900]", "After:   page: [9800]", "Fix:     Record the call's id"] {
        assert_has(&said, part);
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn what_it_cannot_see_or_call_is_never_called_sound() {
    let wallet = Wallet::start().await;
    let rehearse = async || wallet.project.estorno("rehearse order --input input.json --yes --races 1").await;
    for (probes, why) in [
        ("", "there is no probe"),
        ("[[probe]]\nname = 'a'\nsql = 'SELECT 1'\n", "no probe showed its effect"),
    ] {
        wallet.set_up("no-guard", probes);
        let said = rehearse().await.fails(1, "Nothing could be judged").stdout;
        assert_has(&said, why);
        assert_has(&said, "0 checks passed, 0 broken, 0 failed, 8 not judged");
    }
    for (query, cause) in [
        ("SELECT now()", "changes by itself"),
        ("SELECT * FROM absent", "does not exist"),
        ("DELETE FROM wallet", "read-only"),
        ("COMMIT; DELETE FROM wallet", "multiple commands"),
    ] {
        wallet.set_up("sound", &format!("[[probe]]\nname = 'a'\nsql = '{query}'\n"));
        rehearse().await.fails(1, cause);
    }
    wallet.set_up("sound", QUERY);
    wallet.project.write(
        "sagas/order.toml",
        format!("[[step]]\nname = 'a'\npivot = true\naction = '{}'", Endpoint::down().url),
    );
    rehearse().await.fails(1, "FAILED: the first call failed: cannot connect");
    // What came before a pivot that refuses is undone.
    let (refusing, cents) = (
        Endpoint::new(|call| Reply::Body(422, call.header("authorization").into())),
        "SELECT cents FROM wallet",
    );
    let (before, sound) = (wallet.app.number(cents).await, format!("{}/sound", wallet.url));
    let steps = format!(
        "{{ name = 'a', action = '{sound}', compensate = '{sound}' }}, {{ name = 'b', pivot = true, action = '{}' }}",
        refusing.url
    );
    wallet.project.write("sagas/order.toml", format!("step = [{steps}]"));
    rehearse().await.fails(1, "was refused");
    assert_eq!(wallet.app.number(cents).await, before);
    let endpoint = format!(
        "--endpoint {} --header 'Authorization: Bearer ${{KEY}}' --input input.json --yes",
        refusing.url
    );
    wallet
        .project
        .shell(&format!("KEY=sk_live_123 estorno rehearse {endpoint}"))
        .await
        .fails(1, "HTTP 422: Bearer ${KEY}");
    wallet.project.write("input.json", "{oops");
    rehearse().await.fails(2, "not JSON");
}

#[tokio::test(flavor = "multi_thread")]
async fn a_routes_consumer_and_a_keyed_endpoint_get_the_same_checks() {
    let wallet = Wallet::start().await;
    for (flaw, rule) in
        [("sound", None), ("no-guard", Some("no_guard")), ("check-then-insert", Some("check_then_insert"))]
    {
        wallet.set_up(flaw, QUERY);
        let (findings, report) = wallet.findings("--route main").await;
        assert_eq!(findings, Vec::from_iter(rule), "{report:#}");
        // The wallet never compares a repeat's body with the first.
        let (findings, report) = wallet.findings(&format!("--endpoint {}/{flaw}", wallet.url)).await;
        assert_eq!(findings, Vec::from_iter(rule.into_iter().chain(["key_reused"])), "{report:#}");
    }
    wallet
        .set_up("sound", &format!("{QUERY}[[proxy]]\nlisten = '127.0.0.1:0'\nupstream = '{}'\n", wallet.url));
    let node = wallet.project.start().await;
    let (findings, report) =
        wallet.findings(&format!("--endpoint http://{}/no-guard", crate::proxy::address(&node))).await;
    assert!(findings.is_empty() && report["checks"][2]["result"] == "passed", "{report:#}");
}
