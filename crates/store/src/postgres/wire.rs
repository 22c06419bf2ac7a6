//! Parameters, rows and errors, to and from the driver.

use std::error::Error as _;

use estorno_core::text::one_line;
use futures_util::{StreamExt, TryStreamExt};
use tokio_postgres::{
    error::Severity,
    types::{FromSql, ToSql, Type},
};

use super::{
    charset::{Charset, unescaped},
    connect::Session,
};
use crate::{
    Error,
    sql::{Cell, Param, Row, Statement},
};

/// One round trip, with an unnamed statement.
pub(super) async fn query(
    Session { client, charset, .. }: &Session,
    statement: &Statement,
) -> Result<Vec<Row>, tokio_postgres::Error> {
    let escaped = charset.escaped(client, &statement.params).await?;
    let params = escaped.as_ref().unwrap_or(&statement.params);
    let rows = client.query_typed_raw(&statement.sql, params.iter().map(typed)).await?;
    let has_escapes = matches!(charset, Charset::Narrow(_));
    let decode = |row: tokio_postgres::Row| {
        let mut cells = Vec::with_capacity(row.len());
        for (index, column) in row.columns().iter().enumerate() {
            cells.push(match row.try_get(index)? {
                Cell::Bytes(text) if has_escapes && *column.type_() == Type::TEXT => {
                    Cell::Bytes(unescaped(&text).unwrap_or(text))
                }
                cell => cell,
            });
        }
        Ok(Row::new(cells))
    };
    // As they come, so that a page is not in memory twice.
    rows.map(|row| decode(row?)).try_collect().await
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

impl From<tokio_postgres::Error> for Error {
    fn from(error: tokio_postgres::Error) -> Self {
        let Some(refusal) = error.as_db_error() else {
            let message =
                error.source().map_or_else(|| error.to_string(), |cause| format!("{error}: {cause}"));
            let is_setup =
                ["invalid configuration", "error performing TLS handshake"].contains(&&*error.to_string());
            return if is_setup {
                Self::Setup(format!("Postgres: {message}"))
            } else {
                Self::Unavailable(message)
            };
        };
        // The detail is left out, because it quotes rows.
        let message = one_line(refusal.message());
        match (refusal.code().code(), refusal.parsed_severity()) {
            ("42501", _) if message.starts_with("permission denied for database") => Self::Setup(format!(
                "Postgres: {message}; installing the tables needs `GRANT CREATE ON DATABASE`"
            )),
            ("42501", _)
                if message == "permission denied for schema estorno"
                    || message.ends_with("table migrations") =>
            {
                Self::Setup(format!(
                    "Postgres: {message}; connect as the role that installed the tables, or give this one `USAGE ON SCHEMA estorno` \
                 and `SELECT, INSERT, UPDATE, DELETE ON ALL TABLES IN SCHEMA estorno`"
                ))
            }
            ("28000" | "28P01" | "3D000" | "42501", _) => Self::Setup(format!("Postgres: {message}")),
            ("ES001", _) => Self::Copied,
            ("53300", _) => Self::Crowded(message),
            ("55P03", _) => Self::Waiting(message),
            (code, Some(Severity::Error)) if !["08", "25", "40", "53", "57", "58"].contains(&&code[..2]) => {
                Self::Rejected(message)
            }
            _ => Self::Unavailable(message),
        }
    }
}
