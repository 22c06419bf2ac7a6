//! All that one run has. Every choice comes from its one seeded generator.

use std::{
    cell::{Cell, RefCell},
    collections::BTreeMap,
    fmt::Arguments,
    ops::Range,
    rc::Rc,
    time::Duration,
};

use estorno_core::relay::Fault;
use rand::{RngExt, SeedableRng, rngs::Xoshiro256PlusPlus};

use crate::{
    checker::Checker,
    executor::{Executor, Process},
    plan::Plan,
    services::Services,
    store::Store,
};

pub const ROUTES: usize = 3;
/// It sends signals to sagas. The routes before it each have a consumer.
pub const SIGNAL_ROUTE: usize = ROUTES - 1;
/// The name of the signal, and the topic of its events. An event's key is its saga.
pub const SIGNAL: &str = "paid";
/// How far a node's clock may be ahead.
pub const CLOCK_SKEW: Duration = Duration::from_secs(1);
pub const SHARDS: i64 = 4;
/// Keys from here on are bad.
pub const FIRST_BAD_KEY: u64 = 1000;
pub const LEASE: Duration = Duration::from_secs(2);

/// How often each kind of thing happened.
pub type Tally = BTreeMap<&'static str, u64>;

pub struct World {
    pub executor: Executor,
    /// The process of all that is not a node: messages on their way, clients and the scenario.
    pub outside: Rc<Process>,
    pub plan: &'static Plan,
    pub store: RefCell<Store>,
    pub services: RefCell<Services>,
    pub checker: RefCell<Checker>,
    /// The chance of each way in which a message or a service can fail.
    pub trouble: Cell<f64>,
    pub store_is_down: Cell<bool>,
    /// What the events of the bad keys get, until they are cured.
    pub bad_keys_get: Cell<Option<Fault>>,
    pub tally: RefCell<Tally>,
    dice: RefCell<Xoshiro256PlusPlus>,
    is_told: bool,
}

impl World {
    pub fn new(seed: u64, is_told: bool) -> Rc<Self> {
        let mut dice = Xoshiro256PlusPlus::seed_from_u64(seed);
        Rc::new(Self {
            executor: Executor::default(),
            outside: Rc::default(),
            plan: Plan::choose(&mut dice),
            store: RefCell::default(),
            services: RefCell::default(),
            checker: RefCell::default(),
            trouble: Cell::default(),
            store_is_down: Cell::default(),
            bad_keys_get: Cell::default(),
            tally: RefCell::default(),
            dice: dice.into(),
            is_told,
        })
    }

    pub fn now(&self) -> Duration {
        self.executor.now()
    }

    pub fn roll(&self, range: Range<u64>) -> u64 {
        self.dice.borrow_mut().random_range(range)
    }

    pub fn millis(&self, range: Range<u64>) -> Duration {
        Duration::from_millis(self.roll(range))
    }

    pub fn chance(&self, chance: f64) -> bool {
        self.dice.borrow_mut().random_bool(chance)
    }

    pub fn goes_wrong(&self) -> bool {
        self.chance(self.trouble.get())
    }

    pub async fn pause(&self, millis: Range<u64>) {
        self.executor.sleep(self.millis(millis)).await;
    }

    pub fn note(&self, what: &'static str, detail: Arguments) {
        *self.tally.borrow_mut().entry(what).or_default() += 1;
        if self.is_told {
            println!("{:>8.3} {what}: {detail}", self.now().as_secs_f64());
        }
    }
}
