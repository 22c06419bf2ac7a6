//! Reads for `status`, lists, audits and traces. Recovery relies on none of them.

mod audit;
mod correlation;
mod events;
mod routes;
mod sagas;
mod unrouted;

pub(crate) use audit::IN_RANGE;
pub use audit::{AuditReports, OutboxRange, OwedEvent, Tally};
pub(crate) use correlation::mention_columns;
pub use correlation::{CorrelationReports, FirstOfKind, Handled, Link};
pub(crate) use events::DeliveryQuery;
pub use events::{Delivery, EventReports, EventSummary};
pub use routes::{RouteReports, RouteStatus};
pub use sagas::{SagaCounts, SagaFilter, SagaReports, SagaSummary};
pub use unrouted::UnroutedReports;
pub(crate) use unrouted::{ALL_PATTERNS, MOST_UNROUTED, UnroutedScan};
