use std::{
    collections::HashMap,
    convert::Infallible,
    pin::Pin,
    sync::{Arc, Mutex},
    task::{Context, Poll},
};

use axum::{
    body::Body,
    extract::{OriginalUri, Request},
    http::{HeaderName, StatusCode},
    response::{IntoResponse, Response},
};
use estorno_protocol::{
    Problem,
    body::{read_request, read_start, rejoin},
    idempotency::{DEFAULT_RELEASE_ON, Earlier, Rules, STORED_BYTES, Stored},
};
use sqlx::{Database, Pool, Transaction};
use tower_layer::Layer;
use tower_service::Service;
use tracing::Instrument;

use super::{
    keys::Key,
    respond,
    tx::{Slot, begin},
};
use crate::{
    Error,
    drivers::{Driver, Server},
};

/// `Idempotency-Key` for a router. The key, the answer and all that the handler writes through
/// [`Tx`](super::Tx) commit together, so a request has either run once or not at all.
///
/// | The handler answers | Its writes | A repeat |
/// |---|---|---|
/// | 2xx or 3xx | commit | gets the stored answer, with `Idempotent-Replayed: true` |
/// | 5xx, 401, 403, 406, 408, 415, 425, 429, or panics | roll back | runs |
/// | any other 4xx | roll back | gets the stored answer |
///
/// A repeat gets 409 while the first is running, and another request with the same key gets 422. An answer is
/// replayed only to a request with the same credentials, in whichever headers or cookies. One that may be a retry with
/// other credentials gets 409. Put this layer inside your authentication, because a replay skips the handler.
/// GET, HEAD, OPTIONS and TRACE take no key. An answer over 1 MiB is replayed with a note in place of its body.
///
/// ```
/// use axum::{Router, http::StatusCode, routing::post};
/// use estorno::{Error, Event, axum::{IdempotencyLayer, Tx}};
///
/// async fn place_order(mut tx: Tx<sqlx::Sqlite>) -> Result<StatusCode, Error> {
///     sqlx::query("INSERT INTO orders VALUES (42)").execute(&mut *tx).await?;
///     estorno::emit(&mut tx, Event::new("orders").key(42)).await?;
///     Ok(StatusCode::CREATED)
/// }
///
/// # #[tokio::main] async fn main() -> Result<(), Box<dyn std::error::Error>> {
/// # let pool = include!(concat!(env!("CARGO_MANIFEST_DIR"), "/src/doctest.rs"));
/// let app: Router = Router::new().route("/orders", post(place_order)).layer(IdempotencyLayer::new(pool).require_key());
/// # Ok(()) }
/// ```
#[must_use]
pub struct IdempotencyLayer<DB: Database> {
    pool: Pool<DB>,
    rules: Rules,
    /// Fingerprints by scope and key. On SQLite a repeat would otherwise wait for the first one's lock.
    running: Arc<Mutex<HashMap<(String, String), String>>>,
}

impl<DB: Database> Clone for IdempotencyLayer<DB> {
    fn clone(&self) -> Self {
        Self { pool: self.pool.clone(), rules: self.rules.clone(), running: self.running.clone() }
    }
}

impl<DB: Database> IdempotencyLayer<DB> {
    /// Takes each request's transaction from `pool`.
    pub fn new(pool: Pool<DB>) -> Self {
        Self { pool, rules: Rules::default(), running: Arc::default() }
    }

    /// Answers 400 to a request that could have a key and has none.
    pub fn require_key(mut self) -> Self {
        self.rules.require_key = true;
        self
    }

    /// Takes this header for the caller, so that a retry with refreshed credentials gets its answer. Your
    /// authentication must set or check it.
    pub fn scope_header(mut self, name: HeaderName) -> Self {
        self.rules.scope_header = Some(name);
        self
    }

    /// Answers 413 to a request that has a key and a larger body. The default is 1 MiB.
    pub fn max_body(mut self, bytes: usize) -> Self {
        self.rules.max_body = bytes;
        self
    }
}

impl<DB: Database, S> Layer<S> for IdempotencyLayer<DB> {
    type Service = Idempotency<DB, S>;

    fn layer(&self, inner: S) -> Self::Service {
        Idempotency { layer: self.clone(), inner }
    }
}

/// The service that an [`IdempotencyLayer`] makes.
pub struct Idempotency<DB: Database, S> {
    layer: IdempotencyLayer<DB>,
    inner: S,
}

impl<DB: Database, S: Clone> Clone for Idempotency<DB, S> {
    fn clone(&self) -> Self {
        self.layer.layer(self.inner.clone())
    }
}

impl<DB, S> Service<Request> for Idempotency<DB, S>
where
    DB: Database<Connection: Driver>,
    S: Service<Request, Response = Response, Error = Infallible, Future: Send> + Clone + Send + 'static,
{
    type Response = Response;
    type Error = Infallible;
    type Future = Pin<Box<dyn Future<Output = Result<Response, Infallible>> + Send>>;

    fn poll_ready(&mut self, context: &mut Context<'_>) -> Poll<Result<(), Infallible>> {
        self.inner.poll_ready(context)
    }

    fn call(&mut self, request: Request) -> Self::Future {
        // The one that was polled is the one that is ready.
        let ready = std::mem::replace(self, self.clone());
        let answer = async { Ok(ready.answer(request).await.unwrap_or_else(Error::into_response)) };
        if DB::Connection::SERVER != Server::MySql {
            return Box::pin(answer);
        }
        // If a call of sqlx's is dropped there, the pool may get a connection with an open transaction. So the request
        // runs to its end, even if its caller hangs up.
        Box::pin(async {
            tokio::spawn(answer.in_current_span())
                .await
                .unwrap_or_else(|error| std::panic::resume_unwind(error.into_panic()))
        })
    }
}

struct Running<'a, DB: Database>(&'a IdempotencyLayer<DB>, (String, String));

impl<DB: Database> Drop for Running<'_, DB> {
    fn drop(&mut self) {
        self.0.running.lock().expect("no panic holds this lock").remove(&self.1);
    }
}

impl<DB, S> Idempotency<DB, S>
where
    DB: Database<Connection: Driver>,
    S: Service<Request, Response = Response, Error = Infallible, Future: Send> + Send,
{
    async fn answer(self, request: Request) -> Result<Response, Error> {
        let Self { layer, inner } = self;
        match layer.identify(request).await {
            Err(problem) => Ok(respond(problem)),
            Ok((request, Some(key))) => layer.run_once(inner, request, key).await,
            Ok((request, None)) => {
                let (response, tx) = layer.handle(inner, request, None).await?;
                match tx {
                    Some(tx) if is_failure(response.status()) => drop(tx),
                    Some(mut tx) => {
                        // After an error that the handler ignored, Postgres answers COMMIT by rolling back in silence.
                        // After a deadlock, MySQL has ended the transaction.
                        let is_mysql = DB::Connection::SERVER == Server::MySql;
                        tx.execute(
                            if is_mysql { "CALL estorno_check_transaction()" } else { "SELECT 1" },
                            &[],
                        )
                        .await?;
                        tx.commit().await?;
                    }
                    None => {}
                }
                Ok(response)
            }
        }
    }
}

/// 406 and 415 blame a header, which the caller can mend without making it another request.
fn is_worth_a_repeat(status: StatusCode) -> bool {
    status.is_server_error()
        || matches!(status.as_u16(), 406 | 415)
        || DEFAULT_RELEASE_ON.contains(&status.as_u16())
}

fn is_failure(status: StatusCode) -> bool {
    status.as_u16() >= 400
}

type Open<DB> = Option<Transaction<'static, DB>>;

impl<DB: Database<Connection: Driver>> IdempotencyLayer<DB> {
    async fn identify(&self, request: Request) -> Result<(Request, Option<Key>), Problem> {
        let Some(key) = self.rules.key(request.method(), request.headers())? else {
            return Ok((request, None));
        };
        let (head, body) = request.into_parts();
        let body = read_request(body, self.rules.max_body).await?;
        // A nested router sees only the end of the path.
        let uri = head.extensions.get().map_or(&head.uri, |OriginalUri(uri)| uri);
        let key = Key(self.rules.identify("", key, (&head.method, uri, &head.headers), &body));
        Ok((Request::from_parts(head, body.into()), Some(key)))
    }

    /// Lends the transaction to the handler, and takes it back.
    async fn handle<S>(
        &self,
        mut inner: S,
        mut request: Request,
        tx: Open<DB>,
    ) -> Result<(Response, Open<DB>), Error>
    where
        S: Service<Request, Response = Response, Error = Infallible>,
    {
        let slot = Slot { pool: self.pool.clone(), open: Arc::new(tx.into()) };
        if request.extensions_mut().insert(slot.clone()).is_some() {
            return Err(Error::Invalid("this route is under two IdempotencyLayers".into()));
        }
        let Ok(response) = inner.call(request).await;
        let mut open =
            slot.open.try_lock().map_err(|_| Error::Invalid("a `Tx` outlived its handler".into()))?;
        Ok((response, open.take()))
    }

    async fn run_once<S>(&self, inner: S, request: Request, key: Key) -> Result<Response, Error>
    where
        S: Service<Request, Response = Response, Error = Infallible>,
    {
        let repeat = |earlier: Earlier| Ok(earlier.response().map(Body::from));
        let name = (key.0.scope.clone(), key.0.key.clone());
        let running = || self.running.lock().expect("no panic holds this lock");
        if let Some(first) = running().get(&name) {
            return repeat(key.0.judge(&key.0.scope, first, Earlier::Running));
        }
        let mut tx = begin(&self.pool).await?;
        if let Some(earlier) = key.begin(&mut tx).await? {
            return repeat(earlier);
        }
        running().insert(name.clone(), key.0.fingerprint.clone());
        let _running = Running(self, name);

        let (response, tx) = self.handle(inner, request, Some(tx)).await?;
        let mut tx = tx.expect("a handler cannot take the transaction away");
        let (head, mut rest) = response.into_parts();
        if is_worth_a_repeat(head.status) {
            // Waiting frees the key before the caller can repeat.
            let _ = tx.rollback().await;
            return Ok(Response::from_parts(head, rest));
        }
        let start = read_start(&mut rest, STORED_BYTES).await;
        let start = start.map_err(|error| Error::Invalid(format!("the handler's body failed: {error}")))?;
        if is_failure(head.status) {
            // Claiming again costs less than a savepoint in every request. A copy that gets in between wins.
            tx.rollback().await?;
            tx = begin(&self.pool).await?;
            if let Some(earlier) = key.begin(&mut tx).await? {
                return repeat(earlier);
            }
        }
        key.finish(&mut tx, &Stored::new(&head, &start)).await?;
        tx.commit().await?;
        let body =
            if start.len() > STORED_BYTES { Body::from_stream(rejoin(start, rest)) } else { start.into() };
        Ok(Response::from_parts(head, body))
    }
}
