//! `estorno routes`.

use crate::{
    commands::typed_name,
    failure::Outcome,
    operator::routes::{RouteChange, RouteReport},
    options::Options,
    output::{age, count, table},
};

#[derive(clap::Subcommand)]
pub enum Command {
    /// Show every route that the database knows, and how far behind it is
    List,
    /// Stop delivering on a route, and keep its events
    Pause {
        #[arg(value_parser = typed_name)]
        name: String,
    },
    /// Deliver on a paused route again
    Resume {
        #[arg(value_parser = typed_name)]
        name: String,
    },
    /// Keep a route's progress under a new name
    Rename {
        #[arg(value_parser = typed_name)]
        old: String,
        #[arg(value_parser = typed_name)]
        new: String,
    },
    /// Stop reporting the messages that a route's broker lost
    AcceptGap {
        #[arg(value_parser = typed_name)]
        name: String,
    },
    /// Drop the progress of a route that has left the configuration, and give up what it still owes
    Forget {
        #[arg(value_parser = typed_name)]
        name: String,
        /// Also delete the undelivered messages of a broker, of which the route has the only copy
        #[arg(long)]
        yes: bool,
    },
}

pub async fn run(options: &Options, command: Command) -> Outcome {
    let operator = super::operator(options).await?;
    let (name, change) = match command {
        Command::List => {
            let routes = operator.routes().await?;
            let none =
                || options.with_config("This database has no routes yet: `estorno run` registers them.");
            return options.report(&routes, || if routes.is_empty() { none() } else { describe(&routes) });
        }
        Command::Pause { name } => (name, RouteChange::Pause),
        Command::Resume { name } => (name, RouteChange::Resume),
        Command::Rename { old, new } => (old, RouteChange::Rename(new)),
        Command::AcceptGap { name } => (name, RouteChange::AcceptGap),
        Command::Forget { name, yes } => (name, RouteChange::Forget { is_confirmed: yes }),
    };
    let changed = operator.change_route(name, change).await?;
    options.report(&changed, || {
        let deleted = changed
            .deleted
            .map(|deleted| format!(" That deleted {}.", count(deleted, "undelivered message")));
        format!("The route `{}` is {}.{}", changed.route, changed.result, deleted.unwrap_or_default())
    })
}

pub(super) fn describe(routes: &[RouteReport]) -> String {
    let rows = routes.iter().map(|RouteReport { status, state, .. }| {
        let more = if status.is_capped() { "+" } else { "" };
        let [held, parked, waiting] =
            [status.held, status.parked, status.waiting].map(|count| count.to_string());
        [
            status.name.clone(),
            state.to_string(),
            format!("{}{more}", status.pending),
            held,
            parked,
            waiting,
            age(status.oldest_undelivered),
        ]
    });
    table(["ROUTE", "STATE", "PENDING", "HELD", "PARKED", "WAITING", "OLDEST"], rows)
}
