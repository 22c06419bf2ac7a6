//! `${NAME}` in configuration and saga files.

use std::collections::HashMap;

use serde::{Deserialize, Serialize};

/// The variables of the process. It has no `Debug`, because it holds secrets.
#[derive(Clone, Default)]
pub struct Environment(HashMap<String, String>);

impl<K: Into<String>, V: Into<String>> FromIterator<(K, V)> for Environment {
    fn from_iter<T: IntoIterator<Item = (K, V)>>(pairs: T) -> Self {
        Self(pairs.into_iter().map(|(name, value)| (name.into(), value.into())).collect())
    }
}

impl Environment {
    pub fn get(&self, name: &str) -> Result<&str, String> {
        self.0
            .get(name)
            .map(String::as_str)
            .ok_or_else(|| format!("the environment variable {name} is not set"))
    }

    /// Puts `${NAME}` back wherever `message` quotes the value of one of `names`.
    pub fn scrub<'a>(&self, message: &str, names: impl IntoIterator<Item = &'a str>) -> String {
        // Shorter values are ports and flags, and replacing them would garble the message.
        const SHORTEST_SECRET: usize = 6;
        let mut message = message.to_owned();
        for (name, value) in names.into_iter().filter_map(|name| self.0.get_key_value(name)) {
            // A server that echoes a request quotes only the URL's path or query.
            let url = url::Url::parse(value).ok();
            let parts = url.iter().flat_map(|url| [Some(url.path()), url.query(), url.password()]).flatten();
            for secret in
                std::iter::once(value.as_str()).chain(parts).filter(|text| text.len() >= SHORTEST_SECRET)
            {
                for spelling in [escape_form(secret), escape_json(secret), secret.to_owned()] {
                    message = message.replace(&spelling, &format!("${{{name}}}"));
                }
            }
        }
        message
    }
}

pub(crate) fn escape_json(value: &str) -> String {
    let quoted = serde_json::Value::from(value).to_string();
    quoted[1..quoted.len() - 1].to_owned()
}

pub(crate) fn escape_form(value: &str) -> String {
    form_urlencoded::byte_serialize(value.as_bytes()).collect()
}

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
#[serde(untagged)]
pub enum Piece {
    Literal(String),
    Variable { variable: String },
}

/// Text whose variables are still names, so it is safe to store and to show.
#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Unresolved(pub Vec<Piece>);

impl Unresolved {
    /// `$${` stands for a literal `${`.
    pub fn parse(source: &str) -> Result<Self, String> {
        let mut text = Self::default();
        let mut rest = source;
        while let Some((before, after)) = rest.split_once("${") {
            if let Some(before) = before.strip_suffix('$') {
                text.push_literal(before);
                text.push_literal("${");
                rest = after;
                continue;
            }
            let is_name =
                |name: &str| !name.is_empty() && name.chars().all(|c| c.is_ascii_alphanumeric() || c == '_');
            let (name, after) = after.split_once('}').filter(|(name, _)| is_name(name)).ok_or(
                "`${` must be followed by a variable's name and `}`; write `$${` for a literal `${`, and `{{ }}` around an expression",
            )?;
            text.push_literal(before);
            text.0.push(Piece::Variable { variable: name.to_owned() });
            rest = after;
        }
        text.push_literal(rest);
        Ok(text)
    }

    pub fn push_literal(&mut self, literal: &str) {
        match self.0.last_mut() {
            Some(Piece::Literal(last)) => last.push_str(literal),
            _ if literal.is_empty() => {}
            _ => self.0.push(Piece::Literal(literal.to_owned())),
        }
    }

    pub fn size(&self) -> usize {
        self.0.iter().map(|(Piece::Literal(text) | Piece::Variable { variable: text })| text.len()).sum()
    }

    pub fn variables(&self) -> impl Iterator<Item = &str> {
        self.0.iter().filter_map(|piece| match piece {
            Piece::Literal(_) => None,
            Piece::Variable { variable } => Some(variable.as_str()),
        })
    }

    pub fn resolve(&self, environment: &Environment) -> Result<String, String> {
        self.fill(|name| environment.get(name).map(str::to_owned))
    }

    pub fn fill(&self, mut value_of: impl FnMut(&str) -> Result<String, String>) -> Result<String, String> {
        let mut text = String::new();
        for piece in &self.0 {
            match piece {
                Piece::Literal(literal) => text.push_str(literal),
                Piece::Variable { variable } => text.push_str(&value_of(variable)?),
            }
        }
        Ok(text)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn resolve(source: &str) -> Result<String, String> {
        Unresolved::parse(source)?.resolve(&Environment::from_iter([("A", "${B}"), ("B", "b")]))
    }

    #[test]
    fn a_value_is_never_expanded_again() {
        assert_eq!(resolve("<${A}${B}> $${A} $5").unwrap(), "<${B}b> ${A} $5");
    }

    #[test]
    fn the_echoed_path_of_a_secret_url_is_scrubbed() {
        let environment = Environment::from_iter([("HOOK", "https://chat.example/T01/abcdef")]);
        assert_eq!(environment.scrub("Cannot POST /T01/abcdef/x", ["HOOK"]), "Cannot POST ${HOOK}/x");
    }

    #[test]
    fn a_missing_or_malformed_variable_is_named() {
        assert!(resolve("${C}").unwrap_err().contains("C is not set"));
        assert!(resolve("${A").unwrap_err().contains("variable's name"));
    }
}
