//! What the probes of a rehearsal show, and how two changes of it are compared.

use std::collections::BTreeMap;

use serde::Serialize;

/// Each probe's text, by its name.
#[derive(Debug, Clone, Default, PartialEq, Serialize)]
pub struct State(pub BTreeMap<String, String>);

/// Something in a probe's text that can grow, whatever the order of its lines.
#[derive(Debug, PartialEq, Eq, PartialOrd, Ord)]
enum Measure {
    Lines,
    /// The sum of the numbers at this place in each line, in millionths.
    Column(usize),
    /// How often this word occurs.
    Word(String),
}

/// By probe, how much each measure grew. Calls that began from different states can be compared by it.
#[derive(Debug)]
pub struct Change(BTreeMap<(String, Measure), i128>);

fn measures(text: &str) -> impl Iterator<Item = (Measure, i128)> {
    text.lines().flat_map(|line| {
        let words =
            line.split(|c: char| !(c.is_alphanumeric() || "-._".contains(c))).filter(|word| !word.is_empty());
        // A sum over no rows is null.
        let words = words.enumerate().filter(|(_, word)| *word != "null").map(|(place, word)| {
            match word.parse::<f64>() {
                Ok(number) if number.abs() < 1e20 => (Measure::Column(place), (number * 1e6).round() as i128),
                _ => (Measure::Word(word.to_owned()), 1),
            }
        });
        words.chain([(Measure::Lines, 1)])
    })
}

impl State {
    pub fn change_to(&self, later: &Self) -> Change {
        let mut growth = BTreeMap::new();
        for (sign, state) in [(-1, self), (1, later)] {
            for (name, text) in &state.0 {
                measures(text).for_each(|(measure, size)| {
                    *growth.entry((name.clone(), measure)).or_default() += sign * size
                });
            }
        }
        growth.retain(|_, size| *size != 0);
        Change(growth)
    }

    /// Only the probes that show something else in `other`.
    pub fn unlike(&self, other: &Self) -> Self {
        Self(self.0.clone().into_iter().filter(|(name, text)| other.0.get(name) != Some(text)).collect())
    }
}

impl Change {
    /// What two calls both did, which leaves out new ids and times. `None` if that is nothing.
    pub fn shared_with(mut self, other: &Self) -> Option<Self> {
        self.0.retain(|measure, size| other.0.get(measure) == Some(size));
        (!self.0.is_empty()).then_some(self)
    }

    /// Whether it grew each measure of `usual` by just as much.
    pub fn matches(&self, usual: &Self) -> bool {
        usual.0.iter().all(|(measure, size)| self.0.get(measure) == Some(size))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn one_effect_is_the_same_change_from_any_state_and_two_are_not() {
        let state = |text: &str| State([("probe".into(), text.replace(';', "\n"))].into());
        let change = |before, after| state(before).change_to(&state(after));
        for [start, first, second, once, twice] in [
            [
                r#"{"ana": 10.10}"#,
                r#"{"ana": 7.60}"#,
                r#"{"ana": 5.1}"#,
                r#"{"ana": 2.6}"#,
                r#"{"ana": 0.1}"#,
            ],
            ["null | 0", "100 | 1", "200 | 2", "300 | 3", "400 | 3"],
            ["", "7 | 100", "7 | 100;9 | 100", "7 | 100;9 | 100;12 | 100", "7 | 100;9 | 100;12 | 200"],
            [
                "450 | bo;700 | ana",
                "450 | bo;600 | ana",
                "450 | bo;500 | ana",
                "400 | ana;450 | bo",
                "300 | ana;450 | bo",
            ],
            [
                "[]",
                "[a1: paid]",
                "[a1: paid, b2: paid]",
                "[a1: paid, b2: paid, c3: paid]",
                "[a1: paid, b2: paid, c3: paid, c3: paid]",
            ],
        ] {
            let usual = change(start, first).shared_with(&change(first, second)).unwrap();
            assert!(change(second, once).matches(&usual) && !change(second, twice).matches(&usual), "{once}");
        }
        assert!(change("1", "5").shared_with(&change("5", "7")).is_none());
    }
}
