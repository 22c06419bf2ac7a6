//! Reading bodies within a limit.

use std::{error::Error, sync::Arc, time::Duration};

use bytes::{Bytes, BytesMut};
use futures_util::{Stream, StreamExt, stream};
use http::StatusCode;
use http_body::Body;
use http_body_util::{BodyExt, LengthLimitError, Limited};
use tokio::sync::{OwnedSemaphorePermit, Semaphore};

use crate::Problem;

const TIMEOUT: Duration = Duration::from_secs(30);

fn too_large(limit: usize) -> Problem {
    Problem::new(StatusCode::PAYLOAD_TOO_LARGE, format!("the body is over the limit of {limit} bytes"))
}

fn check_declared(body: &impl Body, limit: usize) -> Result<(), Problem> {
    if body.size_hint().lower() > limit as u64 { Err(too_large(limit)) } else { Ok(()) }
}

/// A request's whole body.
pub async fn read_request<B>(body: B, limit: usize) -> Result<Bytes, Problem>
where
    B: Body<Error: Into<Box<dyn Error + Send + Sync>>>,
{
    check_declared(&body, limit)?;
    match tokio::time::timeout(TIMEOUT, Limited::new(body, limit).collect()).await {
        Ok(Ok(collected)) => Ok(collected.to_bytes()),
        Ok(Err(error)) if error.is::<LengthLimitError>() => Err(too_large(limit)),
        Ok(Err(error)) => Err(Problem::bad_request(error)),
        Err(_) => Err(Problem::new(
            StatusCode::REQUEST_TIMEOUT,
            format!("the body did not arrive within {TIMEOUT:?}"),
        )),
    }
}

/// The same, taking a permit of `room` for each byte and `extra` more. `None` if there are too few.
///
/// A body of unknown length takes them as it comes, so that a small one does not count as `limit`.
pub async fn read_reserving<B>(
    body: B,
    limit: usize,
    room: &Arc<Semaphore>,
    extra: usize,
) -> Result<Option<(Bytes, OwnedSemaphorePermit)>, Problem>
where
    B: Body<Data = Bytes, Error: Into<Box<dyn Error + Send + Sync>>>,
{
    check_declared(&body, limit)?;
    let reserve = |bytes: usize| room.clone().try_acquire_many_owned(bytes as u32).ok();
    let declared = body.size_hint().exact().map(|bytes| bytes as usize);
    let Some(mut place) = reserve(declared.unwrap_or(0) + extra) else { return Ok(None) };
    let mut has_room = true;
    let counted = body.map_frame(|frame| {
        if let Some(data) = frame.data_ref().filter(|_| declared.is_none() && has_room) {
            has_room = reserve(data.len()).map(|more| place.merge(more)).is_some();
        }
        // The rest is read and dropped, so that the client gets its answer.
        frame.map_data(|data| if has_room { data } else { Bytes::new() })
    });
    let body = read_request(counted, limit).await?;
    Ok(has_room.then_some((body, place)))
}

/// Reads until the body ends, or more than `limit` bytes have come.
pub async fn read_start<B: Body<Data = Bytes> + Unpin>(
    body: &mut B,
    limit: usize,
) -> Result<Bytes, B::Error> {
    let mut start = BytesMut::with_capacity(body.size_hint().lower().min(limit.min(1 << 20) as u64) as usize);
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
