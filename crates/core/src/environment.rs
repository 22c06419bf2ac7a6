//! `${NAME}` in configuration and saga files.

use std::collections::HashMap;

use base64::{Engine, prelude::BASE64_STANDARD};
use percent_encoding::percent_decode_str;
use serde::{Deserialize, Serialize};
use url::Url;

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
        self.replace(message, names, |value| {
            // A server that echoes a request quotes only the URL's path or query.
            let path = Url::parse(value).map(|url| url.path().to_owned());
            let parts =
                [value.to_owned()].into_iter().chain(credentials(value).unwrap_or_default()).chain(path);
            // Shorter values are ports and flags, and replacing them would garble the message.
            parts.filter(|part| part.len() >= 6).collect()
        })
    }

    /// The same for data that later steps compute with, so it spares addresses, numbers and short words.
    pub fn scrub_data<'a>(&self, json: &str, names: impl IntoIterator<Item = &'a str>) -> String {
        self.replace(json, names, |value| {
            let parts = credentials(value).unwrap_or_else(|| vec![value.to_owned()]).into_iter();
            parts.filter(|part| part.len() >= 8 && part.parse::<f64>().is_err()).collect()
        })
    }

    fn replace<'a>(
        &self,
        text: &str,
        names: impl IntoIterator<Item = &'a str>,
        secrets_in: impl Fn(&str) -> Vec<String>,
    ) -> String {
        let mut text = text.to_owned();
        for (name, value) in names.into_iter().filter_map(|name| self.0.get_key_value(name)) {
            for secret in secrets_in(value) {
                let json = escape_json(&secret);
                for spelling in [escape_form(&secret), json.replace('/', r"\/"), json, secret] {
                    text = text.replace(&spelling, &format!("${{{name}}}"));
                }
            }
        }
        text
    }
}

/// What may be secret in a URL, in the forms in which a call carries it. `None` for any other text.
fn credentials(value: &str) -> Option<Vec<String>> {
    let url = Url::parse(value).ok().filter(|url| url.has_host())?;
    let decode = |text| percent_decode_str(text).decode_utf8_lossy().into_owned();
    let (user, password) = (decode(url.username()), decode(url.password().unwrap_or_default()));
    let basic = (url.authority().contains('@')).then(|| BASE64_STANDARD.encode(format!("{user}:{password}")));
    let written = [url.query(), url.password()].into_iter().flatten().map(str::to_owned);
    let arguments = url.query_pairs().map(|(_, value)| value.into_owned());
    Some(basic.into_iter().chain(written).chain([password]).chain(arguments).collect())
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
    fn data_loses_its_credentials_and_keeps_its_addresses_and_numbers() {
        let values = [
            ("URL", "https://me:p%40ss-word@pay.example/api/v2?key=k-123456"),
            ("KEY", "sk/live-1"),
            ("CAP", "10000000"),
        ];
        let scrub = |json| Environment::from_iter(values).scrub_data(json, ["URL", "KEY", "CAP"]);
        assert_eq!(
            scrub(r#"["Basic bWU6cEBzcy13b3Jk", "p@ss-word", "k-123456", "sk\/live-1", "sk%2Flive-1"]"#),
            r#"["Basic ${URL}", "${URL}", "${URL}", "${KEY}", "${KEY}"]"#
        );
        let harmless = r#"["https://pay.example/api/v2/charges/1", 10000000]"#;
        assert_eq!(scrub(harmless), harmless);
    }

    #[test]
    fn a_missing_or_malformed_variable_is_named() {
        assert!(resolve("${C}").unwrap_err().contains("C is not set"));
        assert!(resolve("${A").unwrap_err().contains("variable's name"));
    }
}
