//! `mysql://` URLs, in the forms that other tools hand out.

use std::path::Path;

use estorno_core::{
    config::Database,
    error::{Kind, Result},
    invalid,
    text::one_line,
};
use percent_encoding::percent_decode_str;
use sqlx::{
    ConnectOptions,
    mysql::{MySqlConnectOptions, MySqlSslMode},
};
use url::Url;

/// These only tune another program's driver.
const IGNORED: [&str; 7] =
    ["charset", "collation", "connection_limit", "pool_timeout", "connect_timeout", "timezone", "parsetime"];

/// SQLAlchemy names its driver after a `+`.
pub(super) fn recognises(url: &str) -> bool {
    url.split_once("://")
        .is_some_and(|(scheme, _)| matches!(scheme.split('+').next(), Some("mysql" | "mysql2" | "mariadb")))
}

pub(super) fn parse(url: &str, folder: &Path) -> Result<Database> {
    let name = options(url)?.get_database().map(str::to_owned);
    Ok(Database {
        url: url.to_owned(),
        folder: folder.to_owned(),
        name,
        table_prefix: "estorno_",
        reserves_key: true,
        supports_sources: true,
        ..Database::default()
    })
}

/// An unknown parameter is refused, since it may ask for TLS in another driver's words.
pub(super) fn options(url: &str) -> Result<MySqlConnectOptions> {
    let url = Url::parse(url).map_err(|error| {
        Kind::Invalid
            .because("the MySQL URL is invalid", error)
            .with_fix("in a password, write # as %23, / as %2F and ? as %3F")
    })?;
    let decode = |text: &str| percent_decode_str(text).decode_utf8_lossy().into_owned();
    let name = decode(url.path().trim_start_matches('/'));
    if name.is_empty() {
        return Err(invalid!("a MySQL URL ends in the name of its database, as in mysql://user@host/shop"));
    }
    let mut options = MySqlConnectOptions::new()
        .host(url.host_str().unwrap_or("localhost").trim_matches(['[', ']']))
        .port(url.port().unwrap_or(3306))
        .database(&name)
        // A statement's text has its payloads in it.
        .disable_statement_logging();
    if !url.username().is_empty() {
        options = options.username(&decode(url.username()));
    }
    if let Some(password) = url.password() {
        options = options.password(&decode(password));
    }
    let mut mode = None;
    for (key, value) in url.query_pairs() {
        match key.to_lowercase().replace("ssl-", "ssl").replace("ssl_", "ssl").as_str() {
            "sslmode" => mode = Some(ssl_mode(&value)?),
            "sslca" => {
                // sqlx trusts the system's authorities too, so without the name any public certificate would pass.
                mode.get_or_insert(MySqlSslMode::VerifyIdentity);
                options = options.ssl_ca(&*value);
            }
            "sslcert" => options = options.ssl_client_cert(&*value),
            "sslkey" => options = options.ssl_client_key(&*value),
            "socket" | "unix_socket" => options = options.socket(&*value),
            key if IGNORED.contains(&key) => {}
            _ => {
                return Err(invalid!(
                    "a MySQL URL takes no `{}`; it takes ssl-mode, ssl-ca, ssl-cert, ssl-key and socket",
                    one_line(&key)
                ));
            }
        }
    }
    Ok(options.ssl_mode(mode.unwrap_or_default()))
}

fn ssl_mode(text: &str) -> Result<MySqlSslMode> {
    let mode = text.replace('-', "_").parse();
    mode.map_err(|_| invalid!("`ssl-mode` is disabled, preferred, required, verify_ca or verify_identity"))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn other_tools_urls_are_read_and_no_wish_for_tls_is_ignored() {
        let url = "mysql+pymysql://app:p%40ss@[::1]:3307/my%20shop?charset=utf8mb4&ssl_ca=/ca.pem";
        let found = options(url).unwrap();
        assert!(recognises(url) && matches!(found.get_ssl_mode(), MySqlSslMode::VerifyIdentity));
        assert_eq!(
            (found.get_host(), found.get_port(), found.get_database()),
            ("::1", 3307, Some("my shop"))
        );
        for (url, cause) in [
            ("mysql://h/a?useSSL=true", "no `useSSL`"),
            ("mysql://h/a?ssl-mode=on", "`ssl-mode` is"),
            ("mysql://h", "name of its database"),
        ] {
            assert!(options(url).unwrap_err().message().contains(cause), "{url}");
        }
    }
}
