//! Orders in a closed loop, and the participant that their sagas call.

use std::{
    cell::RefCell,
    collections::HashMap,
    time::{Duration, Instant},
};

use futures_util::future::join_all;
use serde_json::{Value as Json, json};

use super::{SHOP, systems::System};
use crate::{figures::Latency, process::Process};

const CHECKED: usize = 200;

pub struct Order {
    pub id: String,
    /// The participant logs the calls of the phase `check`.
    pub phase: &'static str,
    pub is_refused: bool,
}

impl Order {
    pub fn json(&self) -> Json {
        let (id, phase, note) = (&self.id, self.phase, "x".repeat(110));
        json!({"id": id, "phase": phase, "refuse": self.is_refused, "sku": "widget-42", "cents": 1999, "note": note})
    }
}

pub struct Shop(Process);

impl Shop {
    pub async fn start() -> Self {
        let script = r#"exec nginx -p . -e stderr -c "$PROJECT/bench/peers/nginx.conf""#;
        Self(Process::start(&[], script).once_it_answers(SHOP).await)
    }

    /// Holds a system to the exact calls of some sagas.
    pub async fn check(&self, system: System) {
        let orders = run(system, "check", 16, |started, _| started < CHECKED).await;
        let (log, mut calls) = (self.0.read("calls"), HashMap::<_, Vec<_>>::new());
        for (id, call) in log.lines().filter_map(|path| path.strip_prefix("/check/")?.split_once('/')) {
            calls.entry(id).or_default().push(call);
        }
        for (order, _) in orders {
            let expected = match (order.is_refused, system) {
                (false, _) => "reserve charge ship",
                (true, System::Dtmrs { .. }) => {
                    "reserve charge ship-refused undo-ship undo-charge undo-reserve"
                }
                (true, _) => "reserve charge ship-refused undo-charge undo-reserve",
            };
            assert_eq!(calls[&*order.id].join(" "), expected);
        }
    }
}

/// Each order with its milliseconds. A tenth are refused.
async fn run(
    system: System,
    phase: &'static str,
    in_flight: usize,
    goes_on: impl Fn(usize, Duration) -> bool,
) -> Vec<(Order, f64)> {
    let (batch, count, began) = (uuid::Uuid::new_v4().as_fields().0, RefCell::new(0..), Instant::now());
    let client = async |client| {
        let mut ended = Vec::new();
        let next = || count.borrow_mut().next().filter(|&started| goes_on(started, began.elapsed()));
        while let Some(number) = next() {
            let order = Order { id: format!("{batch:x}-{number}"), phase, is_refused: number % 10 == 9 };
            let started = Instant::now();
            let state = system.run(&order, client, in_flight).await;
            assert_eq!(state, if order.is_refused { "compensated" } else { "completed" });
            ended.push((order, started.elapsed().as_secs_f64() * 1000.0));
        }
        ended
    };
    join_all((0..in_flight).map(client)).await.into_iter().flatten().collect()
}

/// Sagas a second, and how long each took.
pub async fn measure(system: System, in_flight: usize, seconds: u64) -> (f64, Latency) {
    let began = Instant::now();
    let ended = run(system, "load", in_flight, |_, elapsed| elapsed.as_secs() < seconds).await;
    let pace = ended.len() as f64 / began.elapsed().as_secs_f64();
    (pace, Latency::of(&Vec::from_iter(ended.into_iter().map(|(_, millis)| millis))))
}
