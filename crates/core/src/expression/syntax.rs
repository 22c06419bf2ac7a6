//! From an expression's text to the tree that runs.
//!
//! The CEL crate's parser rounds a decimal literal to a float, and takes only ASCII in a field's name. So both are
//! swapped for stand-ins before it runs, and put back in its tree.

use std::sync::LazyLock;

use cel::{
    IdedExpr,
    common::ast::{CallExpr, EntryExpr, Expr, LiteralValue, operators},
};
use regex::{Captures, Regex};

use super::arithmetic;
use crate::text::{is_letter_or_digit, normalized};

/// Comments, strings, variables and names are matched only to be skipped.
static TOKEN: LazyLock<Regex> = LazyLock::new(|| {
    let tokens = r#"(?xs)
        //[^\n]*
        | (?:[bB]?[rR]|[rR][bB]) (?: """.*?""" | '''.*?''' | "[^"]*" | '[^']*' )
        | [bB]? (?: """(?:\\.|[^\\])*?""" | '''(?:\\.|[^\\])*?''' | "(?:\\.|[^\\"])*" | '(?:\\.|[^\\'])*' )
        | \$\{[^}]*\}
        | \.(?<field> [A-Za-z_[^\x00-\x7F]] [0-9A-Za-z_[^\x00-\x7F]]* )
        | [A-Za-z_][0-9A-Za-z_]*
        | 0[xX][0-9A-Fa-f]+ | [0-9]+[uU]
        | (?<number> (?:[0-9]*\.)?[0-9]+ (?:[eE][+-]?[0-9]+)? )"#;
    Regex::new(tokens).expect("the pattern is valid")
});

/// The text that each stand-in replaced. A number's stand-in is its index as a float, and a field's ends in its index.
#[derive(Default)]
pub(super) struct StandIns(Vec<String>);

const FIELD_STAND_IN: &str = "estorno__field";

impl StandIns {
    pub fn swap_in(&mut self, source: &str) -> String {
        let swap = |token: &Captures| {
            let number = token.name("number").map(|number| number.as_str());
            let field = token.name("field").map(|field| field.as_str());
            let is_foreign =
                |field: &str| !field.is_ascii() && field.chars().all(|c| c == '_' || is_letter_or_digit(c));
            let (original, stand_in) = match (number, field) {
                (Some(number), _) if number.parse::<i64>().is_err() => {
                    (number, format!("{}.0", self.0.len()))
                }
                (_, Some(field)) if is_foreign(field) => {
                    (field, format!(".{FIELD_STAND_IN}{}", self.0.len()))
                }
                _ => return token[0].to_owned(),
            };
            self.0.push(original.to_owned());
            stand_in
        };
        TOKEN.replace_all(source, swap).into_owned()
    }

    /// A number comes back as a call that makes it. `None` if the tree has a float that stands for nothing.
    pub fn swap_back(&self, tree: &mut IdedExpr) -> Option<()> {
        children_mut(tree).into_iter().try_for_each(|child| self.swap_back(child))?;
        let is_steps = |owner: &IdedExpr| matches!(&owner.expr, Expr::Ident(name) if name == "steps");
        match &mut tree.expr {
            Expr::Literal(LiteralValue::Double(float)) => {
                let digits = self.0.get(float.abs() as usize).filter(|_| float.fract() == 0.0)?;
                let sign = if float.is_sign_negative() { "-" } else { "" };
                tree.expr = Expr::Literal(LiteralValue::String(format!("{sign}{digits}").into()));
                pass_through(arithmetic::LITERAL, tree);
            }
            Expr::Select(select) => {
                if let Some(index) = select.field.strip_prefix(FIELD_STAND_IN) {
                    select.field.clone_from(self.0.get(index.parse::<usize>().ok()?)?);
                }
                if is_steps(&select.operand) {
                    select.field = normalized(&select.field);
                }
            }
            Expr::Call(call) if call.func_name == operators::INDEX => {
                if let [owner, IdedExpr { expr: Expr::Literal(LiteralValue::String(step)), .. }] =
                    &mut call.args[..]
                    && is_steps(owner)
                {
                    *step = normalized(step.inner()).into();
                }
            }
            _ => {}
        }
        Some(())
    }
}

/// Sends each operator that can meet a number to [`arithmetic`].
pub(super) fn make_exact(tree: &mut IdedExpr) {
    if matches!(&tree.expr, Expr::Call(call) if call.func_name == "round") {
        keep_remainders(tree);
    }
    children_mut(tree).into_iter().for_each(make_exact);
    let Expr::Call(call @ CallExpr { target: None, .. }) = &mut tree.expr else { return };
    match &mut call.args[..] {
        // A macro's own result. The CEL crate knows this form, and appends to it without a copy.
        [IdedExpr { expr: Expr::Ident(name), .. }, _] if name.starts_with('@') => {}
        [_, index] if call.func_name == operators::INDEX && !matches!(index.expr, Expr::Literal(_)) => {
            pass_through(arithmetic::INDEX, index);
        }
        arguments => {
            if let Some(exact) = arithmetic::replacement(&call.func_name, arguments.len()) {
                call.func_name = exact;
            }
        }
    }
}

/// What is rounded must not depend on whether an amount was written as `19` or as `19.00`.
fn keep_remainders(tree: &mut IdedExpr) {
    match &mut tree.expr {
        Expr::Call(call) if call.func_name == operators::DIVIDE => {
            call.func_name = arithmetic::FRACTION.to_owned()
        }
        Expr::Call(call) if call.func_name == operators::INDEX => return,
        _ => {}
    }
    children_mut(tree).into_iter().for_each(keep_remainders);
}

pub(super) fn pass_through(function: &str, tree: &mut IdedExpr) {
    let args = vec![std::mem::take(tree)];
    tree.expr = Expr::Call(CallExpr { func_name: function.to_owned(), target: None, args });
}

pub(super) fn children_mut(tree: &mut IdedExpr) -> Vec<&mut IdedExpr> {
    let entries = match &mut tree.expr {
        Expr::Select(select) => return vec![&mut select.operand],
        Expr::Call(call) => return call.target.as_deref_mut().into_iter().chain(&mut call.args).collect(),
        Expr::List(list) => return list.elements.iter_mut().collect(),
        Expr::Comprehension(each) => {
            return vec![&mut each.iter_range, &mut each.accu_init, &mut each.loop_step, &mut each.result];
        }
        Expr::Map(map) => &mut map.entries,
        Expr::Struct(fields) => &mut fields.entries,
        _ => return Vec::new(),
    };
    let parts = entries.iter_mut().flat_map(|entry| match &mut entry.expr {
        EntryExpr::MapEntry(entry) => vec![&mut entry.key, &mut entry.value],
        EntryExpr::StructField(field) => vec![&mut field.value],
    });
    parts.collect()
}
