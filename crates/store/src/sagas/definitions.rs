//! The stored text of sagas' definitions.

use std::time::Duration;

use async_trait::async_trait;
use estorno_core::{error::Result, saga::Definition, source::Source};

use crate::{
    error::corrupt,
    sql::{Connection, millis, sql},
};

/// SQL: never shortens what another process has asked for.
const KEEP: &str = "SET kept_until = estorno.clock($1) WHERE kept_until < estorno.clock($1)";

#[async_trait]
pub trait DefinitionStore: Connection {
    /// Stores the text under its hash. It must come before any saga on it, which resumes on this text and not on a file.
    /// Retention leaves it alone for `kept`, and after that for as long as a saga uses it.
    async fn pin_definition(&self, definition: &Definition, kept: Duration) -> Result<()> {
        let hash = definition.hash.as_str();
        let text = definition.text.as_str();
        let insert = sql!(
            "INSERT INTO estorno.definitions (hash, toml, kept_until) VALUES ($1, $2, estorno.clock($3)) ON CONFLICT DO NOTHING",
            hash,
            text,
            millis(kept)
        );
        // In this order, so that the row exists afterwards even if retention deletes it meanwhile.
        self.keep_definitions(std::slice::from_ref(&definition.hash), kept).await?;
        self.write(insert).await.map(drop)
    }

    async fn keep_definitions(&self, hashes: &[String], kept: Duration) -> Result<()> {
        let update = sql!("UPDATE estorno.definitions {KEEP} AND hash = ANY ($2)", millis(kept), hashes);
        self.write(update).await.map(drop)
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

    /// After [`Self::keep_published`], makes a definition the one on which a process without its code starts sagas of this name.
    async fn publish_definition(&self, name: &str, hash: &str) -> Result<()> {
        self.write(sql!("UPDATE estorno.published SET hash = $2 WHERE name = $1", name, hash)).await.map(drop)
    }

    /// It leaves another hash alone, which a newer process may have published.
    async fn keep_published(&self, name: &str, hash: &str, kept: Duration) -> Result<()> {
        self.write(sql!("UPDATE estorno.published {KEEP} AND name = $2", millis(kept), name)).await?;
        let insert = sql!(
            "INSERT INTO estorno.published (name, hash, kept_until) VALUES ($1, $2, estorno.clock($3)) ON CONFLICT DO NOTHING",
            name,
            hash,
            millis(kept)
        );
        self.write(insert).await.map(drop)
    }

    async fn published_definition(&self, name: &str) -> Result<Option<Definition>> {
        let select = sql!("SELECT hash FROM estorno.published WHERE name = $1", name);
        match self.read(select).await?.values::<String>()?.pop() {
            Some(hash) => self.definition(&hash).await.map(Some),
            None => Ok(None),
        }
    }
}
