//! `estorno rehearse`.

use std::{collections::BTreeSet, path::PathBuf, sync::Arc, time::Duration};

use estorno_core::{
    config::{Config, Destination, Route, origin_of},
    environment::{Environment, Unresolved},
    error::Result,
    invalid, limits,
    probe::State,
    saga::{Definition, Run},
    source::parse_duration,
    text::{check_known, one_line},
};
use estorno_engine::{
    files::{self, Project},
    rehearse::{Check, Finding, KeyedEndpoint, Probes, Rehearsal, Sample},
    services::Services,
};
use serde_json::json;

use crate::{
    commands::typed_name,
    failure::{Doing, Failure, Outcome},
    options::Options,
    output::{count, table},
};

const BROKER_SETTLE: Duration = Duration::from_secs(1);

#[derive(clap::Args)]
#[group(skip)]
#[command(group(clap::ArgGroup::new("subject").required(true)))]
pub struct Args {
    /// A saga, whose participants are checked
    #[arg(group = "subject", value_parser = typed_name)]
    saga: Option<String>,
    /// Check the consumer of this route, instead
    #[arg(long, group = "subject", value_parser = typed_name)]
    route: Option<String>,
    /// Check this endpoint, which takes idempotency keys, instead
    #[arg(long, group = "subject", value_name = "URL")]
    endpoint: Option<String>,
    /// The saga's input, the event's payload or the request's body. Each {{ run }} in it becomes a new number for each trial
    #[arg(long, value_name = "FILE")]
    input: PathBuf,
    /// The events' topic. Default: the route's, if it has just one
    #[arg(long, conflicts_with_all = ["saga", "endpoint"])]
    topic: Option<String>,
    /// The events' type. Default: the topic
    #[arg(long = "type", value_name = "TYPE", conflicts_with_all = ["saga", "endpoint"])]
    kind: Option<String>,
    /// The endpoint's method
    #[arg(long, default_value = "POST", conflicts_with_all = ["saga", "route"])]
    method: http::Method,
    /// A header for the endpoint, such as 'Authorization: Bearer ${TOKEN}'
    #[arg(long, value_name = "NAME: VALUE", conflicts_with_all = ["saga", "route"])]
    header: Vec<String>,
    /// Wait this long before each look, for services that apply a call later. Default: none, or 1s behind a broker
    #[arg(long, value_name = "DURATION", value_parser = parse_duration)]
    settle: Option<Duration>,
    /// How often each race is run. More find a narrower window
    #[arg(long, default_value_t = 10, value_parser = super::up_to(1000))]
    races: usize,
    /// Make the calls without asking
    #[arg(long)]
    yes: bool,
}

enum Subject<'a> {
    Saga(&'a str, &'a Arc<Definition>),
    Route(&'a Route, Sample),
    Endpoint(KeyedEndpoint),
}

pub async fn run(options: &Options, args: Args) -> Outcome {
    let environment = files::environment();
    let Project { config, sagas, .. } = Project::load(&options.config, &environment)?;
    let input = String::from_utf8(super::read_input(&args.input, limits::PAYLOAD_BYTES)?)
        .map_err(|_| Failure::usage("the input is not UTF-8"))?;
    let subject = match (&args.saga, &args.route, &args.endpoint) {
        (Some(name), ..) => {
            check_known("saga", name, sagas.keys().map(String::as_str)).map_err(Failure::usage)?;
            Subject::Saga(name, &sagas[name])
        }
        (_, Some(name), _) => route(&config, name, &args).map_err(Failure::usage)?,
        (.., url) => {
            endpoint(url.as_deref().unwrap_or_default(), &args, &environment).map_err(Failure::usage)?
        }
    };
    let services = Services::new(
        &config.service,
        super::open_to_read(&config.database, &environment)?,
        &config.peers,
        &environment,
    );
    let probes = Probes::new(&config.probes, &services)?;
    let (hosts, settle) = match &subject {
        Subject::Saga(_, definition) => (definition.hosts(&environment), Duration::ZERO),
        Subject::Route(route, _) if matches!(route.to, Destination::Broker(_)) => {
            (Sample::host(route).into_iter().collect(), BROKER_SETTLE)
        }
        Subject::Route(route, _) => (Sample::host(route).into_iter().collect(), Duration::ZERO),
        Subject::Endpoint(endpoint) => (origin_of(&endpoint.url).into_iter().collect(), Duration::ZERO),
    };
    let places = probes.places().collect();
    let rehearsal = Rehearsal::new(
        probes,
        (&environment, &config.capacity),
        input.trim_start_matches('\u{feff}'),
        args.settle.unwrap_or(settle),
        args.races,
    );
    if let Subject::Saga(..) = subject {
        Run::parse_input(super::refuse_empty("input", rehearsal.fresh_input().as_bytes())?)
            .map_err(Failure::usage)?;
    }
    ask(&hosts, &places, args.yes)?;
    rehearsal.check_probes().await.map_err(|error| Failure::Failed(error.to_string()))?;
    let checks = match &subject {
        Subject::Saga(name, definition) => rehearsal.saga(name, definition).await,
        Subject::Route(route, sample) => rehearsal.route(route, &config.service, sample).await,
        Subject::Endpoint(endpoint) => rehearsal.endpoint(endpoint).await,
    };
    let passed = checks.iter().filter(|check| matches!(check.result, Finding::Passed)).count();
    let has_fault =
        checks.iter().any(|check| matches!(check.result, Finding::Broken { .. } | Finding::Failed { .. }));
    options.report(&json!({"sound": passed > 0 && passed == checks.len(), "checks": checks}), || {
        describe(&checks)
    })?;
    if has_fault || passed == 0 { Err(Failure::Found) } else { Ok(()) }
}

fn route<'a>(config: &'a Config, name: &str, args: &Args) -> Result<Subject<'a>> {
    check_known("route", name, config.routes.iter().map(|route| route.name.as_str()))?;
    let route = config.routes.iter().find(|route| route.name == name).expect("it is known");
    Sample::host(route).ok_or_else(|| invalid!("only a route to HTTP or to a broker can be rehearsed"))?;
    let only_topic = Some(&route.topics[0]).filter(|topic| route.topics.len() == 1 && !topic.contains('*'));
    let topic = args
        .topic
        .as_ref()
        .or(only_topic)
        .ok_or_else(|| invalid!("this route takes several topics: choose one with --topic"))?;
    Ok(Subject::Route(route, Sample { topic: topic.clone(), kind: args.kind.clone() }))
}

fn endpoint<'a>(url: &str, args: &Args, environment: &Environment) -> Result<Subject<'a>> {
    let texts = Vec::from_iter(
        args.header.iter().map(String::as_str).chain([url]).filter_map(|text| Unresolved::parse(text).ok()),
    );
    let resolve = |text: &str| Unresolved::parse(text)?.resolve(environment);
    let url = Some(resolve(url)?).filter(|url| url.starts_with("http") && origin_of(url).is_some());
    let header = |line: &String| {
        let (name, value) =
            line.split_once(':').ok_or_else(|| invalid!("a --header is a name, a colon and a value"))?;
        Ok((name.to_owned(), resolve(value.trim())?))
    };
    Ok(Subject::Endpoint(KeyedEndpoint {
        variables: texts.iter().flat_map(Unresolved::variables).map(str::to_owned).collect(),
        method: args.method.clone(),
        url: url.ok_or_else(|| invalid!("--endpoint is a URL that starts with http:// or https://"))?,
        headers: args.header.iter().map(header).collect::<Result<_>>()?,
    }))
}

fn ask(hosts: &BTreeSet<String>, probed: &BTreeSet<String>, is_agreed: bool) -> Outcome {
    let list =
        |places: &BTreeSet<String>| String::from_iter(places.iter().map(|place| format!("\n  {place}")));
    eprintln!("This makes real calls, with real effects, to:{}", list(hosts));
    eprintln!(
        "{}{}",
        if probed.is_empty() {
            "There is no `[[probe]]`, so only answers can be judged."
        } else {
            "It reads:"
        },
        list(probed)
    );
    if is_agreed {
        return Ok(());
    }
    eprint!("Is that a test environment? [y/N] ");
    let mut answer = String::new();
    std::io::stdin().read_line(&mut answer).doing("read the answer")?;
    match &*answer.trim().to_lowercase() {
        "y" | "yes" => Ok(()),
        _ => Err(Failure::usage("no call was made; answer y, or pass --yes")),
    }
}

fn describe(checks: &[Check]) -> String {
    let result = |check: &Check| match &check.result {
        Finding::Passed => "ok".to_owned(),
        Finding::Broken { .. } => "BROKEN".to_owned(),
        Finding::Unjudged { why } => format!("not judged: {why}"),
        Finding::Failed { why } => format!("FAILED: {why}"),
    };
    let rows = checks.iter().map(|check| [check.subject.clone(), check.check.to_owned(), result(check)]);
    let mut parts = vec![format!("\n{}", table(["SUBJECT", "CHECK", "RESULT"], rows))];
    for Check { subject, host, check, result } in checks {
        let Finding::Broken { rule, happened, fix, before, after } = result else { continue };
        let state = |label, state: &State| {
            String::from_iter(state.0.iter().map(|(name, text)| {
                format!("  {label}{}: {}\n", one_line(name), one_line(&text.replace('\n', "; ")))
            }))
        };
        let host = host.as_deref().unwrap_or("no host");
        let before = state("Before:  ", before);
        let after = state("After:   ", after);
        parts.push(format!(
            "The {subject} ({host}) broke a rule: {}.\n  Check:   {check}\n  Seen:    {}\n{before}{after}  Fix:     {fix}",
            rule.name(),
            one_line(happened)
        ));
    }
    let number = |is: fn(&Finding) -> bool| checks.iter().filter(|check| is(&check.result)).count();
    let passed = number(|result| matches!(result, Finding::Passed));
    let broken = number(|result| matches!(result, Finding::Broken { .. }));
    let failed = number(|result| matches!(result, Finding::Failed { .. }));
    let unjudged = number(|result| matches!(result, Finding::Unjudged { .. }));
    parts.push(format!(
        "{} passed, {broken} broken, {failed} failed, {unjudged} not judged.",
        count(passed, "check")
    ));
    parts.extend((passed + broken + failed == 0).then(|| "Nothing could be judged.".to_owned()));
    parts.extend(
        (passed > 0 && broken == 0)
            .then(|| "A race that passes is evidence, not proof: --races runs more.".to_owned()),
    );
    parts.join("\n\n")
}
