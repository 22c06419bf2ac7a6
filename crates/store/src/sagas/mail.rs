//! Sending mail to sagas, and keeping the replies and signals that no saga could use.

use std::time::Duration;

use async_trait::async_trait;
use estorno_core::{error::Result, saga::Mail, text::one_line};
use jiff::Timestamp;
use serde::Serialize;

use super::stored::{SagaAddress, SagaKey};
use crate::{
    page_token::{Listed, PageToken},
    sql::{Connection, Param, from_row, millis, sql, to_json},
};

#[derive(Debug)]
pub struct Letter {
    pub to: SagaKey,
    pub mail: Mail,
}

impl Letter {
    /// The values of its `name`, `id` and `body`.
    pub(crate) fn row(&self) -> [Param; 3] {
        [self.to.name.clone(), self.to.id.clone(), to_json(&self.mail)].map(Param::from)
    }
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

from_row!(StrayCounts { replies, signals });

const LISTED_BODY_CHARS: usize = 64 << 10;

impl Listed for Stray {
    fn page_token(&self) -> PageToken {
        PageToken { numbers: [self.seq, 0], ..PageToken::default() }
    }
}

#[async_trait]
pub trait MailStore: Connection {
    /// Stores the letters in order and flushes them, since their senders are told next and will not send them again.
    /// Returns numbers for [`Self::has_mail`].
    async fn post(&self, letters: &[Letter]) -> Result<Vec<i64>>;

    /// Whether any of it has yet to be applied.
    async fn has_mail(&self, posted: &[i64]) -> Result<bool> {
        Ok(!self
            .read(sql!("SELECT 1 FROM estorno.mail WHERE seq = ANY ($1) LIMIT 1", posted))
            .await?
            .is_empty())
    }

    async fn saga_for_reply(&self, nonce: &str) -> Result<Option<SagaAddress>> {
        let select =
            sql!("SELECT name, id, shard FROM estorno.sagas WHERE nonce = $1 AND takes_replies", nonce);
        self.read(select).await?.optional()
    }

    async fn keep_stray(&self, event_id: Option<&str>, reply_to: Option<&str>, body: &[u8]) -> Result<()> {
        let insert = sql!(
            "INSERT INTO estorno.strays (received_at, event_id, reply_to, body) VALUES (estorno.clock(0), $1, $2, $3)",
            event_id.map(one_line).as_deref(),
            reply_to.map(one_line).as_deref(),
            one_line(&String::from_utf8_lossy(body))
        );
        self.write(insert).await.map(drop)
    }

    async fn count_strays(&self, within: Duration) -> Result<StrayCounts> {
        let select = sql!(
            "SELECT count(*) - count(signal) AS replies, count(signal) AS signals FROM estorno.strays
             WHERE received_at > estorno.clock($1)",
            -millis(within)
        );
        self.read(select).await?.only()
    }

    /// The newest first.
    async fn strays(&self, after: Option<&PageToken>, limit: usize) -> Result<Vec<Stray>> {
        let select = sql!(
            "SELECT received_at, event_id, reply_to, substr(body, 1, {LISTED_BODY_CHARS}) AS body, seq, signal, saga_name, saga_id, reason
             FROM estorno.strays WHERE seq < $2 ORDER BY seq DESC LIMIT $1",
            limit,
            after.map_or(i64::MAX, |after| after.numbers[0])
        );
        self.read(select).await?.decode(|row| {
            Ok(Stray {
                received_at: row.get("received_at")?,
                event_id: row.get("event_id")?,
                reply_to: row.get("reply_to")?,
                body: row.get("body")?,
                seq: row.get("seq")?,
                signal: match row.get("signal")? {
                    Some(name) => Some(StraySignal {
                        name,
                        saga: SagaKey { name: row.get("saga_name")?, id: row.get("saga_id")? },
                        reason: row.get("reason")?,
                    }),
                    None => None,
                },
            })
        })
    }
}
