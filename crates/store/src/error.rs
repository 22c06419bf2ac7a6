//! Why a store operation failed, by what the caller can do about it.

pub type Result<T> = std::result::Result<T, Error>;

#[derive(Debug, Clone, thiserror::Error)]
pub enum Error {
    /// Try again later. If it was a write, it may have committed.
    #[error("the database is unavailable: {0}")]
    Unavailable(String),
    /// The server, the database or the role has all the connections that it may.
    #[error("{0}")]
    Crowded(String),
    /// The database refused the statement, and nothing was written.
    #[error("the database refused a statement: {0}")]
    Rejected(String),
    /// Waiting will not help: wrong credentials, no tables, a second process on one SQLite file.
    #[error("{0}")]
    Setup(String),
    /// A later version has upgraded the tables, or their file was replaced in an unsafe way. A node must stop.
    #[error("{0}")]
    Superseded(String),
    #[error(
        "this database was copied from another, so its routes' progress must be found again: once the copy is \
         complete, run `estorno migrate` or `estorno run`"
    )]
    Copied,
    /// Other sessions' transactions must end first.
    #[error("{0}")]
    Waiting(String),
    /// The lease was lost, or the stored state is not the one in memory. Nothing was written.
    #[error("the stored state has moved on")]
    Stale,
    /// What an operator named does not exist.
    #[error("{0}")]
    Missing(String),
    /// What an operator asked for cannot be done.
    #[error("{0}")]
    Refused(String),
    #[error("the database holds a value that Estorno did not write: {0}")]
    Corrupt(String),
}
