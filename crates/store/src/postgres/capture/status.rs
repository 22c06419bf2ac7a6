//! Where capture stands, for operators and for the slot's guard.

use estorno_core::{
    config::Capture,
    error::{Kind, Result},
};
use jiff::Timestamp;

use super::catalog::table_named;
use crate::{
    capture::{CaptureStatus, SlotStatus, SourceStatus, no_source},
    postgres::{conditions::SLOT, database::Postgres},
    sql::{Connection, Param, from_row, sql},
};

/// SQL: the source `s` is one of [`configured`], which is `$1`.
pub(super) fn is_configured() -> String {
    format!("EXISTS (SELECT FROM unnest($1) c WHERE {} = to_regclass(s.name))", table_named("c"))
}

pub(super) fn configured(config: &Capture) -> Param {
    Param::texts(config.sources.iter().map(|mapping| &mapping.table))
}

from_row!(SourceStatus { table, configured, gap, unsent });

pub(super) async fn read(store: &Postgres) -> Result<CaptureStatus> {
    let status = sql!(
        "SELECT s.slot_name::text, s.active, coalesce(greatest(pg_current_wal_lsn() - s.restart_lsn, 0), 0)::bigint AS retained_wal,
             s.wal_status, s.safe_wal_size, coalesce(s.confirmed_flush_lsn - '0/0', 0)::bigint AS confirmed,
             pg_size_bytes(nullif(current_setting('max_slot_wal_keep_size'), '-1')) AS max_slot_wal_keep_size, c.error, c.loss, c.lost_at,
             c.publication, EXISTS (SELECT FROM estorno.sources WHERE deleted_by_application) AS keeps_slot
         FROM estorno.capture c LEFT JOIN pg_replication_slots s ON s.slot_name = {SLOT}"
    );
    let mut row = store.read(status).await?.one()?;
    Ok(CaptureStatus {
        slot: match row.get("slot_name")? {
            Some(name) => Some(SlotStatus {
                name,
                active: row.get("active")?,
                retained_wal: row.get("retained_wal")?,
                wal_status: row.get("wal_status")?,
                safe_wal_size: row.get("safe_wal_size")?,
                confirmed: row.get("confirmed")?,
            }),
            None => None,
        },
        max_slot_wal_keep_size: row.get("max_slot_wal_keep_size")?,
        error: row.get("error")?,
        loss: row.get("loss")?,
        lost_at: row.get("lost_at")?,
        publication: row.get("publication")?,
        keeps_slot: row.get("keeps_slot")?,
    })
}

pub(super) async fn set_caught_up(store: &Postgres, time: Timestamp) -> Result<()> {
    store
        .write(sql!("UPDATE estorno.capture SET caught_up_at = $1, copied_at = clock_timestamp()", time))
        .await
        .map(drop)
}

pub(super) async fn set_error(store: &Postgres, error: Option<&str>) -> Result<()> {
    store
        .write(sql!("UPDATE estorno.capture SET error = $1 WHERE error IS DISTINCT FROM $1", error))
        .await
        .map(drop)
}

impl Postgres {
    /// The source that an operator means by `table`, even if that table is gone.
    pub(super) async fn source_id(&self, table: &str) -> Result<i64> {
        let named = table_named("$1");
        let find = sql!(
            "SELECT id FROM estorno.sources WHERE $1 IN (name, split_part(name, '.', 2)) OR to_regclass(name) = {named}
             ORDER BY to_regclass(name) = {named} DESC NULLS LAST LIMIT 1",
            table
        );
        let unknown = || no_source(table);
        match self.read(find).await {
            // It is not a name that SQL allows.
            Err(error) if error.is(Kind::Rejected) => Err(unknown()),
            found => found?.values()?.pop().ok_or_else(unknown),
        }
    }
}
