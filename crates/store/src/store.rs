//! The list of databases, and the handle that hides which one is in use.

use std::{ops::Deref, path::Path, sync::Arc, time::Duration};

use estorno_core::{
    config::{Database, Route},
    environment::Environment,
    error::Result,
    flow::Flow,
    invalid,
    leases::Token,
};

use crate::{
    access::{Access, Share},
    backend::{Backend, Driver, Mode},
    flows::FlowReader,
    mysql, postgres,
    relay::RouteSession,
    sqlite,
};

const DRIVERS: &[Driver] = &[postgres::DRIVER, mysql::DRIVER, sqlite::DRIVER];

/// A relative path starts from `folder`.
pub fn parse_database(url: &str, folder: &Path) -> Result<Database> {
    (driver_for(url)?.parse)(url, folder)
}

fn driver_for(url: &str) -> Result<&'static Driver> {
    DRIVERS.iter().find(|driver| (driver.recognises)(url)).ok_or_else(|| {
        invalid!("a database is {}", Vec::from_iter(DRIVERS.iter().map(|driver| driver.example)).join(" or "))
    })
}

/// A handle on one database. Clones share its connections.
#[derive(Clone)]
pub struct Store(Arc<dyn Backend>);

impl Deref for Store {
    type Target = dyn Backend;

    fn deref(&self) -> &Self::Target {
        &*self.0
    }
}

impl Store {
    /// Makes no connection yet.
    pub fn open(database: &Database, environment: &Environment) -> Result<Self> {
        (driver_for(&database.url)?.open)(database, environment, Mode::ReadWrite).map(Self)
    }

    /// For another service's database. It is neither created nor changed.
    pub fn open_to_read(database: &Database, environment: &Environment) -> Result<Self> {
        (driver_for(&database.url)?.open)(database, environment, Mode::ReadOnly).map(Self)
    }

    /// A handle for one kind of a node's work, whose statements each get `deadline`.
    pub fn for_work(&self, share: Share, deadline: Duration) -> Self {
        Self(self.0.with_access(Access { share, deadline }))
    }

    /// Takes the route over from any earlier session.
    pub async fn open_route(&self, route: &Route, token: Token) -> Result<RouteSession> {
        RouteSession::open(self.0.clone(), route, token).await
    }

    /// Takes the flow over from any earlier reader.
    pub async fn open_flow(&self, flow: &Flow, token: Token) -> Result<FlowReader> {
        FlowReader::open(self.0.clone(), flow, token).await
    }
}
