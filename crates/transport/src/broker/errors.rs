//! What every broker's errors have in common.

use std::time::Duration;

use estorno_core::error::{Error, Kind, Result};

/// For an error of a broker's client library.
pub(super) fn unavailable(cause: impl std::error::Error + Send + Sync + 'static) -> Error {
    Kind::Unavailable.wrap(cause)
}

pub(super) fn no_answer(timeout: Duration) -> Error {
    Kind::Unavailable.error(format!("no answer within {timeout:?}"))
}

pub(super) async fn within<T>(timeout: Duration, work: impl Future<Output = Result<T>>) -> Result<T> {
    tokio::time::timeout(timeout, work).await.unwrap_or_else(|_| Err(no_answer(timeout)))
}
