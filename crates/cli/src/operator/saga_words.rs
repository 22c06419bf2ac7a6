//! A saga's calls and history in words, for the command line and the console.

use estorno_core::saga::{Entry, Phase, UpcomingCall};

use crate::output::word;

pub fn call_title(call: &UpcomingCall) -> String {
    format!("the {} of {}", if call.phase == Phase::Action { "action" } else { "compensation" }, call.step)
}

pub fn entry_row(entry: &Entry) -> [String; 5] {
    let what = word(entry.what).replace('_', " ");
    let what = match entry.phase.zip(entry.attempt) {
        Some((Phase::Action, attempt)) => format!("action {attempt}: {what}"),
        Some((Phase::Compensate, attempt)) => format!("compensation {attempt}: {what}"),
        None => what,
    };
    let detail: Vec<_> =
        entry.note.iter().map(|note| format!("\"{note}\"")).chain(entry.detail.clone()).collect();
    let took = entry.took_ms.map(|took| format!("{took}ms")).unwrap_or_default();
    [format!("{:.3}", entry.at), entry.step.clone().unwrap_or_default(), what, took, detail.join(" ")]
}
