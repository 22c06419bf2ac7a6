//! How each system is started, and how it is given an order.

use std::time::Duration;

use serde_json::json;

use super::{SHOP, load::Order};
use crate::{
    http::{send, try_send},
    process::Process,
    site::{Site, Store},
};

const PEER: &str = "http://127.0.0.1:8090";

#[derive(Clone, Copy, PartialEq)]
pub enum System {
    Estorno {
        store: Store,
        nodes: usize,
    },
    /// It has no call that waits, so under load the client asks this often.
    Dtmrs {
        store: Store,
        poll: Duration,
    },
    Restate,
    Dbos,
}

pub struct Running {
    pub processes: Vec<Process>,
    _site: Site,
}

impl System {
    pub fn name(self) -> String {
        match self {
            Self::Estorno { store, .. } => format!("Estorno, {store:?}"),
            Self::Dtmrs { store, poll } => format!("dtmrs, {store:?}, asked every {poll:?}"),
            Self::Restate => "Restate".into(),
            Self::Dbos => "DBOS, Postgres".into(),
        }
    }

    pub async fn start(self) -> Running {
        let site = match self {
            Self::Estorno { store, .. } => Site::new(store, ""),
            Self::Dtmrs { store, .. } => Site::empty(store),
            _ => Site::empty(Store::Postgres),
        };
        let (url, mut processes) = (&site.url, Vec::new());
        let node =
            |file| format!(r#"DATABASE={url} RESTATE_LOGGING=WARN exec node "$PROJECT/bench/peers/{file}""#);
        match self {
            Self::Estorno { nodes, .. } => {
                for node in 0..nodes {
                    processes.push(site.start(node).await);
                }
            }
            Self::Dtmrs { .. } => {
                let addresses = "DTMRS_ADDR=127.0.0.1:8090 DTMRS_GRPC_ADDR=127.0.0.1:8091";
                let server =
                    Process::start(&[], &format!("RUST_LOG=warn DTMRS_DB={url} {addresses} exec dtmrs"));
                processes.push(server.once_it_answers(&format!("{PEER}/health")).await);
            }
            Self::Dbos => processes.push(Process::start(&[], &node("dbos.mjs")).once_it_answers(PEER).await),
            Self::Restate => {
                processes.push(Process::start(&[], &node("restate.mjs")));
                let script = r#"exec "$PROJECT"/bench/peers/node_modules/@restatedev/restate-server-linux-*/bin/restate-server \
                    --base-dir data --log-filter warn -c "$PROJECT/bench/peers/restate.toml""#;
                let service = json!({"uri": "http://127.0.0.1:9080"});
                let is_registered = async |_: &Process| {
                    try_send("POST", "http://127.0.0.1:9070/deployments", None, service.to_string())
                        .await
                        .is_ok()
                };
                let server = Process::start(&[], script).once(is_registered).await;
                processes.push(server.once_it_answers(&format!("{PEER}/restate/health")).await);
            }
        }
        Running { processes, _site: site }
    }

    /// The state in which the order's saga ended.
    pub async fn run(self, order: &Order, client: usize, in_flight: usize) -> String {
        let (id, input) = (&order.id, order.json());
        let state = match self {
            Self::Estorno { nodes, .. } => {
                let url = format!("{}/v1/sagas/order/{id}?wait=30s", Site::address(client % nodes));
                send("PUT", &url, input).await["state"].take()
            }
            Self::Restate => send("POST", &format!("{PEER}/Order/{id}/run"), input).await,
            Self::Dbos => send("POST", PEER, input).await,
            Self::Dtmrs { poll, .. } => {
                let gap = if in_flight == 1 { Duration::from_millis(1) } else { poll };
                return run_on_dtmrs(order, gap).await.to_owned();
            }
        };
        state.as_str().unwrap().to_owned()
    }
}

async fn run_on_dtmrs(order: &Order, gap: Duration) -> &'static str {
    let (id, payload, base) =
        (&order.id, order.json().to_string(), format!("{SHOP}/{}/{}", order.phase, order.id));
    let steps = ["reserve", "charge", "ship"].map(|step| {
        let refused = if step == "ship" && order.is_refused { "-refused" } else { "" };
        json!({"action": format!("{base}/{step}{refused}"), "compensate": format!("{base}/undo-{step}"), "payload": payload})
    });
    let saga = json!({"gid": id, "trans_type": "saga", "steps": steps});
    assert_eq!(send("POST", &format!("{PEER}/api/dtmsvr/submit"), saga).await["dtm_result"], "SUCCESS");
    loop {
        tokio::time::sleep(gap).await;
        match send("GET", &format!("{PEER}/api/dtmsvr/query?gid={id}"), "").await["status"].as_str() {
            Some("succeed") => return "completed",
            Some("failed") => return "compensated",
            _ => {}
        }
    }
}
