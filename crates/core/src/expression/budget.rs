//! Bounds the time and the memory of one expression, by a count of its work. The CEL crate has no such limit.
//!
//! A step is about one value visited, or one node of the expression run. A value that is built costs more, since
//! it stays in memory.

use std::cell::Cell;

use cel::{
    Env, IdedExpr,
    common::{
        ast::{CallExpr, EntryExpr, Expr, LiteralValue, operators},
        functions::Function,
        types::{CelBytes, CelInt, CelList, CelMap, CelMapKey, CelOptional, CelString, DYN_TYPE},
        value::{CowVal, Val},
    },
};

use super::{
    arithmetic::failure,
    children,
    syntax::{children_mut, pass_through},
    values::Number,
};
use crate::{
    error::{Error, Result},
    invalid, limits,
};

/// About a millisecond.
const BRIEF_STEPS: usize = 50_000;
const BYTES_PER_STEP: usize = 64;
const BYTES_PARSED_PER_STEP: usize = 2;
const STEPS_TO_KEEP: usize = 20;
const STEPS_TO_COMPILE: usize = 1000;

const LOOP: &str = "@loop";
const READ: &str = "@read";
const KEEP: &str = "@keep";
const MEASURE: &str = "@measure";
const PATTERN: &str = "@pattern";

thread_local! {
    /// For the expression that is running. Zero once it has run out.
    static LEFT: Cell<usize> = const { Cell::new(usize::MAX) };
    /// For all the expressions of one [`briefly`].
    static BRIEF_LEFT: Cell<Option<usize>> = const { Cell::new(None) };
}

/// Runs `job`, unless its expressions need more than a moment. They then fail at once, so the caller must undo
/// what the job did, and run it again where it blocks nothing else.
pub fn briefly<T>(job: impl FnOnce() -> T) -> Option<T> {
    BRIEF_LEFT.set(Some(BRIEF_STEPS));
    let done = std::panic::catch_unwind(std::panic::AssertUnwindSafe(job));
    let left = BRIEF_LEFT.take();
    Some(done.unwrap_or_else(|panic| std::panic::resume_unwind(panic))).filter(|_| left != Some(0))
}

/// False if [`briefly`] has no time to parse that much JSON.
pub(crate) fn may_parse(bytes: usize) -> bool {
    BRIEF_LEFT.set(BRIEF_LEFT.get().map(|left| left.saturating_sub(bytes / BYTES_PARSED_PER_STEP)));
    BRIEF_LEFT.get() != Some(0)
}

/// Fails if `evaluate` ran out, even if CEL's `||` or `exists` has hidden that error.
pub(super) fn within<T>(evaluate: impl FnOnce() -> T) -> Result<T> {
    let granted = BRIEF_LEFT.get().unwrap_or(limits::EXPRESSION_STEPS);
    LEFT.set(granted);
    let value = (granted > 0).then(evaluate);
    let left = LEFT.replace(usize::MAX);
    BRIEF_LEFT.set(BRIEF_LEFT.get().map(|_| left));
    value.filter(|_| left > 0).ok_or_else(exhausted)
}

fn exhausted() -> Error {
    invalid!(
        "it is over its budget of {} steps, as when one loop over a long list is inside another",
        limits::EXPRESSION_STEPS
    )
}

pub(super) fn spend(steps: usize) -> Result<()> {
    LEFT.set(LEFT.get().saturating_sub(steps));
    if LEFT.get() > 0 { Ok(()) } else { Err(exhausted()) }
}

pub(super) fn spend_to_keep(value: &dyn Val) -> Result<()> {
    visit(value, STEPS_TO_KEEP)
}

/// For work on its text or digits, and not on what it contains.
pub(super) fn spend_on_surface(value: &dyn Val) -> Result<()> {
    spend(surface(value))
}

fn surface(value: &dyn Val) -> usize {
    let text = value.downcast_ref::<CelString>().map(|text| text.inner().len());
    let bytes = || value.downcast_ref::<CelBytes>().map(|bytes| bytes.inner().len());
    let digits = || value.downcast_ref::<Number>().map(Number::size);
    1 + text.or_else(bytes).or_else(digits).unwrap_or(0) / BYTES_PER_STEP
}

fn visit(value: &dyn Val, rate: usize) -> Result<()> {
    spend(rate * surface(value))?;
    if let Some(list) = value.downcast_ref::<CelList>() {
        list.inner().iter().try_for_each(|item| visit(&**item, rate))
    } else if let Some(map) = value.downcast_ref::<CelMap>() {
        map.inner().iter().try_for_each(|(key, field)| {
            let name = if let CelMapKey::String(name) = key { name.inner().len() } else { 0 };
            spend(rate * (name / BYTES_PER_STEP))?;
            visit(&**field, rate)
        })
    } else {
        let content = value.downcast_ref::<CelOptional>().and_then(CelOptional::option);
        content.map_or(Ok(()), |content| visit(content, rate))
    }
}

/// Each of these pays for its first argument, and returns it.
pub(super) fn declare(env: &mut Env) {
    fn paid<'b, 'v>(
        mut arguments: Vec<CowVal<'b, 'v>>,
        pay: impl Fn(&[CowVal]) -> Result<()>,
    ) -> Result<CowVal<'b, 'v>, cel::ExecutionError> {
        pay(&arguments).map_err(failure)?;
        Ok(arguments.swap_remove(0))
    }
    let functions: [(&str, usize, Function); 5] = [
        (LOOP, 2, |arguments| paid(arguments, |pair| pay_for_loop(&*pair[0], &*pair[1]))),
        (READ, 1, |arguments| paid(arguments, |one| visit(&*one[0], 1))),
        (KEEP, 1, |arguments| paid(arguments, |one| spend_to_keep(&*one[0]))),
        (MEASURE, 1, |arguments| paid(arguments, |one| spend_on_surface(&*one[0]))),
        (PATTERN, 1, |arguments| paid(arguments, |one| spend(STEPS_TO_COMPILE * surface(&*one[0])))),
    ];
    for (name, count, function) in functions {
        let types = (0..count).map(|_| DYN_TYPE).collect();
        env.add_overload(name, name, types, function).expect("each is declared once");
    }
}

/// A loop pays for all its turns before it starts, so its cost does not depend on the order in which CEL walks a map.
fn pay_for_loop(range: &dyn Val, body_nodes: &dyn Val) -> Result<()> {
    let items = range.downcast_ref::<CelList>().map(|list| list.inner().len());
    let turns = items.or_else(|| range.downcast_ref::<CelMap>().map(|map| map.inner().len())).unwrap_or(0);
    spend(turns * body_nodes.downcast_ref::<CelInt>().map_or(0, |nodes| *nodes.inner() as usize))?;
    visit(range, 1)
}

fn count_nodes(tree: &IdedExpr) -> usize {
    let own = match &tree.expr {
        Expr::Literal(LiteralValue::String(text)) => text.inner().len() / BYTES_PER_STEP,
        _ => 0,
    };
    1 + own + children(tree).into_iter().map(count_nodes).sum::<usize>()
}

pub(super) fn has_loop(tree: &IdedExpr) -> bool {
    matches!(tree.expr, Expr::Comprehension(_)) || children(tree).into_iter().any(has_loop)
}

/// Makes every part pay whose cost depends on the data. The operators pay in `arithmetic`.
pub(super) fn meter(tree: &mut IdedExpr) {
    let body_nodes =
        if let Expr::Comprehension(each) = &tree.expr { count_nodes(&each.loop_step) } else { 0 };
    children_mut(tree).into_iter().for_each(meter);
    match &mut tree.expr {
        Expr::Comprehension(each) => {
            let nodes =
                IdedExpr { id: 0, expr: Expr::Literal(LiteralValue::Int((body_nodes as i64).into())) };
            let args = vec![std::mem::take(&mut each.iter_range), nodes];
            each.iter_range.expr = Expr::Call(CallExpr { func_name: LOOP.to_owned(), target: None, args });
        }
        Expr::List(list) => list.elements.iter_mut().for_each(|item| pass_through(KEEP, item)),
        Expr::Map(map) => {
            for entry in &mut map.entries {
                if let EntryExpr::MapEntry(entry) = &mut entry.expr {
                    [&mut entry.key, &mut entry.value].into_iter().for_each(|part| pass_through(KEEP, part));
                }
            }
        }
        Expr::Call(call) if call.func_name == operators::INDEX => {
            let computed = call.args.last_mut().filter(|index| !matches!(index.expr, Expr::Literal(_)));
            computed.into_iter().for_each(|index| pass_through(MEASURE, index));
        }
        Expr::Call(call) if call.func_name.starts_with(char::is_alphabetic) => {
            let is_namespace =
                |target: &&mut IdedExpr| matches!(&target.expr, Expr::Ident(name) if name == "optional");
            let charge = if matches!(&*call.func_name, "size" | "type") { MEASURE } else { READ };
            let target = call.target.as_deref_mut().filter(|target| !is_namespace(target));
            target.into_iter().chain(&mut call.args).for_each(|argument| pass_through(charge, argument));
            if call.func_name == "matches" {
                call.args.last_mut().into_iter().for_each(|pattern| pass_through(PATTERN, pattern));
            }
        }
        _ => {}
    }
}
