//! The publication `estorno`: the outbox and the sources, inserts only.

use std::collections::BTreeMap;

use estorno_core::error::{Kind, Result};

use super::capturer::PostgresCapturer;
use crate::{
    error::stale,
    sql::{Connection, sql},
};

pub(super) const PUBLICATION: &str = "estorno";
/// Publishing deletes or updates makes the application's own fail, on a table with no key.
const OPTIONS: &str = "(publish = 'insert', publish_via_partition_root = true)";

#[derive(PartialEq)]
pub(super) struct Publication {
    pub id: i64,
    has_options: bool,
    /// By the table's oid, a number that changes if it leaves and returns, or the publication's options change.
    pub members: BTreeMap<u32, i64>,
}

impl PostgresCapturer<'_> {
    /// A table that is published only in part counts as missing.
    pub(super) async fn publication(&self) -> Result<Option<Publication>> {
        let describe = sql!(
            "SELECT p.oid::bigint AS id, p.pubinsert AND p.pubviaroot AND NOT (p.pubupdate OR p.pubdelete) AS has_options,
                 r.prrelid::bigint AS member,
                 r.oid::bigint | (p.xmin::text::bigint << 32) AS membership
             FROM pg_publication p LEFT JOIN pg_publication_rel r
                 ON r.prpubid = p.oid AND coalesce(to_jsonb(r) ->> 'prqual', to_jsonb(r) ->> 'prattrs') IS NULL
             WHERE p.pubname = '{PUBLICATION}'"
        );
        let mut found = None;
        for mut row in self.store.read(describe).await?.into_rows() {
            let empty = Publication {
                id: row.get("id")?,
                has_options: row.get("has_options")?,
                members: BTreeMap::new(),
            };
            found.get_or_insert(empty).members.extend(Option::zip(
                row.get::<Option<u32>>("member")?,
                row.get::<Option<i64>>("membership")?,
            ));
        }
        Ok(found)
    }

    pub(super) async fn outbox_id(&self) -> Result<u32> {
        self.store.read(sql!("SELECT 'estorno.outbox'::regclass::oid::bigint")).await?.value()
    }

    /// Creates it, or adds what it lacks.
    pub(super) async fn publish(&self) -> Result<Publication> {
        let sources = self.sources.iter().map(|source| (source.table.id, &*source.table.name));
        let tables = [(self.outbox_id().await?, "estorno.outbox")].into_iter().chain(sources);
        let found = self.publication().await?;
        let missing =
            tables.filter(|(id, _)| found.as_ref().is_none_or(|found| !found.members.contains_key(id)));
        let missing = Vec::from_iter(missing.map(|(_, name)| name)).join(", ");
        let changes = match &found {
            None => vec![format!("CREATE PUBLICATION {PUBLICATION} FOR TABLE {missing} WITH {OPTIONS}")],
            Some(found) => Vec::from_iter(
                (!found.has_options)
                    .then(|| format!("ALTER PUBLICATION {PUBLICATION} SET {OPTIONS}"))
                    .into_iter()
                    .chain(
                        (!missing.is_empty())
                            .then(|| format!("ALTER PUBLICATION {PUBLICATION} ADD TABLE {missing}")),
                    ),
            ),
        };
        for change in changes {
            self.store.write(sql!("{change}")).await.map_err(|error| match error.kind() {
                Kind::Setup | Kind::Rejected => error
                    .with_kind(Kind::Setup)
                    .reword(|cause| format!("cannot publish the tables ({cause})"))
                    .with_fix(format!("as their owner or a superuser, run `{change};`")),
                _ => error,
            })?;
        }
        self.publication().await?.ok_or_else(stale)
    }
}
