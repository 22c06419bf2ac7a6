//! Parameters and rows, to and from `tokio_postgres`.

use std::pin::pin;

use futures_util::TryStreamExt;
use tokio_postgres::types::{FromSql, ToSql, Type};

use super::{
    charset::{Charset, unescaped},
    connect::Session,
};
use crate::sql::{Cell, Param, Rows, Statement};

/// One round trip, with an unnamed statement.
pub(crate) async fn query(
    Session { client, charset, .. }: &Session,
    statement: &Statement,
) -> Result<Rows, tokio_postgres::Error> {
    let escaped = charset.escaped(client, &statement.params).await?;
    let params = escaped.as_ref().unwrap_or(&statement.params);
    let mut stream = pin!(client.query_typed_raw(&statement.sql, params.iter().map(typed)).await?);
    let has_escapes = matches!(charset, Charset::Narrow(_));
    let mut columns = Vec::new();
    let mut rows = Vec::new();
    // Each row is decoded as it comes, so that a page is not in memory twice.
    while let Some(row) = stream.try_next().await? {
        if rows.is_empty() {
            columns.extend(row.columns().iter().map(|column| column.name().to_owned()));
        }
        let mut cells = Vec::with_capacity(row.len());
        for (index, column) in row.columns().iter().enumerate() {
            cells.push(match row.try_get(index)? {
                Cell::Bytes(text) if has_escapes && *column.type_() == Type::TEXT => {
                    Cell::Bytes(unescaped(&text).unwrap_or(text))
                }
                cell => cell,
            });
        }
        rows.push(cells);
    }
    Ok(Rows::new(columns, rows, stream.rows_affected().unwrap_or(0) as usize))
}

fn typed(param: &Param) -> (&(dyn ToSql + Sync), Type) {
    match param {
        Param::Bool(value) => (value, Type::BOOL),
        Param::Int(value) => (value, Type::INT8),
        Param::Text(value) => (value, Type::TEXT),
        Param::Time(value) => (value, Type::TIMESTAMPTZ),
        Param::Bools(values) => (values, Type::BOOL_ARRAY),
        Param::Ints(values) => (values, Type::INT8_ARRAY),
        Param::Texts(values) => (values, Type::TEXT_ARRAY),
        Param::Times(values) => (values, Type::TIMESTAMPTZ_ARRAY),
        Param::Blob(value) => (value, Type::BYTEA),
        Param::Blobs(values) => (values, Type::BYTEA_ARRAY),
    }
}

type Decoded<T> = Result<T, Box<dyn std::error::Error + Sync + Send>>;

impl FromSql<'_> for Cell {
    fn from_sql(kind: &Type, raw: &[u8]) -> Decoded<Self> {
        Ok(match *kind {
            Type::BOOL => Self::Int(bool::from_sql(kind, raw)?.into()),
            Type::INT4 => Self::Int(i32::from_sql(kind, raw)?.into()),
            Type::INT8 => Self::Int(i64::from_sql(kind, raw)?),
            // An application can store 'infinity', which must park one event and not fail its page.
            Type::TIMESTAMPTZ => FromSql::from_sql(kind, raw).map_or(Self::Null, Self::Time),
            _ => Self::Bytes(raw.to_vec()),
        })
    }

    fn from_sql_null(_: &Type) -> Decoded<Self> {
        Ok(Self::Null)
    }

    fn accepts(kind: &Type) -> bool {
        matches!(*kind, Type::BOOL | Type::INT4 | Type::INT8 | Type::TIMESTAMPTZ | Type::TEXT | Type::BYTEA)
    }
}
