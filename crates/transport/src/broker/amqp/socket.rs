//! A consumer's connection, on which every frame that comes is mended first.

use std::{
    io::{self, Read, Write},
    net::SocketAddr,
    pin::Pin,
    task::{Context, Poll},
    time::{Duration, Instant},
};

use async_rs::{Runtime, Tokio, traits::Reactor, util::RuntimeParts};
use futures_util::{
    AsyncRead, AsyncReadExt, AsyncWrite, Stream, TryStreamExt, io::BufReader, stream::try_unfold,
};
use lapin::{
    AsyncTcpStream, Connection, ConnectionProperties,
    tcp::{AMQPUriTcpExt, TLSConfig},
    uri::AMQPUri,
};

use super::frames::{HEAD_BYTES, mend};

/// Far above any `frame_max` in use, and below what the first bytes of another protocol would claim.
const FRAME_BYTES: usize = 128 << 20;

pub(super) async fn connect(
    address: &AMQPUri,
    properties: ConnectionProperties,
) -> lapin::Result<Connection> {
    // The client takes its kind of socket from its runtime, and TLS must be below the mending.
    let runtime = Runtime::new(RuntimeParts::new(Tokio::current(), Mending(Tokio::current())));
    let open = async |address: AMQPUri, _| {
        let socket =
            address.connect_with_config_async(TLSConfig::default(), &Runtime::tokio_current()).await?;
        Ok(AsyncTcpStream::Plain(Socket::over(socket)))
    };
    Connection::connector(address.clone(), runtime, open, properties).await
}

struct Socket {
    reader: Pin<Box<dyn AsyncRead + Send>>,
    writer: Pin<Box<dyn AsyncWrite + Send>>,
}

impl Socket {
    fn over(socket: impl AsyncRead + AsyncWrite + Send + 'static) -> Self {
        let (reader, writer) = socket.split();
        let frames = try_unfold(BufReader::with_capacity(64 << 10, reader), async |mut reader| {
            let mut frame = vec![0; HEAD_BYTES];
            reader.read_exact(&mut frame).await?;
            let size = frame[3..].iter().fold(0, |size, byte| size << 8 | usize::from(*byte));
            if size > FRAME_BYTES {
                return Err(io::Error::other("the server does not speak AMQP 0-9-1"));
            }
            frame.resize(HEAD_BYTES + size + 1, 0);
            reader.read_exact(&mut frame[HEAD_BYTES..]).await?;
            Ok(Some((mend(frame), reader)))
        });
        Self { reader: Box::pin(Box::pin(frames).into_async_read()), writer: Box::pin(writer) }
    }
}

impl AsyncRead for Socket {
    fn poll_read(
        mut self: Pin<&mut Self>,
        context: &mut Context,
        buffer: &mut [u8],
    ) -> Poll<io::Result<usize>> {
        self.reader.as_mut().poll_read(context, buffer)
    }
}

impl AsyncWrite for Socket {
    fn poll_write(mut self: Pin<&mut Self>, context: &mut Context, bytes: &[u8]) -> Poll<io::Result<usize>> {
        self.writer.as_mut().poll_write(context, bytes)
    }

    fn poll_flush(mut self: Pin<&mut Self>, context: &mut Context) -> Poll<io::Result<()>> {
        self.writer.as_mut().poll_flush(context)
    }

    fn poll_close(mut self: Pin<&mut Self>, context: &mut Context) -> Poll<io::Result<()>> {
        self.writer.as_mut().poll_close(context)
    }
}

#[derive(Debug, Clone)]
struct Mending(Tokio);

impl Reactor for Mending {
    type TcpStream = Socket;
    type Sleep = <Tokio as Reactor>::Sleep;

    fn register<H: Read + Write + std::os::fd::AsFd + std::os::fd::AsRawFd + Send + 'static>(
        &self,
        socket: H,
    ) -> io::Result<impl AsyncRead + AsyncWrite + Send + Unpin + 'static> {
        self.0.register(socket)
    }

    fn sleep(&self, duration: Duration) -> Self::Sleep {
        self.0.sleep(duration)
    }

    fn interval(&self, period: Duration) -> impl Stream<Item = Instant> + Send + 'static {
        self.0.interval(period)
    }

    fn tcp_connect_addr(
        &self,
        address: SocketAddr,
    ) -> impl Future<Output = io::Result<Socket>> + Send + 'static {
        let connecting = self.0.tcp_connect_addr(address);
        async { connecting.await.map(Socket::over) }
    }
}
