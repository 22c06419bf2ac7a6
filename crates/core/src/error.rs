//! The error of every internal operation. Code decides by its [`Kind`], and never by its text.

use std::{fmt, sync::Arc};

use estorno_protocol::signature::BadSecret;

pub type Result<T, E = Error> = std::result::Result<T, E>;

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Kind {
    /// A file, a request, an event or an expression is wrong.
    Invalid,
    /// A `${NAME}` has no value in this process. It may have one in another.
    UnsetVariable,
    /// What an operator named does not exist.
    NotFound,
    /// What an operator asked for cannot be done as things stand.
    Refused,
    /// A database or a broker does not answer. If the call was a write, it may have taken effect.
    Unavailable,
    /// The database allows no further connection.
    TooManyConnections,
    /// Another session's transaction, or an operator, must act first.
    Blocked,
    /// The database refused the statement, and wrote nothing.
    Rejected,
    /// The lease was lost, or the stored state differs from the one in memory. Nothing was written.
    Stale,
    /// The database is a copy of another, so its stored cursors mean nothing yet.
    Copied,
    /// The database holds a value that Estorno did not write.
    Corrupt,
    /// The credentials, the rights or the server's settings are wrong, or the tables are missing.
    Setup,
    /// A later version has upgraded the tables, or their file was replaced in an unsafe way.
    Superseded,
}

/// What a node does about an error.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Recovery {
    /// The same call may work in a moment. A loop whose write may have committed must reload first.
    Retry,
    /// Repeating the call will not help. A running loop starts again from the database, and a starting node gives up.
    Reload,
    /// The node must not touch the database again.
    Stop,
}

impl Kind {
    pub fn recovery(self) -> Recovery {
        use Kind::*;
        match self {
            Unavailable | TooManyConnections => Recovery::Retry,
            Invalid | UnsetVariable | NotFound | Refused | Blocked | Rejected | Stale | Copied | Corrupt
            | Setup => Recovery::Reload,
            Superseded => Recovery::Stop,
        }
    }

    pub fn error(self, message: impl Into<String>) -> Error {
        Error(Box::new(Details { kind: self, message: message.into(), fix: None, source: None }))
    }

    /// An error that reads as `source` does.
    pub fn wrap(self, source: impl std::error::Error + Send + Sync + 'static) -> Error {
        self.error(source.to_string()).caused_by(source)
    }

    /// An error that reads "`what`: `source`".
    pub fn because(
        self,
        what: impl fmt::Display,
        source: impl std::error::Error + Send + Sync + 'static,
    ) -> Error {
        self.error(format!("{what}: {source}")).caused_by(source)
    }
}

/// Its text is complete: it includes what its source says, and how to fix it.
#[derive(Debug, Clone)]
pub struct Error(Box<Details>);

#[derive(Debug, Clone)]
struct Details {
    kind: Kind,
    message: String,
    fix: Option<String>,
    source: Option<Arc<dyn std::error::Error + Send + Sync>>,
}

/// An error of the kind [`Kind::Invalid`], with the arguments of `format!`.
#[macro_export]
macro_rules! invalid {
    ($($arguments:tt)*) => {
        $crate::error::Kind::Invalid.error(format!($($arguments)*))
    };
}

impl Error {
    pub fn kind(&self) -> Kind {
        self.0.kind
    }

    pub fn is(&self, kind: Kind) -> bool {
        self.0.kind == kind
    }

    pub fn recovery(&self) -> Recovery {
        self.0.kind.recovery()
    }

    /// What went wrong, without the fix.
    pub fn message(&self) -> &str {
        &self.0.message
    }

    pub fn fix(&self) -> Option<&str> {
        self.0.fix.as_deref()
    }

    pub fn with_fix(mut self, fix: impl Into<String>) -> Self {
        self.0.fix = Some(fix.into());
        self
    }

    pub fn with_kind(mut self, kind: Kind) -> Self {
        self.0.kind = kind;
        self
    }

    pub fn caused_by(mut self, source: impl std::error::Error + Send + Sync + 'static) -> Self {
        self.0.source = Some(Arc::new(source));
        self
    }

    /// Puts "`what`: " before the message.
    pub fn context(self, what: impl fmt::Display) -> Self {
        self.reword(|message| format!("{what}: {message}"))
    }

    /// Changes the message. The kind, the fix and the source stay.
    pub fn reword(mut self, reword: impl FnOnce(&str) -> String) -> Self {
        self.0.message = reword(&self.0.message);
        self
    }
}

impl fmt::Display for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.0.message)?;
        self.0.fix.iter().try_for_each(|fix| write!(f, ": {fix}"))
    }
}

impl std::error::Error for Error {
    fn source(&self) -> Option<&(dyn std::error::Error + 'static)> {
        self.0.source.as_deref().map(|source| source as _)
    }
}

impl From<BadSecret> for Error {
    fn from(error: BadSecret) -> Self {
        Kind::Invalid.wrap(error)
    }
}

impl PartialEq for Error {
    fn eq(&self, other: &Self) -> bool {
        (self.kind(), self.message(), self.fix()) == (other.kind(), other.message(), other.fix())
    }
}

#[cfg(test)]
mod tests {
    use std::{error::Error as _, io};

    use super::*;

    #[test]
    fn a_context_keeps_the_kind_the_fix_and_the_source() {
        let error = Kind::Setup.because("cannot open it", io::Error::other("no")).with_fix("create it");
        let error = error.context("the route `a`");
        assert_eq!(error.to_string(), "the route `a`: cannot open it: no: create it");
        assert!(error.is(Kind::Setup) && error.source().unwrap().is::<io::Error>());
    }
}
