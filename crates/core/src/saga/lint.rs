//! Mistakes in a saga file that can be found without running it.

use estorno_protocol::signature::SigningKey;

use super::definition::{Definition, Endpoint, Step};
use crate::{
    environment::Environment,
    expression::Expression,
    limits,
    names::Known,
    source::{Problem, Source},
    template::Template,
    text::check_name,
};

pub(super) fn check(definition: &Definition, source: Source) -> Result<(), Problem> {
    let steps = &definition.steps;
    if !(1..=limits::STEPS).contains(&steps.len()) {
        return Err(source.problem(format!("a saga has 1 to {} steps, each under [[step]]", limits::STEPS)));
    }
    let names: Vec<_> = steps.iter().map(|step| step.name.as_str()).collect();
    let after = |count: usize| {
        [
            Known { name: "input", fields: None },
            Known { name: "steps", fields: Some(&names[..count]) },
            Known { name: "response", fields: Some(&["status", "headers", "body"]) },
        ]
    };
    for (index, step) in steps.iter().enumerate() {
        check_step(step, &steps[..index]).map_err(|message| source.problem_at(step.span.clone(), message))?;
        check_names(source, step.span.start, &step.when, &after(index)[..2])?;
        let compensate = step.compensate.iter().map(|endpoint| (endpoint, after(index + 1)));
        for (endpoint, known) in std::iter::once((&step.action, after(index))).chain(compensate) {
            let request =
                endpoint.templates().flat_map(Template::expressions).chain(endpoint.body_expression());
            check_names(source, endpoint.span.start, request, &known[..2])?;
            check_names(
                source,
                endpoint.span.start,
                endpoint.done_when.iter().chain(&endpoint.refused_when),
                &known,
            )?;
        }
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
    let endpoints =
        definition.steps.iter().flat_map(|step| std::iter::once(&step.action).chain(&step.compensate));
    let blame = |name: &str, message| {
        let at = definition.text.find(&format!("${{{name}}}")).unwrap_or_default();
        source.problem_at(at..at + 1, message)
    };
    for name in endpoints.flat_map(Endpoint::variables) {
        environment.get(name).map_err(|message| blame(name, message))?;
    }
    for name in definition.steps.iter().filter_map(|step| step.secret.as_deref()) {
        environment.get(name).and_then(SigningKey::parse).map_err(|message| blame(name, message))?;
    }
    Ok(())
}

fn check_step(step: &Step, earlier: &[Step]) -> Result<(), String> {
    check_name("step", &step.name)?;
    let past_pivot = earlier.iter().any(|step| step.pivot);
    if earlier.iter().any(|other| other.name == step.name) {
        Err("two steps have this name".to_owned())
    } else if step.pivot && past_pivot {
        Err("a saga has at most one pivot".to_owned())
    } else if step.compensate.is_none() && !step.read_only && !step.pivot && !past_pivot {
        Err(format!(
            "the step `{}` cannot be undone: give it a `compensate`, or mark it `read_only = true` if it changes \
             nothing, or `pivot = true` if it is the point of no return",
            step.name
        ))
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
        expression.check_names(known).map_err(|message| {
            let at = from + source.text[from..].find(expression.source()).unwrap_or_default();
            source.problem_at(at..at + 1, message)
        })
    })
}
