//! The examples in `docs/frameworks.md`.

use crate::{
    docs::{blocks, repository},
    support::*,
};

on_each!([mysql: Kind::MySql, mariadb: Kind::MariaDb] mysqls_examples_each_handle_an_event_once);

const JDBC: &str = r#"import java.sql.*;
    class Main {
        EXAMPLE
        public static void main(String[] args) throws SQLException {
            var db = DriverManager.getConnection(args[0], args[1], args[2]);
            issueInvoice(db, "e1", "c1", 42);
            issueInvoice(db, "e1", "c1", 42);
        }
    }"#;

/// Puts the page's example in place of `EXAMPLE` in a program that calls it twice with one event.
async fn run_example(kind: Kind, language: &str, file: &str, program: &str, command: &str) {
    let page = std::fs::read_to_string(repository().join("docs/frameworks.md")).unwrap();
    let section = if kind == Kind::Postgres { &page } else { page.split_once("## On MySQL").unwrap().1 };
    let (_, example) = blocks(section).find(|block| block.0 == language).unwrap();
    let (mut project, app) = Project::new(Database::new(kind).await, "").await;
    let url = url::Url::parse(&project.database.url).unwrap();
    project.environment = vec![
        ("ROOT", repository().display().to_string()),
        ("DATABASE_URL", url.to_string()),
        ("PGHOST", url.host_str().unwrap().into()),
        ("PGPORT", url.port().unwrap_or(5432).to_string()),
        ("PGUSER", url.username().into()),
        (
            "PGPASSWORD",
            percent_encoding::percent_decode_str(url.password().unwrap_or_default())
                .decode_utf8_lossy()
                .into(),
        ),
        ("PGDATABASE", url.path()[1..].into()),
    ];
    project.write(file, program.replace("EXAMPLE", example));
    project.shell(command).await.ok();
    let events = app
        .run("SELECT key, replace(payload, ' ', ''), correlation_id, causation_id FROM estorno.outbox")
        .await;
    assert_eq!(events, [["42", r#"{"order":42}"#, "c1", "e1"]]);
}

#[tokio::test(flavor = "multi_thread")]
async fn the_django_example_handles_an_event_once() {
    let program = "import os, django.conf
database = {'ENGINE': 'django.db.backends.postgresql', 'NAME': os.environ['PGDATABASE']}
django.conf.settings.configure(DATABASES={'default': database})
EXAMPLE
for _ in range(2): issue_invoice('e1', 'c1', 42)";
    run_example(Kind::Postgres, "python", "main.py", program, "python3 main.py").await;
}

#[tokio::test(flavor = "multi_thread")]
async fn the_prisma_example_handles_an_event_once() {
    let program = "import { PrismaPg } from '@prisma/adapter-pg';
        import { PrismaClient } from './generated/client';
        EXAMPLE
        const prisma = new PrismaClient({
            adapter: new PrismaPg({ connectionString: process.env.DATABASE_URL }),
            transactionOptions: { maxWait: 60000, timeout: 60000 },
        });
        for (const _ of [1, 2]) await issueInvoice(prisma, 'e1', 'c1', 42);
        await prisma.$transaction(async (tx) => {
            await tx.$queryRaw`SELECT * FROM estorno.idempotency_begin('s', 'k', 'f')`;
            await tx.$queryRaw`SELECT estorno.idempotency_finish('s', 'k', ${201}::int, '')`;
        });
        await prisma.$disconnect();";
    let command =
        r#"ln -s "$ROOT"/crates/cli/tests/prisma/{node_modules,generated} . && node --import tsx main.mts"#;
    run_example(Kind::Postgres, "typescript", "main.mts", program, command).await;
}

#[tokio::test(flavor = "multi_thread")]
async fn the_jdbc_example_handles_an_event_once() {
    let command = r#"java -cp "$ROOT/target/tools/java/postgresql.jar" Main.java \
        "jdbc:postgresql://$PGHOST:$PGPORT/$PGDATABASE" "$PGUSER" "$PGPASSWORD""#;
    run_example(Kind::Postgres, "java", "Main.java", JDBC, command).await;
}

async fn mysqls_examples_each_handle_an_event_once(kind: Kind) {
    let program = "import os
EXAMPLE
db = pymysql.connect(host=os.environ['PGHOST'], port=int(os.environ['PGPORT']), user=os.environ['PGUSER'],
    password=os.environ['PGPASSWORD'], database=os.environ['PGDATABASE'])
for _ in range(2): issue_invoice(db, 'e1', 'c1', 42)";
    run_example(kind, "python", "main.py", program, "python3 main.py").await;

    let program = "import { createConnection, type Connection, type RowDataPacket } from 'mysql2/promise';
        EXAMPLE
        const db = await createConnection(process.env.DATABASE_URL);
        for (const _ of [1, 2]) await issueInvoice(db, 'e1', 'c1', 42);
        await db.end();";
    let command = r#"ln -s "$ROOT"/crates/cli/tests/prisma/node_modules . && node --import tsx main.mts"#;
    run_example(kind, "typescript", "main.mts", program, command).await;

    let command = r#"java -cp "$ROOT/target/tools/java/mysql-connector-j.jar" Main.java \
        "jdbc:mysql://$PGHOST:$PGPORT/$PGDATABASE" "$PGUSER" "$PGPASSWORD""#;
    run_example(kind, "java", "Main.java", JDBC, command).await;
}
