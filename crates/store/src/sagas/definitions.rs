//! The stored text of sagas' definitions.

use async_trait::async_trait;
use estorno_core::{error::Result, saga::Definition, source::Source};

use crate::{
    error::corrupt,
    sql::{Connection, sql},
};

#[async_trait]
pub trait DefinitionStore: Connection {
    /// Stores the text under its hash. It must come before any saga on it, which resumes on this text and not on a file.
    async fn pin_definition(&self, definition: &Definition) -> Result<()> {
        let hash = definition.hash.as_str();
        let text = definition.text.as_str();
        let insert = sql!(
            "INSERT INTO estorno.definitions (hash, toml) VALUES ($1, $2) ON CONFLICT DO NOTHING",
            hash,
            text
        );
        self.write(insert).await.map(drop)
    }

    /// With no hash, it is the definition that has no steps.
    async fn definition(&self, hash: &str) -> Result<Definition> {
        if hash.is_empty() {
            return Ok(Definition::default());
        }
        let select = sql!("SELECT toml FROM estorno.definitions WHERE hash = $1", hash);
        let text: Option<String> = self.read(select).await?.values()?.pop();
        let text = text.ok_or_else(|| corrupt(format_args!("the saga definition {hash} is missing")))?;
        Definition::parse_pinned(Source { path: hash, text: &text })
            .map_err(|problem| corrupt(&problem).caused_by(problem))
    }

    /// Makes a pinned definition the one on which a process without its code starts sagas of this name.
    async fn publish_definition(&self, name: &str, hash: &str) -> Result<()> {
        let upsert = sql!(
            "INSERT INTO estorno.published (name, hash) VALUES ($1, $2) ON CONFLICT (name) DO UPDATE SET hash = $2",
            name,
            hash
        );
        self.write(upsert).await.map(drop)
    }

    async fn published_definition(&self, name: &str) -> Result<Option<Definition>> {
        let select = sql!("SELECT hash FROM estorno.published WHERE name = $1", name);
        match self.read(select).await?.values::<String>()?.pop() {
            Some(hash) => self.definition(&hash).await.map(Some),
            None => Ok(None),
        }
    }
}
