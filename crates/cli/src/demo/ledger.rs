//! The verdict, from the services' own tables and none of Estorno's.

use std::{collections::HashMap, fmt};

use rusqlite::Result;
use serde::Serialize;

use super::shop::{OPENING_CENTS, OPENING_STOCK, Service, Shop};
use crate::output::table;

#[derive(Debug, Default, Serialize)]
pub struct Ledger {
    all_done: i64,
    all_undone: i64,
    /// Orders that stopped halfway, or had something happen twice.
    inconsistent: i64,
    cents_sold: i64,
    cents_paid_by_customers: i64,
    cents_held_by_shop: i64,
    units_sold: i64,
    units_off_the_shelf: i64,
    invoices_due: i64,
    invoices_missing: i64,
    invoices_extra: i64,
}

impl Ledger {
    pub fn read(shop: &Shop) -> Result<Self> {
        let net_effects = |service| -> Result<HashMap<i64, i64>> {
            let database = shop.database(service);
            let mut sums = database.prepare("SELECT order_id, sum(amount) FROM effects GROUP BY order_id")?;
            sums.query_map([], |row| row.try_into())?.collect()
        };
        let [stock, payments, shipping, invoices] =
            [Service::Stock, Service::Payments, Service::Shipping, Service::Invoices].map(net_effects);
        let effects = [stock?, payments?, shipping?, invoices?];
        let total = |service, query| shop.database(service).query_one(query, [], |row| row.get::<_, i64>(0));
        let mut ledger = Self {
            cents_paid_by_customers: OPENING_CENTS
                - total(Service::Payments, "SELECT customers FROM balances")?,
            cents_held_by_shop: total(Service::Payments, "SELECT shop FROM balances")?,
            units_off_the_shelf: OPENING_STOCK - total(Service::Stock, "SELECT units FROM shelf")?,
            ..Self::default()
        };
        let orders = shop.database(Service::Orders);
        for order in orders
            .prepare("SELECT id, units, cents, state FROM orders")?
            .query_map([], |row| row.try_into())?
        {
            let (id, units, cents, state): (i64, i64, i64, String) = order?;
            let [reserved, charged, deliveries, invoices] =
                effects.each_ref().map(|effects| effects.get(&id).copied().unwrap_or(0));
            match (state.as_str(), [reserved, charged, deliveries]) {
                ("confirmed", found) if found == [units, cents, 1] => ledger.all_done += 1,
                ("rejected", [0, 0, 0]) => ledger.all_undone += 1,
                _ => ledger.inconsistent += 1,
            }
            let sold = i64::from(state == "confirmed");
            ledger.cents_sold += sold * cents;
            ledger.units_sold += sold * units;
            ledger.invoices_due += sold;
            ledger.invoices_missing += (sold - invoices).max(0);
            ledger.invoices_extra += (invoices - sold).max(0);
        }
        Ok(ledger)
    }

    fn lines(&self) -> [(&str, bool, String); 4] {
        let money = |cents: i64| format!("{:.2}", cents as f64 / 100.0);
        let [sold, paid, held] = [self.cents_sold, self.cents_paid_by_customers, self.cents_held_by_shop];
        [
            (
                "Every order all done or all undone",
                self.inconsistent == 0,
                format!("{} done, {} undone, {} neither", self.all_done, self.all_undone, self.inconsistent),
            ),
            (
                "Money conserved",
                sold == paid && sold == held,
                format!("sold {}, customers paid {}, shop holds {}", money(sold), money(paid), money(held)),
            ),
            (
                "Stock conserved",
                self.units_sold == self.units_off_the_shelf,
                format!("sold {} units, {} left the shelf", self.units_sold, self.units_off_the_shelf),
            ),
            (
                "Every event applied once",
                self.invoices_missing + self.invoices_extra == 0,
                format!(
                    "{} invoices due, {} missing, {} extra",
                    self.invoices_due, self.invoices_missing, self.invoices_extra
                ),
            ),
        ]
    }

    pub fn is_balanced(&self) -> bool {
        self.lines().iter().all(|(_, holds, _)| *holds)
    }
}

impl fmt::Display for Ledger {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let rows = self.lines().map(|(rule, holds, figures)| {
            [if holds { "ok" } else { "WRONG" }.to_owned(), rule.to_owned(), figures]
        });
        f.write_str(&table(["", "", ""], rows))
    }
}
