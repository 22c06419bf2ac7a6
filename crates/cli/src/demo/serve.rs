//! `estorno demo --serve`: the shop stays open, and now and then leaves something for an operator to repair.

use std::{fs, path::Path, sync::Arc, time::Duration};

use super::{
    network::Network,
    node::{Node, install_tables},
    shop::{Order, Shop},
};
use crate::{
    failure::{Doing, Outcome},
    output::print,
};

/// About a day's worth, which bounds the files.
const ORDERS: i64 = 200_000;
/// So that there is something to see at once.
const FIRST_ORDERS: i64 = 60;

pub async fn run(folder: &Path, port: u16) -> Outcome {
    install_tables(folder).await?;
    let shop = Arc::new(Shop::open(folder, true).doing("open the shop")?);
    let network = Network::serve(&shop, true).await?;
    let mut node = Node::new(folder, &network)?;
    let config = include_str!("estorno.toml").replace("127.0.0.1:0", &format!("127.0.0.1:{port}"))
        + include_str!("serve.toml");
    // A refund that fails for this long halts its saga.
    let saga = include_str!("order.toml").replace("/refund\"\n", "/refund\"\nretry = { within = \"4s\" }\n");
    fs::create_dir(folder.join("flows"))
        .and_then(|()| fs::write(folder.join("flows/order.toml"), include_str!("flow.toml")))
        .and_then(|()| fs::write(folder.join("sagas/order.toml"), saga))
        .and_then(|()| fs::write(folder.join("estorno.toml"), config))
        .doing("write the configuration")?;
    node.start()?;
    let url = node.url().await?;
    let folder = folder.display();
    print(&format!(
        "The console is at {url}\n\n\
         The shop takes orders until Ctrl-C. Now and then a refund gets stuck or an invoice is parked: retry them there.\n\
         The commands work too, as in: estorno -c {folder}/estorno.toml status"
    ))?;
    for id in 1..=ORDERS {
        shop.place(&Order::numbered(id)).doing("place an order")?;
        // The pace swells and ebbs, which gives the charts a shape.
        let gap = if id < FIRST_ORDERS { 20. } else { 500. + 300. * (id as f64 / 20.).sin() };
        tokio::time::sleep(Duration::from_millis(gap as u64)).await;
        node.check_alive()?;
    }
    std::future::pending().await
}
