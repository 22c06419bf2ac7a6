//! The flow that causation ids show, beside the declared one.

use std::collections::{BTreeMap, HashMap};

use serde::Serialize;

use super::{Flow, FlowState, OVERDUE};
use crate::{event::Mention, text::escape_mermaid};

#[derive(Debug, PartialEq, Serialize, utoipa::ToSchema)]
pub struct Arrow {
    /// `None` where the event names no cause, or one that was not found.
    pub from: Option<String>,
    pub to: String,
    pub declared: bool,
    pub compensates: bool,
    pub seen: u64,
}

#[derive(Debug, Serialize, utoipa::ToSchema)]
pub struct Comparison {
    /// How many were observed. `None` for the declared flow alone.
    pub instances: Option<usize>,
    pub arrows: Vec<Arrow>,
}

impl Flow {
    /// `observed` is a number of instances, and all of their events.
    pub fn compare(&self, observed: Option<(usize, &[Mention])>) -> Comparison {
        let events = observed.map_or(&[][..], |(_, events)| events);
        let labels: HashMap<_, _> = events.iter().map(|event| (&event.id, self.label(&event.kind))).collect();
        let mut seen: BTreeMap<_, _> =
            self.arrows.keys().map(|(from, to)| ((Some(from.as_str()), to.as_str()), 0)).collect();
        // Whatever led to the start is not part of the flow.
        for event in events.iter().filter(|event| event.kind != self.start) {
            let cause = event.causation_id.as_ref().and_then(|id| labels.get(id)).copied();
            *seen.entry((cause, self.label(&event.kind))).or_default() += 1;
        }
        let arrows = seen.into_iter().map(|((from, to), seen)| {
            let declared = from.and_then(|from| self.arrows.get(&(from.to_owned(), to.to_owned())));
            let from = from.map(str::to_owned);
            let to = to.to_owned();
            Arrow { from, to, declared: declared.is_some(), compensates: declared == Some(&true), seen }
        });
        Comparison { instances: observed.map(|(instances, _)| instances), arrows: arrows.collect() }
    }

    /// As a Mermaid flowchart.
    pub fn diagram(&self, comparison: &Comparison) -> String {
        let mut lines = vec!["flowchart TD".to_owned()];
        let mut styles = Vec::new();
        let mut nodes = Vec::new();
        let declared = self.events();
        for (index, arrow) in comparison.arrows.iter().enumerate() {
            let [from, to] = [arrow.from.as_deref(), Some(&arrow.to)].map(|event| {
                nodes.iter().position(|known| *known == event).unwrap_or_else(|| {
                    lines.push(format!(
                        "    e{}{}",
                        nodes.len(),
                        self.shape(event, event.is_some_and(|event| declared.contains(event)))
                    ));
                    nodes.push(event);
                    nodes.len() - 1
                })
            });
            let (words, colour) = match arrow {
                _ if comparison.instances.is_none() => (String::new(), None),
                Arrow { declared: false, seen, .. } => {
                    (format!("|\"{seen}, not declared\"|"), Some("#cf222e"))
                }
                Arrow { seen: 0, .. } => ("|never seen|".to_owned(), Some("#aaaaaa")),
                Arrow { seen, .. } => (format!("|{seen}|"), None),
            };
            lines
                .push(format!("    e{from} {}{words} e{to}", if arrow.compensates { "-.->" } else { "-->" }));
            styles.extend(colour.map(|colour| format!("    linkStyle {index} stroke:{colour}")));
        }
        lines.into_iter().chain(styles).map(|line| line + "\n").collect()
    }

    fn shape(&self, event: Option<&str>, is_declared: bool) -> String {
        let Some(event) = event else { return "((\"no known cause\"))".to_owned() };
        let label = escape_mermaid(event);
        match event {
            _ if !is_declared => format!(">\"{label}\"]"),
            _ if self.end_at(event) == Some(FlowState::Undone) => format!("([\"{label}<br>undone\"])"),
            _ if self.end_at(event) == Some(FlowState::Done) => format!("([\"{label}<br>done\"])"),
            OVERDUE => format!("{{{{\"{label}<br>after {}\"}}}}", humantime::format_duration(self.deadline)),
            _ => format!("[\"{label}\"]"),
        }
    }
}
