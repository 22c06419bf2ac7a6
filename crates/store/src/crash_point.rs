//! The moments between a commit and the action that goes with it, at which a test can crash the process.
//!
//! They exist only in test builds, which turn on the `failpoints` feature of the crate `fail`. There,
//! `FAILPOINTS=SagaIntentCommitted=return` aborts the process at that point.

use std::sync::Once;

macro_rules! crash_points {
    ($($(#[$doc:meta])+ $name:ident,)+) => {
        #[derive(Debug, Clone, Copy, PartialEq, Eq)]
        pub enum CrashPoint {
            $($(#[$doc])+ $name,)+
        }

        impl CrashPoint {
            pub const ALL: &[Self] = &[$(Self::$name),+];
        }
    };
}

crash_points! {
    /// A node has a lease, and has begun no work under it.
    LeaseAcquired,
    /// A destination has taken an event, and the route has not recorded that.
    EventDelivered,
    /// A route has committed its cursor and its held rows, and has not gone on.
    CheckpointCommitted,
    /// A route has stored the messages that it set aside, and has not acknowledged them to the broker.
    MessagesSettled,
    /// A source's rows are in the outbox, and have been neither marked as sent nor confirmed to the slot.
    SourceRowsCopied,
    /// A saga exists, and whoever started it has not been told.
    SagaStarted,
    /// A saga has recorded that it will make a call, and has not made it.
    SagaIntentCommitted,
    /// A participant has answered, and the saga has not recorded that.
    SagaCallAnswered,
    /// A signal or a reply is stored, and neither its saga nor its sender has been told.
    SagaMailPosted,
    /// The proxy has claimed an idempotency key, and has not forwarded the request.
    KeyClaimed,
    /// The upstream has answered, and the proxy has not stored that.
    KeyAnswered,
    /// The proxy has stored the answer, and has not returned it.
    KeySettled,
    /// A flow has stored its new instances, and has not moved its cursor.
    FlowInstancesAdded,
}

impl CrashPoint {
    #[inline]
    pub fn reach(self) {
        if fail::has_failpoints() {
            static READ_VARIABLE: Once = Once::new();
            // Dropping the scenario would clear its points.
            READ_VARIABLE.call_once(|| std::mem::forget(fail::FailScenario::setup()));
            fail::fail_point!(&format!("{self:?}"), |_| std::process::abort());
        }
    }
}
