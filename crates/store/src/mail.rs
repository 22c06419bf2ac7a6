//! Sending mail to sagas, and keeping the replies and signals that no saga could use.

use std::time::Duration;

use estorno_core::{saga::Mail, text::one_line};
use jiff::Timestamp;
use serde::Serialize;

use crate::{
    Bookmark, Listed, Owned, Result, SagaKey, Store,
    agenda::take_owned,
    sql::{Param, Row, Rows, millis, sql, to_json},
};

#[derive(Debug)]
pub struct Letter {
    pub to: SagaKey,
    pub mail: Mail,
}

#[derive(Debug, Serialize, utoipa::ToSchema)]
pub struct Stray {
    pub received_at: Timestamp,
    pub event_id: Option<String>,
    pub reply_to: Option<String>,
    /// Set if it is a signal, and not a reply.
    pub signal: Option<StraySignal>,
    /// The start of a reply, or up to 64 KiB of a signal.
    pub body: String,
    #[serde(skip)]
    seq: i64,
}

#[derive(Debug, Serialize, utoipa::ToSchema)]
pub struct StraySignal {
    pub name: String,
    pub saga: SagaKey,
    /// Why it had no effect.
    pub reason: String,
}

#[derive(Debug, Serialize, utoipa::ToSchema)]
pub struct StrayCounts {
    pub replies: u64,
    pub signals: u64,
}

const LISTED_BODY_BYTES: usize = 64 << 10;

impl Listed for Stray {
    fn bookmark(&self) -> Bookmark {
        Bookmark { numbers: [self.seq, 0], ..Bookmark::default() }
    }
}

impl Store {
    /// Returns numbers for [`Self::has_mail`].
    pub async fn post(&self, letters: &[Letter]) -> Result<Vec<i64>> {
        let mut insert = sql!("");
        let rows = insert.bind_rows(
            letters
                .iter()
                .map(|Letter { to, mail }| [to.name.clone(), to.id.clone(), to_json(mail)].map(Param::from)),
        );
        insert.sql = format!(
            "INSERT INTO estorno.mail (name, id, body) VALUES {rows} RETURNING seq, {}",
            self.0.flushed()
        );
        self.0.write(insert).await?.decode(Row::take)
    }

    /// Whether any of it has yet to be applied.
    pub async fn has_mail(&self, posted: &[i64]) -> Result<bool> {
        let (listed, posted) = (self.0.is_in("seq", "$1"), Param::ints(posted.iter().copied()));
        Ok(!self.0.read(sql!("SELECT 1 FROM estorno.mail WHERE {listed} LIMIT 1", posted)).await?.is_empty())
    }

    pub async fn saga_for_reply(&self, nonce: &str) -> Result<Option<Owned>> {
        let select =
            sql!("SELECT name, id, shard FROM estorno.sagas WHERE nonce = $1 AND takes_replies", nonce);
        Ok(self.0.read(select).await?.decode(take_owned)?.pop())
    }

    pub async fn keep_stray(
        &self,
        event_id: Option<&str>,
        reply_to: Option<&str>,
        body: &[u8],
    ) -> Result<()> {
        let insert = sql!(
            "INSERT INTO estorno.strays (received_at, event_id, reply_to, body) VALUES (estorno.clock(0), $1, $2, $3)",
            event_id.map(one_line).as_deref(),
            reply_to.map(one_line).as_deref(),
            one_line(&String::from_utf8_lossy(body))
        );
        self.0.write(insert).await.map(drop)
    }

    pub async fn count_strays(&self, within: Duration) -> Result<StrayCounts> {
        let select = sql!(
            "SELECT count(*) - count(signal), count(signal) FROM estorno.strays WHERE received_at > estorno.clock($1)",
            -millis(within)
        );
        let mut row = self.0.read(select).await?.one()?;
        Ok(StrayCounts { replies: row.take()?, signals: row.take()? })
    }

    /// The newest first.
    pub async fn strays(&self, after: Option<&Bookmark>, limit: usize) -> Result<Vec<Stray>> {
        let body = self.0.start_of("body", LISTED_BODY_BYTES);
        let select = sql!(
            "SELECT received_at, event_id, reply_to, {body}, seq, signal, saga_name, saga_id, reason
             FROM estorno.strays WHERE seq < $2 ORDER BY seq DESC LIMIT $1",
            limit,
            after.map_or(i64::MAX, |after| after.numbers[0])
        );
        self.0.read(select).await?.decode(|row| {
            Ok(Stray {
                received_at: row.take()?,
                event_id: row.take()?,
                reply_to: row.take()?,
                body: row.take()?,
                seq: row.take()?,
                signal: match row.take()? {
                    Some(name) => Some(StraySignal {
                        name,
                        saga: SagaKey { name: row.take()?, id: row.take()? },
                        reason: row.take()?,
                    }),
                    None => None,
                },
            })
        })
    }
}
