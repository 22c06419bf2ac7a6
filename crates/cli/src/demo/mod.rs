//! `estorno demo`: a shop of five services under faults, and a ledger of how it ended.

mod ledger;
mod naive;
mod network;
mod node;
mod serve;
mod shop;

use std::{path::Path, sync::Arc, time::Duration};

use indicatif::{ProgressBar, ProgressStyle};
use serde_json::json;
use tokio::time::{Instant, interval};

use self::{
    ledger::Ledger,
    naive::Naive,
    network::Network,
    node::Node,
    shop::{Order, Shop},
};
use crate::{
    commands::run::stop_on_signal,
    failure::{Doing, Failure, Outcome},
    options::Options,
};

const ORDERS: i64 = 300;
const ORDER_GAP: Duration = Duration::from_millis(40);
/// The coordinator is killed this often, in orders, and stays dead for `DOWNTIME` orders.
const KILL_EVERY: i64 = 70;
const DOWNTIME: i64 = 10;
const PATIENCE: Duration = Duration::from_secs(90);

#[derive(clap::Args)]
pub struct Args {
    /// Run the same shop and faults without Estorno
    #[arg(long)]
    naive: bool,
    /// Keep the shop running until Ctrl-C, with the console on
    #[arg(long, conflicts_with = "naive")]
    serve: bool,
    /// The console's port, on 127.0.0.1
    #[arg(long, requires = "serve", default_value_t = 7070)]
    port: u16,
}

/// What takes an order through the other services.
enum Coordinator {
    Estorno(Node),
    Naive(Naive),
}

impl Coordinator {
    async fn kill(&mut self) -> Outcome<&'static str> {
        match self {
            Self::Estorno(node) => node.kill().await.map(|()| "kill -9 of `estorno run`"),
            Self::Naive(naive) => {
                naive.crash();
                Ok("the orders service crashes, and forgets what it was doing")
            }
        }
    }

    fn restart(&mut self) -> Outcome {
        match self {
            Self::Estorno(node) => node.start()?,
            Self::Naive(naive) => naive.restart(),
        }
        Ok(())
    }

    async fn is_idle(&mut self) -> Outcome<bool> {
        match self {
            Self::Estorno(node) => node.is_idle().await,
            Self::Naive(naive) => Ok(naive.is_idle()),
        }
    }
}

pub async fn run(options: &Options, args: Args) -> Outcome {
    let stop = stop_on_signal()?;
    let folder =
        tempfile::Builder::new().prefix("estorno-demo-").tempdir().doing("create a temporary folder")?;
    if args.serve {
        return stop.run_until_cancelled(serve::run(folder.path(), args.port)).await.unwrap_or(Ok(()));
    }
    let how = if args.naive { "without Estorno: plain retries, and no guards" } else { "with Estorno" };
    eprintln!("{ORDERS} orders through five services, each with its own SQLite file, {how}.");
    eprintln!("Payments and deliveries get refused, replies get lost, and messages get repeated.\n");
    let traded = stop.run_until_cancelled(trade(folder.path(), !args.naive)).await;
    let (ledger, faults) = traded.ok_or_else(|| Failure::Failed("interrupted".into()))??;
    let report = json!({"balanced": ledger.is_balanced(), "ledger": ledger, "faults": faults});
    options.report(&report, || {
        let verdict = match (ledger.is_balanced(), args.naive) {
            (true, false) => {
                "The ledger balances. To see the same faults without Estorno: estorno demo --naive"
            }
            (true, true) => "The ledger balances.",
            (false, _) => "The ledger does not balance.",
        };
        format!("\n{faults}\n\n{ledger}\n\n{verdict}")
    })?;
    if ledger.is_balanced() { Ok(()) } else { Err(Failure::Found) }
}

async fn trade(folder: &Path, with_estorno: bool) -> Outcome<(Ledger, network::Faults)> {
    if with_estorno {
        node::install_tables(folder).await?;
    }
    let shop = Arc::new(Shop::open(folder, with_estorno).doing("open the shop")?);
    let network = Network::serve(&shop, false).await?;
    let mut coordinator = match with_estorno {
        true => Coordinator::Estorno(Node::new(folder, &network)?),
        false => Coordinator::Naive(Naive::new(network.urls.clone())),
    };
    coordinator.restart()?;

    let style = ProgressStyle::with_template("{bar:40} {pos}/{len} orders ended, {msg}")
        .expect("the template is valid");
    let bar = ProgressBar::new(ORDERS as u64).with_style(style);
    let mut ticks = interval(ORDER_GAP);
    let mut kills = 0;
    let deadline = Instant::now() + PATIENCE;
    for id in 1.. {
        ticks.tick().await;
        if id <= ORDERS {
            let order = Order::numbered(id);
            shop.place(&order).doing("place an order")?;
            if let Coordinator::Naive(naive) = &mut coordinator {
                naive.fulfil(order);
            }
            if id % KILL_EVERY == 0 {
                let what = coordinator.kill().await?;
                kills += 1;
                bar.suspend(|| eprintln!("after order {id}: {what}"));
            } else if id % KILL_EVERY == DOWNTIME && kills > 0 {
                coordinator.restart()?;
            }
        } else if coordinator.is_idle().await? || Instant::now() > deadline {
            break;
        }
        bar.set_position(shop.ended_orders().doing("count the orders")?);
        bar.set_message(format!("{} placed", id.min(ORDERS)));
    }
    bar.finish_and_clear();
    coordinator.kill().await?;
    Ok((Ledger::read(&shop).doing("read the ledger")?, network.faults(kills)))
}
