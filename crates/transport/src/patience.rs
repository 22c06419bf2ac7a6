//! Giving up on a client that stops sending its body, or stops reading its answer.

use std::{
    io::{self, IoSlice},
    pin::Pin,
    task::{Context, Poll, ready},
    time::Duration,
};

use bytes::Bytes;
use hyper::body::{Body, Frame, Incoming, SizeHint};
use tokio::{
    io::{AsyncRead, AsyncWrite, ReadBuf},
    net::TcpStream,
    sync::SemaphorePermit,
    time::{Sleep, sleep},
};

const LONGEST_STALL: Duration = Duration::from_secs(30);

#[derive(Default)]
struct Stall(Option<Pin<Box<Sleep>>>);

impl Stall {
    /// Passes a poll on, unless every poll has been pending for too long.
    fn watch<T>(&mut self, poll: Poll<T>, context: &mut Context) -> Poll<io::Result<T>> {
        if poll.is_ready() {
            self.0 = None;
            return poll.map(Ok);
        }
        ready!(self.0.get_or_insert_with(|| Box::pin(sleep(LONGEST_STALL))).as_mut().poll(context));
        Poll::Ready(Err(io::Error::new(
            io::ErrorKind::TimedOut,
            format!("the client stalled for {LONGEST_STALL:?}"),
        )))
    }
}

/// It keeps its place among the connections even if it is upgraded.
pub(crate) struct Connection {
    stream: TcpStream,
    stall: Stall,
    _place: SemaphorePermit<'static>,
}

impl Connection {
    pub fn new(stream: TcpStream, place: SemaphorePermit<'static>) -> Self {
        Self { stream, stall: Stall::default(), _place: place }
    }
}

impl AsyncRead for Connection {
    fn poll_read(
        mut self: Pin<&mut Self>,
        context: &mut Context,
        buffer: &mut ReadBuf,
    ) -> Poll<io::Result<()>> {
        Pin::new(&mut self.stream).poll_read(context, buffer)
    }
}

impl AsyncWrite for Connection {
    fn poll_write(self: Pin<&mut Self>, context: &mut Context, bytes: &[u8]) -> Poll<io::Result<usize>> {
        self.poll_write_vectored(context, &[IoSlice::new(bytes)])
    }

    fn poll_write_vectored(
        mut self: Pin<&mut Self>,
        context: &mut Context,
        parts: &[IoSlice],
    ) -> Poll<io::Result<usize>> {
        let written = Pin::new(&mut self.stream).poll_write_vectored(context, parts);
        self.stall.watch(written, context).map(Result::flatten)
    }

    fn is_write_vectored(&self) -> bool {
        true
    }

    fn poll_flush(mut self: Pin<&mut Self>, context: &mut Context) -> Poll<io::Result<()>> {
        Pin::new(&mut self.stream).poll_flush(context)
    }

    fn poll_shutdown(mut self: Pin<&mut Self>, context: &mut Context) -> Poll<io::Result<()>> {
        Pin::new(&mut self.stream).poll_shutdown(context)
    }
}

/// A request's body that is streamed on, and so may take any time as long as it moves.
pub(crate) struct Upload(Incoming, Stall);

impl From<Incoming> for Upload {
    fn from(body: Incoming) -> Self {
        Self(body, Stall::default())
    }
}

impl Body for Upload {
    type Data = Bytes;
    type Error = io::Error;

    fn poll_frame(mut self: Pin<&mut Self>, context: &mut Context) -> Poll<Option<io::Result<Frame<Bytes>>>> {
        let frame = Pin::new(&mut self.0).poll_frame(context).map_err(io::Error::other);
        self.1.watch(frame, context).map(|frame| frame.unwrap_or_else(|stalled| Some(Err(stalled))))
    }

    fn is_end_stream(&self) -> bool {
        self.0.is_end_stream()
    }

    fn size_hint(&self) -> SizeHint {
        self.0.size_hint()
    }
}
