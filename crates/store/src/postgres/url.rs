//! The forms in which people name a Postgres database.

use std::path::Path;

use estorno_core::{config::Database, error::Result};
use percent_encoding::percent_decode_str;

use super::driver::conninfo;

/// A URL, perhaps with SQLAlchemy's driver after a `+`, or libpq's list of `key=value`.
pub(super) fn recognises(url: &str) -> bool {
    let (scheme, rest) = url.split_once(':').unwrap_or((url, ""));
    let is_url =
        matches!(scheme.split('+').next(), Some("postgres" | "postgresql")) && rest.starts_with("//");
    is_url || scheme.contains('=')
}

pub(super) fn parse(url: &str, _: &Path) -> Result<Database> {
    let mut parameters = conninfo::parse(url).unwrap_or_default();
    Ok(Database {
        url: url.to_owned(),
        name: if url.starts_with("postgres") { name_in_path(url) } else { parameters.remove("dbname") },
        // Prisma's URL has this.
        schema: parameters.remove("schema"),
        table_prefix: "estorno.",
        supports_sources: true,
        supports_wal: true,
        ..Database::default()
    })
}

fn name_in_path(url: &str) -> Option<String> {
    let after_user = url.splitn(3, '/').nth(2)?.split('?').next()?.rsplit('@').next()?;
    Some(percent_decode_str(after_user.split_once('/')?.1).decode_utf8_lossy().into_owned())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_service_is_named_after_the_database() {
        assert_eq!(
            parse("postgres://a:p@h:1/my%20shop?x=/y", "".as_ref()).unwrap().service_name(),
            "my shop"
        );
    }
}
