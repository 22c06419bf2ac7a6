//! Keeps an outage from flooding the log.

use std::{
    fmt::Arguments,
    sync::Mutex,
    time::{Duration, Instant},
};

const PERIOD: Duration = Duration::from_secs(30);
const LINES_PER_PERIOD: u64 = 5;

#[derive(Default)]
pub struct Throttle(Mutex<Period>);

#[derive(Default)]
struct Period {
    started: Option<Instant>,
    warnings: u64,
    last_line: String,
    left_out: u64,
}

impl Throttle {
    /// Logs a few different warnings in each period, and counts the rest.
    pub fn warn(&self, message: Arguments) {
        let mut period = self.0.lock().expect("no panic holds this lock");
        if period.started.is_none_or(|started| started.elapsed() >= PERIOD) {
            *period =
                Period { started: Some(Instant::now()), left_out: period.left_out, ..Period::default() };
        }
        let line = (period.warnings < LINES_PER_PERIOD).then(|| message.to_string());
        let Some(line) = line.filter(|line| *line != period.last_line) else {
            period.left_out += 1;
            return;
        };
        match std::mem::take(&mut period.left_out) {
            0 => tracing::warn!("{line}"),
            left_out => tracing::warn!(left_out, "{line}"),
        }
        period.warnings += 1;
        period.last_line = line;
    }
}
