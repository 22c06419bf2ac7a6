//! The statements behind the idempotency layer.

use estorno_protocol::idempotency::{Earlier, Identity, Stored};

use crate::{
    Error,
    drivers::{Driver, Param, Server},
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

/// MySQL never had format 1.
const EARLIER_ON_MYSQL: &str = "SELECT CAST(scope AS char), status, CAST(fingerprint AS char), headers, body_bytes FROM estorno_idempotency
    WHERE `key` = ? AND ((scope = ? AND status IS NOT NULL) OR scope = ?) UNION ALL SELECT '', NULL, NULL, NULL, NULL LIMIT 1";

impl Key {
    /// `None` if the key is now this transaction's. Otherwise the transaction must not commit.
    pub async fn begin<T: Driver>(&self, tx: &mut T) -> Result<Option<Earlier>, Error> {
        let Identity { scope, key, fingerprint, .. } = &self.0;
        if let Some(earlier) = self.find_earlier(tx).await? {
            return Ok(Some(earlier));
        }
        let params = [scope, key, fingerprint].map(|text| Param::Text(Some(text)));
        let is_taken = if T::SERVER == Server::Sqlite {
            let insert = "INSERT INTO estorno_idempotency (scope, key, fingerprint) VALUES (?, ?, ?) ON CONFLICT DO NOTHING";
            tx.execute(insert, &params).await? == 1
        } else {
            let begin = if T::SERVER == Server::MySql {
                "CALL estorno_idempotency_begin(?, ?, ?)"
            } else {
                "SELECT verdict, status, body FROM estorno.idempotency_begin($1, $2, $3)"
            };
            tx.ask(begin, &params).await?.verdict == "run"
        };
        if is_taken { Ok(None) } else { Ok(Some(self.find_earlier(tx).await?.unwrap_or(Earlier::Running))) }
    }

    async fn find_earlier<T: Driver>(&self, tx: &mut T) -> Result<Option<Earlier>, Error> {
        let Identity { key, scope, rival_scope, rival_scopes_like, .. } = &self.0;
        let params = [Some(key), Some(scope), rival_scope.as_ref(), rival_scopes_like.as_ref()];
        let params = params.map(|text| Param::Text(text.map(String::as_str)));
        let found = match T::SERVER {
            Server::MySql => tx.ask(EARLIER_ON_MYSQL, &params[..3]).await?,
            Server::Postgres => tx.ask(in_the_way!("estorno.idempotency"), &params).await?,
            Server::Sqlite => tx.ask(in_the_way!("estorno_idempotency"), &params).await?,
        };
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
        let [scope, key] = [&self.0.scope, &self.0.key].map(|text| Param::Text(Some(text)));
        let status = Param::Int(answer.status.into());
        let headers = Param::Text(answer.headers.as_deref());
        let body = Param::Bytes(Some(&answer.body));
        let sql = match T::SERVER {
            Server::MySql => {
                tx.execute("CALL estorno_idempotency_finish(?, ?, ?, NULL)", &[scope, key, status]).await?;
                let update = "UPDATE estorno_idempotency SET headers = ?, body_bytes = ? WHERE scope = ? AND `key` = ?";
                return tx.execute(update, &[headers, body, scope, key]).await.map(drop);
            }
            Server::Postgres => "SELECT estorno.idempotency_finish($1, $2, $3, NULL, $4, $5)",
            Server::Sqlite => {
                "UPDATE estorno_idempotency SET status = ?3, headers = ?4, body_bytes = ?5
                 WHERE scope = ?1 AND key = ?2 AND status IS NULL"
            }
        };
        tx.execute(sql, &[scope, key, status, headers, body]).await.map(drop)
    }
}
