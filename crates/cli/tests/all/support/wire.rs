//! A TCP proxy whose open connections can go silent, as they do behind a firewall that has forgotten them.

use tokio::{
    io::copy_bidirectional,
    net::{TcpListener, TcpStream},
    sync::watch,
    task::JoinSet,
};

pub struct Wire {
    /// The server's, with the proxy's port.
    pub url: String,
    silence: watch::Sender<()>,
    _listener: JoinSet<()>,
}

impl Wire {
    pub async fn to(url: &str) -> Self {
        let (listener, silence) = (TcpListener::bind("127.0.0.1:0").await.unwrap(), watch::Sender::new(()));
        let mut url = url::Url::parse(url).unwrap();
        let target = format!("{}:{}", url.host_str().unwrap(), url.port().unwrap());
        url.set_port(Some(listener.local_addr().unwrap().port())).unwrap();
        let silencer = silence.clone();
        let accept = async move {
            let mut connections = JoinSet::new();
            while let Ok((mut client, _)) = listener.accept().await {
                let (mut server, mut silenced) =
                    (TcpStream::connect(&target).await.unwrap(), silencer.subscribe());
                [&client, &server].iter().for_each(|end| end.set_nodelay(true).unwrap());
                connections.spawn(async move {
                    tokio::select! {
                        _ = copy_bidirectional(&mut client, &mut server) => {}
                        _ = silenced.changed() => std::future::pending().await,
                    }
                });
            }
        };
        Self { url: url.into(), silence, _listener: JoinSet::from_iter([accept]) }
    }

    /// New connections still work.
    pub fn go_silent(&self) {
        self.silence.send_replace(());
    }
}
