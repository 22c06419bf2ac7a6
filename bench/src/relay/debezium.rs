//! Debezium with its outbox router, in Kafka Connect.

use serde_json::json;

use super::{kafka, table::Table};
use crate::{
    http::send,
    process::{Process, until},
    site::{Site, Store, mysql_port},
};

const CONNECTOR: &str = "http://127.0.0.1:8083/connectors/outbox";

const COMMON: &[(&str, &str)] = &[
    ("database.hostname", "127.0.0.1"),
    ("snapshot.mode", "no_data"),
    ("topic.prefix", "bench"),
    ("extended.headers.enabled", "false"),
    ("transforms", "outbox"),
    ("transforms.outbox.type", "io.debezium.transforms.outbox.EventRouter"),
];
pub const FOR_THROUGHPUT: &[(&str, &str)] = &[
    ("max.batch.size", "8192"),
    ("max.queue.size", "32768"),
    ("poll.interval.ms", "10"),
    ("producer.override.batch.size", "524288"),
    ("producer.override.linger.ms", "20"),
];
pub const FOR_LATENCY: &[(&str, &str)] = &[("poll.interval.ms", "1"), ("producer.override.linger.ms", "0")];

pub struct Debezium {
    pub process: Process,
    pub site: Site,
}

impl Debezium {
    pub async fn start(store: Store, tuning: &[(&str, &str)]) -> Self {
        let site = Site::empty(store);
        site.run(&Table::create_debeziums(store)).await;
        let worker = format!(
            "bootstrap.servers={}
             listeners=http://127.0.0.1:8083
             offset.storage.file.filename=offsets
             producer.enable.idempotence=true
             key.converter=org.apache.kafka.connect.storage.StringConverter
             value.converter=org.apache.kafka.connect.storage.StringConverter",
            kafka::ADDRESS
        );
        let script = r#"exec java -Xms1g -Xmx1g -XX:+UseParallelGC -cp "$PROJECT/target/tools/debezium/*" \
            org.apache.kafka.connect.cli.ConnectStandalone worker"#;
        let process =
            Process::start(&[("worker", &worker)], script).once_it_says("Kafka Connect started").await;
        let mut connector = match store {
            Store::MySQL => json!({
                "connector.class": "io.debezium.connector.mysql.MySqlConnector",
                "database.port": mysql_port(),
                "database.user": "root",
                "database.server.id": "2",
                "database.ssl.mode": "disabled",
                "include.schema.changes": "false",
                "schema.history.internal": "io.debezium.storage.file.history.FileSchemaHistory",
                "schema.history.internal.file.filename": "history",
                "table.include.list": format!("{}.outbox", site.name),
            }),
            _ => json!({
                "connector.class": "io.debezium.connector.postgresql.PostgresConnector",
                "database.port": site.number("SELECT inet_server_port()::bigint").await.to_string(),
                "database.user": "postgres",
                "database.dbname": site.name,
                "plugin.name": "pgoutput",
                "table.include.list": "public.outbox",
            }),
        };
        COMMON.iter().chain(tuning).for_each(|&(name, value)| connector[name] = value.into());
        send("PUT", &format!("{CONNECTOR}/config"), connector).await;
        let debezium = Self { process, site };
        debezium.until_streams(1).await;
        debezium
    }

    async fn until_streams(&self, count: i64) {
        let streams = match self.site.store {
            Store::MySQL => {
                "SELECT count(*) FROM information_schema.processlist WHERE command LIKE 'Binlog Dump%'"
            }
            _ => "SELECT count(*) FROM pg_stat_replication WHERE usename = 'postgres' AND state <> 'startup'",
        };
        until("Debezium has started or stopped", async || self.site.number(streams).await == count).await;
    }

    /// The JVM stays up, and warm.
    pub async fn stop(&self) {
        send("PUT", &format!("{CONNECTOR}/stop"), "").await;
        if self.site.store == Store::MySQL {
            // MySQL notices that a reader has gone only when it has something to send.
            self.site.run("DROP TABLE IF EXISTS a; DROP TABLE IF EXISTS b").await;
        }
        self.until_streams(0).await;
    }

    pub async fn resume(&self) {
        send("PUT", &format!("{CONNECTOR}/resume"), "").await;
    }
}
