//! Whether what a configuration names can be reached, and will keep what it is given. No event is sent.

use std::{collections::BTreeSet, time::Duration};

use estorno_core::{
    checkup::{Finding, Grade},
    config::{Broker, Credentials, Destination, Route},
    environment::Environment,
};
use estorno_transport::{Caller, Callers};
use futures_util::{FutureExt, StreamExt, stream};
use tokio::{net::TcpStream, time::timeout};

use crate::{files::Project, relay::fit_to_show};

const PATIENCE: Duration = Duration::from_secs(5);
const AT_ONCE: usize = 16;

/// `recent_topics` stand in for the patterns of routes. Each says whether its events have keys.
pub async fn examine(
    project: &Project,
    environment: &Environment,
    recent_topics: &[(String, bool)],
) -> Vec<Finding> {
    let mut checks = Vec::new();
    for route in &project.config.routes {
        checks.push(examine_route(route, environment, recent_topics).boxed());
    }
    let participants = BTreeSet::from_iter(project.sagas.values().flat_map(|saga| saga.hosts(environment)));
    for origin in participants {
        checks.push(async move { vec![knock("participant", &origin, Path::AsCalls).await] }.boxed());
    }
    let routes = project.config.routes.iter();
    let of_routes =
        routes.map(|route| (format!("route {}", route.name), route.to.without_secrets(), &route.credentials));
    let participants = project.config.capacity.by_origin.iter();
    let of_participants =
        participants.map(|(origin, own)| ("participant".to_owned(), origin.clone(), &own.credentials));
    let callers = Callers::default();
    for (check, origin, credentials) in of_routes.chain(of_participants) {
        if *credentials != Credentials::default() {
            let caller = callers.with(credentials);
            checks.push(async move { vec![try_credentials(&check, &origin, &caller).await] }.boxed());
        }
    }
    for proxy in &project.config.proxies {
        checks.push(
            async move {
                vec![knock(&format!("proxy {}", proxy.name), proxy.upstream.as_str(), Path::Direct).await]
            }
            .boxed(),
        );
    }
    stream::iter(checks).buffered(AT_ONCE).concat().await
}

async fn examine_route(
    route: &Route,
    environment: &Environment,
    recent_topics: &[(String, bool)],
) -> Vec<Finding> {
    let check = format!("route {}", route.name);
    let named = route.topics.iter().filter(|topic| !topic.contains('*'));
    let mut findings = Vec::new();
    if let Some(intake) = &route.from {
        findings.extend(examine_broker(&check, &intake.broker, named.clone().cloned().collect(), true).await);
        let keyed = named.clone().filter(|_| intake.identity.has_a_key());
        findings.extend(disorder(&check, &intake.broker, keyed.cloned().collect()));
    }
    match &route.to {
        Destination::Http { url, .. } => findings.push(knock(&check, url.as_str(), Path::AsCalls).await),
        Destination::Broker(broker) => {
            let recent = recent_topics.iter().filter(|(topic, _)| route.takes_from_outbox(topic));
            let topics = named.chain(recent.clone().map(|(topic, _)| topic));
            let place = |topic: &String| route.shape.place(topic, environment);
            findings.extend(examine_broker(&check, broker, topics.filter_map(place).collect(), false).await);
            let keyed = recent.filter(|(_, has_keys)| *has_keys).filter_map(|(topic, _)| place(topic));
            findings.extend(disorder(&check, broker, keyed.collect()));
        }
        _ => {}
    }
    let is_failure = |finding: &&mut Finding| matches!(finding.result, Grade::Problem | Grade::Unknown);
    for finding in findings.iter_mut().filter(is_failure) {
        finding.detail = fit_to_show(&finding.detail, route, environment);
    }
    findings
}

/// Takes the topics whose events have keys.
fn disorder(check: &str, broker: &Broker, keyed: BTreeSet<String>) -> impl Iterator<Item = Finding> {
    keyed.into_iter().filter(|topic| !broker.kind.keeps_order(topic)).map(move |topic| {
        Grade::Warning
            .of(check, format!("the events of `{topic}` have keys, and it is not FIFO, so it keeps no order"))
            .fix("if their order matters, use a queue or topic whose name ends in .fifo")
    })
}

async fn examine_broker(
    check: &str,
    broker: &Broker,
    topics: BTreeSet<String>,
    is_read: bool,
) -> Vec<Finding> {
    let address = broker.without_secrets();
    let topics = Vec::from_iter(topics);
    let examined = async { estorno_transport::publisher(broker, PATIENCE)?.examine(&topics, is_read).await };
    match examined.await {
        Ok(weaknesses) => {
            let looked_at = match topics.len() {
                0 => "no topic of it was looked at".to_owned(),
                _ => format!("looked at {}", topics.join(", ")),
            };
            let weaknesses =
                weaknesses.into_iter().map(|finding| Finding { check: check.to_owned(), ..finding });
            [Grade::Ok.of(check, format!("{address} answers; {looked_at}"))]
                .into_iter()
                .chain(weaknesses)
                .collect()
        }
        Err(cause) => vec![
            Grade::Problem
                .of(check, format!("cannot connect to {address}: {cause}"))
                .fix("start the broker, or correct the route's URL and credentials"),
        ],
    }
}

async fn try_credentials(check: &str, origin: &str, caller: &Caller) -> Finding {
    match caller.check(origin).await {
        Ok(()) => Grade::Ok.of(check, format!("the `auth` or `tls` for {origin} works")),
        Err(cause) => {
            Grade::Problem.of(check, cause.to_string()).fix("correct `auth` or `tls`, or start that server")
        }
    }
}

enum Path {
    /// Through `HTTPS_PROXY` and its kin, where they apply.
    AsCalls,
    Direct,
}

/// Only opens a connection, since any request might have an effect.
async fn knock(check: &str, url: &str, path: Path) -> Finding {
    let host_and_port = |url: url::Url| Some(format!("{}:{}", url.host()?, url.port_or_known_default()?));
    let address = url.parse().ok().and_then(host_and_port).unwrap_or_default();
    let connect = async {
        match path {
            Path::AsCalls => estorno_transport::reach(url.parse().map_err(|_| "the URL is invalid")?).await,
            Path::Direct => TcpStream::connect(&address).await.map(drop).map_err(|error| error.to_string()),
        }
    };
    let cause = match timeout(PATIENCE, connect).await {
        Ok(Ok(())) => return Grade::Ok.of(check, format!("{address} takes connections")),
        Ok(Err(cause)) => cause,
        Err(_) => format!("no answer within {PATIENCE:?}"),
    };
    Grade::Problem
        .of(check, format!("cannot connect to {address}: {cause}"))
        .fix("start that service, or correct its URL")
}
