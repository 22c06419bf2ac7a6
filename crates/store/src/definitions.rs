//! The stored text of sagas' definitions.

use estorno_core::{saga::Definition, source::Source};

use crate::{
    Error, Result, Store,
    sql::{Row, Rows, sql},
};

impl Store {
    pub async fn pin_definition(&self, definition: &Definition) -> Result<()> {
        let (hash, text) = (definition.hash.as_str(), definition.text.as_str());
        let insert = sql!(
            "INSERT INTO estorno.definitions (hash, toml) VALUES ($1, $2) ON CONFLICT DO NOTHING",
            hash,
            text
        );
        self.0.write(insert).await.map(drop)
    }

    /// With no hash, it is the definition that has no steps.
    pub async fn definition(&self, hash: &str) -> Result<Definition> {
        if hash.is_empty() {
            return Ok(Definition::default());
        }
        let select = sql!("SELECT toml FROM estorno.definitions WHERE hash = $1", hash);
        let text: Option<String> = self.0.read(select).await?.decode(Row::take)?.pop();
        let text = text.ok_or_else(|| Error::Corrupt(format!("the saga definition {hash} is missing")))?;
        Definition::parse_pinned(Source { path: hash, text: &text })
            .map_err(|problem| Error::Corrupt(problem.to_string()))
    }

    /// Makes a pinned definition the one on which a process without its code starts sagas of this name.
    pub async fn publish_definition(&self, name: &str, hash: &str) -> Result<()> {
        let upsert = sql!(
            "INSERT INTO estorno.published (name, hash) VALUES ($1, $2) ON CONFLICT (name) DO UPDATE SET hash = $2",
            name,
            hash
        );
        self.0.write(upsert).await.map(drop)
    }

    pub async fn published_definition(&self, name: &str) -> Result<Option<Definition>> {
        let select = sql!("SELECT hash FROM estorno.published WHERE name = $1", name);
        match self.0.read(select).await?.decode(Row::take::<String>)?.pop() {
            Some(hash) => self.definition(&hash).await.map(Some),
            None => Ok(None),
        }
    }
}
