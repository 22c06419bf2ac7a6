//! A TCP proxy whose open connections can go silent, as they do behind a firewall that has forgotten them.

use tokio::{
    io::{AsyncReadExt, AsyncWriteExt, copy},
    net::{TcpListener, TcpStream},
    sync::watch,
    task::JoinSet,
};

pub struct Wire {
    /// The server's, with the proxy's port.
    pub url: String,
    /// How many of the server's packets were left out.
    pub lost: watch::Receiver<usize>,
    silence: watch::Sender<()>,
    _listener: JoinSet<()>,
}

impl Wire {
    pub async fn to(url: &str) -> Self {
        Self::losing(url, |_| false).await
    }

    pub async fn losing(url: &str, is_lost: fn(&[u8]) -> bool) -> Self {
        let (listener, silence) = (TcpListener::bind("127.0.0.1:0").await.unwrap(), watch::Sender::new(()));
        let mut url = url::Url::parse(url).unwrap();
        let target = format!("{}:{}", url.host_str().unwrap(), url.port().unwrap());
        url.set_port(Some(listener.local_addr().unwrap().port())).unwrap();
        let silencer = silence.clone();
        let (losses, lost) = watch::channel(0);
        let accept = async move {
            let mut connections = JoinSet::new();
            while let Ok((mut client, _)) = listener.accept().await {
                let (mut server, mut silenced) =
                    (TcpStream::connect(&target).await.unwrap(), silencer.subscribe());
                [&client, &server].iter().for_each(|end| end.set_nodelay(true).unwrap());
                let losses = losses.clone();
                connections.spawn(async move {
                    let ((mut from_client, mut to_client), (mut from_server, mut to_server)) =
                        (client.split(), server.split());
                    let answer = async {
                        let mut packet = vec![0; 1 << 16];
                        while let Ok(size @ 1..) = from_server.read(&mut packet).await {
                            if is_lost(&packet[..size]) {
                                losses.send_modify(|count| *count += 1);
                            } else if to_client.write_all(&packet[..size]).await.is_err() {
                                break;
                            }
                        }
                    };
                    tokio::select! {
                        _ = copy(&mut from_client, &mut to_server) => {}
                        () = answer => {}
                        _ = silenced.changed() => std::future::pending().await,
                    }
                });
            }
        };
        Self { url: url.into(), lost, silence, _listener: JoinSet::from_iter([accept]) }
    }

    /// New connections still work.
    pub fn go_silent(&self) {
        self.silence.send_replace(());
    }
}
