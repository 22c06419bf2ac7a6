//! JSON as CEL's values, and back. No number is ever a float.

use std::{any::Any, collections::HashMap};

use cel::common::{
    types::{CelBool, CelInt, CelList, CelMap, CelMapKey, CelNull, CelOptional, CelString, CelUInt, Type},
    value::{StaticVal, Val},
};
use num_bigint::BigInt;
use num_rational::BigRational;
use num_traits::ToPrimitive;

use super::budget::spend;
use crate::{error::Result, invalid, json::Json, number::Digits};

/// These have the names of CEL's own types, so that `type(x) == double` holds, and match none of its functions.
static WHOLE: Type = Type::new_unspecified_type("int");
static DECIMAL: Type = Type::new_unspecified_type("double");
static LOST: Type = Type::new_unspecified_type("an answer that was not kept");

/// Any number that CEL's `int` cannot hold.
#[derive(Debug, Clone)]
pub(super) enum Number {
    /// It has only been carried, so it keeps its spelling.
    Written {
        digits: Digits,
        is_whole: bool,
    },
    Whole(BigInt),
    /// A fraction, so that a division loses nothing before it is rounded or compared.
    Decimal(BigRational),
}

#[derive(Debug)]
pub(super) struct Lost;

impl Number {
    /// `None` if the value is not a number.
    pub fn of(value: &dyn Val) -> Option<Self> {
        let int = || value.downcast_ref::<CelInt>().map(|int| BigInt::from(*int.inner()));
        let uint = || value.downcast_ref::<CelUInt>().map(|uint| BigInt::from(*uint.inner()));
        value.downcast_ref::<Self>().cloned().or_else(|| int().or_else(uint).map(Self::Whole))
    }

    pub fn written(digits: Digits) -> Self {
        Self::Written { is_whole: digits.is_whole(), digits }
    }

    pub fn is_whole(&self) -> bool {
        matches!(self, Self::Whole(_) | Self::Written { is_whole: true, .. })
    }

    /// About how many digits it has.
    pub fn size(&self) -> usize {
        match self {
            Self::Written { digits, .. } => digits.as_str().len(),
            Self::Whole(value) => value.bits() as usize / 3,
            Self::Decimal(value) => (value.numer().bits() + value.denom().bits()) as usize / 3,
        }
    }

    /// It pays for the sum that is to follow, whose cost grows with the square of the digits.
    pub fn value(&self) -> Result<BigRational> {
        let value = self.fraction()?;
        let words = (value.numer().bits() + value.denom().bits()) as usize / 64;
        spend(10 + 4 * words * words).map(|()| value)
    }

    fn fraction(&self) -> Result<BigRational> {
        match self {
            Self::Written { digits, .. } => digits.value(),
            Self::Whole(value) => Ok(value.clone().into()),
            Self::Decimal(value) => Ok(value.clone()),
        }
    }

    pub fn digits(&self) -> Result<Digits> {
        match self {
            Self::Written { digits, .. } => Ok(digits.clone()),
            computed => Digits::exactly(&computed.value()?),
        }
    }

    /// As CEL's own `int` where that loses nothing, since its functions take only that.
    pub fn into_value(self) -> Box<dyn Val> {
        let small = match &self {
            Self::Written { digits, is_whole: true } if digits.as_str() != "-0" => {
                digits.as_str().parse().ok()
            }
            Self::Whole(value) => value.to_i64(),
            _ => None,
        };
        match small {
            Some(int) => Box::new(CelInt::from(int)),
            None => Box::new(self),
        }
    }
}

impl Val for Number {
    fn get_type(&self) -> &Type {
        if self.is_whole() { &WHOLE } else { &DECIMAL }
    }

    fn cel_type() -> &'static Type {
        &DECIMAL
    }

    fn clone_as_boxed<'v>(&self) -> Box<dyn Val + 'v> {
        Box::new(self.clone())
    }

    fn as_any(&self) -> Option<&dyn Any> {
        Some(self)
    }
}

impl StaticVal for Number {}

impl Val for Lost {
    fn get_type(&self) -> &Type {
        &LOST
    }

    fn cel_type() -> &'static Type {
        &LOST
    }

    fn clone_as_boxed<'v>(&self) -> Box<dyn Val + 'v> {
        Box::new(Self)
    }

    fn as_any(&self) -> Option<&dyn Any> {
        Some(self)
    }
}

impl StaticVal for Lost {}

pub(super) fn refuse_lost(value: &dyn Val) -> Result<()> {
    value.downcast_ref::<Lost>().map_or(Ok(()), |_| Err(invalid!("it needs {}", LOST.name())))
}

pub(super) fn from_json(json: Json) -> Box<dyn Val> {
    match json {
        Json::Null => Box::new(CelNull),
        Json::Bool(value) => Box::new(CelBool::from(value)),
        Json::Number(digits) => Number::written(digits).into_value(),
        Json::String(text) => Box::new(CelString::from(text)),
        Json::Array(items) => Box::new(CelList::from(Vec::from_iter(items.into_iter().map(from_json)))),
        Json::Object(fields) => {
            let fields = fields.into_iter().map(|(name, value)| (CelMapKey::from(name), from_json(value)));
            Box::new(CelMap::from(HashMap::from_iter(fields)))
        }
        Json::Lost => Box::new(Lost),
    }
}

pub(super) fn to_json(value: &dyn Val) -> Result<Json> {
    refuse_lost(value)?;
    if let Some(number) = value.downcast_ref::<Number>() {
        number.digits().map(Json::Number)
    } else if let Some(list) = value.downcast_ref::<CelList>() {
        list.inner().iter().map(|item| to_json(&**item)).collect::<Result<_, _>>().map(Json::Array)
    } else if let Some(map) = value.downcast_ref::<CelMap>() {
        let fields = map
            .inner()
            .iter()
            .map(|(name, value)| Ok((cel::objects::Key::from(name.clone()).to_string(), to_json(&**value)?)));
        fields.collect::<Result<_>>().map(Json::Object)
    } else if let Some(optional) = value.downcast_ref::<CelOptional>() {
        optional.option().map_or(Ok(Json::Null), to_json)
    } else {
        match cel::Value::try_from(value).ok().and_then(|scalar| scalar.json().ok()) {
            Some(serde_json::Value::Null) => Ok(Json::Null),
            Some(serde_json::Value::Bool(value)) => Ok(Json::Bool(value)),
            Some(serde_json::Value::Number(int)) => Ok(Json::Number(Digits::from_json(int.to_string()))),
            Some(serde_json::Value::String(text)) => Ok(Json::String(text)),
            _ => Err(invalid!("its value cannot be written as JSON")),
        }
    }
}
