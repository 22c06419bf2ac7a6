//! Sagas whose steps are Rust functions. They run on the same machine and tables as those in files, and the same
//! commands show and repair them.
//!
//! A function may be called more than once, and a compensation with no action before it, just as a participant
//! may. [`Context::call`] is what [`guard_step`](crate::guard_step) takes to make both safe.
//!
//! ```
//! # #[tokio::main] async fn main() -> Result<(), Box<dyn std::error::Error>> {
//! # let folder = tempfile::tempdir()?;
//! # std::env::set_current_dir(&folder)?;
//! use estorno::sagas::{Context, Saga, Step, StepError};
//! use serde::{Deserialize, Serialize};
//!
//! #[derive(Deserialize)]
//! struct Order { cents: i64 }
//! #[derive(Serialize, Deserialize)]
//! struct Hold { id: String }
//!
//! async fn reserve(context: Context<Order>) -> Result<Hold, StepError> {
//!     Ok(Hold { id: context.call.step_id })
//! }
//! async fn release(_: Context<Order>, hold: Option<Hold>) -> Result<(), StepError> {
//!     println!("released {:?}", hold.map(|hold| hold.id));
//!     Ok(())
//! }
//! async fn charge(context: Context<Order>) -> Result<String, StepError> {
//!     if context.input.cents > 10_000 {
//!         return Err(StepError::refused("over the card's limit"));
//!     }
//!     Ok(context.output::<Hold>("reserve")?.id)
//! }
//!
//! let order = Saga::new("order")
//!     .step(Step::new("reserve", reserve).compensate(release))
//!     .step(Step::new("charge", charge).pivot());
//! let engine = estorno::Engine::from_toml("database = 'sqlite://shop.db'").await?.with_saga(order)?;
//! engine.migrate().await?;
//! # let pool = sqlx::SqlitePool::connect("sqlite://shop.db").await?;
//!
//! let mut tx = pool.begin().await?;
//! let input = serde_json::json!({"cents": 25_000});
//! estorno::start_saga(&mut tx, estorno::NewSaga::new("order", 42, &input)?).await?;
//! tx.commit().await?;
//!
//! let mut ended = Ok(None);
//! engine.run(async { ended = engine.saga("order", "42", std::time::Duration::from_secs(60)).await }).await?;
//! assert_eq!(ended?.unwrap()["state"], "compensated");
//! # Ok(()) }
//! ```

mod context;
mod step;

use std::{collections::HashMap, marker::PhantomData, time::Duration};

pub use context::{Context, StepError};
use estorno_core::{
    saga::{Definition, missing_variables},
    source::Source,
    text::parse_name,
};
use estorno_engine::{files, orchestrator::Function};
pub use step::Step;
use toml::{Table, Value};

use crate::{Engine, Error};

/// A saga with the input `I`, for [`Engine::with_saga`]. Each setting means what its key does in a saga file.
///
/// A running saga keeps the steps and settings that it started with, but calls the functions that the process has
/// now, by their steps' names. So keep a name, and its types readable, until the sagas that use it have ended.
#[must_use = "a saga does nothing until an engine has it"]
pub struct Saga<I> {
    name: String,
    settings: Table,
    steps: Vec<Value>,
    functions: HashMap<String, Function>,
    input: PhantomData<fn(I)>,
}

fn duration_text(duration: Duration) -> Value {
    format!("{}ms", duration.as_millis()).into()
}

impl<I> Saga<I> {
    /// It has no steps yet.
    pub fn new(name: impl Into<String>) -> Self {
        Self {
            name: name.into(),
            settings: Table::new(),
            steps: Vec::new(),
            functions: HashMap::new(),
            input: PhantomData,
        }
    }

    /// Adds a step, which comes after the last one unless it [says otherwise](Step::after).
    pub fn step<O>(mut self, step: Step<I, O>) -> Self {
        self.steps.push(step.settings.into());
        self.functions.extend(step.functions);
        self
    }

    /// A saga that has not ended by then is undone.
    pub fn deadline(mut self, deadline: Duration) -> Self {
        self.settings.insert("deadline".into(), duration_text(deadline));
        self
    }

    /// An expression over `input` and `steps`, for the saga's result.
    pub fn output(mut self, expression: &str) -> Self {
        self.settings.insert("output".into(), expression.into());
        self
    }
}

impl Engine {
    /// Adds a saga, and refuses it for what `estorno check` would refuse a file.
    ///
    /// Start it as any other: with [`start_saga`](crate::start_saga), a route, the API or `estorno sagas start`.
    /// Only a process that has added it runs it, one at a time.
    pub fn with_saga<I>(self, saga: Saga<I>) -> Result<Self, Error> {
        let Saga { name, mut settings, steps, functions, .. } = saga;
        let name = parse_name("saga", &name).map_err(|error| Error::Invalid(error.to_string()))?;
        settings.insert("step".into(), steps.into());
        let source = Source { path: &format!("the saga `{name}`"), text: &settings.to_string() };
        let definition = Definition::parse(source)
            .and_then(|parsed| {
                missing_variables(&parsed, source.path, &files::environment()).map(|()| parsed)
            })
            .map_err(|problem| Error::Invalid(format!("{}: {}", source.path, problem.message)))?;
        self.node
            .add_saga(&name, definition, functions)
            .map_err(|error| Error::Invalid(error.to_string()))?;
        Ok(self)
    }
}
