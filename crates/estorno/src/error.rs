/// Why an operation failed. Roll the transaction back.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    /// sqlx's error. Under an isolation level above READ COMMITTED, it may be a serialization failure to retry.
    #[cfg(any(feature = "mysql", feature = "postgres", feature = "sqlite"))]
    #[error(transparent)]
    Sqlx(#[from] sqlx::Error),
    /// tokio-postgres's error, which may be a serialization failure too.
    #[cfg(feature = "tokio-postgres")]
    #[error("{}", .0.as_db_error().map_or_else(|| .0.to_string(), |error| error.message().to_owned()))]
    TokioPostgres(#[from] tokio_postgres::Error),
    /// A value cannot be written as JSON, or read from it.
    #[error("invalid JSON: {0}")]
    Json(#[from] serde_json::Error),
    /// The connection has no open transaction, so the write would commit apart from yours.
    #[error(
        "this connection is not in a transaction: call `begin` on it, and pass the transaction that it returns"
    )]
    NoTransaction,
    /// An argument or the configuration is wrong. The text says how.
    #[error("{0}")]
    Invalid(String),
    /// The embedded engine cannot use its database, or listen. The text says why.
    #[error("{0}")]
    Engine(String),
}
