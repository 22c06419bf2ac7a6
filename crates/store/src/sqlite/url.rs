//! The forms in which people name a SQLite file.

use std::path::{Path, PathBuf};

use estorno_core::{config::Database, error::Result, invalid};

/// SQLAlchemy names its driver after a `+`.
pub(super) fn recognises(url: &str) -> bool {
    matches!(url.split([':', '+']).next(), Some("sqlite" | "file"))
}

pub(super) fn parse(url: &str, folder: &Path) -> Result<Database> {
    Ok(Database {
        url: url.to_owned(),
        folder: folder.to_owned(),
        name: path(url, folder)?.file_stem().map(|stem| stem.to_string_lossy().into_owned()),
        table_prefix: "estorno_",
        ..Database::default()
    })
}

/// The parameters tune the application's own driver, and none changes the file that is meant.
pub(super) fn path(url: &str, folder: &Path) -> Result<PathBuf> {
    let (scheme, rest) = url.split_once(':').unwrap_or((url, ""));
    let address = rest.strip_prefix(if scheme.starts_with("sqlite+") { "///" } else { "//" }).unwrap_or(rest);
    let (path, query) = address.split_once('?').unwrap_or((address, ""));
    let has =
        |wanted: &[&str]| query.split('&').any(|pair| wanted.iter().any(|start| pair.starts_with(start)));
    if matches!(path, "" | ":memory:") || has(&["mode=memory"]) {
        Err(invalid!("SQLite needs a file, as in sqlite://shop.db"))
    } else if has(&["key=", "password=", "cipher=", "_pragma_key="]) {
        Err(invalid!("Estorno cannot open an encrypted SQLite file"))
    } else {
        Ok(folder.join(path))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_relative_path_starts_from_the_folder() {
        let found = path("sqlite://shop.db", "/srv/café shop".as_ref()).unwrap();
        assert_eq!(found, Path::new("/srv/café shop/shop.db"));
        assert_eq!(parse("sqlite://shop.db", "".as_ref()).unwrap().service_name(), "shop");
    }
}
