//! `estorno flows`.

use std::sync::Arc;

use estorno_core::{
    config::Basics,
    flow::{Arrow, Comparison, Flow, FlowState, Instance},
    limits,
    text::{nearest, one_line},
};
use estorno_engine::{
    files::{self, Flows},
    trace::By,
};
use estorno_store::FlowFilter;
use serde_json::json;

use crate::{
    Options,
    failure::{Failure, Outcome},
    output::{age, count, fields, table},
};

#[derive(clap::Subcommand)]
pub enum Command {
    /// List instances, newest first
    List {
        /// Only those of this flow
        #[arg(long)]
        name: Option<String>,
        /// Only open, done, undone or overdue ones
        #[arg(long, value_parser = parse_state)]
        state: Option<FlowState>,
        /// The most rows to show
        #[arg(long, default_value_t = 100, value_parser = super::limit_parser())]
        limit: usize,
    },
    /// Show an instance as it is now, and its timeline
    Show { name: String, correlation_id: String },
    /// Draw a flow as a Mermaid diagram
    Graph {
        name: String,
        /// Lay over it what the newest instances did, and mark the differences
        #[arg(long)]
        observed: bool,
        #[command(flatten)]
        sample: Sample,
    },
    /// List where the newest instances differ from the file; exits with 1 on an arrow that it does not declare
    Compare {
        name: String,
        #[command(flatten)]
        sample: Sample,
    },
    /// End an instance that was settled in some other way
    Resolve {
        name: String,
        correlation_id: String,
        #[arg(long = "as", value_name = "done|undone", value_parser = parse_end)]
        state: FlowState,
        /// How you know
        #[arg(long)]
        note: String,
    },
    /// Drop the instances of a flow whose file is gone
    Forget { name: String },
}

#[derive(clap::Args)]
pub struct Sample {
    /// How many instances to observe
    #[arg(long, default_value_t = 1000, value_parser = super::up_to(limits::OBSERVED_INSTANCES))]
    instances: usize,
}

fn parse_state(text: &str) -> Result<FlowState, &'static str> {
    serde_json::from_value(text.into()).map_err(|_| "use open, done, undone or overdue")
}

fn parse_end(text: &str) -> Result<FlowState, &'static str> {
    parse_state(text)
        .ok()
        .filter(|state| matches!(state, FlowState::Done | FlowState::Undone))
        .ok_or("use done or undone")
}

pub(super) fn load(basics: &Basics) -> Outcome<Flows> {
    Ok(files::load_flows(&basics.flows, &basics.others)?)
}

fn find(basics: &Basics, name: &str) -> Outcome<Arc<Flow>> {
    find_among(&load(basics)?, basics, name)
}

fn find_among(flows: &Flows, basics: &Basics, name: &str) -> Outcome<Arc<Flow>> {
    flows.get(name).cloned().ok_or_else(|| {
        let hint = nearest(name, flows.keys().map(String::as_str));
        let hint = hint.map_or(format!("{} has no file", basics.flows.path.display()), |found| {
            format!("did you mean `{found}`?")
        });
        Failure::usage(format!("no flow is named `{}`; {hint}", one_line(name)))
    })
}

pub async fn run(options: &Options, command: Command) -> Outcome {
    if let Command::Graph { name, observed: false, .. } = &command {
        let flow = find(&files::load_basics(&options.config, &files::environment())?, name)?;
        return draw(options, &flow, &flow.compare(None));
    }
    let (services, basics) = super::connect_to_all(options).await?;
    match command {
        Command::List { name, state, limit } => {
            let flows = load(&basics)?;
            name.iter().try_for_each(|name| find_among(&flows, &basics, name).map(drop))?;
            let instances = services
                .store
                .instances(&FlowFilter { flow: name, state, ..FlowFilter::default() }, limit)
                .await?;
            options.report(&instances, || describe_list(&instances, &flows))?;
            super::note_limit(instances.len(), limit);
            Ok(())
        }
        Command::Show { name, correlation_id } => {
            let (flow, now) = (find(&basics, &name)?, services.store.clock().await?);
            let filter = FlowFilter {
                flow: Some(name),
                correlation_ids: vec![correlation_id.clone()],
                ..FlowFilter::default()
            };
            let mut found = services.store.instances(&filter, 1).await?;
            // The trace names a service that cannot be read.
            let is_known = services.judge(&flow, &mut found, now).await.is_ok();
            let instance = found.pop().ok_or_else(|| missing(&correlation_id, ""))?;
            let mut trace = services
                .trace(&correlation_id, Some(By::Correlation), &basics.others.consumers, limits::TRACED)
                .await;
            trace.flows.clear();
            let report = json!({"instance": instance, "awaited": flow.awaited(&instance), "trace": trace});
            options.report(&report, || {
                format!(
                    "{}\n\n{}",
                    describe(&flow, &instance),
                    super::trace::describe(&correlation_id, &trace)
                )
            })?;
            if is_known { Ok(()) } else { Err(Failure::Found) }
        }
        Command::Graph { name, sample, .. } => {
            let flow = find(&basics, &name)?;
            draw(options, &flow, &services.observe(&flow, sample.instances).await?)
        }
        Command::Compare { name, sample } => {
            let comparison = services.observe(&*find(&basics, &name)?, sample.instances).await?;
            options.report(&comparison, || describe_comparison(&comparison))?;
            if comparison.arrows.iter().all(|arrow| arrow.declared) { Ok(()) } else { Err(Failure::Found) }
        }
        Command::Resolve { name, correlation_id, state, note } => {
            if !services.store.resolve_instance(&name, &correlation_id, state, &one_line(&note)).await? {
                return Err(missing(&correlation_id, ", or it has ended"));
            }
            options.report(&json!({"state": state}), || format!("The instance is {}.", state.as_str()))
        }
        Command::Forget { name } if load(&basics)?.contains_key(&name) => {
            Err(Failure::Failed(format!("the flow `{name}` still has its file")))
        }
        Command::Forget { name } => match services.store.forget_flow(&name).await? {
            true => options.report(&json!({"flow": name, "result": "forgotten"}), || {
                format!("The flow `{name}` is forgotten.")
            }),
            false => Err(Failure::Failed(format!("no flow named `{}` has run here", one_line(&name)))),
        },
    }
}

fn missing(correlation_id: &str, more: &str) -> Failure {
    Failure::Failed(format!(
        "no instance of this flow has the correlation id `{}`{more}: see `estorno flows list`",
        one_line(correlation_id)
    ))
}

fn draw(options: &Options, flow: &Flow, comparison: &Comparison) -> Outcome {
    let diagram = flow.diagram(comparison);
    options.report(&json!({"mermaid": diagram}), || diagram.clone())
}

fn describe_list(instances: &[Instance], flows: &Flows) -> String {
    let rows = instances.iter().map(|each| {
        let awaited = flows.get(&each.flow).map(|flow| flow.awaited(each).join(" or ")).unwrap_or_default();
        let (state, key) = (each.state.as_str().to_owned(), each.key.clone().unwrap_or_default());
        [each.flow.clone(), each.correlation_id.clone(), key, state, age(Some(each.started_at)), awaited]
    });
    if instances.is_empty() {
        "No instance matches.".to_owned()
    } else {
        table(["FLOW", "CORRELATION ID", "KEY", "STATE", "AGE", "AWAITS"], rows)
    }
}

fn describe(flow: &Flow, instance: &Instance) -> String {
    fields([
        ("flow", Some(format!("{} {}", flow.name, instance.correlation_id))),
        ("state", Some(instance.state.as_str().to_owned())),
        ("awaits", Some(flow.awaited(instance).join(" or ")).filter(|awaited| !awaited.is_empty())),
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
