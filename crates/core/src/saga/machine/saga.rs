//! A saga in memory. The other files of this folder add its transitions.

use std::{
    collections::HashMap,
    fmt,
    sync::{Arc, Mutex, MutexGuard},
};

use crate::{
    expression::Scope,
    saga::{
        definition::Definition,
        run::Run,
        state::{Progress, SagaState, StepProgress, StepState},
    },
};

#[derive(Debug, Clone)]
pub struct Saga {
    pub run: Run,
    pub definition: Arc<Definition>,
    pub progress: Progress,
    pub(super) scopes: KeptScopes,
}

impl Saga {
    pub fn new(run: Run, definition: Arc<Definition>, progress: Progress) -> Self {
        Self { run, definition, progress, scopes: KeptScopes::default() }
    }

    /// About what it takes in memory.
    pub fn size(&self) -> usize {
        self.run.input.get().len() * (1 + self.scopes.copies_of_input()) + self.progress.size()
    }

    pub fn begin(run: Run, definition: Arc<Definition>) -> Self {
        let steps = definition
            .steps
            .iter()
            .map(|step| StepProgress { name: step.name.clone(), ..Default::default() });
        let progress = Progress {
            steps: steps.collect(),
            takes_replies: definition.takes_replies(),
            ..Progress::default()
        };
        Self::new(run, definition, progress)
    }
}

/// JSON takes about this many times its length once it is parsed.
const PARSED_SIZE: usize = 16;

/// By step, the scope that the items of a `for_each` share, so that each does not parse the input again. With it
/// are the states that it was made in. A clone is empty.
#[derive(Default)]
pub(super) struct KeptScopes(Mutex<HashMap<usize, (States, Scope)>>);

pub(super) type States = (SagaState, Vec<StepState>);

impl KeptScopes {
    pub fn all(&self) -> MutexGuard<'_, HashMap<usize, (States, Scope)>> {
        self.0.lock().expect("no panic holds this lock")
    }

    pub fn copies_of_input(&self) -> usize {
        self.all().len().min(1) * PARSED_SIZE
    }
}

impl Clone for KeptScopes {
    fn clone(&self) -> Self {
        Self::default()
    }
}

impl fmt::Debug for KeptScopes {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("..")
    }
}
