//! Writing events of 200 bytes. A payload starts with the event's number and the time of its insert.

use std::{
    cell::Cell,
    time::{Duration, SystemTime, UNIX_EPOCH},
};

use futures_util::future::join_all;
use sqlx::AssertSqlSafe;
use tokio::time::{Instant, sleep_until};

use crate::site::{Site, Store};

pub const KEYS: usize = 1000;
const WRITERS: usize = 8;

#[derive(Clone, Copy, PartialEq)]
pub enum Table {
    Estornos,
    Debeziums,
}

impl Table {
    pub fn create_debeziums(store: Store) -> String {
        let (id, payload) = match store {
            Store::MySQL => ("char(36) PRIMARY KEY DEFAULT (uuid())", "text"),
            _ => ("uuid PRIMARY KEY DEFAULT gen_random_uuid()", "jsonb"),
        };
        format!(
            "CREATE TABLE outbox (id {id}, aggregatetype varchar(255) NOT NULL, aggregateid varchar(255) NOT NULL,
                 type varchar(255) NOT NULL, payload {payload})"
        )
    }

    /// The other arguments are SQL.
    pub fn insert(self, store: Store, topic: &str, number: &str, keys: &str) -> String {
        let (into, topic, kind) = match self {
            Self::Estornos => ("estorno.outbox (topic, key, type, payload)", topic.to_owned(), "text"),
            Self::Debeziums => (
                "outbox (aggregatetype, aggregateid, type, payload)",
                format!("replace({topic}, 'outbox.event.', '')"),
                "jsonb",
            ),
        };
        if store == Store::MySQL {
            let into = into.replace('.', "_").replace("key", "`key`");
            let micros = "floor(unix_timestamp(now(6)) * 1000000)";
            let payload =
                format!(r#"concat(rpad(concat('[', {number}, ', ', {micros}, ', "'), 198, 'x'), '"]')"#);
            return format!(
                "INSERT INTO {into} VALUES ({topic}, {number} % {keys}, 'OrderPlaced', {payload})"
            );
        }
        let micros = "(extract(epoch FROM clock_timestamp()) * 1e6)::bigint";
        let payload =
            format!(r#"(rpad('[' || {number}::int || ', ' || {micros} || ', "', 198, 'x') || '"]')::{kind}"#);
        format!("INSERT INTO {into} VALUES ({topic}, {number}::int % {keys}, 'OrderPlaced', {payload})")
    }

    /// One transaction each. They are not flushed one by one, which changes nothing for a reader.
    pub async fn fill(self, site: &Site, topic: &str, events: usize, keys: usize) {
        let insert = self.insert(site.store, topic, "n", &keys.to_string());
        site.repeat(&format!("{insert}; COMMIT"), events).await;
        site.settle().await;
    }

    /// Commits `rate` events a second, each by itself. A key always has the same writer, so it has an order.
    pub async fn trickle(self, site: &Site, topic: &str, rate: usize, events: usize) {
        let placeholder = if site.store == Store::MySQL { "?" } else { "$1" };
        let insert = self.insert(site.store, &format!("'{topic}'"), placeholder, &KEYS.to_string());
        let began = Cell::new(None);
        let writer = async |first| {
            let mut connection = site.connect().await;
            began.set(began.get().or(Some(Instant::now() + Duration::from_millis(200))));
            for number in (first..events).step_by(WRITERS) {
                sleep_until(began.get().unwrap() + Duration::from_secs(number as u64) / rate as u32).await;
                let mut insert = sqlx::query(AssertSqlSafe(&*insert)).bind(number as i32);
                if site.store == Store::MySQL {
                    insert = insert.bind(number as i32);
                }
                insert.execute(&mut connection).await.unwrap();
            }
        };
        join_all((0..WRITERS).map(writer)).await;
    }
}

/// The event's number, and the milliseconds since its insert.
pub fn read(payload: &[u8]) -> (usize, f64) {
    assert_eq!(payload.len(), 200);
    let (number, micros, _): (_, f64, &str) = serde_json::from_slice(payload).unwrap();
    (number, (SystemTime::now().duration_since(UNIX_EPOCH).unwrap().as_micros() as f64 - micros) / 1000.0)
}
