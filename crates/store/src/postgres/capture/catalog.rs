//! A source's table as Postgres describes it, checked against its mapping.

use std::{collections::BTreeMap, ops::RangeInclusive};

use estorno_core::{
    config::{Converter, Mapping},
    error::{Kind, Result},
    text::{nearest, stable_hash},
};

use crate::{
    postgres::database::Postgres,
    sql::{Connection, Param, Row, sql},
};

#[derive(Debug, Clone, Copy, PartialEq)]
pub(super) enum ColumnType {
    Text,
    Integer,
    Number,
    Uuid,
    Json,
    Bytes,
    Time,
    Boolean,
    Other,
}

#[derive(Clone)]
pub(super) struct Column {
    pub name: String,
    pub quoted: String,
    pub kind: ColumnType,
    /// What its text in the WAL is cast to.
    pub cast: String,
    pub is_nullable: bool,
    pub type_id: u32,
    /// Where it may be in a row of the WAL. A column that was dropped had a place in older rows.
    pub positions: RangeInclusive<usize>,
    pub shown_type: String,
    pub is_generated: bool,
    pub is_unique: bool,
}

#[derive(Clone)]
pub(super) struct Table {
    pub mapping: Mapping,
    pub id: u32,
    /// With its schema, and quoted where that is needed.
    pub name: String,
    pub bare_name: String,
    /// By role, with `published` among them.
    pub columns: BTreeMap<&'static str, Column>,
    /// It has the columns of [`Self::stamps`].
    pub has_txid: bool,
    pub has_seq: bool,
    /// The mapping's `time_zone`, as a literal.
    pub time_zone: String,
}

impl ColumnType {
    pub fn of(base_type: &str, is_text: bool) -> Self {
        match base_type {
            "int2" | "int4" | "int8" => Self::Integer,
            "numeric" | "float8" => Self::Number,
            "uuid" => Self::Uuid,
            "json" | "jsonb" => Self::Json,
            "bytea" => Self::Bytes,
            "timestamp" | "timestamptz" => Self::Time,
            "bool" => Self::Boolean,
            _ if is_text || base_type == "xml" => Self::Text,
            _ => Self::Other,
        }
    }

    /// Those that can stand for `role`, and their names.
    pub fn for_role(role: &str, mapping: &Mapping) -> (&'static [Self], &'static str) {
        use ColumnType::*;
        let is_read = !mapping.payload_key.is_empty() || mapping.value_converter != Converter::String;
        match role {
            "id" => (&[Text, Integer, Uuid], "text, an integer or a uuid"),
            // Kafka Connect writes a decimal as the bytes of a Java number.
            "key" if mapping.key_converter != Converter::String => {
                (&[Text, Integer, Uuid], "text, an integer or a uuid")
            }
            "payload" if !is_read => (&[Text, Json, Bytes], "text, json, jsonb or bytea"),
            "payload" | "headers" => (&[Text, Json], "text, json or jsonb"),
            "created_at" => (&[Time], "a timestamp"),
            "published" => (&[Boolean, Time], "a boolean or a timestamp"),
            "order" => (&[Integer, Number, Time], "a number or a timestamp"),
            _ => (&[Text, Integer, Number, Uuid], "text, a number or a uuid"),
        }
    }
}

impl Column {
    fn read(row: &mut Row) -> Result<Self> {
        let category: String = row.get("category")?;
        Ok(Self {
            name: row.get("name")?,
            quoted: row.get("quoted")?,
            kind: ColumnType::of(&row.get::<String>("base_type")?, matches!(&*category, "S" | "E")),
            // An enum's label in the WAL may have been renamed since.
            cast: if category == "E" { "text".into() } else { row.get("cast")? },
            is_nullable: row.get("is_nullable")?,
            shown_type: row.get("shown_type")?,
            is_generated: row.get("is_generated")?,
            is_unique: row.get("is_unique")?,
            type_id: row.get("type_id")?,
            positions: row.get("first_position")?..=row.get("last_position")?,
        })
    }

    pub fn lacks_a_zone(&self) -> bool {
        self.cast.trim_end_matches('"').ends_with("timestamp")
    }

    /// Why it cannot stand for `role`, if it cannot.
    fn fault(&self, role: &str, mapping: &Mapping, reads_wal: bool) -> Option<String> {
        let (kinds, names) = ColumnType::for_role(role, mapping);
        Some(match role {
            _ if !kinds.contains(&self.kind) => {
                format!("is {}: name a column that is {names}", self.shown_type)
            }
            _ if self.is_generated && reads_wal => {
                "is generated, so it is not in the WAL: name another".into()
            }
            "id" if self.is_nullable || !self.is_unique => {
                "is not both unique and NOT NULL: name the primary key, or leave `id` out to have ids made"
                    .into()
            }
            "published" if self.kind == ColumnType::Time && !self.is_nullable => {
                "is NOT NULL, and null is what means unsent: name another".into()
            }
            _ => return None,
        })
    }
}

impl Table {
    pub async fn find(store: &Postgres, mapping: &Mapping, reads_wal: bool) -> Result<Self> {
        let refuse = |cause: String| Kind::Refused.error(format!("the source `{}`: {cause}", mapping.table));
        let describe = sql!(
            "SELECT c.oid::bigint AS id, format('%I.%I', n.nspname, c.relname) AS name, c.relname::text AS bare_name,
                 quote_ident(n.nspname) AS schema, c.relkind = 'p' AS is_partitioned, c.relpersistence = 'p' AS is_logged,
                 quote_ident(current_user) AS role, row_security_active(c.oid) AS hides_rows,
                 ARRAY_TO_STRING(ARRAY(SELECT p FROM unnest(ARRAY['SELECT', $2, $3]) p WHERE NOT has_table_privilege(c.oid, p)), ', ') AS missing
             FROM pg_class c JOIN pg_namespace n ON n.oid = c.relnamespace
             WHERE c.oid = to_regclass($1) AND c.relkind IN ('r', 'p') AND n.nspname <> 'estorno'",
            mapping.table.as_str(),
            mapping.published.as_ref().map(|_| "UPDATE"),
            (mapping.delete_when_sent || mapping.retention.is_some()).then_some("DELETE")
        );
        let mut row = match store.read(describe).await {
            Err(error) if error.is(Kind::Rejected) => return Err(refuse(error.to_string()).caused_by(error)),
            found => found?.first().ok_or_else(|| {
                refuse(
                    "the application has no such table, and a view will not do; write its name as in SQL, such as 'shop.\"Outbox\"'"
                        .into(),
                )
            })?,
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
        let published = mapping.published.as_ref().map(|column| (&"published", column));
        let check = |(&role, wanted): (&&'static str, &String)| {
            let key = if role == "published" { role.to_owned() } else { format!("columns.{role}") };
            let Some(column) = all.iter().find(|column| column.name == *wanted) else {
                let nearest = nearest(wanted, all.iter().map(|column| &*column.name)).unwrap_or_default();
                return Err(refuse(format!(
                    "`{key}` names `{wanted}`, which is no column of it; did you mean `{nearest}`? It has: {}",
                    Vec::from_iter(all.iter().map(|column| &*column.name)).join(", ")
                )));
            };
            match column.fault(role, mapping, reads_wal) {
                Some(fault) => Err(refuse(format!("`{key}` names `{wanted}`, which {fault}"))),
                None => Ok((role, column.clone())),
            }
        };
        let columns = mapping.columns.iter().chain(published).map(check).collect::<Result<_>>()?;
        let time_zone = time_zone(store, &mapping.time_zone).await?.ok_or_else(|| {
            refuse(
                "its `time_zone` is not in `pg_timezone_names`: write a name such as \"Europe/Berlin\""
                    .into(),
            )
        })?;
        let [has_txid, has_seq] =
            ["estorno_txid", "estorno_seq"].map(|name| all.iter().any(|column| column.name == name));
        let table =
            Self { mapping: mapping.clone(), id, name, bare_name, columns, has_txid, has_seq, time_zone };
        if !reads_wal && !mapping.marks_rows() && !has_txid {
            return Err(refuse(format!(
                "polling cannot tell which of its rows are new. Set `capture = \"wal\"` under [outbox], or run this, which \
                 does not rewrite the table:\n\n{}",
                table.stamps(&schema, is_partitioned)
            )));
        }
        Ok(table)
    }

    /// The column that counts its rows in the order of their inserts, if it has one of its own.
    pub fn counter(&self) -> Option<&Column> {
        self.columns.get("order").or(self.columns.get("id").filter(|id| id.kind == ColumnType::Integer))
    }

    /// DDL that gives each new row its transaction and its place. Setting a default apart from adding its column
    /// leaves the old rows alone.
    fn stamps(&self, schema: &str, is_partitioned: bool) -> String {
        let name = &self.name;
        let mut before = String::new();
        let mut changes =
            "ADD estorno_txid xid8, ALTER estorno_txid SET DEFAULT pg_current_xact_id()".to_owned();
        if self.counter().is_none() && !self.has_seq {
            let sequence = format!("{schema}.estorno_seq_{:08x}", stable_hash(name.as_bytes()) as u32);
            before = format!("CREATE SEQUENCE {sequence};\nGRANT USAGE ON SEQUENCE {sequence} TO PUBLIC;\n");
            let literal = sequence.replace('\'', "''");
            changes +=
                &format!(",\n    ADD estorno_seq bigint, ALTER estorno_seq SET DEFAULT nextval('{literal}')");
        }
        let concurrently = if is_partitioned { "" } else { " CONCURRENTLY" };
        format!(
            "{before}ALTER TABLE {name}\n    {changes};\nCREATE INDEX{concurrently} ON {name} (estorno_txid);"
        )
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

async fn columns(store: &Postgres, table: u32, is_partitioned: bool) -> Result<Vec<Column>> {
    let earlier = "FROM pg_attribute e WHERE e.attrelid = a.attrelid AND e.attnum BETWEEN 1 AND a.attnum - 1 AND e.attgenerated = ''";
    // A partitioned table's unique indexes must have its partition key too. Only a time leaves the id unique in practice.
    let describe = sql!(
        "SELECT a.attname::text AS name, quote_ident(a.attname) AS quoted, b.typname::text AS base_type, b.typcategory::text AS category,
             format('%s.%I', b.typnamespace::regnamespace, b.typname) AS cast, NOT a.attnotnull AS is_nullable,
             format_type(a.atttypid, a.atttypmod) AS shown_type, a.attgenerated <> '' AS is_generated,
             EXISTS (SELECT FROM pg_index i WHERE i.indrelid = a.attrelid AND i.indisunique AND i.indpred IS NULL
                 AND (i.indkey[0] = a.attnum AND i.indnkeyatts = 1 OR $2 AND a.attnum = ANY (i.indkey) AND NOT EXISTS (
                     SELECT FROM pg_attribute o JOIN pg_type y ON y.oid = o.atttypid
                     WHERE o.attrelid = a.attrelid AND o.attnum = ANY (i.indkey) AND o.attnum <> a.attnum AND y.typcategory <> 'D'))) AS is_unique,
             a.atttypid::bigint AS type_id, (SELECT count(*) {earlier} AND NOT e.attisdropped) AS first_position,
             (SELECT count(*) {earlier}) AS last_position
         FROM pg_attribute a JOIN pg_type t ON t.oid = a.atttypid JOIN pg_type b ON b.oid = coalesce(nullif(t.typbasetype, 0), t.oid)
         WHERE a.attrelid = $1::oid AND a.attnum > 0 AND NOT a.attisdropped",
        i64::from(table),
        is_partitioned
    );
    store.read(describe).await?.decode(Column::read)
}
