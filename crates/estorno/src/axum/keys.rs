//! The statements behind the idempotency layer.

use estorno_protocol::idempotency::{Earlier, Identity, Stored};

use crate::{
    Error,
    drivers::{Driver, Param},
};

pub(super) struct Key(pub Identity);

/// The request that has the key, in the scope that the condition picks. Its fingerprint stands in the place of a body.
macro_rules! earlier {
    ($table:literal, $($condition:literal),+) => {
        concat!("SELECT scope, status, fingerprint, headers, body_bytes FROM ", $table, " WHERE key = $1 AND ", $($condition),+)
    };
}

/// The first row that is in the way of a request, or else a row with an empty scope.
macro_rules! in_the_way {
    ($table:literal) => {
        concat!(
            earlier!($table, "scope = $2 AND status IS NOT NULL"),
            " UNION ALL ",
            earlier!($table, "scope = $3"),
            " UNION ALL ",
            earlier!($table, "$4 IS NOT NULL AND scope LIKE $4 AND fingerprint NOT LIKE '%._%'"),
            " UNION ALL SELECT '', NULL, NULL, NULL, NULL LIMIT 1"
        )
    };
}

impl Key {
    /// `None` if the key is now this transaction's. Otherwise the transaction must not commit.
    pub async fn begin<T: Driver>(&self, tx: &mut T) -> Result<Option<Earlier>, Error> {
        let Identity { scope, key, fingerprint, .. } = &self.0;
        if let Some(earlier) = self.find_earlier(tx).await? {
            return Ok(Some(earlier));
        }
        let params = [scope, key, fingerprint].map(|text| Param::Text(Some(text)));
        let is_taken = if T::IS_SQLITE {
            let insert = "INSERT INTO estorno_idempotency (scope, key, fingerprint) VALUES (?, ?, ?) ON CONFLICT DO NOTHING";
            tx.execute(insert, &params).await? == 1
        } else {
            tx.ask("SELECT verdict, status, body FROM estorno.idempotency_begin($1, $2, $3)", &params)
                .await?
                .verdict
                == "run"
        };
        if is_taken { Ok(None) } else { Ok(Some(self.find_earlier(tx).await?.unwrap_or(Earlier::Running))) }
    }

    async fn find_earlier<T: Driver>(&self, tx: &mut T) -> Result<Option<Earlier>, Error> {
        let Identity { key, scope, rival_scope, format_1_scopes, .. } = &self.0;
        let params = [Some(key), Some(scope), rival_scope.as_ref(), format_1_scopes.as_ref()];
        let select = if T::IS_SQLITE {
            in_the_way!("estorno_idempotency")
        } else {
            in_the_way!("estorno.idempotency")
        };
        let found = tx.ask(select, &params.map(|text| Param::Text(text.map(String::as_str)))).await?;
        let status = found.status();
        let scope = found.verdict;
        let fingerprint = found.body.unwrap_or_default();
        let outcome = match found.status {
            Some(_) => Earlier::Finished(Stored {
                status,
                headers: found.headers,
                body: found.body_bytes.unwrap_or_default().into(),
            }),
            None => Earlier::Unknown,
        };
        Ok((!scope.is_empty()).then(|| self.0.judge(&scope, &fingerprint, outcome)))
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
            self.0.scope.as_str().into(),
            self.0.key.as_str().into(),
            Param::Int(answer.status.into()),
            Param::Text(answer.headers.as_deref()),
            Param::Bytes(Some(&answer.body)),
        ];
        tx.execute(sql, &params).await.map(drop)
    }
}
