//! Which database a URL names.

use std::path::{Path, PathBuf};

use percent_encoding::percent_decode_str;

/// It has no `Debug`, because a URL may hold a password.
#[derive(Clone)]
pub enum Database {
    Postgres { url: String },
    Sqlite { path: PathBuf },
}

impl Database {
    pub fn parse(url: &str, folder: &Path) -> Result<Self, String> {
        match url.split_once(':') {
            Some(("postgres" | "postgresql", rest)) if rest.starts_with("//") => {
                Ok(Self::Postgres { url: url.into() })
            }
            Some(("sqlite", rest)) => match rest.strip_prefix("//").unwrap_or(rest) {
                "" | ":memory:" => Err("SQLite needs a file, as in sqlite://shop.db".to_owned()),
                path => Ok(Self::Sqlite { path: folder.join(path) }),
            },
            _ => Err("a database is postgres://user@host/name or sqlite://file.db".to_owned()),
        }
    }

    pub fn name(&self) -> String {
        let name = match self {
            Self::Sqlite { path } => path.file_stem().map(|stem| stem.to_string_lossy()),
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
}
