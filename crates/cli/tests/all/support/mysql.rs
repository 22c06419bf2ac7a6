//! A database on MySQL or MariaDB, and an application's connection to it.

use sqlx::{AssertSqlSafe, Connection, MySqlConnection, Row};

/// So that it takes the SQL of tests that were written for Postgres.
const SETTINGS: &str = "SET sql_mode = concat(@@sql_mode, ',PIPES_AS_CONCAT,NO_BACKSLASH_ESCAPES')
    /*!80000 , cte_max_recursion_depth = 10000000 */ /*M! , max_recursive_iterations = 10000000 */";

/// Returns the URL of a user who has rights on that database and no other, as on a hosted server.
pub async fn create_database(server: &str) -> String {
    let name = format!("test_{}", &uuid::Uuid::new_v4().simple().to_string()[..20]);
    let create = format!(
        "CREATE DATABASE {name}; CREATE USER {name} IDENTIFIED BY 'p@ss word'; GRANT ALL ON {name}.* TO {name}"
    );
    rows(&mut connect(server).await, &create).await.unwrap();
    let mut url = url::Url::parse(server).unwrap();
    url.set_username(&name).and(url.set_password(Some("p@ss word"))).unwrap();
    url.set_path(&name);
    url.into()
}

pub async fn connect(url: &str) -> MySqlConnection {
    let mut connection = MySqlConnection::connect(url).await.unwrap();
    sqlx::raw_sql(SETTINGS).execute(&mut connection).await.unwrap();
    connection
}

pub async fn rows(connection: &mut MySqlConnection, sql: &str) -> Result<Vec<Vec<String>>, String> {
    let rows = sqlx::raw_sql(AssertSqlSafe(translate(sql))).fetch_all(connection);
    let rows = tokio::time::timeout(super::PATIENCE, rows).await.unwrap().map_err(|error| {
        match error.as_database_error() {
            Some(error) => format!("{}: {}", error.code().unwrap_or_default(), error.message()),
            None => error.to_string(),
        }
    })?;
    let text = |bytes: Option<&[u8]>| String::from_utf8_lossy(bytes.unwrap_or_default()).into_owned();
    Ok(rows.iter().map(|row| (0..row.len()).map(|index| text(row.get_unchecked(index))).collect()).collect())
}

/// Gives tables their prefix, quotes the column `key`, and takes the `Z` off a time.
fn translate(sql: &str) -> String {
    let is_of_a_word = |c: char| c.is_alphanumeric() || "_`".contains(c);
    let quote = |piece: &str| match piece.trim_end_matches(|c| !is_of_a_word(c)) {
        "key" => piece.replace("key", "`key`"),
        _ => piece.to_owned(),
    };
    let parts = sql.split('\'').enumerate().map(|(index, part)| match index % 2 {
        0 => part.replace("estorno.", "estorno_").split_inclusive(|c| !is_of_a_word(c)).map(quote).collect(),
        _ if part.parse::<jiff::Timestamp>().is_ok() => part.trim_end_matches('Z').to_owned(),
        _ => part.to_owned(),
    });
    Vec::from_iter(parts).join("'")
}
