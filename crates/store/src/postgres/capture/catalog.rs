//! A source's table as Postgres describes it, checked against its mapping.

use std::collections::BTreeMap;

use estorno_core::{
    config::Mapping,
    error::{Kind, Result},
    tables::ColumnType,
    text::stable_hash,
};

use super::{
    column::{Column, columns},
    mark::Literals,
};
use crate::{
    capture::misfit,
    postgres::database::Postgres,
    sql::{Connection, Param, sql},
};

#[derive(Clone)]
pub(super) struct Table {
    pub mapping: Mapping,
    pub id: u32,
    /// With its schema, and quoted where that is needed.
    pub name: String,
    pub bare_name: String,
    /// By role, with `published` among them.
    pub columns: BTreeMap<String, Column>,
    /// Of the mapping's status.
    pub status: Option<Literals>,
    /// It has the columns of [`Self::stamps`].
    pub has_txid: bool,
    pub has_seq: bool,
    /// The mapping's `time_zone`, as a literal.
    pub time_zone: String,
}

pub(super) const NO_TABLE: &str = "the application has no such table, and a view will not do; write its name as in SQL, such as 'shop.\"Outbox\"'";

/// SQL: the table of this name. Where SQL's own rules find none, the letter case is taken as it is written.
pub(super) fn table_named(name: &str) -> String {
    format!(
        r#"coalesce(to_regclass({name}), to_regclass(regexp_replace({name}, '(^|[.])([^."]+)(?=[.]|$)', E'\\1"\\2"', 'g')))"#
    )
}

impl Table {
    pub async fn find(store: &Postgres, mapping: &Mapping, reads_wal: bool) -> Result<Self> {
        let refuse = |cause: String| misfit(&mapping.table, cause);
        let named = table_named("$1");
        let describe = sql!(
            "SELECT c.oid::bigint AS id, format('%I.%I', n.nspname, c.relname) AS name, c.relname::text AS bare_name,
                 quote_ident(n.nspname) AS schema, c.relkind = 'p' AS is_partitioned, c.relpersistence = 'p' AS is_logged,
                 quote_ident(current_user) AS role, row_security_active(c.oid) AS hides_rows,
                 ARRAY_TO_STRING(ARRAY(SELECT p FROM unnest(ARRAY['SELECT', $2, $3]) p WHERE NOT has_table_privilege(c.oid, p)), ', ') AS missing
             FROM pg_class c JOIN pg_namespace n ON n.oid = c.relnamespace
             WHERE c.oid = {named} AND c.relkind IN ('r', 'p') AND n.nspname <> 'estorno'",
            mapping.table.as_str(),
            mapping.published.as_ref().map(|_| "UPDATE"),
            (mapping.delete_when_sent || mapping.retention.is_some()).then_some("DELETE")
        );
        let mut row = match store.read(describe).await {
            Err(error) if error.is(Kind::Rejected) => return Err(refuse(error.to_string()).caused_by(error)),
            found => found?.first().ok_or_else(|| refuse(NO_TABLE.into()))?,
        };
        let id: u32 = row.get("id")?;
        let name: String = row.get("name")?;
        let bare_name = row.get("bare_name")?;
        let schema: String = row.get("schema")?;
        let is_partitioned = row.get("is_partitioned")?;
        let role: String = row.get("role")?;
        let missing: String = row.get("missing")?;
        if !missing.is_empty() {
            return Err(Kind::Setup.error(format!(
                "the source {name} needs a privilege: run `GRANT {missing} ON {name} TO {role};`"
            )));
        }
        if row.get("hides_rows")? {
            return Err(refuse(format!(
                "row security may hide its rows: run `ALTER ROLE {role} BYPASSRLS;`"
            )));
        }
        if reads_wal && !row.get::<bool>("is_logged")? {
            return Err(refuse(format!(
                "an unlogged table is not in the WAL: run `ALTER TABLE {name} SET LOGGED;`"
            )));
        }

        if reads_wal && !is_whole_in_the_wal(store, &[(id, &name)]).await? {
            return Err(refuse("the WAL lacks the rows of an unlogged partition or of a child by `INHERITS`: use logged partitions, or `capture = \"poll\"`".into()));
        }

        let all = columns(store, id, is_partitioned).await?;
        let columns = mapping.assign(&all).map_err(|error| refuse(error.to_string()))?;
        if let Some(column) = columns.values().find(|column| column.is_generated && reads_wal) {
            return Err(refuse(format!(
                "`{}` is generated, so it is not in the WAL: name another column",
                column.name
            )));
        }
        let status = match mapping.status() {
            Some(status) => Some(Literals::of(store, mapping, status, (id, &columns["published"])).await?),
            None => None,
        };
        let time_zone = time_zone(store, &mapping.time_zone).await?.ok_or_else(|| {
            refuse(
                "its `time_zone` is not in `pg_timezone_names`: write a name such as \"Europe/Berlin\""
                    .into(),
            )
        })?;
        let [has_txid, has_seq] =
            ["estorno_txid", "estorno_seq"].map(|name| all.iter().any(|column| column.name == name));
        let table = Self {
            mapping: mapping.clone(),
            id,
            name,
            bare_name,
            columns,
            status,
            has_txid,
            has_seq,
            time_zone,
        };
        if !reads_wal && !mapping.marks_rows() && !has_txid {
            return Err(refuse(format!(
                "polling cannot tell which of its rows are new. Set `capture = \"wal\"` under [outbox], or run this, which \
                 does not rewrite the table:\n\n{}",
                table.stamps(&schema, is_partitioned)
            )));
        }
        if !reads_wal && table.has_shared_keys() && table.counter().is_none() && !has_seq {
            return Err(refuse(format!(
                "no column counts its rows, so polling could swap two rows of one key. Set `capture = \"wal\"` under \
                 [outbox], or name a column that gives their order in `columns.order`, or run this, which does not \
                 rewrite the table:\n\n{}",
                table.stamps(&schema, is_partitioned)
            )));
        }
        Ok(table)
    }

    /// The role of the column by which a row is found again.
    pub fn row_role(&self) -> Option<&'static str> {
        ["row", "id"].into_iter().find(|role| self.columns.contains_key(*role))
    }

    pub fn row_key(&self) -> Option<&Column> {
        self.columns.get(self.row_role()?)
    }

    /// The column that counts its rows in the order of their inserts, if it has one of its own.
    pub fn counter(&self) -> Option<&Column> {
        self.columns.get("order").or(self.columns.get("id").filter(|id| id.kind == ColumnType::Integer))
    }

    pub fn is_ordered_by_seq(&self) -> bool {
        self.has_seq && self.counter().is_none()
    }

    /// SQL over the table `t` for what a scan sorts by first, and its type, if that is a column.
    pub fn first_order(&self) -> Option<(String, String)> {
        if self.is_ordered_by_seq() {
            return Some(("t.estorno_seq".into(), "bigint".into()));
        }
        let column = self.counter().or(self.columns.get("created_at"))?;
        Some((format!("t.{}", column.quoted), column.shown_type.clone()))
    }

    /// Two of its rows may have one key, and so an order.
    fn has_shared_keys(&self) -> bool {
        self.mapping.has_key_field() || self.columns.get("key").is_some_and(|key| !key.is_unique)
    }

    /// DDL that gives each new row its place, and its transaction unless rows are marked. Setting a default apart
    /// from adding its column leaves the old rows alone.
    fn stamps(&self, schema: &str, is_partitioned: bool) -> String {
        let name = &self.name;
        let (mut before, mut changes, mut after) = (String::new(), Vec::new(), String::new());
        if !self.has_txid && !self.mapping.marks_rows() {
            changes.push(
                "ADD estorno_txid xid8, ALTER estorno_txid SET DEFAULT pg_current_xact_id()".to_owned(),
            );
            let concurrently = if is_partitioned { "" } else { " CONCURRENTLY" };
            after = format!("\nCREATE INDEX{concurrently} ON {name} (estorno_txid);");
        }
        if self.counter().is_none() && !self.has_seq {
            let sequence = format!("{schema}.estorno_seq_{:08x}", stable_hash(name.as_bytes()) as u32);
            before = format!("CREATE SEQUENCE {sequence};\nGRANT USAGE ON SEQUENCE {sequence} TO PUBLIC;\n");
            let literal = sequence.replace('\'', "''");
            changes
                .push(format!("ADD estorno_seq bigint, ALTER estorno_seq SET DEFAULT nextval('{literal}')"));
        }
        format!("{before}ALTER TABLE {name}\n    {};{after}", changes.join(",\n    "))
    }
}

/// Each name still leads to that table, and each row of it is published under it.
pub(super) async fn is_whole_in_the_wal(store: &Postgres, tables: &[(u32, &str)]) -> Result<bool> {
    let others = sql!(
        "SELECT 1 FROM unnest($1, $2) t (id, name) WHERE to_regclass(name)::oid IS DISTINCT FROM id::oid
             OR EXISTS (SELECT FROM pg_inherits i JOIN pg_class c ON c.oid = i.inhrelid WHERE i.inhparent = id::oid AND NOT c.relispartition)
             OR EXISTS (SELECT FROM pg_partition_tree(id::oid) p JOIN pg_class c ON c.oid = p.relid
                 WHERE p.isleaf AND (c.relpersistence <> 'p' OR c.relkind <> 'r'))",
        Param::ints(tables.iter().map(|(id, _)| i64::from(*id))),
        Param::texts(tables.iter().map(|(_, name)| *name))
    );
    Ok(tables.is_empty() || store.read(others).await?.is_empty())
}

/// No mapped column has been renamed, dropped or given another type.
pub(super) async fn are_unchanged(store: &Postgres, tables: &[&Table]) -> Result<bool> {
    let columns = || tables.iter().flat_map(|table| table.columns.values().map(|column| (table.id, column)));
    let changed = sql!(
        "SELECT 1 FROM unnest($1, $2, $3) c (id, name, type_id) WHERE NOT EXISTS (
             SELECT FROM pg_attribute WHERE attrelid = id::oid AND attname = name::name AND atttypid = type_id::oid)",
        Param::ints(columns().map(|(table, _)| i64::from(table))),
        Param::texts(columns().map(|(_, column)| &column.name)),
        Param::ints(columns().map(|(_, column)| i64::from(column.type_id)))
    );
    Ok(tables.is_empty() || store.read(changed).await?.is_empty())
}

/// As a literal. Postgres would also take an offset such as `+03`, but with the opposite sign.
async fn time_zone(store: &Postgres, name: &str) -> Result<Option<String>> {
    if name == "UTC" {
        return Ok(Some("'UTC'".into()));
    }
    let find = sql!("SELECT quote_literal(name) FROM pg_timezone_names WHERE lower(name) = lower($1)", name);
    Ok(store.read(find).await?.values()?.pop())
}
