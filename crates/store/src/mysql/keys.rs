//! A group of the proxy's writes, as one transaction.

use async_trait::async_trait;
use estorno_core::error::Result;

use super::database::MySql;
use crate::{
    keys::{KeyStore, KeyWrite, key_statement, which_applied},
    sql::Connection,
};

#[async_trait]
impl KeyStore for MySql {
    async fn write_keys(&self, writes: &[KeyWrite]) -> Result<Vec<bool>> {
        // In order of key, so that two nodes' groups seldom deadlock. The writes of one key keep their order.
        let mut sorted = Vec::from_iter(writes);
        sorted.sort_by_key(|write| &write.claim.key);
        let results = self.transact(sorted.iter().copied().map(key_statement).collect()).await?;
        let applied = sorted.into_iter().zip(results).filter(|(_, rows)| !rows.is_empty());
        Ok(which_applied(writes, applied.map(|(write, _)| write.claim.token).collect()))
    }
}
