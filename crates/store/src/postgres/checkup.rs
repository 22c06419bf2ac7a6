//! The server's settings and sessions, for `estorno doctor`.

use estorno_core::{
    checkup::{Finding, Grade, or_ok},
    error::Result,
    text::size,
};
use jiff::Timestamp;

use super::{conditions::SLOT, database::Postgres};
use crate::sql::{Connection, sql};

const OLDEST_VERSION: i64 = 140_000;
const LONG_TRANSACTION_MINUTES: i64 = 5;
const CLOCK_SKEW_SECONDS: f64 = 2.0;

pub(super) async fn examine(postgres: &Postgres) -> Result<Vec<Finding>> {
    Ok([
        server(postgres).await?,
        grants(postgres).await?,
        slots(postgres).await?,
        transactions(postgres).await?,
    ]
    .concat())
}

async fn server(postgres: &Postgres) -> Result<Vec<Finding>> {
    let select = sql!(
        "SELECT current_setting('server_version_num')::bigint AS number, split_part(current_setting('server_version'), ' ', 1) AS version,
             current_user::text AS role, pg_is_in_recovery() AS is_standby, current_setting('fsync') AS fsync,
             current_setting('synchronous_commit') AS synchronous_commit"
    );
    let mut row = postgres.read(select).await?.one()?;
    let version: String = row.get("version")?;
    let role: String = row.get("role")?;
    let reached = match () {
        _ if row.get::<i64>("number")? < OLDEST_VERSION => Grade::Problem
            .of("database", format!("Postgres {version} is too old"))
            .fix("upgrade it to 14 or later"),
        _ if row.get("is_standby")? => {
            Grade::Problem.of("database", "this is a standby").fix("point `database` at the primary")
        }
        _ => Grade::Ok.of("database", format!("Postgres {version}, as {role}")),
    };
    let is_off = |name: &&str| row.get::<String>(name).is_ok_and(|value| value == "off");
    let unsafe_settings = ["fsync", "synchronous_commit"].into_iter().filter(is_off).map(|name| {
        Grade::Warning.of("durability", format!("`{name}` is off, so a crash of the server can lose commits")).fix(format!(
            "`ALTER SYSTEM SET {name} = on; SELECT pg_reload_conf();`, or reset it on the database or role that sets it"
        ))
    });
    let asked = Timestamp::now();
    let clock: Timestamp = postgres.read(sql!("SELECT clock_timestamp()")).await?.value()?;
    let skew = clock.duration_since(Timestamp::now()).max(asked.duration_since(clock)).as_secs_f64();
    let skewed = (skew > CLOCK_SKEW_SECONDS).then(|| {
        Grade::Warning
            .of(
                "clock",
                format!("this machine and the database differ by {skew:.0} s, which shifts timers and lag"),
            )
            .fix("run NTP on both")
    });
    Ok([reached]
        .into_iter()
        .chain(or_ok("durability", unsafe_settings, "commits are flushed"))
        .chain(skewed)
        .collect())
}

async fn grants(postgres: &Postgres) -> Result<Vec<Finding>> {
    let select = sql!(
        "SELECT quote_ident(current_user) AS role, t.relname::text AS name, NOT has_schema_privilege(n.oid, 'USAGE') OR EXISTS (
                 SELECT FROM unnest(ARRAY['SELECT', 'INSERT', 'UPDATE', 'DELETE']) p WHERE NOT has_table_privilege(t.oid, p)) AS is_barred
         FROM pg_class t JOIN pg_namespace n ON n.oid = t.relnamespace WHERE n.nspname = 'estorno' AND t.relkind = 'r' ORDER BY 2"
    );
    let tables: Vec<(String, String, bool)> = postgres
        .read(select)
        .await?
        .decode(|row| Ok((row.get("role")?, row.get("name")?, row.get("is_barred")?)))?;
    let Some((role, ..)) = tables.first() else { return Ok(Vec::new()) };
    let barred = Vec::from_iter(
        tables.iter().filter(|(.., is_barred)| *is_barred).map(|(_, table, _)| table.as_str()),
    );
    let lacking = (!barred.is_empty()).then(|| {
        let which = if barred.len() == tables.len() { "any table".to_owned() } else { barred.join(", ") };
        Grade::Problem.of("grants", format!("the role {role} cannot read and write {which}")).fix(format!(
            "`GRANT USAGE ON SCHEMA estorno TO {role}; GRANT SELECT, INSERT, UPDATE, DELETE ON ALL TABLES IN SCHEMA estorno TO {role};`"
        ))
    });
    Ok(or_ok("grants", lacking, "it can read and write every table"))
}

/// Any slot of the cluster can fill its disk. This database's own is part of the status.
async fn slots(postgres: &Postgres) -> Result<Vec<Finding>> {
    let select = sql!(
        "SELECT slot_name::text, CASE WHEN NOT pg_is_in_recovery() THEN greatest(pg_current_wal_lsn() - restart_lsn, 0)::bigint END AS held
         FROM pg_replication_slots WHERE NOT active AND slot_name <> {SLOT} ORDER BY 2 DESC LIMIT 20"
    );
    let idle = postgres.read(select).await?.decode(|row| {
        let (name, held): (String, Option<u64>) = (row.get("slot_name")?, row.get("held")?);
        Ok(Grade::Warning
            .of(
                "other slots",
                format!("nothing reads the slot `{name}`, which holds {} of WAL", size(held.unwrap_or(0))),
            )
            .fix(format!(
                "start its reader or, if that is gone for good, `SELECT pg_drop_replication_slot('{name}');`"
            )))
    })?;
    Ok(or_ok("other slots", idle, "none is abandoned"))
}

async fn transactions(postgres: &Postgres) -> Result<Vec<Finding>> {
    // Other roles' sessions show no time without `pg_read_all_stats`, but they do show their transaction's id.
    let select = sql!(
        "WITH open (what, minutes, ids_behind, fix) AS (
             SELECT 'the transaction of process ' || pid, (extract(epoch FROM now() - xact_start) / 60)::bigint,
                 age(coalesce(backend_xid, backend_xmin)), 'SELECT pg_terminate_backend(' || pid || ')'
             FROM pg_stat_activity WHERE datname = current_database() AND pid <> pg_backend_pid() AND usename IS NOT NULL
             UNION ALL
             SELECT 'a prepared transaction', (extract(epoch FROM now() - prepared) / 60)::bigint, age(transaction),
                 'ROLLBACK PREPARED ' || quote_literal(gid)
             FROM pg_prepared_xacts WHERE database = current_database()
         ) SELECT what, coalesce(minutes || ' minutes', ids_behind || ' transactions') AS age, fix FROM open
         WHERE minutes >= {LONG_TRANSACTION_MINUTES} OR ids_behind >= 100000 ORDER BY ids_behind DESC LIMIT 20"
    );
    let long = postgres.read(select).await?.decode(|row| {
        let (what, age, fix): (String, String, String) = (row.get("what")?, row.get("age")?, row.get("fix")?);
        Ok(Grade::Warning
            .of(
                "transactions",
                format!(
                    "{what} has been open for {age}, which holds back vacuum and any event that it wrote"
                ),
            )
            .fix(format!("let it end, or run `{fix};`")))
    })?;
    Ok(or_ok("transactions", long, "none has been open for long"))
}
