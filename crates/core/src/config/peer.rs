//! `[[peer]]`: another service's database, which Estorno only reads.

use std::path::Path;

use schemars::JsonSchema;
use serde::Deserialize;

use super::{Database, File, Reader};
use crate::{
    source::Problem,
    spanned::Text,
    text::{check_known, parse_name},
};

#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub(super) struct PeerTable {
    /// Its name in reports
    name: Text,
    /// postgres://user@host/name, mysql://user@host/name or sqlite://file
    database: Text,
}

pub struct Peer {
    pub name: String,
    /// An error here fails only the commands that need the peer.
    pub database: Result<Database, Problem>,
}

pub(super) fn read_all(file: &File, reader: Reader, folder: &Path) -> Result<Vec<Peer>, Problem> {
    reader.check_names("peers", &Vec::from_iter(file.peer.iter().map(|peer| &peer.name)))?;
    let read = |table: &PeerTable| {
        let name = reader.source.read(&table.name, |name| parse_name("peer", name))?;
        Ok(Peer { name, database: reader.read(&table.database, |url| (reader.parse_database)(&url, folder)) })
    };
    file.peer.iter().map(read).collect()
}

/// Reads the `peer` key of another section.
pub(super) fn named(name: &Option<Text>, file: &File, reader: Reader) -> Result<Option<String>, Problem> {
    let known = file.peer.iter().map(|peer| peer.name.get_ref().as_str());
    reader.source.read_optional(name, |name| check_known("peer", name, known))
}
