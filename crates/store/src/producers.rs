//! Keeps apart the events of two producers that chose the same id. CloudEvents makes an id unique only within its source.

use std::collections::{BTreeMap, HashMap};

use estorno_core::{event::Event, text::stable_hash};

use crate::{
    Result, Store,
    sql::{Param, Rows, sql},
};

/// Within both databases' limits on parameters.
const BATCH: usize = 2000;

impl Store {
    /// The first producer to send an id to a destination keeps it. Another's event gets a suffix, which a repeat gets too.
    pub async fn keep_ids_apart(&self, destination: &str, events: &mut [&mut Event]) -> Result<()> {
        for events in events.chunks_mut(BATCH) {
            // In one order, so that two routes never wait for each other.
            let claims =
                BTreeMap::from_iter(events.iter().rev().map(|event| (&*event.id, event.source.as_deref())));
            let mut claim = sql!("", destination);
            let rows = claim.bind_rows(claims.iter().map(|(id, source)| [(*id).into(), (*source).into()]));
            claim.sql = format!(
                "INSERT INTO estorno.producers (destination, event_id, source, seen_at)
                 SELECT $1, column1, column2, estorno.clock(0) FROM (VALUES {rows}) AS claims WHERE {} ON CONFLICT DO NOTHING",
                self.0.flushed()
            );
            self.0.write(claim).await?;
            let wanted = self.0.is_in("event_id", "$2");
            let find = sql!(
                "SELECT event_id, source FROM estorno.producers WHERE destination = $1 AND {wanted}",
                destination,
                Param::texts(claims.into_keys())
            );
            let firsts = self.0.read(find).await?.decode(|row| Ok((row.take()?, row.take()?)))?;
            let firsts: HashMap<String, String> = firsts.into_iter().collect();
            for event in events {
                let Some(source) = &event.source else { continue };
                if firsts.get(&event.id).is_some_and(|first| first != source) {
                    let id = format!("{}-{:016x}", event.id, stable_hash(source.as_bytes()));
                    if event.correlation_id == event.id {
                        event.correlation_id.clone_from(&id);
                    }
                    event.id = id;
                }
            }
        }
        Ok(())
    }
}
