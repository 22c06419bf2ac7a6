//! A Postgres connection string as its parameters, in either of libpq's two forms.

use std::collections::BTreeMap;

use estorno_core::{error::Result, invalid};
use percent_encoding::percent_decode_str;

pub type Parameters = BTreeMap<String, String>;

/// No error quotes the text, which may hold a password.
pub fn parse(text: &str) -> Result<Parameters> {
    match text.split_once("://").filter(|(scheme, _)| !scheme.contains('=')) {
        Some((_, rest)) => parse_url(rest),
        None => parse_pairs(text),
    }
}

fn decode(text: &str) -> Result<String> {
    percent_decode_str(text).decode_utf8().map(Into::into).map_err(|_| invalid!("a `%` escape is not UTF-8"))
}

/// The `url` crate takes only one host.
fn parse_url(text: &str) -> Result<Parameters> {
    let mut found = Parameters::new();
    let (login, rest) = match text.split_once('@') {
        Some((login, rest)) if !(login.contains('/') && login.contains('?')) => (login, rest),
        _ => ("", text),
    };
    let (user, password) = login.split_once(':').unwrap_or((login, ""));
    let (rest, query) = rest.split_once('?').unwrap_or((rest, ""));
    let (authority, name) = rest.split_once('/').unwrap_or((rest, ""));
    for (key, value) in [("user", user), ("password", password), ("dbname", name)] {
        found.insert(key.to_owned(), decode(value)?);
    }
    add_hosts(&mut found, authority)?;
    let mut hosts = Vec::new();
    let mut others = Vec::new();
    for pair in query.split('&').filter(|pair| !pair.is_empty()) {
        match pair.split_once('=').ok_or_else(|| invalid!("each parameter after the `?` needs a `=`"))? {
            // SQLAlchemy lists several hosts as `host=one:5432&host=two:5433`.
            ("host", host) => hosts.push(decode(host)?),
            (key, value) => others.push((decode(key)?, decode(value)?)),
        }
    }
    add_hosts(&mut found, &hosts.join(",").replace('%', "%25"))?;
    found.extend(others);
    found.retain(|_, value| !value.is_empty());
    Ok(found)
}

fn add_hosts(found: &mut Parameters, list: &str) -> Result<()> {
    let split = |host| match str::rsplit_once(host, ':') {
        Some((name, port))
            if port.bytes().all(|byte| byte.is_ascii_digit())
                && (name.ends_with(']') || !name.contains(':')) =>
        {
            (name, port)
        }
        _ => (host, ""),
    };
    let (names, ports): (Vec<_>, Vec<_>) = list.split(',').map(split).unzip();
    let names = Vec::from_iter(names.into_iter().map(|name| name.trim_matches(['[', ']'])));
    for (key, values) in [("host", names), ("port", ports)] {
        if values.iter().any(|value| !value.is_empty()) {
            found.insert(key.to_owned(), decode(&values.join(","))?);
        }
    }
    Ok(())
}

/// `host=db user='the app'`.
fn parse_pairs(text: &str) -> Result<Parameters> {
    let mut found = Parameters::new();
    let mut rest = text.trim();
    while !rest.is_empty() {
        let (key, after) = rest.split_once('=').ok_or_else(|| invalid!("each parameter needs a `=`"))?;
        let after = after.trim_start();
        let is_quoted = after.starts_with('\'');
        let mut value = String::new();
        let mut characters = after[usize::from(is_quoted)..].chars();
        loop {
            match characters.next() {
                Some('\\') => value.extend(characters.next()),
                Some('\'') if is_quoted => break,
                None if is_quoted => return Err(invalid!("a quote is not closed")),
                Some(character) if is_quoted || !character.is_whitespace() => value.push(character),
                _ => break,
            }
        }
        found.insert(key.trim().to_owned(), value);
        rest = characters.as_str().trim_start();
    }
    found.retain(|_, value| !value.is_empty());
    Ok(found)
}

#[cfg(test)]
mod tests {
    #[test]
    fn both_forms_give_libpqs_parameters() {
        for (text, expected) in [
            ("postgres:///shop", "dbname=shop"),
            (
                "postgres://a%40b:p/w@h:1/d%20b?sslmode=require",
                "dbname=d b|host=h|password=p/w|port=1|sslmode=require|user=a@b",
            ),
            ("postgres://one,[::1]:2/d?user=a@b", "dbname=d|host=one,::1|port=,2|user=a@b"),
            ("postgres://u@h:1/d?host=/run/pg", "dbname=d|host=/run/pg|port=1|user=u"),
            ("postgres://%2Frun%2Fpg/d", "dbname=d|host=/run/pg"),
            ("postgresql+psycopg://u@/d?host=a:1&host=b:2", "dbname=d|host=a,b|port=1,2|user=u"),
            (r"host = h password='a \' b://' user=u\ v", "host=h|password=a ' b://|user=u v"),
        ] {
            let found = super::parse(text).unwrap().into_iter().map(|(key, value)| format!("{key}={value}"));
            assert_eq!(Vec::from_iter(found).join("|"), expected, "{text}");
        }
    }
}
