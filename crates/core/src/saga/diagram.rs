//! A saga as a Mermaid flowchart.

use super::{
    definition::{Definition, Step, Target, Work},
    state::{Progress, StepProgress, StepState},
};
use crate::text::escape_mermaid;

const COLOURS: [(&str, &str); 5] = [
    ("good", "fill:#d3f0d8,stroke:#1a7f37"),
    ("busy", "fill:#d6e8ff,stroke:#0969da"),
    ("undone", "fill:#fff1c2,stroke:#9a6700"),
    ("bad", "fill:#ffd8d3,stroke:#cf222e"),
    ("idle", "fill:#eeeeee,stroke:#888888"),
];

impl Definition {
    /// With `progress`, each step also shows its state.
    pub fn diagram(&self, progress: Option<&Progress>) -> String {
        let mut lines = vec!["flowchart TD".to_owned(), "    start((start))".to_owned()];
        for (index, step) in self.steps.iter().enumerate() {
            let state = progress.and_then(|progress| progress.steps.get(index)).map(state_and_colour);
            let words = step.traits().into_iter().chain(state.iter().map(|(state, _)| state.clone()));
            let label: Vec<_> =
                std::iter::once(step.name.clone()).chain(words).map(|text| escape_mermaid(&text)).collect();
            let (open, close) = match step.work {
                _ if step.pivot => ("{{", "}}"),
                _ if step.for_each.is_some() => ("[[", "]]"),
                Work::Call(_) => ("[", "]"),
                _ => ("([", "])"),
            };
            let colour = state.map(|(_, colour)| format!(":::{colour}")).unwrap_or_default();
            lines.push(format!("    s{index}{open}\"{}\"{close}{colour}", label.join("<br>")));
            lines.extend(step.after.is_empty().then(|| format!("    start --> s{index}")));
            lines.extend(step.after.iter().map(|earlier| format!("    s{earlier} --> s{index}")));
        }
        let last = (0..self.steps.len()).filter(|&index| !self.steps.iter().any(|step| step.follows(index)));
        lines.extend(last.map(|index| format!("    s{index} --> finish((completed))")));
        let colours = COLOURS.iter().filter(|_| progress.is_some());
        lines.extend(colours.map(|(name, style)| format!("    classDef {name} {style},color:#111111")));
        lines.join("\n") + "\n"
    }
}

impl Step {
    /// URLs are left out, since a diagram gets pasted into places where they do not belong.
    pub fn traits(&self) -> Vec<String> {
        let work = match &self.work {
            Work::Signal(signal) => Some(format!("signal {}", signal.name)),
            Work::Sleep(_) => Some("sleep".to_owned()),
            Work::Call(action) => match &action.target {
                Target::Message { topic, .. } => Some(format!("message to {topic}")),
                _ => action.callback().map(|_| "callback".to_owned()),
            },
        };
        let traits = [
            work,
            self.when.as_ref().map(|when| format!("when {}", when.source())),
            self.for_each.as_ref().map(|list| format!("for each of {}", list.source())),
            self.read_only.then(|| "read only".to_owned()),
            self.pivot.then(|| "pivot".to_owned()),
        ];
        traits.into_iter().flatten().collect()
    }
}

fn state_and_colour(step: &StepProgress) -> (String, &'static str) {
    let state = serde_json::json!(step.state).as_str().unwrap_or_default().to_owned();
    let colour = match step.state {
        _ if step.is_stuck() => {
            return (state + ", stuck", "bad");
        }
        StepState::Done => "good",
        StepState::Running | StepState::Compensating => "busy",
        StepState::Compensated => "undone",
        StepState::Refused | StepState::Failed => "bad",
        StepState::Pending | StepState::Skipped => "idle",
    };
    (state, colour)
}
