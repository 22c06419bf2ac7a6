//! The five services. They use only the SQL that the manual gives to any application.

use std::{
    path::Path,
    sync::{Mutex, MutexGuard},
};

use estorno_core::text::stable_hash;
use rusqlite::{Connection, Result, Transaction, TransactionBehavior::Immediate, params};
use serde::{Deserialize, Serialize};

pub const OPENING_STOCK: i64 = 1000;
/// What all the customers have between them.
pub const OPENING_CENTS: i64 = 5_000_000;

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Service {
    Orders,
    Stock,
    Payments,
    Shipping,
    Invoices,
}

impl Service {
    pub const ALL: [Self; 5] = [Self::Orders, Self::Stock, Self::Payments, Self::Shipping, Self::Invoices];

    pub fn name(self) -> String {
        format!("{self:?}").to_lowercase()
    }

    fn tables(self) -> String {
        let effects = "CREATE TABLE effects (order_id INTEGER, amount INTEGER);";
        match self {
            Self::Orders => {
                "CREATE TABLE orders (id INTEGER PRIMARY KEY, units INTEGER, cents INTEGER, state TEXT)"
                    .into()
            }
            Self::Stock => format!("{effects} CREATE TABLE shelf AS SELECT {OPENING_STOCK} AS units"),
            Self::Payments => {
                format!("{effects} CREATE TABLE balances AS SELECT {OPENING_CENTS} AS customers, 0 AS shop")
            }
            Self::Shipping | Self::Invoices => effects.into(),
        }
    }
}

#[derive(Debug, Clone, Copy, Serialize, Deserialize)]
pub struct Order {
    pub id: i64,
    pub units: i64,
    pub cents: i64,
}

impl Order {
    pub fn numbered(id: i64) -> Self {
        let units = 1 + id % 3;
        Self { id, units, cents: units * (500 + id * 37 % 2000) }
    }

    /// True for about `percent` in a hundred orders, and the same in every run.
    pub fn has_luck(&self, of_what: &str, percent: u64) -> bool {
        stable_hash(format!("{} {of_what}", self.id).as_bytes()) % 100 < percent
    }
}

/// How a request says which call or event it is, so that a repeat can be recognised.
#[derive(Clone)]
pub enum Identity {
    Step { id: String, phase: String },
    Event { id: String },
    Unknown,
}

pub struct Shop {
    databases: Vec<Mutex<Connection>>,
    has_outbox: bool,
}

impl Shop {
    pub fn open(folder: &Path, has_outbox: bool) -> Result<Self> {
        let open = |service: Service| {
            let connection = Connection::open(folder.join(format!("{}.db", service.name())))?;
            connection.execute_batch(&format!("PRAGMA journal_mode = WAL; {}", service.tables()))?;
            Ok(Mutex::new(connection))
        };
        Ok(Self { databases: Service::ALL.into_iter().map(open).collect::<Result<_>>()?, has_outbox })
    }

    pub fn database(&self, service: Service) -> MutexGuard<'_, Connection> {
        self.databases[service as usize].lock().expect("no panic holds this lock")
    }

    /// The order and its event commit together.
    pub fn place(&self, order: &Order) -> Result<()> {
        let mut database = self.database(Service::Orders);
        let transaction = database.transaction_with_behavior(Immediate)?;
        transaction
            .execute("INSERT INTO orders VALUES (?, ?, ?, 'placed')", [order.id, order.units, order.cents])?;
        self.emit(&transaction, "orders.placed", order)?;
        transaction.commit()
    }

    fn emit(&self, transaction: &Transaction, topic: &str, order: &Order) -> Result<()> {
        if self.has_outbox {
            let insert = "INSERT INTO estorno_outbox (id, topic, key, correlation_id, causation_id, payload)
                          VALUES (?1 || '-' || ?2, ?1, ?2, 'order-' || ?2, nullif('orders.placed-' || ?2, ?1 || '-' || ?2), ?3)";
            transaction.execute(insert, params![topic, order.id, serde_json::json!(order).to_string()])?;
        }
        Ok(())
    }

    pub fn ended_orders(&self) -> Result<u64> {
        let ended = "SELECT count(*) FROM orders WHERE state IN ('confirmed', 'rejected')";
        self.database(Service::Orders).query_one(ended, [], |row| row.get::<_, u32>(0).map(u64::from))
    }

    /// Answers a request with an HTTP status. The guard and the effect share one transaction.
    pub fn handle(
        &self,
        service: Service,
        operation: &str,
        identity: &Identity,
        order: &Order,
    ) -> Result<u16> {
        let mut database = self.database(service);
        let transaction = database.transaction_with_behavior(Immediate)?;
        let apply = || self.apply(&transaction, operation, order);
        let status = match identity {
            Identity::Unknown => apply()?,
            Identity::Event { id } => {
                let insert = "INSERT INTO estorno_inbox (consumer, message_id) VALUES ('invoices', ?) ON CONFLICT DO NOTHING";
                if transaction.execute(insert, [id])? == 1 { apply()? } else { 200 }
            }
            Identity::Step { id, phase } => {
                transaction
                    .execute("INSERT INTO estorno_step_begin (step_id, phase) VALUES (?, ?)", [id, phase])?;
                let ask = "SELECT verdict, status FROM estorno_step_begin WHERE step_id = ? AND phase = ?";
                match transaction.query_one(ask, [id, phase], |row| <(String, Option<u16>)>::try_from(row))? {
                    (verdict, Some(stored)) if verdict != "run" => stored,
                    _ => {
                        let status = apply()?;
                        let finish = "INSERT INTO estorno_step_finish (step_id, phase, status, body) VALUES (?, ?, ?, '{}')";
                        transaction.execute(finish, params![id, phase, status])?;
                        status
                    }
                }
            }
        };
        transaction.commit().map(|()| status)
    }

    /// The business logic, which knows nothing of repeats.
    fn apply(&self, transaction: &Transaction, operation: &str, order: &Order) -> Result<u16> {
        let set_state =
            |state| transaction.execute("UPDATE orders SET state = ? WHERE id = ?", params![state, order.id]);
        let record =
            |amount: i64| transaction.execute("INSERT INTO effects VALUES (?, ?)", [order.id, amount]);
        let take_stock =
            |units| transaction.execute("UPDATE shelf SET units = units - ?", [units]).and(record(units));
        let take_money = |cents| {
            transaction
                .execute("UPDATE balances SET customers = customers - ?1, shop = shop + ?1", [cents])
                .and(record(cents))
        };
        match operation {
            "charge" if order.has_luck("a declined card", 10) => return Ok(402),
            "schedule" if order.has_luck("an address out of reach", 8) => return Ok(422),
            "accept" => set_state("accepted"),
            "reject" => self.emit(transaction, "orders.rejected", order).and(set_state("rejected")),
            "confirm" => self.emit(transaction, "orders.confirmed", order).and(set_state("confirmed")),
            "reserve" => take_stock(order.units),
            "release" => take_stock(-order.units),
            "charge" => take_money(order.cents),
            "refund" => take_money(-order.cents),
            "schedule" | "invoice" => record(1),
            "cancel" => record(-1),
            _ => return Ok(404),
        }
        .map(|_| 200)
    }
}
