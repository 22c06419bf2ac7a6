//! A group of the proxy's writes, as one transaction.

use async_trait::async_trait;
use estorno_core::error::Result;

use super::database::Sqlite;
use crate::{
    keys::{KeyStore, KeyWrite, key_statement, which_applied},
    sql::Connection,
};

#[async_trait]
impl KeyStore for Sqlite {
    async fn write_keys(&self, writes: &[KeyWrite]) -> Result<Vec<bool>> {
        let results = self.transact(writes.iter().map(key_statement).collect()).await?;
        let applied = writes.iter().zip(results).filter(|(_, rows)| !rows.is_empty());
        Ok(which_applied(writes, applied.map(|(write, _)| write.claim.token).collect()))
    }
}
