//! Text in a database whose encoding is not UTF-8.
//!
//! Postgres refuses a character that the encoding lacks. What Estorno stores comes from other services, and a write
//! that always fails would make it repeat a call for ever. So such a character is stored as `{estorno:20ac}`.

use std::{
    collections::{BTreeSet, HashMap},
    sync::Mutex,
};

use tokio_postgres::{Client, types::Type};

use crate::sql::Param;

const ESCAPE: &str = "{estorno:";

pub(super) enum Charset {
    Unicode,
    /// SQL_ASCII, which holds any bytes. They are read as they are, since Postgres would refuse to send them as UTF-8.
    Bytes,
    /// For each character that has been met, whether the encoding has it.
    Narrow(Mutex<HashMap<char, bool>>),
}

impl Charset {
    pub fn named(encoding: &str) -> Self {
        match encoding {
            "UTF8" | "" => Self::Unicode,
            "SQL_ASCII" => Self::Bytes,
            _ => Self::Narrow(Mutex::default()),
        }
    }

    /// `None` if they can be sent as they are.
    pub async fn escaped(
        &self,
        client: &Client,
        params: &[Param],
    ) -> Result<Option<Vec<Param>>, tokio_postgres::Error> {
        let Self::Narrow(known) = self else { return Ok(None) };
        let mut params = params.to_vec();
        let known = || known.lock().expect("no panic holds this lock");
        let mut new = BTreeSet::from_iter(
            texts(&mut params).flat_map(|text| text.chars()).filter(|character| !character.is_ascii()),
        );
        new.retain(|character| !known().contains_key(character));
        if !new.is_empty() {
            let asked = Vec::from_iter(new.iter().map(|character| character.to_string().into_bytes()));
            let ask =
                "SELECT estorno.can_store(c) FROM unnest($1) WITH ORDINALITY u (c, place) ORDER BY place";
            let answers = client.query_typed(ask, &[(&asked, Type::BYTEA_ARRAY)]).await?;
            known().extend(new.into_iter().zip(answers.iter().map(|row| row.get::<_, bool>(0))));
        }
        let known = known();
        for text in texts(&mut params).filter(|text| !text.is_ascii() || text.contains(ESCAPE)) {
            let mut escaped = String::with_capacity(text.len());
            for (at, character) in text.char_indices() {
                match known.get(&character) == Some(&false) || text[at..].starts_with(ESCAPE) {
                    true => escaped += &format!("{ESCAPE}{:x}}}", u32::from(character)),
                    false => escaped.push(character),
                }
            }
            *text = escaped;
        }
        drop(known);
        Ok(Some(params))
    }
}

fn texts(params: &mut [Param]) -> impl Iterator<Item = &mut String> {
    let lists = params.iter_mut().map(|param| match param {
        Param::Text(text) => std::slice::from_mut(text),
        Param::Texts(texts) => &mut texts[..],
        _ => &mut [],
    });
    lists.flatten().flatten()
}

/// `None` if it has no escape.
pub(crate) fn unescaped(bytes: &[u8]) -> Option<Vec<u8>> {
    let (start, rest) = str::from_utf8(bytes).ok()?.split_once(ESCAPE)?;
    let mut text = start.to_owned();
    for part in rest.split(ESCAPE) {
        let decode = |(code, rest)| Some((char::from_u32(u32::from_str_radix(code, 16).ok()?)?, rest));
        match part.split_once('}').and_then(decode) {
            Some((character, rest)) => text.extend([character].into_iter().chain(str::chars(rest))),
            None => text.extend([ESCAPE, part]),
        }
    }
    Some(text.into_bytes())
}
