//! Copying one source's rows into the outbox, in the same commit as their links.

use std::collections::HashMap;

use estorno_core::{config::Start, error::Result, tables::ColumnType};
use jiff::Timestamp;

use super::{
    column::quote,
    mapping::{EVENT_COLUMNS, SourceRow, hash},
    table::Table,
};
use crate::{
    access::{Access, LONGEST_DEADLINE},
    capture::{add_outcome, blame},
    mysql::database::MySql,
    sql::{Connection, Param, from_row, sql},
};

const FOUND_AT_ONCE: usize = 20_000;
const COPIED_AT_ONCE: usize = 1000;
const BYTES_AT_ONCE: usize = 1 << 20;

#[derive(Clone)]
pub(super) struct Source {
    pub table: Table,
    pub id: i64,
    version: i64,
    salt: String,
    /// The highest `seq` in the outbox when the source began.
    began: i64,
}

/// A row that is owed.
struct Listed {
    id: String,
    /// Of its payload.
    size: usize,
    /// The table's highest counter at the time, if the counter is its order.
    newest: Option<String>,
}

from_row!(Listed { id, size, newest });

/// An event that has an id which a row might get.
struct Namesake {
    seq: i64,
    origin: Option<String>,
}

impl Source {
    pub async fn load(database: &MySql, table: Table) -> Result<Self> {
        let find =
            || sql!("SELECT id, version, salt, began FROM estorno.sources WHERE name = $1", &*table.name);
        if database.read(find()).await?.is_empty() {
            register(database, &table).await?;
        }
        let mut row = database.read(find()).await?.one()?;
        Ok(Self {
            id: row.get("id")?,
            version: row.get("version")?,
            salt: row.get("salt")?,
            began: row.get("began")?,
            table,
        })
    }

    /// Copies all that the table has and the outbox lacks, and says whether there was any.
    ///
    /// One statement lists the rows, so if a row is in the list, so are those that committed before it was written.
    pub async fn scan(&mut self, database: &MySql) -> Result<bool> {
        let mut has_found = false;
        loop {
            let found = self.list(database, &self.table.by_order(), "true").await?;
            has_found |= !found.is_empty();
            self.copy_all(database, &found).await?;
            match found.get(FOUND_AT_ONCE - 1) {
                Some(last) => self.walk_backlog(database, last).await?,
                None => return Ok(has_found),
            }
        }
    }

    /// Goes on from a full list by ranges of the counter, since each further list might sort the whole backlog. It stops
    /// at the newest row that the list saw: a later one may follow a row that the list missed.
    async fn walk_backlog(&mut self, database: &MySql, last: &Listed) -> Result<()> {
        let number = |text: &str| text.parse::<i128>().ok();
        let Some((mut after, newest)) = number(&last.id).zip(last.newest.as_deref().and_then(number)) else {
            return Ok(());
        };
        while after < newest && self.table.is_ordered_by_its_key() {
            let end = newest.min(after + FOUND_AT_ONCE as i128);
            let range = format!("{} BETWEEN {} AND {end}", self.table.row_key().value(), after + 1);
            let found = self.list(database, &self.table.by_id(), &range).await?;
            if found.is_empty() {
                break;
            }
            self.copy_all(database, &found).await?;
            after = end;
        }
        Ok(())
    }

    /// The oldest rows that are owed and meet `condition`.
    async fn list(&self, database: &MySql, from: &str, condition: &str) -> Result<Vec<Listed>> {
        let table = &self.table;
        let (id, payload) = (table.row_key(), table.columns["payload"].value());
        let newest = match table.is_ordered_by_its_key() {
            true => format!("(SELECT CAST(max({}) AS binary) FROM {})", id.value(), table.by_id()),
            false => "NULL".into(),
        };
        let (id, is_owed, order) = (id.bytes(), table.is_owed(), table.order());
        let list = sql!(
            "SELECT {id} AS id, coalesce(octet_length({payload}), 0) AS size, {newest} AS newest
             FROM {from} WHERE {condition} AND {is_owed} ORDER BY {order} LIMIT {FOUND_AT_ONCE}",
            self.id
        );
        database.read(list).await?.all()
    }

    async fn copy_all(&mut self, database: &MySql, found: &[Listed]) -> Result<()> {
        if found.is_empty() {
            return Ok(());
        }
        // A column may have another type by now.
        self.table = Table::find(database, &self.table.mapping).await?;
        let (mut ids, mut bytes) = (Vec::new(), 0);
        for (count, row) in (1..).zip(found) {
            ids.push(row.id.clone());
            bytes += row.size;
            if ids.len() == COPIED_AT_ONCE || bytes >= BYTES_AT_ONCE || count == found.len() {
                self.copy(database, &std::mem::take(&mut ids)).await?;
                bytes = 0;
            }
        }
        Ok(())
    }

    async fn copy(&mut self, database: &MySql, ids: &[String]) -> Result<()> {
        let table = &self.table;
        let mut select = sql!("", self.id);
        select.sql = format!(
            "SELECT {} FROM {} WHERE {} AND {} ORDER BY {}",
            table.selection(),
            table.by_id(),
            table.has_id(ids, &mut select),
            table.is_owed(),
            table.order()
        );
        let rows = database.read(select).await?.decode(|row| table.read_row(row))?;
        if rows.is_empty() {
            return Ok(());
        }
        let wanted = Param::texts(rows.iter().flat_map(|row| self.possible_ids(row)));
        let namesakes = database
            .read(sql!("SELECT id, seq, origin FROM estorno.outbox WHERE id = ANY ($1)", wanted))
            .await?;
        let mut namesakes = HashMap::from_iter(namesakes.decode(|row| {
            Ok((row.get("id")?, Namesake { seq: row.get("seq")?, origin: row.get("origin")? }))
        })?);

        let now = Timestamp::now();
        let (mut events, mut links) = (Vec::new(), Vec::new());
        for row in rows {
            let origin = hash(&[&table.name, &row.id, &row.digest]);
            let (id, is_repeat) = self.identify(&row, &origin, &namesakes);
            // Where the id is not unique, a later row of this batch may have it too.
            namesakes.entry(id.clone()).or_insert(Namesake { seq: i64::MAX, origin: None });
            links.push([self.id.into(), row.id.into(), id.as_str().into(), row.digest.into()]);
            events.extend((!is_repeat).then(|| table.values(row.event, &id, &origin, now)));
        }
        let mut statements = vec![
            sql!(
                "UPDATE estorno.sources SET version = version + 1 WHERE id = $1 AND version = $2",
                self.id,
                self.version
            )
            .required(),
        ];
        if !events.is_empty() {
            let mut insert = sql!("");
            insert.sql =
                format!("INSERT INTO estorno.outbox ({EVENT_COLUMNS}) VALUES {}", insert.bind_rows(events));
            statements.push(insert);
        }
        let mut link = sql!("");
        link.sql = format!(
            "REPLACE INTO estorno.imports (source, row_id, event_id, digest) VALUES {}",
            link.bind_rows(links)
        );
        statements.push(link);
        database.transact(statements).await?;
        self.version += 1;
        Ok(())
    }

    /// The row's own id, and the one that it gets if another row or producer has that.
    fn possible_ids(&self, row: &SourceRow) -> [String; 2] {
        let suffix = &hash(&[&self.salt, &row.id, &row.digest])[..12];
        let own = match &row.event_id {
            Some(id) if self.table.columns["id"].kind != ColumnType::Integer => id.clone(),
            // Another service has the same numbers, and so has this table after a TRUNCATE.
            number => format!("{}-{}-{suffix}", self.table.name, number.as_ref().unwrap_or(&row.id)),
        };
        let second = format!("{own}-{suffix}");
        [own, second]
    }

    /// The id of the row's event, and whether the outbox has that event already.
    fn identify(
        &self,
        row: &SourceRow,
        origin: &str,
        namesakes: &HashMap<String, Namesake>,
    ) -> (String, bool) {
        let ids = self.possible_ids(row);
        // A row keeps its link until it is deleted, so its twin is a new row, unless the source was forgotten meanwhile.
        let is_its_own = |event: &Namesake| {
            event.origin.as_deref() == Some(origin)
                && (!self.table.mapping.delete_when_sent || event.seq <= self.began)
        };
        if let Some(id) = ids.iter().find(|id| namesakes.get(*id).is_some_and(is_its_own)) {
            return (id.clone(), true);
        }
        let free = ids.iter().find(|id| !namesakes.contains_key(*id)).cloned();
        (free.unwrap_or_else(|| format!("{}-{:012x}", ids[0], rand::random::<u64>() >> 16)), false)
    }

    pub fn add_outcome(&self, earlier: Result<bool>, own: Result<bool>) -> Result<bool> {
        add_outcome(earlier, own.map_err(|error| blame(&self.table.name, error)))
    }
}

/// It links the rows from before the start, so that no scan takes them. Where the flag is Estorno's own, their links name
/// no event that exists, so they are then marked like rows that were sent.
async fn register(database: &MySql, table: &Table) -> Result<()> {
    let insert = sql!(
        "INSERT INTO estorno.sources (name, salt, began) SELECT $1, $2, coalesce(max(seq), 0) FROM estorno.outbox ON CONFLICT DO NOTHING",
        &*table.name,
        format!("{:032x}", rand::random::<u128>())
    );
    let mut skip = sql!("", (!table.mapping.marks_rows()).then_some(""));
    let is_early = match table.mapping.start {
        Start::Now => "true".into(),
        Start::At(time) => table.is_before(time, &mut skip),
        Start::Earliest => "false".into(),
    };
    skip.sql = format!(
        "INSERT INTO estorno.imports (source, row_id, event_id, digest) SELECT last_insert_id(), {}, $1, {} FROM {} t WHERE {} AND {is_early}",
        table.row_key().bytes(),
        table.digest(),
        quote(&table.name),
        table.is_unsent()
    );
    let access = Access { deadline: LONGEST_DEADLINE, ..database.client.access };
    database.client.with_access(access).run(&[insert.required(), skip], true).await.map(drop)
}
