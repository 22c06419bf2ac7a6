//! Which kind of error each of the driver's is, by the server's error number.

use std::error::Error as _;

use estorno_core::{
    error::{Error, Kind},
    text::one_line,
};
use sqlx::mysql::MySqlDatabaseError;

use crate::error::{rejected, stale, unavailable};

pub(crate) const LOCK_WAIT_TIMEOUT: u16 = 1205;
pub(super) const DEADLOCK: u16 = 1213;
/// "Subquery returns more than 1 row", which `stale_unless` causes on purpose.
const GUARD: u16 = 1242;
const DUPLICATE: u16 = 1062;
const NO_PARENT_ROW: u16 = 1452;

fn refusal(error: &sqlx::Error) -> Option<&MySqlDatabaseError> {
    error.as_database_error()?.try_downcast_ref()
}

pub(crate) fn error_number(error: &Error) -> Option<u16> {
    refusal(error.source()?.downcast_ref()?).map(MySqlDatabaseError::number)
}

pub(super) fn failure(error: sqlx::Error) -> Error {
    let Some(refusal) = refusal(&error) else {
        return match error {
            sqlx::Error::Tls(_) | sqlx::Error::Configuration(_) => Kind::Setup.because("MySQL", error),
            _ => unavailable(&error).caused_by(error),
        };
    };
    let message = one_line(refusal.message());
    let failure = match (refusal.number(), refusal.code().unwrap_or_default()) {
        (GUARD | NO_PARENT_ROW, _) => stale(),
        (1040 | 1203 | 1226, _) => Kind::TooManyConnections.error(message),
        (1044, _) => Kind::Setup.error(format!("MySQL: {message}")).with_fix(
            "check the database's name, and the user's rights on it: `migrate` needs CREATE ROUTINE too",
        ),
        // The credentials, the database's name, a right, or a demand for TLS.
        (1045 | 1049 | 1130 | 1142 | 1143 | 1251 | 1370 | 1698 | 3159, _) => {
            Kind::Setup.error(format!("MySQL: {message}"))
        }
        // These two messages would quote a row or a statement.
        (DUPLICATE, _) => rejected("a row has the key of another"),
        (1064, _) => rejected("its syntax is wrong"),
        (1153, _) => rejected(message),
        (_, state) if ["21", "22", "23", "42", "45"].iter().any(|class| state.starts_with(class)) => {
            rejected(message)
        }
        // A value that its column cannot take.
        (1265 | 1364 | 1366 | 3819, _) => rejected(message),
        _ => unavailable(message),
    };
    failure.caused_by(error)
}
