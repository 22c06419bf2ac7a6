//! `HTTPS_PROXY`, `HTTP_PROXY`, `ALL_PROXY` and `NO_PROXY`.

use std::{
    error::Error,
    io,
    net::IpAddr,
    pin::Pin,
    sync::LazyLock,
    task::{Context, Poll},
};

use futures_util::future::BoxFuture;
use http::{Uri, uri::Scheme};
use hyper::rt::{Read, ReadBufCursor, Write};
use hyper_util::{
    client::{
        legacy::connect::{Connected, Connection, HttpConnector, proxy::Tunnel},
        proxy::matcher::{Intercept, Matcher},
    },
    rt::TokioIo,
};
use tokio::net::TcpStream;
use tower_service::Service;

static PROXIES: LazyLock<Matcher> = LazyLock::new(Matcher::from_env);

/// Plain HTTP to this machine or its link never takes one, since the address would mean the proxy's own. A cloud's
/// credentials come that way.
pub(crate) fn proxy_for(target: &Uri) -> Option<Intercept> {
    let is_local = |host: &str| {
        host == "localhost"
            || host.trim_matches(['[', ']']).parse().is_ok_and(|address: IpAddr| {
                address.is_loopback() || matches!(address, IpAddr::V4(address) if address.is_link_local())
            })
    };
    PROXIES.intercept(target).filter(|_| !(is_plain(target) && target.host().is_some_and(is_local)))
}

/// Opens a connection to `target` as a request would, and sends nothing on it.
pub async fn reach(target: Uri) -> Result<(), String> {
    let link = Egress(crate::client::tcp(None)).call(target).await;
    link.map(drop).map_err(|error| crate::client::root_cause(&*error))
}

pub(crate) fn is_plain(target: &Uri) -> bool {
    target.scheme() == Some(&Scheme::HTTP)
}

#[derive(Clone)]
pub(crate) struct Egress(pub HttpConnector);

pub(crate) struct Link {
    socket: TokioIo<TcpStream>,
    /// The other end is a proxy that takes whole URLs.
    is_forwarded: bool,
}

impl Service<Uri> for Egress {
    type Response = Link;
    type Error = Box<dyn Error + Send + Sync>;
    type Future = BoxFuture<'static, Result<Link, Self::Error>>;

    fn poll_ready(&mut self, context: &mut Context) -> Poll<Result<(), Self::Error>> {
        self.0.poll_ready(context).map_err(Into::into)
    }

    fn call(&mut self, target: Uri) -> Self::Future {
        let mut tcp = self.0.clone();
        Box::pin(async move {
            let (socket, is_forwarded) = match proxy_for(&target) {
                None => (tcp.call(target).await?, false),
                Some(proxy) if !is_plain(proxy.uri()) => {
                    return Err("a proxy's own URL must start with http://".into());
                }
                Some(proxy) if is_plain(&target) => (tcp.call(proxy.uri().clone()).await?, true),
                Some(proxy) => {
                    let tunnel = Tunnel::new(proxy.uri().clone(), tcp);
                    let mut tunnel = proxy.basic_auth().cloned().into_iter().fold(tunnel, Tunnel::with_auth);
                    let opened = tunnel.call(target).await;
                    (
                        opened.map_err(|error| {
                            format!("through the proxy: {}", crate::client::root_cause(&error))
                        })?,
                        false,
                    )
                }
            };
            Ok(Link { socket, is_forwarded })
        })
    }
}

impl Connection for Link {
    fn connected(&self) -> Connected {
        self.socket.connected().proxy(self.is_forwarded)
    }
}

impl Read for Link {
    fn poll_read(
        mut self: Pin<&mut Self>,
        context: &mut Context,
        buffer: ReadBufCursor,
    ) -> Poll<io::Result<()>> {
        Pin::new(&mut self.socket).poll_read(context, buffer)
    }
}

impl Write for Link {
    fn poll_write(mut self: Pin<&mut Self>, context: &mut Context, bytes: &[u8]) -> Poll<io::Result<usize>> {
        Pin::new(&mut self.socket).poll_write(context, bytes)
    }

    fn poll_flush(mut self: Pin<&mut Self>, context: &mut Context) -> Poll<io::Result<()>> {
        Pin::new(&mut self.socket).poll_flush(context)
    }

    fn poll_shutdown(mut self: Pin<&mut Self>, context: &mut Context) -> Poll<io::Result<()>> {
        Pin::new(&mut self.socket).poll_shutdown(context)
    }
}
