use std::{fmt::Display, pin::Pin, sync::Arc};

use estorno_core::{
    event::Event,
    relay::{Failure, Fault},
};
use sqlx::{Database, Pool};

use crate::{
    Engine, Error, Message, Payload, Transaction,
    drivers::{Driver, Server},
    inbox::is_first,
};

impl Engine {
    /// Gives the events of every route with `to = "handler:NAME"` to `handler`, once each.
    ///
    /// It runs in a transaction from `pool`, with the inbox, whose consumer is `name`. A broker gets its
    /// acknowledgement after the commit. Events of one key come in order, and other keys in parallel. An error, a
    /// panic or the route's `timeout` rolls back, and the event is retried and in the end parked, as on any route.
    /// A payload that is not a `T` is parked at once.
    ///
    /// ```
    /// # #[tokio::main] async fn main() -> Result<(), Box<dyn std::error::Error>> {
    /// # let pool = include!(concat!(env!("CARGO_MANIFEST_DIR"), "/src/doctest.rs"));
    /// use estorno::{Engine, Error, Event, Message};
    ///
    /// async fn bill(tx: &mut sqlx::SqliteConnection, order: Message<i64>) -> Result<(), Error> {
    ///     sqlx::query("INSERT INTO invoices VALUES ($1)").bind(order.payload).execute(&mut *tx).await?;
    ///     estorno::emit(tx, Event::new("invoices").caused_by(&order)).await.map(drop)
    /// }
    ///
    /// let config = r#"
    ///     database = "sqlite://billing.db"
    ///
    ///     [[route]]
    ///     name = "orders"
    ///     from = "nats://127.0.0.1:4222"
    ///     topics = ["orders"]
    ///     to = "handler:billing"
    /// "#;
    /// # let config = &config.replace("nats://127.0.0.1:4222", "outbox");
    /// let engine = Engine::from_toml(config).await?.consume("billing", pool, |tx, order| Box::pin(bill(tx, order)))?;
    /// # Ok(()) }
    /// ```
    pub fn consume<DB, T, E, F>(mut self, name: &str, pool: Pool<DB>, handler: F) -> Result<Self, Error>
    where
        DB: Database<Connection: Transaction>,
        T: Payload + Send + 'static,
        E: Display + 'static,
        F: for<'t> Fn(
                &'t mut DB::Connection,
                Message<T>,
            ) -> Pin<Box<dyn Future<Output = Result<(), E>> + Send + 't>>
            + Send
            + Sync
            + 'static,
    {
        let shared = Arc::new((name.to_owned(), pool, handler));
        let handle = move |event| -> Pin<Box<dyn Future<Output = _> + Send>> {
            let shared = shared.clone();
            Box::pin(async move {
                let (message, (consumer, pool, handler)) = (message(event)?, &*shared);
                let begin =
                    if DB::Connection::SERVER == Server::Sqlite { "BEGIN IMMEDIATE" } else { "BEGIN" };
                // If the route's timeout dropped this call, MySQL's pool could get a connection with an open transaction.
                let pool = pool.clone();
                let begun = tokio::spawn(async move { pool.begin_with(begin).await }).await;
                let mut tx = begun.map_err(blame(Fault::Unreachable))?.map_err(blame(Fault::Unreachable))?;
                if is_first(&mut *tx, consumer, &message.id).await.map_err(blame(Fault::Unavailable))? {
                    handler(&mut tx, message).await.map_err(blame(Fault::Failed))?;
                    // Postgres answers COMMIT with a silent rollback if the handler has swallowed an error.
                    // MySQL has by then ended the transaction, if that error was a deadlock.
                    let is_open = if DB::Connection::SERVER == Server::MySql {
                        "CALL estorno_check_transaction()"
                    } else {
                        "SELECT 1"
                    };
                    Driver::execute(&mut *tx, is_open, &[]).await.map_err(blame(Fault::Failed))?;
                }
                tx.commit().await.map_err(blame(Fault::Failed))
            })
        };
        self.node.add_handler(name, Arc::new(handle)).map_err(|error| Error::Invalid(error.to_string()))?;
        Ok(self)
    }
}

fn blame<E: Display>(fault: Fault) -> impl Fn(E) -> Failure {
    move |error| Failure::new(fault, format!("{error:#}"))
}

fn message<T: Payload>(event: Event) -> Result<Message<T>, Failure> {
    let unreadable = |error| {
        Failure::new(
            Fault::Unsendable,
            format!("the payload is not the JSON that the handler takes: {error}"),
        )
    };
    Ok(Message {
        payload: T::parse(event.body()).map_err(unreadable)?,
        kind: event.kind_or_topic().to_owned(),
        id: event.id,
        source: event.source.unwrap_or_default(),
        topic: event.topic,
        key: event.key,
        correlation_id: event.correlation_id,
        causation_id: event.causation_id,
    })
}
