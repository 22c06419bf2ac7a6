//! `estorno audit`.

use std::time::Duration;

use estorno_core::text::one_line;
use estorno_engine::audit::{Audit, ConsumerReport, Ids, Report};
use jiff::Timestamp;
use serde::Serialize;

use crate::{
    failure::{Failure, Outcome},
    operator::{Operator, events::parse_time, flows},
    options::Options,
    output::{Progress, count, duration, print, quote, table},
};

/// More ids than this go through a pipe.
const IDS_IN_A_LINE: usize = 5;

#[derive(clap::Args)]
pub struct Args {
    /// Only events written since then: a time such as 2026-01-31T00:00:00Z, or an age such as 2h. Default: all that are retained
    #[arg(long, value_name = "TIME", value_parser = parse_time)]
    since: Option<Timestamp>,
    /// Only events written before then
    #[arg(long, value_name = "TIME", value_parser = parse_time)]
    until: Option<Timestamp>,
    /// Also count it as a finding if a consumer's p99 is over its budget
    #[arg(long)]
    strict: bool,
    /// Print only the ids that this route's consumers are missing, one to a line, for `events replay --ids-from -`
    #[arg(long, value_name = "ROUTE", conflicts_with = "strict")]
    missing_on: Option<String>,
}

#[derive(Serialize)]
struct AuditResult<'a> {
    clean: bool,
    findings: Vec<Finding>,
    #[serde(flatten)]
    report: &'a Report,
}

#[derive(Serialize)]
struct Finding {
    what: String,
    /// What repairs it, or shows more.
    command: Option<String>,
}

pub async fn run(options: &Options, args: Args) -> Outcome {
    if args.since.zip(args.until).is_some_and(|(since, until)| since >= until) {
        return Err(Failure::usage("--since must come before --until"));
    }
    let Operator { services, basics, .. } = super::operator(options).await?;
    let audit = Audit {
        services: &services,
        basics: &basics,
        flows: &flows::load(&basics)?,
        since: args.since,
        until: args.until,
    };
    let progress = Progress::new("audited");
    let report = audit.run(|done, total| progress.show(done, total)).await?;
    drop(progress);
    if let Some(route) = &args.missing_on {
        return print_missing(route, &report);
    }
    let findings = findings(&report, &args, &options.program());
    let verdict = AuditResult { clean: findings.is_empty(), findings, report: &report };
    options.report(&verdict, || describe(&verdict))?;
    if verdict.clean { Ok(()) } else { Err(Failure::Found) }
}

fn print_missing(route: &str, report: &Report) -> Outcome {
    let consumers = Vec::from_iter(report.consumers.iter().filter(|consumer| consumer.route == route));
    if consumers.is_empty() {
        return Err(Failure::usage(format!(
            "no `[[consumer]]` has a route named `{}` that has run",
            one_line(route)
        )));
    }
    print(
        &Vec::from_iter(consumers.iter().flat_map(|consumer| &consumer.missing.ids).map(String::as_str))
            .join("\n"),
    )?;
    match consumers.iter().find(|consumer| consumer.unknown > 0) {
        Some(consumer) => Err(Failure::Failed(format!(
            "the consumer `{}` may be missing more: see `estorno audit`",
            consumer.name
        ))),
        None => Ok(()),
    }
}

fn examples(ids: &Ids) -> String {
    let shown = Vec::from_iter(ids.ids.iter().take(IDS_IN_A_LINE).map(|id| one_line(id)));
    match ids.count - shown.len() as u64 {
        0 => shown.join(", "),
        more => format!("{} and {more} more", shown.join(", ")),
    }
}

fn replay_command(
    ConsumerReport { route, missing, .. }: &ConsumerReport,
    report: &Report,
    estorno: &str,
) -> String {
    let replay = format!("{estorno} events replay --route {route}");
    if missing.count as usize <= IDS_IN_A_LINE {
        return format!("{replay} -- {}", Vec::from_iter(missing.ids.iter().map(|id| quote(id))).join(" "));
    }
    let since = report.since.map(|since| format!(" --since {since}")).unwrap_or_default();
    format!("{estorno} audit{since} --until {} --missing-on {route} | {replay} --ids-from -", report.until)
}

fn findings(report: &Report, args: &Args, estorno: &str) -> Vec<Finding> {
    let mut found = Vec::new();
    let mut note = |ids: &Ids, noun: &str, what: String, command: String| {
        let what = format!("{} {what}: {}", count(ids.count, noun), examples(ids));
        found.extend((ids.count > 0).then_some(Finding { what, command: Some(command) }));
    };
    for consumer @ ConsumerReport { name, service, missing, late, .. } in &report.consumers {
        let doubt = if consumer.handled == 0 {
            " (it has handled none, so check that its inbox uses this name)"
        } else {
            ""
        };
        note(
            missing,
            "event",
            format!("missing at the consumer `{name}`{doubt}"),
            replay_command(consumer, report, estorno),
        );
        let first = late.ids.first().map(|id| quote(id)).unwrap_or_default();
        note(
            late,
            "event",
            format!("late at the consumer `{name}`, still in a broker or set aside at `{service}`"),
            format!("{estorno} trace -- {first}"),
        );
    }
    for route in &report.routes {
        let name = &route.name;
        let (why, fix) = match &route.error {
            _ if route.paused => (" (it is paused)".to_owned(), format!("{estorno} routes resume {name}")),
            _ if report.nodes == 0 => (" (no node is running)".to_owned(), format!("{estorno} run")),
            error => (
                error.as_ref().map(|error| format!(" ({error})")).unwrap_or_default(),
                format!("{estorno} events list --route {name} --state held,waiting,pending"),
            ),
        };
        let list = format!("{estorno} events list --route {name}");
        note(&route.parked, "event", format!("parked on the route `{name}`"), list);
        note(&route.late, "event", format!("late on the route `{name}`{why}"), fix);
    }
    note(
        &report.unrouted,
        "event",
        "matched by no route".to_owned(),
        format!("{estorno} events list --state unrouted"),
    );
    let first = report.overdue_sagas.ids.first().and_then(|saga| saga.split_once(' '));
    let first = first.map(|(name, id)| format!("{} {}", quote(name), quote(id))).unwrap_or_default();
    note(
        &report.overdue_sagas,
        "saga",
        "stuck or overdue".to_owned(),
        format!("{estorno} sagas show -- {first}"),
    );
    for flow in &report.flows {
        let command = format!("{estorno} flows list --name {} --state overdue", flow.name);
        note(&flow.overdue, "instance", format!("of the flow `{}` overdue", flow.name), command);
    }
    let slow = report.consumers.iter().filter(|consumer| args.strict && is_slow(consumer));
    let slow = slow.map(|consumer| format!("The p99 of the consumer `{}` is over its budget", consumer.name));
    let unknown = report.unknown.iter().map(|unknown| format!("Unknown: {unknown}"));
    found.extend(slow.chain(unknown).map(|what| Finding { what, command: None }));
    found
}

fn is_slow(consumer: &ConsumerReport) -> bool {
    consumer.p99_ms > Some(consumer.budget_ms)
}

fn describe(AuditResult { findings, report, .. }: &AuditResult) -> String {
    let since = report.since.map(|since| format!("from {since:.0} ")).unwrap_or_default();
    let mut parts = vec![format!(
        "{} retained and written {since}until {:.0}.",
        count(report.events, "event"),
        report.until
    )];
    let routes = report.routes.iter().filter(|route| route.events > 0).map(|route| {
        let [events, delivered, on_its_way, late, parked, discarded] = [
            route.events,
            route.delivered,
            route.on_its_way,
            route.late.count,
            route.parked.count,
            route.discarded,
        ]
        .map(|count| count.to_string());
        [route.name.clone(), events, delivered, on_its_way, late, parked, discarded]
    });
    let header = ["ROUTE", "EVENTS", "DELIVERED", "ON ITS WAY", "LATE", "PARKED", "DISCARDED"];
    parts.extend((routes.clone().count() > 0).then(|| table(header, routes)));
    let time = |millis: Option<u64>| millis.map(Duration::from_millis).map(duration).unwrap_or_default();
    let consumers = report.consumers.iter().map(|each| {
        let [expected, handled, on_its_way, late, missing, unknown, discarded] = [
            each.expected,
            each.handled,
            each.on_its_way,
            each.late.count + each.undelivered,
            each.missing.count,
            each.unknown,
            each.discarded,
        ]
        .map(|count| count.to_string());
        let budget = match each.over_budget {
            0 => time(Some(each.budget_ms)),
            over => format!("{} ({over} took longer)", time(Some(each.budget_ms))),
        };
        [
            each.name.clone(),
            expected,
            handled,
            on_its_way,
            late,
            missing,
            unknown,
            discarded,
            time(each.p50_ms),
            time(each.p99_ms),
            time(each.max_ms),
            budget,
        ]
    });
    parts.push(match report.consumers.is_empty() {
        true => "No consumer was checked: declare each with `[[consumer]]`.".to_owned(),
        false => table(
            [
                "CONSUMER",
                "EXPECTED",
                "HANDLED",
                "ON ITS WAY",
                "LATE",
                "MISSING",
                "UNKNOWN",
                "DISCARDED",
                "P50",
                "P99",
                "MAX",
                "BUDGET",
            ],
            consumers,
        ),
    });
    parts.extend(findings.iter().map(|Finding { what, command }| match command {
        Some(command) => format!("{what}\n  {command}"),
        None => what.clone(),
    }));
    parts.extend(findings.is_empty().then(|| "Nothing is missing or overdue.".to_owned()));
    parts.join("\n\n")
}
