//! Finds, before it runs, an expression that names something which will not be there.

use cel::{
    IdedExpr,
    common::ast::{Expr, LiteralValue},
};

use super::{Expression, children};
use crate::{error::Result, invalid};

/// A name that an expression may use.
#[derive(Clone, Copy)]
pub(crate) struct Known<'a> {
    pub name: &'a str,
    /// `None` if it may have any.
    pub fields: Option<&'a [&'a str]>,
}

/// CEL's type names, which `type(x) == int` uses as values.
const TYPES: [&str; 11] =
    ["int", "uint", "double", "bool", "string", "bytes", "list", "map", "null_type", "type", "google"];

impl Expression {
    pub(crate) fn check_names(&self, known: &[Known]) -> Result<()> {
        let is_template =
            |rest: &str| known.iter().any(|known| rest.trim_start().starts_with(&format!("{}.", known.name)));
        if self.source().split("{{").skip(1).any(is_template) {
            return Err(invalid!(
                "this is an expression already, so it takes no `{{{{ }}}}`: write `input.id`, not `'{{{{ input.id }}}}'`"
            ));
        }
        walk(&self.tree, &mut known.to_vec())
    }

    pub(crate) fn may_read_step(&self, step: &str) -> bool {
        may_read_step(&self.tree, step)
    }
}

fn may_read_step(tree: &IdedExpr, step: &str) -> bool {
    let is_steps = |owner: &IdedExpr| matches!(&owner.expr, Expr::Ident(name) if name == "steps");
    match field_of(tree) {
        Some((owner, field)) if is_steps(owner) => field == step,
        _ => is_steps(tree) || children(tree).into_iter().any(|child| may_read_step(child, step)),
    }
}

/// The two parts of `owner.field` or `owner['field']`.
fn field_of(tree: &IdedExpr) -> Option<(&IdedExpr, &str)> {
    match &tree.expr {
        Expr::Select(select) => Some((&select.operand, &select.field)),
        Expr::Call(call) if call.func_name == "_[_]" => match call.args.as_slice() {
            [owner, IdedExpr { expr: Expr::Literal(LiteralValue::String(field)), .. }] => {
                Some((owner, field.inner()))
            }
            _ => None,
        },
        _ => None,
    }
}

fn walk<'a>(tree: &'a IdedExpr, known: &mut Vec<Known<'a>>) -> Result<()> {
    let mut rest = children(tree);
    field_of(tree).map_or(Ok(()), |(owner, field)| check_field(owner, field, known))?;
    match &tree.expr {
        Expr::Ident(name)
            if known.iter().all(|known| known.name != name) && !TYPES.contains(&name.as_str()) =>
        {
            let names = known.iter().map(|known| known.name).collect::<Vec<_>>().join(", ");
            return Err(invalid!(
                "an expression names `{name}`, but here it can use only: {names}. Text, a map's keys included, needs quotes"
            ));
        }
        Expr::Call(call) => match (call.target.as_deref(), call.args.as_slice()) {
            // Operators have names such as `_+_`.
            _ if !call.func_name.starts_with(char::is_alphabetic) => {}
            (Some(IdedExpr { expr: Expr::Ident(name), .. }), arguments) if name == "optional" => {
                check_function("optional.", &call.func_name, arguments.len())?;
                rest.remove(0);
            }
            (target, arguments) => {
                check_function(target.map_or("", |_| "null."), &call.func_name, arguments.len())?
            }
        },
        _ => {}
    }
    let outer = known.len();
    if let Expr::Comprehension(each) = &tree.expr {
        let names = [&each.iter_var, &each.accu_var].into_iter().chain(&each.iter_var2);
        known.extend(names.map(|name| Known { name, fields: None }));
    }
    rest.into_iter().try_for_each(|child| walk(child, known))?;
    known.truncate(outer);
    Ok(())
}

/// The CEL crate does not list its functions, so this calls one on nulls and sees how it fails.
fn check_function(target: &str, name: &str, arguments: usize) -> Result<()> {
    let probe = Expression::parse(&format!("{target}{name}({})", vec!["null"; arguments].join(",")));
    match probe.is_ok_and(|probe| probe.is_undeclared()) {
        true => Err(invalid!(
            "CEL has no function `{name}` to call like this; it has, for example, `size(list)` and `string(n)`"
        )),
        false => Ok(()),
    }
}

fn check_field(owner: &IdedExpr, field: &str, known: &[Known]) -> Result<()> {
    let Expr::Ident(name) = &owner.expr else { return Ok(()) };
    match known.iter().rfind(|known| known.name == name).and_then(|known| known.fields) {
        Some(fields) if fields.contains(&field) => Ok(()),
        Some(steps) if name == "steps" => {
            let whole = steps.iter().find(|step| step.starts_with(&format!("{field}-")));
            let hint =
                whole.map(|step| format!("; for `{step}`, write `steps['{step}']`")).unwrap_or_default();
            Err(invalid!("`steps.{field}` names no step that can have run by then{hint}"))
        }
        Some(fields) => Err(invalid!("`{name}` has no `{field}`; it has: {}", fields.join(", "))),
        None => Ok(()),
    }
}
