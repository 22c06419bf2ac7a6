//! Random saga files. A plan is what the checker knows of one, so that it need not trust the parser.

use std::{
    collections::BTreeSet,
    sync::{Arc, OnceLock},
    time::Duration,
};

use estorno_core::{saga::Definition, source::Source};
use rand::{RngExt, SeedableRng, rngs::Xoshiro256PlusPlus};

use crate::world::SIGNAL;

/// Parsing takes longer than a run, so runs share these.
static PLANS: [OnceLock<Plan>; 256] = [const { OnceLock::new() }; _];

pub const SIGNAL_TIMEOUT: Duration = Duration::from_secs(2);

pub struct Plan {
    pub definition: Arc<Definition>,
    /// Those that make calls.
    pub steps: Vec<Step>,
    /// One more step, beside all the others, waits [`SIGNAL_TIMEOUT`] for a signal.
    pub waits_for_signal: bool,
}

pub struct Step {
    pub ancestors: BTreeSet<usize>,
    pub remembers_refusals: bool,
    /// One after the pivot does not, or only an operator could end its saga.
    pub may_refuse: bool,
}

impl Plan {
    pub fn choose(dice: &mut Xoshiro256PlusPlus) -> &'static Self {
        let number = dice.random_range(0..PLANS.len());
        PLANS[number].get_or_init(|| Self::random(&mut SeedableRng::seed_from_u64(number as u64)))
    }

    fn random(dice: &mut Xoshiro256PlusPlus) -> Self {
        let count = dice.random_range(2..=4);
        let pivot = if dice.random_bool(0.3) { dice.random_range(0..count) } else { count };
        let mut text = if dice.random_bool(0.3) { "deadline = '2s'\n".to_owned() } else { String::new() };
        let mut steps: Vec<Step> = Vec::new();
        for index in 0..count {
            let after = Vec::from_iter(
                (0..index).filter(|&earlier| [index, earlier].contains(&pivot) || dice.random_bool(0.7)),
            );
            let remembers_refusals = index == pivot || dice.random();
            text += &format!(
                "[[step]]\nname = '{index}'\nafter = {:?}\naction = 'http://shop'\npivot = {}\nrefusal_is_final = {remembers_refusals}
                 retry = {{ attempts = {}, backoff = '100ms', max_backoff = '1s' }}\n{}\n",
                Vec::from_iter(after.iter().map(usize::to_string)),
                index == pivot,
                dice.random_range(1..=3),
                if index < pivot { "compensate = 'http://shop'" } else { "" }
            );
            let ancestors =
                after.iter().flat_map(|&earlier| steps[earlier].ancestors.iter().copied().chain([earlier]));
            steps.push(Step {
                ancestors: ancestors.collect(),
                remembers_refusals,
                may_refuse: index <= pivot,
            });
        }
        let waits_for_signal = pivot == count && dice.random();
        if waits_for_signal {
            text += &format!(
                "[[step]]\nname = 'wait'\nafter = []\nsignal = '{SIGNAL}'\ntimeout = '{SIGNAL_TIMEOUT:?}'\n"
            );
        }
        let definition = Definition::parse(Source { path: "order.toml", text: &text });
        Self {
            definition: definition.unwrap_or_else(|problem| panic!("{problem}")).into(),
            steps,
            waits_for_signal,
        }
    }
}
