//! The server's settings and the role's rights that reading the WAL needs.

use estorno_core::error::{Kind, Result};

use crate::{
    postgres::database::Postgres,
    sql::{Connection, sql},
};

impl Postgres {
    /// Fails unless this server and role can stream the WAL.
    pub(super) async fn version_if_it_can_stream(&self, has_slot: bool) -> Result<i64> {
        let ask = sql!(
            "SELECT current_setting('server_version_num')::bigint AS version, current_setting('wal_level') AS level,
                 quote_ident(rolname) AS role, rolreplication OR rolsuper OR EXISTS (
                     SELECT FROM pg_roles g WHERE g.rolname = 'rds_replication' AND pg_has_role(g.oid, 'member')) AS may_replicate,
                 current_setting('max_replication_slots')::bigint AS slots, (SELECT count(*) FROM pg_replication_slots) AS used
             FROM pg_roles WHERE rolname = current_user"
        );
        let mut row = self.read(ask).await?.one()?;
        let level: String = row.get("level")?;
        let role: String = row.get("role")?;
        let slots: i64 = row.get("slots")?;
        if level != "logical" {
            Err(Kind::Setup
                .error(format!("`wal_level` is {level}, too low to read the WAL"))
                .with_fix("run `ALTER SYSTEM SET wal_level = logical;` and restart Postgres"))
        } else if !row.get::<bool>("may_replicate")? {
            Err(Kind::Setup
                .error(format!("the role {role} may not read the WAL"))
                .with_fix(format!("run `ALTER ROLE {role} REPLICATION;`")))
        } else if !has_slot && row.get::<i64>("used")? >= slots {
            Err(Kind::Setup.error(format!("all {slots} replication slots are taken")).with_fix(format!(
                "drop one that `pg_replication_slots` shows unused, or run `ALTER SYSTEM SET max_replication_slots = {};` and \
                 restart Postgres",
                slots + 4
            )))
        } else {
            row.get("version")
        }
    }
}
