//! Where a node's logs, metrics and traces go.

mod meters;
mod traces;

use std::io::IsTerminal;

use tracing_subscriber::EnvFilter;

pub use self::{meters::Meters, traces::Tracing};

/// Logs go to stderr, since stdout belongs to `stdout:` routes. Brokers' clients would flood them in an outage.
pub fn start_logs(as_json: bool) {
    let filter = EnvFilter::try_from_env("ESTORNO_LOG").unwrap_or_else(|_| "off,estorno=info".into());
    let logs =
        tracing_subscriber::fmt().with_writer(std::io::stderr).with_target(false).with_env_filter(filter);
    match as_json {
        true => logs.json().flatten_event(true).init(),
        false => logs.with_ansi(std::io::stderr().is_terminal()).init(),
    }
}
