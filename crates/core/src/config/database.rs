//! Which database a URL names.

use std::path::{Path, PathBuf};

use percent_encoding::percent_decode_str;

use super::conninfo;

/// It has no `Debug`, because a URL may hold a password.
#[derive(Clone)]
pub enum Database {
    Postgres { url: String },
    Sqlite { path: PathBuf },
}

impl Database {
    pub fn parse(url: &str, folder: &Path) -> Result<Self, String> {
        let (scheme, rest) = url.split_once(':').unwrap_or((url, ""));
        // SQLAlchemy names its driver after a `+`.
        let (kind, has_driver) = scheme.split_once('+').map_or((scheme, false), |(kind, _)| (kind, true));
        match kind {
            "postgres" | "postgresql" if rest.starts_with("//") => Ok(Self::Postgres { url: url.into() }),
            "sqlite" if has_driver => Self::sqlite(rest.strip_prefix("///").unwrap_or(rest), folder),
            "sqlite" | "file" => Self::sqlite(rest.strip_prefix("//").unwrap_or(rest), folder),
            _ if scheme.contains('=') => Ok(Self::Postgres { url: url.into() }),
            _ => Err("a database is postgres://user@host/name or sqlite://file.db".to_owned()),
        }
    }

    /// The parameters tune the application's own driver, and none changes the file that is meant.
    fn sqlite(address: &str, folder: &Path) -> Result<Self, String> {
        let (path, query) = address.split_once('?').unwrap_or((address, ""));
        let has =
            |wanted: &[&str]| query.split('&').any(|pair| wanted.iter().any(|start| pair.starts_with(start)));
        if matches!(path, "" | ":memory:") || has(&["mode=memory"]) {
            Err("SQLite needs a file, as in sqlite://shop.db".to_owned())
        } else if has(&["key=", "password=", "cipher=", "_pragma_key="]) {
            Err("Estorno cannot open an encrypted SQLite file".to_owned())
        } else {
            Ok(Self::Sqlite { path: folder.join(path) })
        }
    }

    pub fn name(&self) -> String {
        let name = match self {
            Self::Sqlite { path } => path.file_stem().map(|stem| stem.to_string_lossy()),
            Self::Postgres { url } if !url.starts_with("postgres") => {
                self.parameter("dbname").map(Into::into)
            }
            Self::Postgres { url } => {
                let after_user =
                    url.splitn(3, '/').nth(2).and_then(|rest| rest.split('?').next()?.rsplit('@').next());
                after_user
                    .and_then(|rest| rest.split_once('/'))
                    .map(|(_, name)| percent_decode_str(name).decode_utf8_lossy())
            }
        };
        name.filter(|name| !name.is_empty()).map_or_else(|| "estorno".to_owned(), Into::into)
    }

    pub(super) fn parameter(&self, key: &str) -> Option<String> {
        let Self::Postgres { url } = self else { return None };
        conninfo::parse(url).ok()?.remove(key)
    }
}
