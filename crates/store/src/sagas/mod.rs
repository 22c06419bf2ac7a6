//! Sagas: their rows, their definitions, their mail, and which of them are due.

mod definitions;
mod due;
mod mail;
mod saga;
mod stored;

pub use definitions::DefinitionStore;
pub use due::{DueSagaStore, DueSagas, LowerBound};
pub use mail::{Letter, MailStore, Stray, StrayCounts, StraySignal};
pub use saga::{MAIL_BATCH, SagaStore};
pub(crate) use stored::{OUTGOING_COLUMNS, STRAY_SIGNAL_COLUMNS, which_applied};
pub use stored::{SHARDS, SagaAddress, SagaKey, SagaWrite, StoredSaga};
