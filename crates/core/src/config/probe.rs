//! `[[probe]]`: a query or a page that shows a service's state, for `estorno rehearse`.

use schemars::JsonSchema;
use serde::Deserialize;

use super::{File, Reader, peer};
use crate::{
    invalid,
    source::{Problem, span},
    spanned::Text,
};

#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub(super) struct ProbeTable {
    /// Its name in reports
    name: Text,
    /// Whose database the query reads. Default: this one
    peer: Option<Text>,
    /// A query
    sql: Option<Text>,
    /// A page, instead
    url: Option<Text>,
}

pub struct Probe {
    pub name: String,
    /// An error here fails only `rehearse`.
    pub target: Result<ProbeTarget, Problem>,
}

pub enum ProbeTarget {
    Query { peer: Option<String>, sql: String },
    Page(url::Url),
}

pub(super) fn read_all(file: &File, reader: Reader) -> Result<Vec<Probe>, Problem> {
    reader.check_names("probes", &Vec::from_iter(file.probe.iter().map(|probe| &probe.name)))?;
    file.probe.iter().map(|table| table.read(reader, peer::named(&table.peer, file, reader)?)).collect()
}

impl ProbeTable {
    fn read(&self, reader: Reader, peer: Option<String>) -> Result<Probe, Problem> {
        reader.source.check([(span(&self.peer), self.sql.is_some(), "`peer` needs `sql`")])?;
        let target = match (&self.sql, &self.url) {
            (Some(sql), None) => Ok(ProbeTarget::Query { peer, sql: sql.get_ref().clone() }),
            (None, Some(url)) => reader.read(url, |url| match url::Url::parse(&url) {
                Ok(url) if url.scheme().starts_with("http") => Ok(ProbeTarget::Page(url)),
                _ => Err(invalid!("a probe's `url` starts with http:// or https://")),
            }),
            _ => return Err(reader.source.problem_at(self.name.span(), "a probe has either `sql` or `url`")),
        };
        Ok(Probe { name: self.name.get_ref().clone(), target })
    }
}
