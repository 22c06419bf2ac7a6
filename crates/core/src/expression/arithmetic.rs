//! The operators and conversions that see numbers. They are exact, and leave every other type to the CEL crate.

use std::cmp::Ordering;

use cel::{
    Env, ExecutionError,
    common::{
        ast::operators,
        functions::Function,
        types::{CelBool, CelInt, CelList, CelMap, CelOptional, CelString, CelUInt, DYN_TYPE},
        value::{CowVal, Val},
    },
};
use num_rational::BigRational;
use num_traits::{ToPrimitive, Zero};

use super::{
    CEL,
    budget::{spend_on_surface, spend_to_keep},
    values::{Number, refuse_lost},
};
use crate::{
    error::Result,
    invalid, limits,
    number::{Digits, bounded},
};

/// Starts the name of each function here, so that no expression can name one itself.
pub(super) const PREFIX: &str = "@";
/// Makes a number of its text.
pub(super) const LITERAL: &str = "@literal";
/// Makes an index of a number.
pub(super) const INDEX: &str = "@index";
/// A division that keeps its remainder, even of two whole numbers.
pub(super) const FRACTION: &str = "@fraction";

type Arguments<'b, 'v> = Vec<CowVal<'b, 'v>>;
type Computed<'b, 'v> = Result<CowVal<'b, 'v>, ExecutionError>;

/// Each has the name of what it replaces, and its number of arguments.
const REPLACEMENTS: [(&str, usize, Function); 17] = [
    (operators::ADD, 2, |pair| calculate(Operator::Add, pair)),
    (operators::SUBSTRACT, 2, |pair| calculate(Operator::Subtract, pair)),
    (operators::MULTIPLY, 2, |pair| calculate(Operator::Multiply, pair)),
    (operators::DIVIDE, 2, |pair| calculate(Operator::Divide, pair)),
    (operators::MODULO, 2, |pair| calculate(Operator::Remainder, pair)),
    (operators::LESS, 2, |pair| compare(pair, Ordering::is_lt)),
    (operators::LESS_EQUALS, 2, |pair| compare(pair, Ordering::is_le)),
    (operators::GREATER, 2, |pair| compare(pair, Ordering::is_gt)),
    (operators::GREATER_EQUALS, 2, |pair| compare(pair, Ordering::is_ge)),
    (operators::EQUALS, 2, |pair| boolean(are_equal(&*pair[0], &*pair[1]))),
    (operators::NOT_EQUALS, 2, |pair| boolean(are_equal(&*pair[0], &*pair[1]).map(|equal| !equal))),
    (operators::IN, 2, is_in),
    (operators::NEGATE, 1, negate),
    ("int", 1, to_int),
    ("uint", 1, to_uint),
    ("double", 1, to_double),
    ("string", 1, to_string),
];

pub(super) fn replacement(function: &str, arguments: usize) -> Option<String> {
    let is_replaced = REPLACEMENTS.iter().any(|&(name, count, _)| (name, count) == (function, arguments));
    is_replaced.then(|| format!("{PREFIX}{function}"))
}

pub(super) fn declare(env: &mut Env) {
    let added: [(&str, usize, Function); 5] = [
        (LITERAL, 1, literal),
        (INDEX, 1, index),
        (FRACTION, 2, fraction),
        ("round", 1, round),
        ("round", 2, round),
    ];
    let replacements =
        REPLACEMENTS.map(|(name, count, function)| (format!("{PREFIX}{name}"), count, function));
    let added = added.map(|(name, count, function)| (name.to_owned(), count, function));
    for (name, count, function) in replacements.into_iter().chain(added) {
        let types = (0..count).map(|_| DYN_TYPE).collect();
        env.add_overload(&name, &format!("{name}/{count}"), types, function).expect("each is declared once");
    }
}

pub(super) fn failure(message: impl ToString) -> ExecutionError {
    ExecutionError::FunctionError { function: PREFIX.to_owned(), message: message.to_string() }
}

fn mismatch(verb: &str, values: &[CowVal]) -> ExecutionError {
    let types = Vec::from_iter(values.iter().map(|value| value.get_type().name()));
    failure(format!("cannot {verb} {}", types.join(" and ")))
}

fn boolean<'b, 'v>(value: Result<bool>) -> Computed<'b, 'v> {
    Ok(CowVal::owned(CelBool::from(value.map_err(failure)?)))
}

fn number<'b, 'v>(value: Result<Number>) -> Computed<'b, 'v> {
    Ok(CowVal::Owned(value.map_err(failure)?.into_value()))
}

#[derive(Clone, Copy)]
enum Operator {
    Add,
    Subtract,
    Multiply,
    Divide,
    Remainder,
}

impl Operator {
    fn verb(self) -> &'static str {
        match self {
            Self::Add => "add",
            Self::Subtract => "subtract",
            Self::Multiply => "multiply",
            Self::Divide | Self::Remainder => "divide",
        }
    }

    /// Two whole numbers give a whole one, as in CEL, so their division drops the remainder.
    fn exactly(self, left: &Number, right: &Number) -> Result<Number> {
        let a = left.value()?;
        let b = right.value()?;
        let result = bounded(match self {
            Self::Add => a + b,
            Self::Subtract => a - b,
            Self::Multiply => a * b,
            Self::Divide | Self::Remainder if b.is_zero() => return Err(invalid!("division by zero")),
            Self::Divide => a / b,
            Self::Remainder => a % b,
        })?;
        let is_whole = left.is_whole() && right.is_whole();
        Ok(if is_whole { Number::Whole(result.to_integer()) } else { Number::Decimal(result) })
    }

    /// `None` if the left value has no such operator.
    fn as_cel<'b, 'v>(self, left: &'b (dyn Val + 'v), right: &(dyn Val + 'v)) -> Option<Computed<'b, 'v>> {
        Some(match self {
            Self::Add => left.as_adder()?.add(right),
            Self::Subtract => left.as_subtractor()?.sub(right),
            Self::Multiply => left.as_multiplier()?.mul(right),
            Self::Divide => left.as_divider()?.div(right),
            Self::Remainder => left.as_modder()?.modulo(right),
        })
    }
}

/// `None` unless both are numbers.
fn numbers(left: &dyn Val, right: &dyn Val) -> Option<(Number, Number)> {
    Some((Number::of(left)?, Number::of(right)?))
}

fn calculate<'b, 'v>(operator: Operator, pair: Arguments<'b, 'v>) -> Computed<'b, 'v> {
    let left = &*pair[0];
    let right = &*pair[1];
    if left.downcast_ref::<CelInt>().is_none() && left.downcast_ref::<Number>().is_none() {
        spend_to_keep(left).and_then(|()| spend_to_keep(right)).map_err(failure)?;
    }
    // CEL's own succeeds on two numbers only if they are integers of one type, and the result fits that type.
    match (operator.as_cel(left, right), || numbers(left, right)) {
        (Some(Ok(result)), _) => Ok(CowVal::Owned(result.into_owned())),
        (failed, numbers) => match (numbers(), failed) {
            (Some((left, right)), _) => number(operator.exactly(&left, &right)),
            (_, Some(Err(error @ ExecutionError::Overflow(..)))) => Err(error),
            _ => Err(mismatch(operator.verb(), &pair)),
        },
    }
}

fn fraction<'b, 'v>(pair: Arguments<'b, 'v>) -> Computed<'b, 'v> {
    let (left, right) = numbers(&*pair[0], &*pair[1]).ok_or_else(|| mismatch("divide", &pair))?;
    number(left.value().and_then(|left| Operator::Divide.exactly(&Number::Decimal(left), &right)))
}

/// `None` unless one is a [`Number`] and the other any number. CEL compares its own integers exactly.
fn order_of_numbers(left: &dyn Val, right: &dyn Val) -> Result<Option<Ordering>> {
    let has_own = left.downcast_ref::<Number>().or(right.downcast_ref()).is_some();
    let Some((left, right)) = has_own.then(|| numbers(left, right)).flatten() else { return Ok(None) };
    Ok(Some(left.value()?.cmp(&right.value()?)))
}

fn compare<'b, 'v>(pair: Arguments<'b, 'v>, holds: fn(Ordering) -> bool) -> Computed<'b, 'v> {
    let left = &*pair[0];
    let right = &*pair[1];
    spend_on_surface(left).map_err(failure)?;
    let order =
        order_of_numbers(left, right).map_err(failure)?.or_else(|| left.as_comparer()?.compare(right).ok());
    boolean(Ok(holds(order.ok_or_else(|| mismatch("compare", &pair))?)))
}

fn are_equal<'v>(left: &(dyn Val + 'v), right: &(dyn Val + 'v)) -> Result<bool> {
    refuse_lost(left).and(refuse_lost(right)).and(spend_on_surface(left))?;
    if let Some(order) = order_of_numbers(left, right)? {
        return Ok(order.is_eq());
    }
    if let Some((left, right)) = left.downcast_ref::<CelList>().zip(right.downcast_ref::<CelList>()) {
        let left = left.inner();
        let right = right.inner();
        let mut pairs = left.iter().zip(right);
        return pairs.try_fold(left.len() == right.len(), |same, (a, b)| Ok(same && are_equal(&**a, &**b)?));
    }
    if let Some((left, right)) = left.downcast_ref::<CelMap>().zip(right.downcast_ref::<CelMap>()) {
        let left = left.inner();
        let right = right.inner();
        return left.iter().try_fold(left.len() == right.len(), |same, (key, a)| {
            Ok(same && right.get(key).map_or(Ok(false), |b| are_equal(&**a, &**b))?)
        });
    }
    let content = |value| <dyn Val>::downcast_ref::<CelOptional>(value)?.option();
    content(left).zip(content(right)).map_or(Ok(left.equals(right)), |(left, right)| are_equal(left, right))
}

fn is_in<'b, 'v>(pair: Arguments<'b, 'v>) -> Computed<'b, 'v> {
    let wanted = &*pair[0];
    let among = &*pair[1];
    if let Some(list) = among.downcast_ref::<CelList>() {
        return boolean(
            list.inner().iter().try_fold(false, |found, item| Ok(found || are_equal(wanted, &**item)?)),
        );
    }
    spend_on_surface(wanted).map_err(failure)?;
    let map = among.as_container().ok_or_else(|| mismatch("use `in` on", &pair))?;
    boolean(Ok(match wanted.downcast_ref::<Number>().map(as_index) {
        Some(Some(key)) => map.contains(&key)?,
        Some(None) => false,
        None => map.contains(wanted)?,
    }))
}

fn as_index(number: &Number) -> Option<CelInt> {
    number.value().ok().filter(BigRational::is_integer)?.to_i64().map(CelInt::from)
}

fn index<'b, 'v>(mut one: Arguments<'b, 'v>) -> Computed<'b, 'v> {
    match one[0].downcast_ref::<Number>().map(as_index) {
        Some(index) => index.map(CowVal::owned).ok_or_else(|| failure("an index must be a whole number")),
        None => Ok(one.remove(0)),
    }
}

fn negate<'b, 'v>(one: Arguments<'b, 'v>) -> Computed<'b, 'v> {
    number(Ok(match Number::of(&*one[0]) {
        Some(Number::Written { digits, is_whole }) => Number::Written { digits: digits.negated(), is_whole },
        Some(Number::Whole(value)) => Number::Whole(-value),
        Some(Number::Decimal(value)) => Number::Decimal(-value),
        None => {
            return one[0].as_negator().ok_or_else(|| mismatch("negate", &one))?.negate().map(CowVal::Owned);
        }
    }))
}

/// CEL's own conversion.
fn convert<'b, 'v>(function: &str, one: Arguments<'b, 'v>) -> Computed<'b, 'v> {
    match CEL.find_overload(function, &one) {
        Some(conversion) => conversion(one),
        None => Err(mismatch(&format!("use `{function}` on"), &one)),
    }
}

fn digits_in(value: &dyn Val) -> Option<Result<Digits>> {
    value.downcast_ref::<CelString>().map(|text| Digits::parse(text.inner()))
}

fn literal<'b, 'v>(one: Arguments<'b, 'v>) -> Computed<'b, 'v> {
    number(digits_in(&*one[0]).expect("a literal is rewritten as its text").map(Number::written))
}

fn to_int<'b, 'v>(one: Arguments<'b, 'v>) -> Computed<'b, 'v> {
    let whole_text =
        || one[0].downcast_ref::<CelString>().filter(|text| !text.inner().contains(['.', 'e', 'E']));
    let found = whole_text().and_then(|text| Digits::parse(text.inner()).ok()).map(Number::written);
    match found.or_else(|| Number::of(&*one[0])) {
        Some(found) => number(found.value().map(|value| Number::Whole(value.to_integer()))),
        None => convert("int", one),
    }
}

fn to_uint<'b, 'v>(one: Arguments<'b, 'v>) -> Computed<'b, 'v> {
    let Some(found) = one[0].downcast_ref::<Number>() else { return convert("uint", one) };
    let uint = found.value().map_err(failure)?.to_integer().to_u64();
    Ok(CowVal::owned(CelUInt::from(uint.ok_or_else(|| failure("the number does not fit a `uint`"))?)))
}

fn to_double<'b, 'v>(one: Arguments<'b, 'v>) -> Computed<'b, 'v> {
    let found = digits_in(&*one[0]).transpose().map_err(failure)?.map(Number::written);
    number(match found.or_else(|| Number::of(&*one[0])) {
        Some(Number::Written { digits, .. }) => Ok(Number::Written { digits, is_whole: false }),
        Some(computed) => computed.value().map(Number::Decimal),
        None => return Err(mismatch("use `double` on", &one)),
    })
}

fn to_string<'b, 'v>(one: Arguments<'b, 'v>) -> Computed<'b, 'v> {
    let Some(found) = one[0].downcast_ref::<Number>() else { return convert("string", one) };
    Ok(CowVal::owned(CelString::from(found.digits().map_err(failure)?.as_str().to_owned())))
}

fn round<'b, 'v>(arguments: Arguments<'b, 'v>) -> Computed<'b, 'v> {
    let found = Number::of(&*arguments[0]).ok_or_else(|| mismatch("round", &arguments[..1]))?;
    let places = arguments.get(1).map_or(Some(0), |places| places.downcast_ref::<CelInt>()?.inner().to_u32());
    let places = places.filter(|places| *places <= limits::NUMBER_DIGITS).ok_or_else(|| {
        failure(format!("`round` takes a whole number of places, from 0 to {}", limits::NUMBER_DIGITS))
    })?;
    number(found.value().map(|value| Number::written(Digits::rounded(&value, places))))
}
