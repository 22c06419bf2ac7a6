//! Notices the entries that a stream lost before its group read them, by the counts that Redis 7 keeps.

use std::collections::BTreeMap;

use redis::{FromRedisValue, Value};

use super::entries::{EntryId, entries, parse_id};

type Fields = BTreeMap<String, Value>;

/// What `XINFO STREAM` and `XINFO GROUPS` said at one moment.
pub(super) struct Extent {
    stream: Fields,
    /// Empty if the stream has no such group.
    group: Fields,
}

fn field<T: FromRedisValue>(fields: &Fields, name: &str) -> Option<T> {
    T::from_redis_value_ref(fields.get(name).filter(|value| **value != Value::Nil)?).ok()
}

fn id(fields: &Fields, name: &str) -> Option<EntryId> {
    parse_id(&field::<String>(fields, name)?)
}

impl Extent {
    pub fn new(stream: Fields, groups: Vec<Fields>, name: &str) -> Self {
        let group = groups.into_iter().find(|group| field::<String>(group, "name").as_deref() == Some(name));
        Self { stream, group: group.unwrap_or_default() }
    }

    /// `None` if there is no group.
    pub fn last_given(&self) -> Option<EntryId> {
        id(&self.group, "last-delivered-id")
    }

    /// By `XDEL`. Trimming does not count.
    pub fn last_deleted(&self) -> EntryId {
        id(&self.stream, "max-deleted-entry-id").unwrap_or_default()
    }

    /// How many entries have been added up to a place, if it is before or after all that the stream has.
    pub fn count_up_to(&self, place: EntryId) -> Option<u64> {
        let added: u64 = field(&self.stream, "entries-added")?;
        let first = self.first();
        match place >= id(&self.stream, "last-generated-id")? {
            true => Some(added),
            false if first.is_none_or(|first| place < first) => {
                Some(added - field::<u64>(&self.stream, "length")?)
            }
            false => None,
        }
    }

    fn first(&self) -> Option<EntryId> {
        entries(Value::Array(vec![self.stream.get("first-entry")?.clone()])).pop().map(|(id, _)| id)
    }

    /// Every entry up to this one is gone.
    pub fn last_trimmed(&self) -> EntryId {
        match self.first() {
            Some((millis, 0)) => (millis.saturating_sub(1), u64::MAX),
            Some((millis, count)) => (millis, count - 1),
            None => self.end(),
        }
    }

    fn end(&self) -> EntryId {
        id(&self.stream, "last-generated-id").unwrap_or_default()
    }

    /// How many entries the group has passed, if it is at the end and Redis has no count for it.
    pub fn uncounted(&self) -> Option<u64> {
        let has_count = field::<u64>(&self.group, "entries-read").is_some();
        self.count_up_to(self.last_given().filter(|given| !has_count && *given >= self.end())?)
    }

    /// If entries were removed before the group got them, how many are gone in all.
    pub fn trimmed(&self) -> Option<u64> {
        let given = self.last_given().filter(|given| *given < self.end())?;
        self.count_up_to(given).filter(|gone| *gone > field(&self.group, "entries-read").unwrap_or(0))
    }
}
