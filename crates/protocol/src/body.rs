//! Reading bodies within a limit.

use std::{error::Error, time::Duration};

use bytes::{Bytes, BytesMut};
use futures_util::{Stream, StreamExt, stream};
use http::StatusCode;
use http_body::Body;
use http_body_util::{BodyExt, LengthLimitError, Limited};

use crate::Problem;

const TIMEOUT: Duration = Duration::from_secs(30);

/// A request's whole body.
pub async fn read_request<B>(body: B, limit: usize) -> Result<Bytes, Problem>
where
    B: Body<Error: Into<Box<dyn Error + Send + Sync>>>,
{
    let too_large = || {
        Problem::new(StatusCode::PAYLOAD_TOO_LARGE, format!("the body is over the limit of {limit} bytes"))
    };
    if body.size_hint().lower() > limit as u64 {
        return Err(too_large());
    }
    match tokio::time::timeout(TIMEOUT, Limited::new(body, limit).collect()).await {
        Ok(Ok(collected)) => Ok(collected.to_bytes()),
        Ok(Err(error)) if error.is::<LengthLimitError>() => Err(too_large()),
        Ok(Err(error)) => Err(Problem::bad_request(error)),
        Err(_) => Err(Problem::new(
            StatusCode::REQUEST_TIMEOUT,
            format!("the body did not arrive within {TIMEOUT:?}"),
        )),
    }
}

/// Reads until the body ends, or more than `limit` bytes have come.
pub async fn read_start<B: Body<Data = Bytes> + Unpin>(
    body: &mut B,
    limit: usize,
) -> Result<Bytes, B::Error> {
    let mut start = BytesMut::new();
    while start.len() <= limit
        && let Some(frame) = body.frame().await
    {
        start.extend_from_slice(&frame?.into_data().unwrap_or_default());
    }
    Ok(start.freeze())
}

/// Puts back what [`read_start`] took.
pub fn rejoin<B: Body<Data = Bytes>>(start: Bytes, rest: B) -> impl Stream<Item = Result<Bytes, B::Error>> {
    stream::iter([Ok(start)]).chain(rest.into_data_stream())
}
