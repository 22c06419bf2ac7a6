//! The preset against real Debezium, in Kafka Connect, on the same rows and the same Kafka.

use std::{collections::BTreeSet, fs::File};

use crate::{docs::repository, support::*};

/// The preset's name for each converter, and Kafka Connect's settings. With `_number`, the key is an integer.
const CONVERTERS: [(&str, &str, bool); 5] = [
    ("string", "storage.StringConverter", false),
    ("json", "json.JsonConverter", false),
    ("json_with_schema", "json.JsonConverter", true),
    ("json_number", "json.JsonConverter", false),
    ("json_with_schema_number", "json.JsonConverter", true),
];
const ROWS: usize = 64;

fn start_debezium(project: &Project, kafka: &Broker) -> tokio::process::Child {
    let login = format!(
        "org.apache.kafka.common.security.plain.PlainLoginModule required username=\"app\" password=\"{PASSWORD}\";"
    );
    let security = ["", "producer."].map(|client| {
        format!("{client}security.protocol=SASL_PLAINTEXT\n{client}sasl.mechanism=PLAIN\n{client}sasl.jaas.config={login}")
    });
    let worker = format!(
        "bootstrap.servers={}\n{}
         listeners=http://127.0.0.1:0
         offset.storage.file.filename=offsets
         key.converter=org.apache.kafka.connect.storage.StringConverter
         value.converter=org.apache.kafka.connect.storage.StringConverter",
        kafka.url().trim_start_matches("kafka://"),
        security.join("\n")
    );
    project.write("worker.properties", worker);
    let url = url::Url::parse(&project.database.url).unwrap();
    let (port, database) = (url.port().unwrap(), &url.path()[1..]);
    for (name, class, has_schema) in CONVERTERS {
        let converters = ["key", "value"].map(|part| {
            format!("{part}.converter=org.apache.kafka.connect.{class}\n{part}.converter.schemas.enable={has_schema}")
        });
        let connector = format!(
            "name={name}
             connector.class=io.debezium.connector.postgresql.PostgresConnector
             database.hostname=127.0.0.1
             database.port={port}
             database.user=postgres
             database.dbname={database}
             plugin.name=pgoutput
             slot.name=debezium_{name}
             publication.name=debezium_{name}
             publication.autocreate.mode=filtered
             snapshot.mode=no_data
             topic.prefix={name}
             table.include.list=public.outbox_{name}
             transforms=outbox
             transforms.outbox.type=io.debezium.transforms.outbox.EventRouter
             {}",
            converters.join("\n")
        );
        project.write(&format!("{name}.properties"), connector);
    }
    let log = File::create(project.folder().join("connect.log")).unwrap();
    let mut java = project.command("java");
    java.args(["-Xmx500m", "-XX:TieredStopAtLevel=1", "-XX:+UseSerialGC", "-cp"]);
    java.arg(repository().join("target/tools/debezium/*"));
    java.args(["org.apache.kafka.connect.cli.ConnectStandalone", "worker.properties"]);
    java.args(CONVERTERS.map(|(name, ..)| format!("{name}.properties")));
    java.stdout(log.try_clone().unwrap()).stderr(log).spawn().unwrap()
}

#[tokio::test(flavor = "multi_thread")]
async fn the_preset_writes_the_same_topic_key_partition_id_and_value_as_debezium() {
    let kafka = Broker::started(BrokerKind::Kafka).await;
    let mut config = format!("[[route]]\nname = 'main'\nto = '${{BROKER}}'\n{}", kafka.settings());
    let (mut project, app) = Project::new(Database::with_wal(Version::Usual).await, "").await;
    for (name, ..) in CONVERTERS {
        kafka.create(&format!("outbox.event.{name}")).await;
        let (converter, key) =
            name.strip_suffix("_number").map_or((name, "varchar(255)"), |name| (name, "bigint"));
        app.run(&format!(
            "CREATE TABLE outbox_{name} (id uuid PRIMARY KEY, aggregatetype varchar(255) NOT NULL,
                 aggregateid {key} NOT NULL, type varchar(255) NOT NULL, payload jsonb)"
        ))
        .await;
        config += &format!(
            "[[source]]\ntable = 'outbox_{name}'\npreset = 'debezium'\nstart = 'now'\nkey_converter = '{converter}'\nvalue_converter = '{converter}'\n"
        );
    }
    project.environment = kafka.environment(PASSWORD);
    project.configure(&config);
    project.estorno("migrate").await.ok();
    let _debezium = start_debezium(&project, &kafka);
    let streams = "SELECT count(*) FROM pg_stat_replication WHERE state = 'streaming'";
    eventually("Debezium is streaming", async || app.number(streams).await == 5).await;
    for (name, ..) in CONVERTERS {
        let texts = r#"(ARRAY['TT0124', 'ação "😀"', '' || n, 'a/b\c'])[n % 4 + 1]"#;
        let key = if name.ends_with("_number") { "n % 20" } else { texts };
        app.run(&format!(
            r#"BEGIN;
               INSERT INTO outbox_{name}
               SELECT gen_random_uuid(), '{name}', {key}, 'Created',
                   (ARRAY['{{"b":1.10,"a":"pão\n😀"}}', '[]', '"text"', NULL, '' || n])[n % 5 + 1]::jsonb
               FROM generate_series(1, {ROWS}) n;
               DELETE FROM outbox_{name};
               COMMIT"#
        ))
        .await;
    }
    // As in a cut-over, Estorno starts after the rows were written and deleted.
    let _node = project.start().await;

    for (name, ..) in CONVERTERS {
        let (topic, mut records) = (format!("outbox.event.{name}"), Vec::new());
        eventually("both have sent every row", async || {
            records = kafka.read(&topic).await;
            records.len() >= 2 * ROWS
        })
        .await;
        let (ours, theirs): (Vec<_>, Vec<_>) =
            records.iter().partition(|record| record.headers.contains_key("specversion"));
        let [our_records, their_records] = [&ours, &theirs].map(|records| {
            let mut records = Vec::from_iter(records.iter().map(|Received { headers, body }| {
                (
                    ["key", "partition", "own-id", "tombstone"].map(|name| &headers[name]),
                    String::from_utf8_lossy(body),
                )
            }));
            records.sort_by_key(|([key, ..], _)| *key);
            records
        });
        assert_eq!(our_records.len(), their_records.len());
        our_records.iter().zip(&their_records).for_each(|(ours, theirs)| assert_eq!(ours, theirs, "{name}"));
        let only_theirs =
            BTreeSet::from_iter(theirs[0].headers.keys().filter(|name| !ours[0].headers.contains_key(*name)));
        assert!(only_theirs.iter().all(|name| name.starts_with("__debezium.context.")), "{only_theirs:?}");
    }
}
