//! CEL expressions over JSON.

use std::{
    collections::HashMap,
    fmt,
    hash::{BuildHasher, RandomState},
    sync::{Arc, LazyLock},
};

use cel::{
    ExecutionError, IdedExpr, Value,
    common::ast::{EntryExpr, Expr},
    objects::Key,
    parser::PrattParser,
};
use serde_json::Value as Json;

use crate::{
    environment::{Piece, Unresolved},
    limits, text,
};

static CEL: LazyLock<Arc<cel::Env>> = LazyLock::new(|| Arc::new(cel::Env::stdlib()));

/// Stands for `${NAME}` while an expression runs. Digits survive JSON and form encoding, and input cannot
/// guess them.
static PLACEHOLDER: LazyLock<String> = LazyLock::new(|| {
    let draw = || RandomState::new().hash_one(0);
    format!("{:020}{:020}", draw(), draw())
});
const PLACEHOLDER_INDEX_DIGITS: usize = 4;

/// The values that expressions can name.
pub struct Scope(cel::Context<'static, 'static>);

impl Scope {
    pub fn new<'a>(values: impl IntoIterator<Item = (&'a str, Json)>) -> Self {
        let mut context = cel::Context::with_env(CEL.clone());
        for (name, value) in values {
            context.add_variable_from_value(name, to_cel(value));
        }
        Self(context)
    }

    pub fn set(&mut self, name: &str, value: Json) {
        self.0.add_variable_from_value(name, to_cel(value));
    }
}

/// Done here rather than through serde, which would make positive integers `uint`, and `uint + int` fails.
fn to_cel(json: Json) -> Value {
    match json {
        Json::Null => Value::Null,
        Json::Bool(value) => Value::Bool(value),
        Json::Number(number) => (number.as_i64().map(Value::Int))
            .or_else(|| number.as_u64().map(Value::UInt))
            .unwrap_or_else(|| Value::Float(number.as_f64().unwrap_or(f64::NAN))),
        Json::String(value) => Value::String(value.into()),
        Json::Array(items) => Value::List(Arc::new(items.into_iter().map(to_cel).collect())),
        Json::Object(fields) => {
            let map: HashMap<_, _> =
                fields.into_iter().map(|(k, v)| (Key::String(k.into()), to_cel(v))).collect();
            Value::Map(cel::objects::Map { map: Arc::new(map) })
        }
    }
}

#[derive(Debug, Clone, PartialEq, Eq, thiserror::Error)]
#[error("{message}")]
pub struct Failed {
    pub message: String,
    /// The map key that was absent, if that is why.
    pub missing_key: Option<String>,
}

impl From<String> for Failed {
    fn from(message: String) -> Self {
        Self { message, missing_key: None }
    }
}

pub struct Expression {
    source: String,
    tree: IdedExpr,
    variables: Vec<String>,
}

impl fmt::Debug for Expression {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.source.fmt(f)
    }
}

impl Expression {
    pub fn parse(source: &str) -> Result<Self, String> {
        let expression = Self::parse_with_variables(source)?;
        match expression.variables.first() {
            Some(name) => Err(format!(
                "`${{{name}}}` cannot be used in this expression: only a body or a form takes it"
            )),
            None => Ok(expression),
        }
    }

    /// For a body, in whose string literals `${NAME}` may stand. See [`Self::unresolved`].
    pub fn parse_with_variables(source: &str) -> Result<Self, String> {
        if source.len() > limits::EXPRESSION_BYTES {
            return Err(format!("the expression is over the limit of {} bytes", limits::EXPRESSION_BYTES));
        }
        let mut variables = Vec::new();
        let program = Unresolved::parse(source)?.fill(|name| {
            variables.push(name.to_owned());
            Ok(format!("{}{:0PLACEHOLDER_INDEX_DIGITS$}", *PLACEHOLDER, variables.len() - 1))
        })?;
        // The default parser needs more stack at this depth than a thread has.
        let tree = PrattParser::new().max_recursion_depth(limits::EXPRESSION_DEPTH).parse(&program).map_err(
            |errors| {
                let cause = errors.errors.first().map(|error| error.msg.as_str()).unwrap_or_default();
                let hint = if variables.is_empty() { "" } else { "; `${NAME}` goes inside quotes" };
                format!("invalid expression: {}{hint}", text::one_line(&cause.replace(&*PLACEHOLDER, "")))
            },
        )?;
        if !is_within_depth(&tree, limits::EXPRESSION_DEPTH) {
            return Err(format!(
                "the expression is over the limit of {} levels of nesting",
                limits::EXPRESSION_DEPTH
            ));
        }
        Ok(Self { source: source.trim().to_owned(), tree, variables })
    }

    pub fn variables(&self) -> impl Iterator<Item = &str> {
        self.variables.iter().map(String::as_str)
    }

    pub fn source(&self) -> &str {
        &self.source
    }

    pub fn tree(&self) -> &IdedExpr {
        &self.tree
    }

    pub fn json(&self, scope: &Scope) -> Result<Json, Failed> {
        let value = scope.0.resolve(&self.tree).map_err(|error| Failed {
            missing_key: match &error {
                ExecutionError::NoSuchKey(key) => Some(key.to_string()),
                _ => None,
            },
            ..self.failed(&error.to_string())
        })?;
        value.json().map_err(|_| self.failed("its value cannot be written as JSON"))
    }

    pub(crate) fn is_undeclared(&self) -> bool {
        matches!(Scope::new([]).0.resolve(&self.tree), Err(ExecutionError::UndeclaredReference(_)))
    }

    pub fn boolean(&self, scope: &Scope) -> Result<bool, Failed> {
        self.json(scope)?.as_bool().ok_or_else(|| self.failed("its value is not true or false"))
    }

    pub fn text(&self, scope: &Scope) -> Result<String, Failed> {
        match self.json(scope)? {
            Json::Null => Err(self.failed("it has no value")),
            value => {
                scalar_text(&value).ok_or_else(|| self.failed("its value is not a string, number or boolean"))
            }
        }
    }

    /// Finds this expression's `${NAME}`s again in its encoded value.
    pub fn unresolved(&self, encoded: &str) -> Unresolved {
        let mut parts = encoded.split(&*PLACEHOLDER);
        let mut text = Unresolved::default();
        text.push_literal(parts.next().unwrap_or_default());
        for part in parts {
            let named = part
                .split_at_checked(PLACEHOLDER_INDEX_DIGITS)
                .and_then(|(index, rest)| Some((self.variables.get(index.parse::<usize>().ok()?)?, rest)));
            text.0.extend(named.map(|(name, _)| Piece::Variable { variable: name.clone() }));
            text.push_literal(named.map_or(part, |(_, rest)| rest));
        }
        text
    }

    pub fn failed(&self, cause: &str) -> Failed {
        let cause = text::one_line(&cause.replace(&*PLACEHOLDER, ""));
        format!("`{}` failed: {cause}", text::one_line(&self.source)).into()
    }
}

pub(crate) fn children(tree: &IdedExpr) -> Vec<&IdedExpr> {
    let entries = match &tree.expr {
        Expr::Select(select) => return vec![&select.operand],
        Expr::Call(call) => return call.target.as_deref().into_iter().chain(&call.args).collect(),
        Expr::List(list) => return list.elements.iter().collect(),
        Expr::Comprehension(each) => return vec![&each.iter_range, &each.loop_step],
        Expr::Map(map) => &map.entries,
        Expr::Struct(fields) => &fields.entries,
        _ => return Vec::new(),
    };
    let parts = entries.iter().flat_map(|entry| match &entry.expr {
        EntryExpr::MapEntry(entry) => vec![&entry.key, &entry.value],
        EntryExpr::StructField(field) => vec![&field.value],
    });
    parts.collect()
}

/// The parser counts only brackets, but evaluation also recurses through a chain such as `a + b + c`.
fn is_within_depth(tree: &IdedExpr, depth: u16) -> bool {
    depth > 0 && children(tree).into_iter().all(|child| is_within_depth(child, depth - 1))
}

pub(crate) fn scalar_text(value: &Json) -> Option<String> {
    match value {
        Json::String(text) => Some(text.clone()),
        Json::Bool(_) | Json::Number(_) => Some(value.to_string()),
        Json::Null | Json::Array(_) | Json::Object(_) => None,
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    fn scope() -> Scope {
        Scope::new([("input", json!({"cents": 250, "note": "${KEY}"}))])
    }

    #[test]
    fn json_integers_are_int() {
        let expression = Expression::parse("input.cents + 1").unwrap();
        assert_eq!(expression.json(&scope()).unwrap(), json!(251));
    }

    #[test]
    fn only_the_expressions_own_text_names_variables() {
        let expression = Expression::parse_with_variables("['k=${KEY}', input.note]").unwrap();
        let text = expression.unresolved(&expression.json(&scope()).unwrap().to_string());
        assert_eq!(text.fill(|_| Ok("hidden".into())).unwrap(), r#"["k=hidden","${KEY}"]"#);
    }

    #[test]
    fn a_failure_names_the_expression_and_the_key() {
        for source in ["input.euros", "input['euros']"] {
            let failed = Expression::parse(source).unwrap().json(&scope()).unwrap_err();
            assert_eq!(failed.missing_key.as_deref(), Some("euros"));
            assert!(failed.message.contains(source));
        }
    }

    #[test]
    fn deep_nesting_is_refused() {
        let source = format!("{}1{}", "[".repeat(1000), "]".repeat(1000));
        assert!(Expression::parse(&source).is_err());
        let sum = |terms| Expression::parse(&vec!["1"; terms].join("+"));
        assert!(sum(2000).is_err());
        assert_eq!(sum(32).unwrap().json(&scope()).unwrap(), json!(32));
    }
}
