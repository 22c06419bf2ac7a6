//! The statements behind the idempotency layer.

use estorno_protocol::idempotency::{Earlier, Stored};

use crate::{
    Error,
    drivers::{Driver, Param},
};

pub(super) struct Key {
    pub scope: String,
    pub key: String,
    pub fingerprint: String,
}

impl Key {
    /// `None` if the key is now this transaction's.
    pub async fn begin<T: Driver>(&self, tx: &mut T) -> Result<Option<Earlier>, Error> {
        let params = [&self.scope, &self.key, &self.fingerprint].map(|text| Param::Text(Some(text)));
        let look_up = if T::IS_SQLITE {
            let insert = "INSERT INTO estorno_idempotency (scope, key, fingerprint) VALUES (?, ?, ?) ON CONFLICT DO NOTHING";
            if tx.execute(insert, &params).await? == 1 {
                return Ok(None);
            }
            "SELECT iif(fingerprint IS NOT ?3, 'mismatch', iif(status IS NULL, 'busy', 'replay')), status, body, headers, body_bytes
             FROM estorno_idempotency WHERE scope = ?1 AND key = ?2"
        } else {
            let found = tx
                .ask("SELECT verdict, status, body FROM estorno.idempotency_begin($1, $2, $3)", &params)
                .await?;
            match found.verdict.as_str() {
                "run" => return Ok(None),
                "busy" => return Ok(Some(Earlier::Running)),
                _ => {}
            }
            "SELECT CASE WHEN fingerprint = $3 THEN 'replay' ELSE 'mismatch' END, status, body, headers, body_bytes
             FROM estorno.idempotency WHERE scope = $1 AND key = $2"
        };
        let found = tx.ask(look_up, &params).await?;
        Ok(Some(match found.verdict.as_str() {
            "replay" => Earlier::Finished(Stored {
                status: found.status(),
                headers: found.headers,
                body: found.body_bytes.unwrap_or_default().into(),
            }),
            "mismatch" => Earlier::Different,
            _ => Earlier::Running,
        }))
    }

    pub async fn finish<T: Driver>(&self, tx: &mut T, answer: &Stored) -> Result<(), Error> {
        let sql = match T::IS_SQLITE {
            true => {
                "UPDATE estorno_idempotency SET status = ?3, headers = ?4, body_bytes = ?5
                 WHERE scope = ?1 AND key = ?2 AND status IS NULL"
            }
            false => "SELECT estorno.idempotency_finish($1, $2, $3, NULL, $4, $5)",
        };
        let params = [
            self.scope.as_str().into(),
            self.key.as_str().into(),
            Param::Int(answer.status.into()),
            Param::Text(answer.headers.as_deref()),
            Param::Bytes(Some(&answer.body)),
        ];
        tx.execute(sql, &params).await.map(drop)
    }
}
