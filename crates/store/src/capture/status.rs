//! Where capture stands, for operators and for the slot's guard.

use estorno_core::config::Capture;
use jiff::Timestamp;
use serde::Serialize;

use super::{IS_CONFIGURED, configured};
use crate::{
    Result, Store,
    sql::{Rows, sql},
};

/// SQL. A slot's name must be unique in the cluster, and a database's oid outlasts a rename.
pub(crate) const SLOT: &str =
    "(SELECT 'estorno_' || oid FROM pg_database WHERE datname = current_database())";

#[derive(Debug, Serialize, utoipa::ToSchema)]
pub struct CaptureStatus {
    pub slot: Option<SlotStatus>,
    /// In bytes. `None` is no limit.
    pub max_slot_wal_keep_size: Option<u64>,
    pub error: Option<String>,
    /// Why the last slot was lost or given up, and when.
    pub loss: Option<String>,
    pub lost_at: Option<Timestamp>,
    #[serde(skip)]
    pub(super) publication: Option<i64>,
    /// Some rows are only in the WAL, so the slot is never given up.
    pub keeps_slot: bool,
}

#[derive(Debug, Serialize, utoipa::ToSchema)]
pub struct SlotStatus {
    pub name: String,
    pub active: bool,
    /// In bytes, as is `safe_wal_size`.
    pub retained_wal: u64,
    pub wal_status: Option<String>,
    pub safe_wal_size: Option<i64>,
    #[serde(skip)]
    pub(super) confirmed: u64,
}

#[derive(Debug, Serialize, utoipa::ToSchema)]
pub struct SourceStatus {
    pub table: String,
    pub configured: bool,
    /// Why rows may be missing. One whose rows the application deletes is stopped until an operator accepts that.
    pub gap: Option<String>,
    /// Rows that have been copied, and wait to be marked or deleted.
    pub unsent: u64,
}

impl CaptureStatus {
    pub fn has_lost_its_slot(&self) -> bool {
        self.publication.is_some() && self.slot.is_none()
    }

    pub fn has_had_a_slot(&self) -> bool {
        self.publication.is_some() || self.loss.is_some()
    }

    /// Where a slot could fill the disk while Estorno is stopped.
    pub fn warning(&self) -> Option<&'static str> {
        (self.slot.is_some() && self.max_slot_wal_keep_size.is_none()).then_some(
            "`max_slot_wal_keep_size` is unlimited, so while Estorno is stopped its slot can fill the disk: run \
             `ALTER SYSTEM SET max_slot_wal_keep_size = '8GB';` and `SELECT pg_reload_conf();`",
        )
    }
}

impl Store {
    pub async fn capture_status(&self) -> Result<CaptureStatus> {
        let status = sql!(
            "SELECT s.slot_name::text, s.active, coalesce(greatest(pg_current_wal_lsn() - s.restart_lsn, 0), 0)::bigint, s.wal_status,
                 s.safe_wal_size, coalesce(s.confirmed_flush_lsn - '0/0', 0)::bigint,
                 pg_size_bytes(nullif(current_setting('max_slot_wal_keep_size'), '-1')), c.error, c.loss, c.lost_at,
                 c.publication, EXISTS (SELECT FROM estorno.sources WHERE deleted_by_application)
             FROM estorno.capture c LEFT JOIN pg_replication_slots s ON s.slot_name = {SLOT}"
        );
        let mut row = self.0.read(status).await?.one()?;
        let (found, retained_wal, wal_status, safe_wal_size, confirmed) =
            (Option::zip(row.take()?, row.take()?), row.take()?, row.take()?, row.take()?, row.take()?);
        Ok(CaptureStatus {
            slot: found.map(|(name, active)| SlotStatus {
                name,
                active,
                retained_wal,
                wal_status,
                safe_wal_size,
                confirmed,
            }),
            max_slot_wal_keep_size: row.take()?,
            error: row.take()?,
            loss: row.take()?,
            lost_at: row.take()?,
            publication: row.take()?,
            keeps_slot: row.take()?,
        })
    }

    pub async fn sources(&self, config: &Capture) -> Result<Vec<SourceStatus>> {
        let list = sql!(
            "SELECT name, {IS_CONFIGURED}, gap, (SELECT count(*) FROM estorno.imports WHERE source = s.id AND event_id IS NOT NULL)
             FROM estorno.sources s ORDER BY name",
            configured(config)
        );
        self.0.read(list).await?.decode(|row| {
            Ok(SourceStatus {
                table: row.take()?,
                configured: row.take()?,
                gap: row.take()?,
                unsent: row.take()?,
            })
        })
    }
}
