//! Sending mail to sagas, and keeping the replies that are for none.

use estorno_core::{saga::Mail, text::one_line};
use jiff::Timestamp;
use serde::Serialize;

use crate::{
    Bookmark, Listed, Owned, Result, SagaKey, Store,
    agenda::take_owned,
    sql::{Param, Row, Rows, sql, to_json},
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
    /// Its start.
    pub body: String,
    #[serde(skip)]
    seq: i64,
}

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

    /// The newest first.
    pub async fn strays(&self, after: Option<&Bookmark>, limit: usize) -> Result<Vec<Stray>> {
        let select = sql!(
            "SELECT received_at, event_id, reply_to, body, seq FROM estorno.strays WHERE seq < $2 ORDER BY seq DESC LIMIT $1",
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
            })
        })
    }
}
