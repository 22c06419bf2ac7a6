//! `estorno doctor`.

use estorno_core::{
    checkup::{Finding, Grade, or_ok},
    config::Capture,
    environment::Environment,
    error::Recovery,
    text::one_line,
};
use estorno_engine::{
    checkup,
    files::{self, Project},
};
use estorno_store::Error;
use futures_util::future::join_all;
use serde_json::json;

use crate::{
    failure::{Failure, Outcome},
    operator::{
        Operator,
        concern::{Concern, Subject},
        status::Status,
    },
    options::Options,
    output::{count, word},
};

pub async fn run(options: &Options) -> Outcome {
    let environment = files::environment();
    let basics = files::load_basics(&options.config, &environment)?;
    let operator = super::with_peers(super::open(&basics.database, &environment)?, basics, options);
    let project = Project::load(&options.config, &environment);
    let mut findings = or_ok("configuration", configuration(&project), "the files are valid");
    let (of_database, has_tables) = database(&operator).await;
    findings.extend(of_database);
    let mut topics = Vec::new();
    if has_tables {
        match operator.status().await {
            Ok(status) => {
                findings.extend(wal(&operator.basics.capture, &status, &environment).await);
                findings.extend(stored_state(&status));
                topics = operator.store().recent_topics().await?;
            }
            Err(failure) => {
                findings.extend(failure.messages().iter().map(|cause| Grade::Problem.of("progress", cause)))
            }
        }
    }
    if let Ok(project) = &project {
        findings.extend(checkup::examine(project, &environment, &topics).await);
    }
    findings.extend(peers(&operator).await);

    let is_healthy = findings.iter().all(|finding| finding.result != Grade::Problem);
    options.report_advice(&json!({"healthy": is_healthy, "findings": findings}), || describe(&findings))?;
    if is_healthy { Ok(()) } else { Err(Failure::Found) }
}

fn configuration(project: &Result<Project, Vec<estorno_core::source::Problem>>) -> Vec<Finding> {
    match project {
        Ok(project) => {
            let warnings = super::check::warnings(project).into_iter();
            warnings.map(|warning| Grade::Warning.of("configuration", warning)).collect()
        }
        Err(problems) => Vec::from_iter(problems.iter().map(|problem| {
            Grade::Problem
                .of("configuration", format!("{}: {}", problem.path, problem.message))
                .fix("`estorno check` shows the line; destinations are checked once the files are valid")
        })),
    }
}

/// Also says whether the tables can be used.
async fn database(operator: &Operator) -> (Vec<Finding>, bool) {
    let mut findings = match operator.store().examine().await {
        Ok(findings) => findings,
        Err(error) => {
            let fix = match error.recovery() {
                Recovery::Retry => "start it, or correct the host and port in `database`",
                _ => "correct the name, role, password or TLS settings in `database`",
            };
            return (vec![Grade::Problem.of("database", error.to_string()).fix(fix)], false);
        }
    };
    if findings.iter().any(|finding| finding.result == Grade::Problem) {
        return (findings, false);
    }
    let checked =
        async { operator.store().check_schema().await.and(operator.store().missing_objects().await) };
    let problems = match checked.await {
        Ok(missing) => Vec::from_iter(missing.iter().map(|missing| {
            let concern = Concern::of_lost(missing);
            Finding { fix: concern.advice(), ..Grade::Problem.of("tables", concern.what) }
        })),
        Err(error) => vec![with_its_own_fix("tables", &error)],
    };
    let has_tables = problems.is_empty();
    findings.extend(or_ok("tables", problems, "they are all there, in this binary's format"));
    (findings, has_tables)
}

fn with_its_own_fix(check: &str, error: &Error) -> Finding {
    Finding { fix: error.fix().map(str::to_owned), ..Grade::Problem.of(check, error.message()) }
}

async fn wal(config: &Capture, status: &Status, environment: &Environment) -> Vec<Finding> {
    let Some(capture) =
        status.capture.as_ref().filter(|capture| capture.has_to_do_with_wal() || !capture.sources.is_empty())
    else {
        return Vec::new();
    };
    let mut findings =
        Vec::from_iter(capture.problems().into_iter().map(|what| Grade::Problem.of("capture", what)));
    if let (true, Ok(database)) = (config.reads_wal, &config.wal_database) {
        let has_slot = capture.status.slot.is_some();
        let checked = async {
            let store = estorno_store::Store::open(database, environment)?;
            let Some(capture) = store.capture() else { return Ok(()) };
            capture.check_wal_settings(has_slot).await
        };
        findings.extend(checked.await.err().map(|error| {
            Grade::Problem
                .of("capture", error.message())
                .fix(error.fix().unwrap_or("give `wal_database` a direct connection"))
        }));
    }
    let unguarded = capture.status.warning().map(|warning| with_its_own_fix("capture", &warning));
    findings.extend(unguarded.map(|finding| Finding { result: Grade::Warning, ..finding }));
    let well = if config.reads_wal {
        "the WAL settings, the slot and the sources are in order"
    } else {
        "the sources are in order"
    };
    or_ok("capture", findings, well)
}

fn stored_state(status: &Status) -> Vec<Finding> {
    let of = |check, is_wanted: fn(&Subject) -> bool, fix: Option<&str>, well| {
        let found =
            status.problems.iter().filter(|concern| is_wanted(&concern.subject)).map(|concern| Finding {
                fix: fix.map(str::to_owned).or(concern.advice()),
                ..Grade::Problem.of(check, &concern.what)
            });
        or_ok(check, found, well)
    };
    let add_route = "add a route for the topics that `estorno events list --state unrouted` shows, or run \
                     `estorno events discard --unrouted --topic TOPIC`";
    let no_unrouted =
        if status.unrouted > 0 { "a route that has yet to run may match them" } else { "there are none" };
    let stalls = status.stalls.iter().map(|stall| Grade::Problem.of("progress", stall.concern().what));
    let nodes = match status.nodes.len() {
        0 => Grade::Warning.of("nodes", "none is running, so nothing moves").fix("start `estorno run`"),
        nodes => Grade::Ok.of("nodes", format!("{nodes} running")),
    };
    [
        of("unrouted events", |subject| *subject == Subject::Unrouted, Some(add_route), no_unrouted),
        of("orphaned routes", |subject| matches!(subject, Subject::OrphanRoute(_)), None, "there are none"),
        vec![nodes],
        or_ok("progress", stalls, "no work is stalled"),
    ]
    .concat()
}

async fn peers(operator: &Operator) -> Vec<Finding> {
    let checks = operator.services.all[1..].iter().map(async |peer| {
        let check = format!("peer {}", peer.name);
        match peer
            .ask(|store| async move { store.handlings(&[]).await.and(store.recent_topics().await) })
            .await
        {
            Ok(_) => Grade::Ok.of(&check, "its outbox and inbox can be read"),
            Err(unknown) => Grade::Problem
                .of(&check, unknown.cause)
                .fix("correct its `database`, and give the role `SELECT` on Estorno's tables"),
        }
    });
    join_all(checks).await
}

fn describe(findings: &[Finding]) -> String {
    let width = findings.iter().map(|finding| finding.check.chars().count()).max().unwrap_or(0);
    let lines = findings.iter().map(|Finding { check, result, detail, fix }| {
        let fix = fix.as_ref().map(|fix| format!("\n{:8} {:width$}  fix: {}", "", "", one_line(fix)));
        format!("{:8} {check:width$}  {}{}\n", word(result), one_line(detail), fix.unwrap_or_default())
    });
    let [problems, warnings] = [Grade::Problem, Grade::Warning]
        .map(|grade| count(findings.iter().filter(|finding| finding.result == grade).count(), &word(grade)));
    format!("{}\n{problems}, {warnings}.", String::from_iter(lines))
}
