//! Random definitions. A plan is what the checker knows of one, so that it need not trust the parser.

use std::collections::BTreeSet;

use rand::{RngExt, rngs::StdRng};

#[derive(Clone, Copy, PartialEq)]
pub enum Kind {
    Http,
    Callback,
    Message,
    Signal,
    Sleep,
}

pub struct PlannedStep {
    pub kind: Kind,
    pub ancestors: BTreeSet<usize>,
    pub items: Option<usize>,
    pub is_skipped: bool,
    pub read_only: bool,
    pub refusal_is_final: bool,
}

pub struct Plan {
    pub text: String,
    pub steps: Vec<PlannedStep>,
    pub pivot: Option<usize>,
}

impl Plan {
    pub fn random(rng: &mut StdRng) -> Self {
        let count = rng.random_range(1..=6);
        let pivot = rng.random_bool(0.4).then(|| rng.random_range(0..count));
        let deadline = rng.random_bool(0.3).then(|| format!("deadline = '{}s'\n", rng.random_range(1..40)));
        let mut plan = Self { text: deadline.unwrap_or_default(), steps: Vec::new(), pivot };
        (0..count).for_each(|index| plan.add_step(index, rng));
        plan
    }

    fn add_step(&mut self, index: usize, rng: &mut StdRng) {
        use Kind::*;
        let (is_pivot, passed_pivot) = (self.pivot == Some(index), self.pivot.filter(|&pivot| pivot < index));
        let after: BTreeSet<_> =
            (0..index).filter(|_| is_pivot || rng.random_bool(0.5)).chain(passed_pivot).collect();
        let kind = [Http, Http, Http, Callback, Message, Message, Signal, Sleep]
            [rng.random_range(0..if is_pivot { 6 } else { 8 })];
        let is_call = !matches!(kind, Signal | Sleep);
        let step = PlannedStep {
            kind,
            ancestors: after
                .iter()
                .flat_map(|&earlier| self.steps[earlier].ancestors.iter().copied().chain([earlier]))
                .collect(),
            items: (is_call && !is_pivot && rng.random_bool(0.25)).then(|| rng.random_range(0..=3)),
            is_skipped: rng.random_bool(0.1),
            read_only: is_call && !is_pivot && rng.random_bool(0.15),
            refusal_is_final: rng.random(),
        };
        let after: Vec<_> = after.iter().map(|earlier| format!("s{earlier}")).collect();
        let mut lines = vec![format!("[[step]]\nname = 's{index}'\nafter = {after:?}")];
        lines.extend(step.is_skipped.then(|| "when = 'false'".into()));
        lines.extend((!step.is_skipped && rng.random_bool(0.03)).then(|| "when = 'input.absent'".into()));
        lines.extend(step.items.map(|items| format!("for_each = '{:?}'", Vec::from_iter(0..items))));
        let target = match kind {
            Message => "topic = 't'",
            Callback => "url = 'http://x', callback = '5s'",
            _ => "url = 'http://x'",
        };
        match kind {
            Sleep => lines.push("sleep = '3s'".into()),
            Signal => {
                lines.push(format!("signal = 's{index}'\nrefused_when = '!signal.ok'"));
                lines.push(
                    ["", "timeout = '9s'", "timeout = '9s'\non_timeout = 'skip'"][rng.random_range(0..3)]
                        .into(),
                );
            }
            _ => {
                let done_when = if kind != Callback && rng.random_bool(0.2) {
                    ", done_when = 'response.body.id > 0'"
                } else {
                    ""
                };
                lines.push(format!("action = {{ {target}{done_when} }}\ntimeout = '5s'\npivot = {is_pivot}"));
                lines.push(format!(
                    "read_only = {}\nrefusal_is_final = {}",
                    step.read_only, step.refusal_is_final
                ));
                lines.push(format!("retry.attempts = {}", rng.random_range(1..=3)));
                lines.extend(rng.random_bool(0.15).then(|| "retry.within = '8s'".into()));
                if !step.read_only && !is_pivot && passed_pivot.is_none() {
                    let body = if rng.random_bool(0.3) {
                        format!(", body = 'steps.s{index}.id'")
                    } else {
                        String::new()
                    };
                    lines.push(format!("compensate = {{ {target}{body} }}"));
                }
            }
        }
        self.text += &(lines.join("\n") + "\n");
        self.steps.push(step);
    }
}
