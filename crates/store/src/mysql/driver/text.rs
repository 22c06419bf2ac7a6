//! From the shared notation to MySQL's text.
//!
//! Values are written into the text, since only a text can carry a whole transaction in one request. The session's
//! character set and `sql_mode`, which `connect.rs` sets, make the escapes here exact.

use std::fmt::Write;

use jiff::Timestamp;

use crate::sql::{Param, Statement};

const SKIP_EXISTING: &str = "ON CONFLICT DO NOTHING";

/// A statement that fails as stale unless `condition` holds. The server then runs no more of the request.
pub(crate) fn stale_unless(condition: &str) -> Statement {
    let sql = format!("SET @guard = (SELECT 1 UNION ALL SELECT 2 FROM DUAL WHERE NOT ({condition}))");
    Statement { sql, params: Vec::new(), required: false }
}

pub(super) fn render(statement: &Statement) -> String {
    let mut text = String::new();
    for (index, piece) in reshape(&statement.sql).split('`').enumerate() {
        match index % 2 {
            0 => write_with_params(&mut text, &translate(piece), &statement.params),
            // It is a name of the application's.
            _ => text.extend(["`", piece, "`"]),
        }
    }
    text
}

fn write_with_params(text: &mut String, sql: &str, params: &[Param]) {
    let mut parts = sql.split('$');
    text.extend(parts.next());
    for part in parts {
        let rest = part.trim_start_matches(|c: char| c.is_ascii_digit());
        match part[..part.len() - rest.len()].parse::<usize>() {
            Ok(number) => write_param(text, &params[number - 1]),
            // It starts a JSON path.
            Err(_) => text.push('$'),
        }
        text.push_str(rest);
    }
}

fn reshape(sql: &str) -> String {
    let mut sql = match sql.strip_suffix(SKIP_EXISTING) {
        Some(insert) => insert.replacen("INSERT INTO", "INSERT IGNORE INTO", 1),
        None => sql.to_owned(),
    };
    // MariaDB takes an alias only in the form of DELETE that is for several tables.
    if let ["DELETE", "FROM", _, "AS", alias] = Vec::from_iter(sql.split_whitespace().take(5))[..] {
        sql = sql.replacen("DELETE", &format!("DELETE {alias}"), 1);
    }
    sql
}

fn translate(sql: &str) -> String {
    let mut parts = sql.split("estorno.clock(");
    let mut text = parts.next().unwrap_or_default().to_owned();
    for part in parts {
        text.push_str("(utc_timestamp(6) + INTERVAL 1000 * ");
        text.push_str(&part.replacen(')', " MICROSECOND)", 1));
    }
    let text = text
        .replace("estorno.", "estorno_")
        .replace("= ANY (", "IN (")
        .replace("AS bigint)", "AS signed)")
        .replace("AS text)", "AS char)");
    quote_reserved_words(&text)
}

/// Keywords are written in upper case, so these are columns.
fn quote_reserved_words(sql: &str) -> String {
    let is_of_a_word = |c: char| c.is_ascii_alphanumeric() || c == '_';
    let mut text = String::with_capacity(sql.len());
    for piece in sql.split_inclusive(|c| !is_of_a_word(c)) {
        match piece.trim_end_matches(|c| !is_of_a_word(c)) {
            word @ ("key" | "signal") => text.extend(["`", word, "`", &piece[word.len()..]]),
            _ => text.push_str(piece),
        }
    }
    text
}

fn write_param(text: &mut String, param: &Param) {
    match param {
        Param::Bool(value) => write_int(text, &i64::from(*value)),
        Param::Int(value) => write_list(text, value, write_int),
        Param::Text(value) => write_list(text, value.as_deref(), write_text),
        Param::Time(value) => write_list(text, value, write_time),
        Param::Blob(value) => write_list(text, value.as_deref(), write_blob),
        Param::Ints(values) => write_list(text, values.iter().flatten(), write_int),
        Param::Texts(values) => write_list(text, values.iter().flatten().map(String::as_str), write_text),
        Param::Blobs(values) => write_list(text, values.iter().flatten().map(Vec::as_slice), write_blob),
        Param::Bools(_) | Param::Times(_) => unreachable!("only Postgres's SQL has these"),
    }
}

/// No value at all is `NULL`, which also serves as an empty list.
fn write_list<T>(text: &mut String, values: impl IntoIterator<Item = T>, write: fn(&mut String, T)) {
    let start = text.len();
    for value in values {
        if text.len() > start {
            text.push(',');
        }
        write(text, value);
    }
    if text.len() == start {
        text.push_str("NULL");
    }
}

fn write_int(text: &mut String, value: &i64) {
    let _ = write!(text, "{value}");
}

fn write_time(text: &mut String, time: &Timestamp) {
    let _ = write!(text, "TIMESTAMP '{}'", time.strftime("%Y-%m-%d %H:%M:%S%.6f"));
}

fn write_text(text: &mut String, value: &str) {
    text.push('\'');
    text.push_str(&value.replace('\\', r"\\").replace('\'', "''").replace('\0', r"\0"));
    text.push('\'');
}

/// As text where it is text, since hexadecimal takes twice the room of the server's limit on a request.
fn write_blob(text: &mut String, value: &[u8]) {
    match std::str::from_utf8(value) {
        Ok(value) => write_text(text, value),
        Err(_) => text.extend(["x'", &hex::encode(value), "'"]),
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::sql::sql;

    #[test]
    fn a_value_stays_a_value_and_is_not_translated() {
        let none: &[i64] = &[];
        let statement = sql!(
            "DELETE FROM estorno.a AS t WHERE key = $2 AND t.`key``$1` = ANY ($1)",
            none,
            "\\'; $1 key estorno.\0"
        );
        assert_eq!(
            render(&statement),
            r"DELETE t FROM estorno_a AS t WHERE `key` = '\\''; $1 key estorno.\0' AND t.`key``$1` IN (NULL)"
        );
    }
}
