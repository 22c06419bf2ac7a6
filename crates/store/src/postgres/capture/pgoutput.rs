//! The messages of pgoutput's protocol version 1 that carry inserted rows, in text form.

use bytes::{Buf, Bytes, TryGetError};

#[derive(Debug, PartialEq)]
pub enum Message {
    Begin {
        /// The low 32 bits of a committed transaction's id.
        id: u32,
        /// The position of its commit.
        commit: u64,
    },
    /// The position just after it.
    Commit(u64),
    /// It comes before a table's first row, and again when its columns change.
    Relation {
        id: u32,
        columns: Vec<Column>,
    },
    /// It comes before a table that has a type which is not built in. For a domain, the name is its base type's.
    Type {
        id: u32,
        name: String,
    },
    Insert {
        relation: u32,
        values: Vec<Option<Bytes>>,
    },
    Other,
}

#[derive(Debug, PartialEq)]
pub struct Column {
    pub name: String,
    pub type_id: u32,
}

#[derive(Debug, PartialEq, thiserror::Error)]
#[error("a pgoutput message {0}")]
pub struct Malformed(&'static str);

const CUT_SHORT: Malformed = Malformed("is cut short");

impl From<TryGetError> for Malformed {
    fn from(_: TryGetError) -> Self {
        CUT_SHORT
    }
}

pub fn decode(mut bytes: Bytes) -> Result<Message, Malformed> {
    let message = match bytes.try_get_u8()? {
        b'B' => {
            let commit = bytes.try_get_u64()?;
            let _time = bytes.try_get_u64()?;
            Message::Begin { id: bytes.try_get_u32()?, commit }
        }
        b'C' => {
            let _flags = bytes.try_get_u8()?;
            let _start = bytes.try_get_u64()?;
            let end = bytes.try_get_u64()?;
            let _time = bytes.try_get_u64()?;
            Message::Commit(end)
        }
        b'R' => relation(&mut bytes)?,
        b'Y' => {
            let id = bytes.try_get_u32()?;
            let _schema = string(&mut bytes)?;
            Message::Type { id, name: string(&mut bytes)? }
        }
        b'I' => insert(&mut bytes)?,
        _ => return Ok(Message::Other),
    };
    if bytes.is_empty() { Ok(message) } else { Err(Malformed("has bytes after its end")) }
}

fn relation(bytes: &mut Bytes) -> Result<Message, Malformed> {
    let id = bytes.try_get_u32()?;
    let _schema = string(bytes)?;
    let _table = string(bytes)?;
    let _replica_identity = bytes.try_get_u8()?;
    let columns = (0..bytes.try_get_u16()?).map(|_| {
        let _flags = bytes.try_get_u8()?;
        let name = string(bytes)?;
        let type_id = bytes.try_get_u32()?;
        let _modifier = bytes.try_get_i32()?;
        Ok(Column { name, type_id })
    });
    Ok(Message::Relation { id, columns: columns.collect::<Result<_, Malformed>>()? })
}

fn insert(bytes: &mut Bytes) -> Result<Message, Malformed> {
    let relation = bytes.try_get_u32()?;
    if bytes.try_get_u8()? != b'N' {
        return Err(Malformed("inserts no new row"));
    }
    let values = (0..bytes.try_get_u16()?).map(|_| match bytes.try_get_u8()? {
        b'n' => Ok(None),
        b't' => match bytes.try_get_u32()? as usize {
            length if length <= bytes.len() => Ok(Some(bytes.split_to(length))),
            _ => Err(CUT_SHORT),
        },
        _ => Err(Malformed("has a value that is neither text nor null")),
    });
    Ok(Message::Insert { relation, values: values.collect::<Result<_, _>>()? })
}

fn string(bytes: &mut Bytes) -> Result<String, Malformed> {
    let length = bytes.iter().position(|&byte| byte == 0).ok_or(CUT_SHORT)?;
    Ok(String::from_utf8_lossy(&bytes.split_to(length + 1)[..length]).into_owned())
}

#[cfg(test)]
mod tests {
    use bytes::BufMut;
    use rand::{RngExt, SeedableRng, rngs::StdRng};

    use super::*;

    fn noise(random: &mut StdRng, longest: usize) -> Vec<u8> {
        (0..random.random_range(0..=longest)).map(|_| random.random()).collect()
    }

    /// A message, and its bytes as Postgres's manual lays them out.
    fn sample(random: &mut StdRng) -> (Message, Vec<u8>) {
        let id = random.random::<u32>();
        let count = random.random_range(0..20);
        let mut bytes = Vec::new();
        let word = random.random::<[u8; 8]>();
        let position = random.random::<u64>();
        match random.random_range(0..6) {
            0 => {
                return (
                    Message::Begin { id, commit: position },
                    [&b"B"[..], &position.to_be_bytes(), &word, &id.to_be_bytes()].concat(),
                );
            }
            1 => {
                return (
                    Message::Commit(position),
                    [&b"C\0"[..], &word, &position.to_be_bytes(), &word].concat(),
                );
            }
            _ => {}
        }
        let is_relation = random.random();
        bytes.put_u8(if is_relation { b'R' } else { b'I' });
        bytes.put_u32(id);
        bytes.put_slice(if is_relation { b"public\0outbox\0d" } else { b"N" });
        bytes.put_u16(count);
        if is_relation {
            let name =
                |_| (0..random.random_range(1..9)).map(|_| random.random_range('\u{1}'..'€')).collect();
            let columns = Vec::from_iter((0..count).map(name).map(|name| Column { name, type_id: id }));
            for Column { name, .. } in &columns {
                bytes.put_slice(&[&[1], name.as_bytes(), &[0], &id.to_be_bytes(), &word[..4]].concat());
            }
            return (Message::Relation { id, columns }, bytes);
        }
        let values: Vec<_> =
            (0..count).map(|_| random.random_bool(0.8).then(|| Bytes::from(noise(random, 40)))).collect();
        for value in &values {
            bytes.put_u8(if value.is_some() { b't' } else { b'n' });
            if let Some(value) = value {
                bytes.put_u32(value.len() as u32);
                bytes.put_slice(value);
            }
        }
        (Message::Insert { relation: id, values }, bytes)
    }

    #[test]
    fn a_whole_message_is_read_back_and_a_shorter_or_longer_one_is_refused() {
        for seed in 0..1000 {
            let (message, bytes) = sample(&mut StdRng::seed_from_u64(seed));
            assert!(decode([&bytes[..], b"n"].concat().into()).is_err(), "seed {seed}");
            let bytes = Bytes::from(bytes);
            assert!(
                (0..bytes.len()).all(|length| decode(bytes.slice(..length)) == Err(CUT_SHORT)),
                "seed {seed}"
            );
            assert_eq!(decode(bytes), Ok(message), "seed {seed}");
        }
    }

    #[test]
    fn arbitrary_bytes_never_panic_or_yield_more_than_they_hold() {
        for seed in 0..20_000 {
            let random = &mut StdRng::seed_from_u64(seed);
            let mut bytes = sample(random).1;
            if seed % 2 == 0 {
                bytes.splice(1.., noise(random, 60));
            }
            for _ in 0..random.random_range(1..4) {
                let place = random.random_range(0..bytes.len());
                bytes[place] = random.random();
            }
            let size = match decode(bytes.clone().into()) {
                Ok(Message::Insert { values, .. }) => {
                    values.len() + values.iter().flatten().map(Bytes::len).sum::<usize>()
                }
                Ok(Message::Relation { columns, .. }) => columns.len(),
                _ => 0,
            };
            assert!(size < bytes.len(), "seed {seed}");
        }
    }
}
