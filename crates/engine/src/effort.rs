//! Keeps a slow expression off the threads that renew leases and deliver events.

use estorno_core::{
    event::Event,
    expression::{Expression, Failed, briefly},
};
use tokio::sync::Semaphore;

/// Each may take a core and 150 MB for a second or two.
static TURNS: Semaphore = Semaphore::const_new(1);

/// For work that was too long to do [`briefly`].
pub async fn apart<T: Send + 'static>(job: impl FnOnce() -> T + Send + 'static) -> T {
    let turn = TURNS.acquire().await;
    match tokio::task::spawn_blocking(|| (job(), turn).0).await {
        Ok(done) => done,
        Err(error) if error.is_panic() => std::panic::resume_unwind(error.into_panic()),
        // The runtime is shutting down.
        Err(_) => std::future::pending().await,
    }
}

/// For work that changes nothing, and so can be begun twice.
pub async fn evaluate<T: Send + 'static>(job: impl Fn() -> T + Send + 'static) -> T {
    match briefly(&job) {
        Some(done) => done,
        None => apart(job).await,
    }
}

pub(crate) async fn text_for(expression: &Expression, event: &Event) -> Result<String, Failed> {
    if let Some(text) = briefly(|| expression.text(&event.scope())) {
        return text;
    }
    let expression = expression.clone();
    let event = event.clone();
    apart(move || expression.text(&event.scope())).await
}
