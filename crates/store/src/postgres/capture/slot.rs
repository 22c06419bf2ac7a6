//! The replication slot: making it, guarding the disk from it, and joining each source to it with no gap.

use std::time::{Duration, Instant};

use estorno_core::{
    error::{Kind, Result},
    text::size,
};

use super::{
    capturer::{PATIENCE, PostgresCapturer},
    publication::{PUBLICATION, Publication},
    status::{self, configured, is_configured},
};
use crate::{
    capture::CaptureStatus,
    error::stale,
    postgres::{conditions::SLOT, database::Postgres},
    sql::{Connection, Param, Statement, millis, sql},
};

const FAILOVER_SLOTS_SINCE: i64 = 170_000;
const WORTH_DECODING: u64 = 128 << 20;
const RECENT_TRANSACTIONS: u32 = 100;
const RECHECK_GAP: Duration = Duration::from_millis(20);

impl PostgresCapturer<'_> {
    /// Why the slot must be given up, if it must.
    pub(super) fn fault(&self, status: &CaptureStatus, publication: Option<&Publication>) -> Option<String> {
        let made_for = status.publication?;
        let limit = self.config.max_retained_wal;
        Some(match &status.slot {
            None => {
                "the replication slot was dropped, or did not survive a failover, an upgrade or a restore"
                    .into()
            }
            Some(slot) if slot.wal_status.as_deref() == Some("lost") => {
                "Postgres invalidated the replication slot".into()
            }
            // Decoding fails for ever at the point where it was missing.
            Some(_) if publication.is_none_or(|publication| publication.id != made_for) => {
                "the publication was dropped".into()
            }
            Some(slot) if slot.retained_wal > limit && !status.keeps_slot => {
                format!(
                    "the replication slot held {} of WAL, over `max_retained_wal`",
                    size(slot.retained_wal)
                )
            }
            Some(_) => return None,
        })
    }

    /// Drops a slot that is useless or holds too much.
    pub async fn guard_slot(&self) -> Result<()> {
        let status = status::read(&self.store).await?;
        let fault = self.fault(&status, self.publication().await?.as_ref());
        if let Some(cause) = &fault {
            let record = sql!(
                "UPDATE estorno.capture SET publication = NULL, loss = $1, lost_at = now(), error = $1",
                cause.as_str()
            );
            self.store.transact(vec![record, detach(None, cause)]).await?;
        }
        if status.slot.is_some() && (fault.is_some() || status.publication.is_none()) {
            self.drop_slot().await?;
        }
        fault.inspect(|cause| {
            tracing::error!("{cause}; carrying on from the tables until there is a new slot")
        });
        Ok(())
    }

    pub async fn remove_slot_and_publication(&self) -> Result<()> {
        let status = status::read(&self.store).await?;
        if status.slot.is_none() && status.publication.is_none() {
            return Ok(());
        }
        self.check_none_has_left().await?;
        if status.keeps_slot
            && status.slot.is_some()
            && self.fault(&status, self.publication().await?.as_ref()).is_none()
        {
            return Err(Kind::Refused.error(
                "the slot may hold rows that the application deleted: keep `capture = \"wal\"` until a node has run with \
                 `deleted_by_application = false`, and then switch",
            ));
        }
        let record = sql!("UPDATE estorno.capture SET publication = NULL, error = NULL");
        self.store.transact(vec![record, detach(None, "`capture` was set to \"poll\"")]).await?;
        self.drop_slot().await?;
        // It costs nothing, and may belong to another role.
        let _ = self.store.write(sql!("DROP PUBLICATION IF EXISTS {PUBLICATION}")).await;
        status.slot.inspect(|_| tracing::info!("dropped the replication slot, since `capture` is \"poll\""));
        Ok(())
    }

    pub async fn count_rows_in_slot(&self, table: &str) -> Result<u64> {
        let is_configured = is_configured();
        let find = sql!(
            "SELECT table_oid, done::text, last_commit, last_number FROM estorno.sources s WHERE id = $2 AND deleted_by_application AND NOT {is_configured}
                 AND EXISTS (SELECT FROM pg_replication_slots WHERE slot_name = {SLOT})",
            configured(self.config),
            self.store.source_id(table).await?
        );
        let Some(mut row) = self.store.read(find).await?.first() else { return Ok(0) };
        // A transaction begins with a `B` and its commit's position. An insert is an `I` and its table's oid.
        let count = sql!(
            "SELECT coalesce(sum(CASE WHEN commit > $3 THEN rows WHEN commit = $3 THEN rows - $4 END), 0)::bigint FROM (
                 SELECT c.xid::text::bigint AS id,
                     max(('x' || encode(substring(data FROM 2 FOR 8), 'hex'))::bit(64)::bigint) FILTER (WHERE substring(data FOR 1) = 'B') AS commit,
                     count(*) FILTER (WHERE substring(data FOR 5) = 'I'::bytea || substring(int8send($1) FROM 5)) AS rows
                 FROM pg_logical_slot_peek_binary_changes({SLOT}, NULL, NULL, 'proto_version', '1', 'publication_names', '{PUBLICATION}') c
                 GROUP BY 1
             ) transactions, (SELECT pg_snapshot_xmax(pg_current_snapshot())::text::bigint AS next) ids
             WHERE NOT pg_visible_in_snapshot((next - ((next - id) & 4294967295))::text::xid8, $2::pg_snapshot)",
            row.get::<i64>("table_oid")?,
            row.get::<String>("done")?,
            row.get::<i64>("last_commit")?,
            row.get::<i64>("last_number")?
        );
        self.direct.read(count).await?.value()
    }

    async fn check_none_has_left(&self) -> Result<()> {
        match self.left_sources().await?.into_iter().find(|(_, deletes)| *deletes) {
            Some((name, _)) => Err(Kind::Setup.error(format!(
                "the source {name} has left the configuration, and the slot keeps its deleted rows for it: put it back, \
                 or run `estorno sources forget '{name}'`"
            ))),
            None => Ok(()),
        }
    }

    /// Through `database` if it must, since the slot grows most when `wal_database` cannot be reached.
    async fn drop_slot(&self) -> Result<()> {
        let name: String = self.store.read(sql!("SELECT {SLOT}")).await?.value()?;
        let drop_through = async |store: &Postgres| {
            free_slot(store).await?;
            let slot = sql!(
                "SELECT pg_drop_replication_slot(slot_name)::text FROM pg_replication_slots WHERE slot_name = {SLOT}"
            );
            store.write(slot).await.map(drop)
        };
        if drop_through(&self.store).await.is_ok() {
            return Ok(());
        }
        self.check_same_database().await?;
        drop_through(&self.direct).await.map_err(|error| match error {
            error if error.is(Kind::Setup) => error
                .reword(|cause| format!("cannot drop the replication slot ({cause})"))
                .with_fix(format!("run `SELECT pg_drop_replication_slot('{name}');`")),
            other => other,
        })
    }

    async fn check_same_database(&self) -> Result<()> {
        let identify = async |store: &Postgres| -> Result<String> {
            store.read(sql!("SELECT {SLOT} || extract(epoch FROM pg_postmaster_start_time())")).await?.value()
        };
        let direct = identify(&self.direct).await.map_err(|error| match error {
            error if error.is(Kind::Unavailable) => error.context("for the WAL"),
            other => other,
        });
        match identify(&self.store).await? == direct? {
            true => Ok(()),
            false => Err(Kind::Setup
                .error("`wal_database` must lead to the same database as `database`, on the primary")),
        }
    }

    /// Makes the publication and the slot if they are missing, and copies from each table what the slot lacks.
    pub async fn prepare_wal(&mut self) -> Result<()> {
        self.check_same_database().await?;
        let status = status::read(&self.store).await?;
        let has_slot = status.publication.is_some();
        let version = self.direct.version_if_it_can_stream(has_slot).await?;
        let publication = self.publish().await?;
        if has_slot && !self.drop_needless_past(&status).await? {
            free_slot(&self.direct).await?;
        } else {
            self.create_slot(version).await?;
            self.store.write(sql!("UPDATE estorno.capture SET publication = $1", publication.id)).await?;
        }
        let confirmed = status::read(&self.store).await?.slot.ok_or_else(stale)?.confirmed;
        for source in &mut self.sources {
            let membership = *publication.members.get(&source.table.id).ok_or_else(stale)?;
            let cause = match source.attachment {
                Some((lsn, _)) if confirmed > lsn => {
                    Some("the replication slot moved on without this source")
                }
                Some((_, known)) if known != membership => {
                    Some("the table left the publication for a time, or that was altered")
                }
                _ => None,
            };
            if let Some(cause) = cause {
                source.gap = self.store.write(detach(Some(source.id), cause)).await?.value()?;
                (source.attachment, source.version) = (None, source.version + 1);
            }
            if source.attachment.is_none()
                && (source.gap.is_none() || !source.table.mapping.deleted_by_application)
            {
                wait_for_writers(&self.store, source.table.id, &source.table.name).await?;
                source.scan(&self.store, Some((confirmed, membership))).await?;
            }
        }
        self.check_none_has_left().await?;
        // Reading on would pass this source's rows, and widen its gap.
        match self.sources.iter().find(|source| source.attachment.is_none()) {
            Some(source) => Err(Kind::Blocked.error(format!(
                "the WAL is kept unread until the gap in {0} is accepted, with `estorno sources accept-gap '{0}'`",
                source.table.name
            ))),
            None => Ok(()),
        }
    }

    /// Routes read a backlog from the table, so with no source it is quicker to make a new slot than to have Postgres
    /// decode its way to the present. Says whether it dropped the old one.
    async fn drop_needless_past(&self, status: &CaptureStatus) -> Result<bool> {
        let retained = status.slot.as_ref().map_or(0, |slot| slot.retained_wal);
        // A new slot would have to wait for an old transaction.
        let release = sql!(
            "UPDATE estorno.capture SET publication = NULL WHERE NOT EXISTS (SELECT FROM estorno.sources)
                 AND age(pg_snapshot_xmin(pg_current_snapshot())::xid) < {RECENT_TRANSACTIONS} RETURNING 1"
        );
        let is_released = retained > WORTH_DECODING && !self.store.write(release).await?.is_empty();
        if is_released {
            self.drop_slot().await?;
        }
        Ok(is_released)
    }

    /// Whether Postgres would take the reader for a synchronous standby, once it reported a position as flushed.
    pub(super) async fn would_be_a_standby(&self) -> Result<bool> {
        let ask = sql!(
            "SELECT strpos(names, '*') > 0 OR strpos(lower(names), lower($1)) > 0 FROM current_setting('synchronous_standby_names') names",
            self.address.application_name()
        );
        self.store.read(ask).await?.value()
    }

    /// Frees the WAL that no source needs, while nobody reads the slot.
    pub(super) async fn advance_slot(&self) -> Result<()> {
        let needed =
            self.sources.iter().map(|source| source.attachment.map_or(0, |(lsn, _)| lsn as i64)).min();
        let advance = sql!(
            "SELECT pg_replication_slot_advance(slot_name, needed)::text
             FROM pg_replication_slots, coalesce('0/0'::pg_lsn + $1::numeric, pg_current_wal_flush_lsn()) needed
             WHERE slot_name = {SLOT} AND confirmed_flush_lsn < needed",
            needed
        );
        self.direct.write(advance).await.map(drop)
    }

    /// A slot holds WAL while it waits for running transactions, so it gives up soon rather than wait unguarded.
    async fn create_slot(&self, version: i64) -> Result<()> {
        let failover = if version >= FAILOVER_SLOTS_SINCE { ", failover => true" } else { "" };
        let create = vec![
            sql!("SELECT set_config('lock_timeout', $1::text, true)", millis(PATIENCE)),
            sql!("SELECT 1 FROM pg_create_logical_replication_slot({SLOT}, 'pgoutput'{failover})"),
        ];
        self.direct.transact(create).await.map(drop).map_err(|error| match error {
            error if error.is(Kind::Blocked) => error
                .reword(|_| {
                    "a replication slot can be made only once the transactions that are open now have ended"
                        .into()
                })
                .with_fix("see `pg_stat_activity`"),
            other => other,
        })
    }
}

/// Records that the WAL no longer has all that one source, or any, lacks. Returns its gap.
fn detach(source: Option<i64>, cause: &str) -> Statement {
    sql!(
        "UPDATE estorno.sources SET version = version + 1, lsn = NULL, gap = CASE WHEN deleted_by_application THEN $2 ELSE gap END
         WHERE lsn IS NOT NULL AND id = coalesce($1, id) RETURNING gap",
        source,
        cause
    )
}

/// Ends the connection of an earlier owner, which may be frozen.
async fn free_slot(store: &Postgres) -> Result<()> {
    let end = sql!(
        "SELECT pg_terminate_backend(active_pid, $1) FROM pg_replication_slots WHERE slot_name = {SLOT} AND active",
        millis(PATIENCE)
    );
    store.write(end).await.map(drop)
}

/// A transaction that wrote to the table before it was published, or whose commit came before the slot and is not
/// yet visible, would be in neither the WAL nor a scan. Either still holds its lock.
async fn wait_for_writers(store: &Postgres, table: u32, name: &str) -> Result<()> {
    let started = Instant::now();
    let mut writers = None::<Vec<String>>;
    loop {
        let left = sql!(
            "SELECT virtualtransaction FROM pg_locks
             WHERE mode = 'RowExclusiveLock' AND database = (SELECT oid FROM pg_database WHERE datname = current_database())
                 AND (relation = $1::oid OR relation IN (SELECT relid FROM pg_partition_tree($1::oid)))
                 AND ($2 OR virtualtransaction = ANY ($3))",
            i64::from(table),
            writers.is_none(),
            Param::texts(writers.unwrap_or_default())
        );
        writers = match store.read(left).await?.values()? {
            left if left.is_empty() => return Ok(()),
            _ if started.elapsed() > PATIENCE => {
                return Err(Kind::Blocked.error(format!(
                    "a transaction that wrote to {name} must end first: see `pg_stat_activity`"
                )));
            }
            left => Some(left),
        };
        tokio::time::sleep(RECHECK_GAP).await;
    }
}
