//! What `doctor` asks of a MySQL or MariaDB server.

use estorno_core::{
    checkup::{Finding, Grade, or_ok},
    error::{Kind, Result},
    limits,
};

use super::database::MySql;
use crate::sql::{Connection, from_row, sql};

struct Settings {
    version: String,
    name: String,
    flush: i64,
    has_binary_log: bool,
    sync_binlog: i64,
    binlog_format: String,
    packet: usize,
    is_read_only: bool,
}

from_row!(Settings {
    version,
    name,
    flush,
    has_binary_log,
    sync_binlog,
    binlog_format,
    packet,
    is_read_only
});

pub(super) async fn examine(database: &MySql) -> Result<Vec<Finding>> {
    let select = sql!(
        "SELECT version() AS version, database() AS name, @@innodb_flush_log_at_trx_commit AS flush, @@log_bin + 0 AS has_binary_log,
             @@sync_binlog AS sync_binlog, @@binlog_format AS binlog_format, @@max_allowed_packet AS packet,
             CAST(@@read_only AS char) NOT IN ('0', 'OFF') AS is_read_only"
    );
    let server: Settings = database.read(select).await?.only()?;
    let product = if server.version.contains("MariaDB") { "" } else { "MySQL " };
    let mut findings =
        vec![Grade::Ok.of("database", format!("{product}{}, {}", server.version, server.name))];
    findings.push(examine_grants(database).await?);
    let checks = [
        (
            server.is_read_only,
            Grade::Problem,
            "the server is read-only, as a replica is",
            "give `database` the address of the primary",
        ),
        (
            ![1, 3].contains(&server.flush),
            Grade::Problem,
            "commits are not flushed, so after a crash an event may have left for a transaction that is gone",
            "set `innodb_flush_log_at_trx_commit = 1`",
        ),
        (
            server.has_binary_log && server.sync_binlog != 1,
            Grade::Warning,
            "the binary log is not flushed at each commit, so a power cut can undo the last commits",
            "set `sync_binlog = 1`",
        ),
        (
            server.has_binary_log && server.binlog_format == "STATEMENT",
            Grade::Problem,
            "the binary log has statements, so the server refuses Estorno's writes under READ COMMITTED",
            "set `binlog_format = ROW`",
        ),
        (
            server.packet <= 2 * limits::PAYLOAD_BYTES,
            Grade::Warning,
            "`max_allowed_packet` is too small for the largest payloads, so a source or a route from a broker may stop at one",
            "set `max_allowed_packet = 64M`",
        ),
    ];
    let found = checks
        .into_iter()
        .filter(|(applies, ..)| *applies)
        .map(|(_, grade, what, fix)| grade.of("settings", what).fix(fix));
    findings.extend(or_ok("settings", found, "every commit is flushed"));
    Ok(findings)
}

/// None of these statements changes anything.
async fn examine_grants(database: &MySql) -> Result<Finding> {
    let tries = vec![
        sql!("INSERT INTO estorno.leases SELECT * FROM estorno.leases WHERE false"),
        sql!("UPDATE estorno.leases SET node = node WHERE false"),
        sql!("DELETE FROM estorno.leases WHERE false"),
        sql!("CALL estorno.emit_if(false, '', '', '', '', '', '', '', '')"),
    ];
    Ok(match database.transact(tries).await {
        Err(error) if error.is(Kind::Setup) => Grade::Problem
            .of("grants", error.message())
            .fix("grant its user SELECT, INSERT, UPDATE, DELETE and EXECUTE on the database"),
        Err(error) => Grade::Warning.of("grants", format!("they could not be checked: {error}")),
        Ok(_) => Grade::Ok.of("grants", "it can read and write its tables"),
    })
}
