//! Numbers as they were written, and as exact fractions.

use num_bigint::BigInt;
use num_rational::BigRational;
use num_traits::{One, Signed, Zero};

use crate::{
    error::{Error, Result},
    invalid, limits,
    text::one_line,
};

/// A number in JSON's syntax. Two are equal if their values are, so `19.90` equals `19.9`.
#[derive(Debug, Clone)]
pub struct Digits(String);

/// The value `significant` × 10^`exponent`. Each value has one such form, since `significant` has no zero at either end.
#[derive(Default, PartialEq)]
struct Scientific {
    is_negative: bool,
    significant: String,
    exponent: i64,
}

impl Scientific {
    /// Takes more than JSON does, such as `+5`, `.5` and `007`.
    fn parse(text: &str) -> Option<Self> {
        let (mantissa, exponent) = text.split_once(['e', 'E']).unwrap_or((text, "0"));
        let unsigned = mantissa.strip_prefix(['-', '+']).unwrap_or(mantissa);
        let (whole, fraction) = unsigned.split_once('.').unwrap_or((unsigned, ""));
        let digits = [whole, fraction].concat();
        if digits.is_empty() || !digits.bytes().all(|byte| byte.is_ascii_digit()) {
            return None;
        }
        let without_last_zeros = digits.trim_end_matches('0');
        let shift = (digits.len() - without_last_zeros.len()) as i64 - fraction.len() as i64;
        let exponent = exponent.parse::<i64>().ok()?.checked_add(shift)?;
        Some(match without_last_zeros.trim_start_matches('0') {
            "" => Self::default(),
            significant => {
                Self { is_negative: text.starts_with('-'), significant: significant.into(), exponent }
            }
        })
    }

    fn value(&self) -> Result<BigRational> {
        if self.significant.len() as u64 + self.exponent.unsigned_abs() > limits::NUMBER_DIGITS.into() {
            return Err(too_long());
        }
        let magnitude = self.significant.parse::<BigInt>().unwrap_or_default();
        let signed = if self.is_negative { -magnitude } else { magnitude };
        let power = ten_to(self.exponent.unsigned_abs() as u32);
        Ok(if self.exponent < 0 { BigRational::new(signed, power) } else { (signed * power).into() })
    }
}

fn ten_to(power: u32) -> BigInt {
    BigInt::from(10).pow(power)
}

fn too_long() -> Error {
    invalid!("a number is over the limit of {} digits for arithmetic", limits::NUMBER_DIGITS)
}

/// Refuses a result that has outgrown the limit.
pub(crate) fn bounded(value: BigRational) -> Result<BigRational> {
    let most_bits = u64::from(limits::NUMBER_DIGITS) * 10 / 3;
    if value.numer().bits().max(value.denom().bits()) > most_bits { Err(too_long()) } else { Ok(value) }
}

impl Digits {
    /// `text` must be a number in JSON's syntax.
    pub(crate) fn from_json(text: String) -> Self {
        Self(text)
    }

    /// Reads what a person wrote. Its spelling stays if JSON allows it.
    pub(crate) fn parse(text: &str) -> Result<Self> {
        let number =
            Scientific::parse(text).ok_or_else(|| invalid!("`{}` is not a number", one_line(text)))?;
        match serde_json::from_str::<serde::de::IgnoredAny>(text) {
            Ok(_) => Ok(Self(text.to_owned())),
            Err(_) => Self::exactly(&number.value()?),
        }
    }

    /// In as few decimal places as the value needs.
    pub(crate) fn exactly(value: &BigRational) -> Result<Self> {
        let twos = value.denom().trailing_zeros().unwrap_or(0);
        let mut rest = value.denom() >> twos;
        let mut fives = 0;
        while (&rest % 5u8).is_zero() {
            (rest, fives) = (rest / 5u8, fives + 1);
        }
        if !rest.is_one() {
            let start = Self::rounded(value, 6).0;
            return Err(invalid!("about {start} has no exact decimal form: round it, as in `round(x, 2)`"));
        }
        Ok(Self::rounded(value, twos.max(fives) as u32))
    }

    /// In just that many decimal places. A half rounds away from zero.
    pub(crate) fn rounded(value: &BigRational, places: u32) -> Self {
        let scaled = (value * ten_to(places)).round().to_integer();
        let digits = format!("{:0>width$}", scaled.abs().to_string(), width = places as usize + 1);
        let (whole, fraction) = digits.split_at(digits.len() - places as usize);
        let sign = if scaled.is_negative() { "-" } else { "" };
        let point = if places > 0 { "." } else { "" };
        Self(format!("{sign}{whole}{point}{fraction}"))
    }

    pub fn as_str(&self) -> &str {
        &self.0
    }

    /// Whether it is written with no point and no exponent.
    pub(crate) fn is_whole(&self) -> bool {
        !self.0.contains(['.', 'e', 'E'])
    }

    pub(crate) fn value(&self) -> Result<BigRational> {
        Scientific::parse(&self.0).ok_or_else(too_long)?.value()
    }

    pub(crate) fn negated(&self) -> Self {
        match self.0.strip_prefix('-') {
            Some(magnitude) => Self(magnitude.to_owned()),
            None if Scientific::parse(&self.0) == Some(Scientific::default()) => self.clone(),
            None => Self(format!("-{}", self.0)),
        }
    }
}

impl PartialEq for Digits {
    fn eq(&self, other: &Self) -> bool {
        self.0 == other.0
            || Scientific::parse(&self.0).is_some_and(|own| Some(own) == Scientific::parse(&other.0))
    }
}
