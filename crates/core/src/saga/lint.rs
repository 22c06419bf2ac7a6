//! Mistakes in a saga file that can be found without running it.

use cel::{
    IdedExpr,
    common::ast::{Expr, LiteralValue},
};

use estorno_protocol::signature::SigningKey;

use super::definition::{Definition, Endpoint, Step};
use crate::{
    environment::Environment,
    expression::{Expression, children},
    limits,
    source::{Problem, Source},
    template::Template,
    text::check_name,
};

pub(super) fn check(definition: &Definition, source: Source) -> Result<(), Problem> {
    let steps = &definition.steps;
    if !(1..=limits::STEPS).contains(&steps.len()) {
        return Err(source.problem(format!("a saga has 1 to {} steps, each under [[step]]", limits::STEPS)));
    }
    for (index, step) in steps.iter().enumerate() {
        let earlier = &steps[..index];
        let blame = |message| source.problem_at(step.span.clone(), message);
        check_step(step, earlier).map_err(blame)?;
        step.when.iter().try_for_each(|when| check_names(when, earlier, false)).map_err(blame)?;
        let compensate = step.compensate.iter().map(|endpoint| (endpoint, &steps[..=index]));
        for (endpoint, known) in std::iter::once((&step.action, earlier)).chain(compensate) {
            check_endpoint(endpoint, known)
                .map_err(|message| source.problem_at(endpoint.span.clone(), message))?;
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

fn check_endpoint(endpoint: &Endpoint, known: &[Step]) -> Result<(), String> {
    let mut request = endpoint.templates().flat_map(Template::expressions).chain(endpoint.body_expression());
    request.try_for_each(|expression| check_names(expression, known, false))?;
    let mut verdicts = endpoint.done_when.iter().chain(&endpoint.refused_when);
    verdicts.try_for_each(|expression| check_names(expression, known, true))
}

fn check_names(expression: &Expression, known: &[Step], has_response: bool) -> Result<(), String> {
    let mut names = vec!["input", "steps"];
    names.extend(has_response.then_some("response"));
    walk(expression.tree(), &mut names, known)
}

/// CEL's type names, which `type(x) == int` uses as values.
const TYPES: [&str; 11] =
    ["int", "uint", "double", "bool", "string", "bytes", "list", "map", "null_type", "type", "google"];

fn walk<'a>(tree: &'a IdedExpr, names: &mut Vec<&'a str>, known: &[Step]) -> Result<(), String> {
    let is_steps = |tree: &IdedExpr| matches!(&tree.expr, Expr::Ident(name) if name == "steps");
    let check_output = |name: &str| match known.iter().any(|step| step.name == name) {
        true => Ok(()),
        false => Err(format!("`steps.{name}` names no step that can have run by then")),
    };
    let mut rest = children(tree);
    match &tree.expr {
        Expr::Ident(name) if !names.contains(&name.as_str()) && !TYPES.contains(&name.as_str()) => {
            return Err(format!(
                "an expression names `{name}`, but here it can use only: {}",
                names.join(", ")
            ));
        }
        Expr::Select(select) if is_steps(&select.operand) => check_output(&select.field)?,
        Expr::Call(call) => match (call.target.as_deref(), call.args.as_slice()) {
            (_, [map, IdedExpr { expr: Expr::Literal(LiteralValue::String(name)), .. }]) if is_steps(map) => {
                check_output(name.inner())?;
            }
            // A bare name before a call may be a namespace, as in `optional.of(x)`.
            (Some(IdedExpr { expr: Expr::Ident(_), .. }), _) => _ = rest.remove(0),
            _ => {}
        },
        _ => {}
    }
    let outer = names.len();
    if let Expr::Comprehension(each) = &tree.expr {
        names.extend([&each.iter_var, &each.accu_var].into_iter().chain(&each.iter_var2).map(String::as_str));
    }
    rest.into_iter().try_for_each(|child| walk(child, names, known))?;
    names.truncate(outer);
    Ok(())
}
