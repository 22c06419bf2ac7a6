//! Mistakes in a saga file that can be found without running it.

use estorno_protocol::signature::SigningKey;

use super::{
    endpoint::Endpoint,
    model::{Definition, Step, Work},
};
use crate::{
    environment::Environment,
    error::{Error, Result},
    expression::{Expression, Known},
    invalid,
    saga::place::Phase,
    source::{Problem, Source},
    template::Template,
};

impl Definition {
    /// Reads a file that a user wrote, and refuses one that breaks a rule.
    pub fn parse(source: Source) -> Result<Self, Problem> {
        let definition = Self::parse_pinned(source)?;
        check(&definition, source)?;
        Ok(definition)
    }
}

fn check(definition: &Definition, source: Source) -> Result<(), Problem> {
    for (index, step) in definition.steps.iter().enumerate() {
        check_step(definition, index).map_err(|error| source.blame(step.span.clone(), &error))?;
        check_expressions(definition, step, source)?;
    }
    let names: Vec<_> = definition.steps.iter().map(|step| step.name.as_str()).collect();
    check_names(source, 0, &definition.output, &known_after(&names))
}

const fn any<'a>(name: &'a str) -> Known<'a> {
    Known { name, fields: None }
}

fn known_after<'a>(steps: &'a [&'a str]) -> Vec<Known<'a>> {
    vec![
        any("input"),
        Known { name: "steps", fields: Some(steps) },
        Known { name: "saga", fields: Some(&["name", "id"]) },
    ]
}

fn check_expressions(definition: &Definition, step: &Step, source: Source) -> Result<(), Problem> {
    let earlier = definition.steps.iter().enumerate().filter(|(index, _)| step.follows(*index));
    let earlier: Vec<_> = earlier.map(|(_, step)| step.name.as_str()).collect();
    let with_itself = [&earlier[..], &[step.name.as_str()]].concat();
    let start = step.span.start;
    let before = known_after(&earlier);
    check_names(source, start, step.when.iter().chain(&step.for_each), &before)?;
    match &step.work {
        Work::Sleep(sleep) => check_names(source, start, sleep.expressions(), &before)?,
        // It is judged when it comes, which may be before any step has run.
        Work::Signal(signal) => {
            check_names(source, start, &signal.refused_when, &[any("input"), any("signal")])?;
            check_names(source, start, signal.timeout.iter().flat_map(Template::expressions), &before)?;
        }
        Work::Call(_) => check_names(source, start, step.timeout.expressions(), &before)?,
    }
    for (phase, steps) in [(Phase::Action, &earlier), (Phase::Compensate, &with_itself)] {
        let Some(endpoint) = step.endpoint(phase) else { continue };
        let mut known = known_after(steps);
        known.push(Known { name: "call", fields: Some(&["key"]) });
        known.extend(step.for_each.iter().flat_map(|_| [any("item"), any("index")]));
        check_names(source, endpoint.span.start, endpoint.expressions(), &known)?;
        known.push(Known { name: "response", fields: Some(&["status", "headers", "body", "type"]) });
        check_names(
            source,
            endpoint.span.start,
            endpoint.done_when.iter().chain(&endpoint.refused_when),
            &known,
        )?;
    }
    Ok(())
}

/// Refuses a definition whose calls could not be made in this environment.
pub fn missing_variables(
    definition: &Definition,
    path: &str,
    environment: &Environment,
) -> Result<(), Problem> {
    let source = Source { path, text: &definition.text };
    let blame = |name: &str, error: Error| {
        let at = definition.text.find(&format!("${{{name}}}")).unwrap_or_default();
        source.blame(at..at + 1, &error)
    };
    for name in definition.endpoints().flat_map(Endpoint::variables) {
        environment.get(name).map_err(|error| blame(name, error))?;
    }
    for name in definition.steps.iter().filter_map(|step| step.secret.as_deref()) {
        environment
            .get(name)
            .and_then(|secret| Ok(SigningKey::parse(secret)?))
            .map_err(|error| blame(name, error))?;
    }
    Ok(())
}

fn check_step(definition: &Definition, index: usize) -> Result<()> {
    let steps = &definition.steps;
    let step = &definition.steps[index];
    let name = &step.name;
    let pivot = definition.pivot();
    let is_past_pivot = pivot.is_some_and(|pivot| step.follows(pivot));
    let has_effect = matches!(step.work, Work::Call(_)) && !step.read_only;
    let signal = step.signal().map(|signal| &signal.name);
    if step.pivot && pivot != Some(index) {
        Err(invalid!("a saga has at most one pivot"))
    } else if step.pivot && step.for_each.is_some() {
        Err(invalid!("the pivot is one call, so it takes no `for_each`"))
    } else if let Some(pivot) =
        pivot.filter(|&pivot| !step.pivot && !is_past_pivot && !steps[pivot].follows(index))
    {
        Err(invalid!(
            "the step `{name}` runs beside the pivot `{}`, so it could fail when it is too late to undo: put one in \
             the other's `after`",
            steps[pivot].name
        ))
    } else if has_effect && step.compensate.is_none() && !step.pivot && !is_past_pivot {
        Err(invalid!(
            "the step `{name}` cannot be undone: give it a `compensate`, or mark it `read_only = true` if it changes \
             nothing, or `pivot = true` if it is the point of no return"
        ))
    } else if steps[..index].iter().filter_map(Step::signal).any(|other| Some(&other.name) == signal) {
        Err(invalid!("two steps wait for this signal, so a repeat of it would answer both"))
    } else {
        Ok(())
    }
}

/// Blames the line of the expression, or failing that the one where its table starts.
fn check_names<'a>(
    source: Source,
    from: usize,
    expressions: impl IntoIterator<Item = &'a Expression>,
    known: &[Known],
) -> Result<(), Problem> {
    expressions.into_iter().try_for_each(|expression| {
        expression.check_names(known).map_err(|error| {
            let at = from + source.text[from..].find(expression.source()).unwrap_or_default();
            source.blame(at..at + 1, &error)
        })
    })
}
