//! Which kind of error each of the driver's is. Postgres translates its messages, so only their codes count.

use std::{error::Error as _, io};

use estorno_core::{
    error::{Error, Kind},
    text::one_line,
};
use tokio_postgres::error::{Severity, SqlState};

use crate::error::{rejected, unavailable};

pub(crate) fn failure(error: tokio_postgres::Error) -> Error {
    let Some(refusal) = error.as_db_error() else { return unavailable(describe(&error)).caused_by(error) };
    // The detail is left out, because it quotes rows.
    let message = one_line(refusal.message());
    let failure = match (refusal.code().code(), refusal.parsed_severity()) {
        ("28000" | "28P01" | "3D000" | "42501", _) => Kind::Setup.error(format!("Postgres: {message}")),
        ("ES001", _) => copied(),
        ("53300", _) => Kind::TooManyConnections.error(message),
        ("55P03", _) => Kind::Blocked.error(message),
        (code, Some(Severity::Error)) if !["08", "25", "40", "53", "57", "58"].contains(&&code[..2]) => {
            rejected(message)
        }
        _ => unavailable(message),
    };
    failure.caused_by(error)
}

/// While connecting, an error that comes from neither the server nor the network is one of the settings.
pub(super) fn failure_to_connect(error: tokio_postgres::Error) -> Error {
    let is_the_networks = error.source().is_none_or(|cause| cause.is::<io::Error>()) && !is_about_tls(&error);
    match error.as_db_error().is_some() || is_the_networks {
        true => failure(error),
        false => Kind::Setup.error(format!("Postgres: {}", describe(&error))).caused_by(error),
    }
}

pub(super) fn is_about_tls(error: &tokio_postgres::Error) -> bool {
    let of_socket = error.source().and_then(|cause| cause.downcast_ref::<io::Error>()?.get_ref());
    of_socket.is_some_and(|cause| cause.is::<rustls::Error>())
}

pub(crate) fn copied() -> Error {
    Kind::Copied
        .error("this database was copied from another, so its routes' progress must be found again")
        .with_fix("once the copy is complete, run `estorno migrate` or `estorno run`")
}

/// The code with which the server refused, if it did.
pub(crate) fn sql_state(error: &Error) -> Option<&SqlState> {
    error.source()?.downcast_ref::<tokio_postgres::Error>()?.code()
}

fn describe(error: &tokio_postgres::Error) -> String {
    error.source().map_or_else(|| error.to_string(), |cause| format!("{error}: {cause}"))
}
