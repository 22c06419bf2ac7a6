//! One node at a time. A lock on a file beside the database says that it lives.

use std::{
    fs::{File, TryLockError},
    time::Duration,
};

use async_trait::async_trait;
use estorno_core::{
    error::{Kind, Result},
    leases::{Offer, Token},
};

use super::{conditions::fence, database::Sqlite};
use crate::{
    cluster::{ClusterStore, HOLDER_IS_ALIVE},
    schema::SchemaStore,
    sql::{Connection, Rows, Statement, sql, to_json},
};

/// Long enough for `status` to finish its look at the lock, and for a killed process to lose it.
const LOCK_TRIES: u32 = 20;
const LOCK_PAUSE: Duration = Duration::from_millis(50);

impl Sqlite {
    fn try_take_run_lock(&self) -> std::io::Result<bool> {
        let mut held = self.run_lock.lock().expect("no panic holds this lock");
        if held.is_none() {
            let file = File::create(self.connections.file.beside("-lock")?)?;
            match file.try_lock() {
                Ok(()) => *held = Some(file),
                Err(TryLockError::WouldBlock) => return Ok(false),
                Err(TryLockError::Error(error)) => return Err(error),
            }
        }
        Ok(true)
    }
}

#[async_trait]
impl ClusterStore for Sqlite {
    async fn join(&self, node: &str, offer: &Offer, _: Duration) -> Result<()> {
        let path = self.path().display();
        for _ in 0..LOCK_TRIES {
            if self
                .try_take_run_lock()
                .map_err(|error| Kind::Setup.because(format_args!("cannot lock {path}"), error))?
            {
                let join = sql!(
                    "INSERT INTO estorno.nodes (id, offer, expires_at, format) VALUES ($1, $2, '9999-01-01T00:00:00.000Z', $3)",
                    node,
                    to_json(offer),
                    self.format()
                );
                return self.transact(vec![sql!("DELETE FROM estorno.nodes"), join]).await.map(drop);
            }
            tokio::time::sleep(LOCK_PAUSE).await;
        }
        Err(Kind::Setup
            .error(format!("another `estorno run` is using {path}; several nodes need Postgres or MySQL")))
    }

    async fn renew(&self, node: &str, _: Duration) -> Result<bool> {
        Ok(!self.read(sql!("SELECT 1 FROM estorno.nodes WHERE id = $1", node)).await?.is_empty())
    }

    async fn live_nodes(&self) -> Result<u64> {
        let lock = self.connections.file.beside("-lock").and_then(File::open);
        Ok(lock.is_ok_and(|file| matches!(file.try_lock_shared(), Err(TryLockError::WouldBlock))).into())
    }

    async fn acquire(&self, lease: &str, node: &str) -> Result<Option<Token>> {
        let token = Token(rand::random());
        let take = sql!(
            "INSERT INTO estorno.leases AS l (name, node, token) VALUES ($1, $2, $3)
             ON CONFLICT (name) DO UPDATE SET node = $2, token = $3 WHERE NOT {HOLDER_IS_ALIVE}",
            lease,
            node,
            token.0
        );
        Ok((!self.write(take).await?.is_empty()).then_some(token))
    }

    async fn release(&self, lease: &str, token: Token) -> Result<()> {
        self.write(sql!("DELETE FROM estorno.leases WHERE name = $1 AND token = $2", lease, token.0))
            .await
            .map(drop)
    }

    async fn transact_fenced(&self, token: Token, mut statements: Vec<Statement>) -> Result<Vec<Rows>> {
        let fence = fence("$1");
        statements.insert(0, sql!("SELECT 1 WHERE {fence}", token.0).required());
        Ok(self.transact(statements).await?.split_off(1))
    }
}
