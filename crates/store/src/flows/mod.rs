//! Flows: the cursor with which each finds its start events, and its instances.

mod instances;
mod reader;

pub(crate) use instances::{ClaimedFlow, overdue_event};
pub use instances::{FlowClock, FlowFilter, FlowStatus, FlowStore};
pub use reader::FlowReader;
