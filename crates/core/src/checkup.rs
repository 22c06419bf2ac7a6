//! What `estorno doctor` finds.

use serde::Serialize;

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Grade {
    Ok,
    /// It could not be checked.
    Unknown,
    /// It works now, but may lose data or stop.
    Warning,
    Problem,
}

#[derive(Debug, Clone, Serialize)]
pub struct Finding {
    pub check: String,
    pub result: Grade,
    pub detail: String,
    pub fix: Option<String>,
}

impl Grade {
    pub fn of(self, check: &str, detail: impl Into<String>) -> Finding {
        Finding { check: check.to_owned(), result: self, detail: detail.into(), fix: None }
    }
}

impl Finding {
    pub fn fix(self, fix: impl Into<String>) -> Self {
        Self { fix: Some(fix.into()), ..self }
    }
}

/// These findings or, if there are none, one that says that all is well.
pub fn or_ok(check: &str, findings: impl IntoIterator<Item = Finding>, well: &str) -> Vec<Finding> {
    let findings = Vec::from_iter(findings);
    if findings.is_empty() { vec![Grade::Ok.of(check, well)] } else { findings }
}
