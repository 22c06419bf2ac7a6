//! `estorno flows`.

use std::sync::Arc;

use estorno_core::{
    config::Basics,
    error::Result,
    flow::{Arrow, Comparison, Flow, FlowState, Instance},
    invalid, limits,
};
use estorno_engine::files::{self, Flows};
use estorno_store::FlowFilter;
use serde_json::json;

use crate::{
    commands::typed_name,
    failure::{Failure, Outcome},
    operator::flows::{self, InstanceReport},
    options::Options,
    output::{age, count, fields, table},
};

#[derive(clap::Subcommand)]
pub enum Command {
    /// List instances, newest first
    List {
        /// Only those of this flow
        #[arg(long, value_parser = typed_name)]
        name: Option<String>,
        /// Only open, done, undone or overdue ones
        #[arg(long, value_parser = parse_state)]
        state: Option<FlowState>,
        /// The most rows to show
        #[arg(long, default_value_t = 100, value_parser = super::limit_parser())]
        limit: usize,
    },
    /// Show an instance as it is now, and its timeline
    Show {
        #[arg(value_parser = typed_name)]
        name: String,
        correlation_id: String,
    },
    /// Draw a flow as a Mermaid diagram
    Graph {
        #[arg(value_parser = typed_name)]
        name: String,
        /// Lay over it what the newest instances did, and mark the differences
        #[arg(long)]
        observed: bool,
        #[command(flatten)]
        sample: Sample,
    },
    /// List where the newest instances differ from the file; exits with 1 on an arrow that it does not declare
    Compare {
        #[arg(value_parser = typed_name)]
        name: String,
        #[command(flatten)]
        sample: Sample,
    },
    /// End an instance that was settled in some other way
    Resolve {
        #[arg(value_parser = typed_name)]
        name: String,
        correlation_id: String,
        #[arg(long = "as", value_name = "done|undone", value_parser = parse_end)]
        state: FlowState,
        /// How you know
        #[arg(long)]
        note: String,
    },
    /// Drop the instances of a flow whose file is gone
    Forget {
        #[arg(value_parser = typed_name)]
        name: String,
    },
}

#[derive(clap::Args)]
pub struct Sample {
    /// How many instances to observe
    #[arg(long, default_value_t = 1000, value_parser = super::up_to(limits::OBSERVED_INSTANCES))]
    instances: usize,
}

fn parse_state(text: &str) -> Result<FlowState> {
    serde_json::from_value(text.into()).map_err(|_| invalid!("use open, done, undone or overdue"))
}

fn parse_end(text: &str) -> Result<FlowState> {
    parse_state(text)
        .ok()
        .filter(|state| matches!(state, FlowState::Done | FlowState::Undone))
        .ok_or_else(|| invalid!("use done or undone"))
}

/// A name with no file is wrong usage.
fn find(basics: &Basics, name: &str) -> Outcome<Arc<Flow>> {
    flows::find(basics, name).map_err(|failure| match failure {
        Failure::Missing(message) => Failure::usage(message),
        other => other,
    })
}

pub async fn run(options: &Options, command: Command) -> Outcome {
    if let Command::Graph { name, observed: false, .. } = &command {
        let flow = find(&files::load_basics(&options.config, &files::environment())?, name)?;
        return draw(options, &flow, &flow.compare(None));
    }
    let operator = super::operator(options).await?;
    let services = &operator.services;
    let basics = &operator.basics;
    match command {
        Command::List { name, state, limit } => {
            name.iter().try_for_each(|name| find(basics, name).map(drop))?;
            let filter = FlowFilter { flow: name, state, ..FlowFilter::default() };
            let flows = flows::load(basics)?;
            let instances = services.store.instances(&filter, limit).await?;
            options.report(&instances, || describe_list(&instances, &flows))?;
            super::note_limit(instances.len(), limit);
            Ok(())
        }
        Command::Show { name, correlation_id } => {
            let report = operator.instance(&find(basics, &name)?.name, &correlation_id).await?;
            let timeline = || super::trace::describe(&correlation_id, &report.trace);
            options.report(&report, || format!("{}\n\n{}", describe(&report), timeline()))?;
            if report.is_known { Ok(()) } else { Err(Failure::Found) }
        }
        Command::Graph { name, sample, .. } => {
            let flow = find(basics, &name)?;
            draw(options, &flow, &services.observe(&flow, sample.instances).await?)
        }
        Command::Compare { name, sample } => {
            let comparison = services.observe(&*find(basics, &name)?, sample.instances).await?;
            options.report(&comparison, || describe_comparison(&comparison))?;
            if comparison.arrows.iter().all(|arrow| arrow.declared) { Ok(()) } else { Err(Failure::Found) }
        }
        Command::Resolve { name, correlation_id, state, note } => {
            let resolved = operator.resolve_instance(&name, &correlation_id, state, &note).await?;
            options.report(&resolved, || format!("The instance is {}.", state.as_str()))
        }
        Command::Forget { name } => {
            let changed = operator.forget_flow(name).await?;
            options.report(&changed, || format!("The flow `{}` is forgotten.", changed.flow))
        }
    }
}

fn draw(options: &Options, flow: &Flow, comparison: &Comparison) -> Outcome {
    let diagram = flow.diagram(comparison);
    options.report(&json!({"mermaid": diagram}), || diagram.clone())
}

fn describe_list(instances: &[Instance], flows: &Flows) -> String {
    let rows = instances.iter().map(|each| {
        let awaited = flows.get(&each.flow).map(|flow| flow.awaited(each).join(" or ")).unwrap_or_default();
        let state = each.state.as_str().to_owned();
        let key = each.key.clone().unwrap_or_default();
        [each.flow.clone(), each.correlation_id.clone(), key, state, age(Some(each.started_at)), awaited]
    });
    if instances.is_empty() {
        "No instance matches.".to_owned()
    } else {
        table(["FLOW", "CORRELATION ID", "KEY", "STATE", "AGE", "AWAITS"], rows)
    }
}

fn describe(InstanceReport { instance, awaited, .. }: &InstanceReport) -> String {
    fields([
        ("flow", Some(format!("{} {}", instance.flow, instance.correlation_id))),
        ("state", Some(instance.state.as_str().to_owned())),
        ("awaits", Some(awaited.join(" or ")).filter(|awaited| !awaited.is_empty())),
        ("deadline", Some(format!("{:.3}", instance.deadline_at))),
        ("ended", instance.ended_at.map(|time| format!("{time:.3}"))),
        ("note", instance.note.clone()),
    ])
}

fn describe_comparison(Comparison { instances, arrows }: &Comparison) -> String {
    let row = |arrow: &Arrow| {
        let difference = match arrow {
            Arrow { from: None, .. } => "not declared: it has no `causation_id`, or its cause was not found",
            Arrow { declared: false, .. } => "not declared",
            Arrow { seen: 0, .. } => "never seen",
            _ => "",
        };
        [
            arrow.from.clone().unwrap_or("?".to_owned()),
            arrow.to.clone(),
            arrow.seen.to_string(),
            difference.to_owned(),
        ]
    };
    let arrows = table(["CAUSE", "EVENT", "SEEN", "DIFFERENCE"], arrows.iter().map(row));
    format!("In the newest {}:\n\n{arrows}", count(instances.unwrap_or(0), "instance"))
}
