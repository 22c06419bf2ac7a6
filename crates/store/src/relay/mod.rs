//! Routes: reading the outbox, setting events aside, and what operators do to both.
//!
//! In the SQL of this subject, `o` is an event, `r` a route and `h` a row of `held`.

mod cursor;
mod event_rows;
mod filter;
mod filtered;
mod held;
mod outbox;
mod ownership;
mod repairs;
mod routes;
mod scan;
mod session;
mod signal_routes;
mod stand_ins;

pub use cursor::Cursor;
pub(crate) use cursor::Window;
pub(crate) use event_rows::*;
pub(crate) use filter::Chunk;
pub use filter::{DeliveryState, EventFilter};
pub(crate) use filtered::IS_FILTERED;
pub use held::HeldStore;
pub(crate) use held::{
    HAS_NO_HELD_ROW, HELD_COLUMNS, HELD_UPSERT, IS_HELD, IS_REPLAYING, SizedRow, held_events,
};
pub use outbox::OutboxStore;
pub(crate) use outbox::{
    Owner, PageQuery, PageRow, Polled, Reader, Recent, Selection, Tail, Watcher, unread,
};
pub use ownership::RelayStore;
pub(crate) use ownership::{ClaimedRoute, REPAIRS_AT_ONCE};
pub use repairs::RepairStore;
pub(crate) use repairs::{HeldQuery, RouteRow, discard_where};
pub(crate) use routes::NewRoute;
pub use routes::RouteStore;
pub use scan::Page;
pub(crate) use scan::Scan;
pub use session::RouteSession;
pub(crate) use signal_routes::SourceProgress;
pub use signal_routes::{HeldEvent, SignalRoute, SignalRouteStore, SignalTarget};
pub(crate) use stand_ins::{HELD_ID, ROW_ID};
