//! What the probes of a rehearsal show, and how two changes of it are compared.

use std::collections::BTreeMap;

use serde::Serialize;

/// Each probe's text, by its name.
#[derive(Debug, Clone, Default, PartialEq, Serialize)]
pub struct State(pub BTreeMap<String, String>);

/// Two calls that began from different states had the same effect if this is equal.
#[derive(Debug, PartialEq)]
pub enum Change {
    None,
    /// How much each number in the text grew, in millionths.
    Numbers(Vec<i128>),
    /// Where rows came or went, or words changed: how many words it gained.
    Words(isize),
}

fn words(text: &str) -> Vec<&str> {
    text.split(|c: char| !(c.is_alphanumeric() || "-._".contains(c)))
        .filter(|word| !word.is_empty())
        .collect()
}

fn change(before: &str, after: &str) -> Change {
    let (old, new) = (words(before), words(after));
    let number = |word: &str| word.parse::<f64>().ok().filter(|number| number.is_finite());
    let growth = |(old, new): (&&str, &&str)| match old == new {
        true => Some(0),
        false => Some(((number(new)? - number(old)?) * 1e6).round() as i128),
    };
    match old.iter().zip(&new).map(growth).collect() {
        _ if before == after => Change::None,
        Some(numbers) if old.len() == new.len() => Change::Numbers(numbers),
        _ => Change::Words(new.len() as isize - old.len() as isize),
    }
}

impl State {
    pub fn change_to(&self, later: &Self) -> Vec<Change> {
        self.0.values().zip(later.0.values()).map(|(before, after)| change(before, after)).collect()
    }

    /// Only the probes that show something else in `other`.
    pub fn unlike(&self, other: &Self) -> Self {
        Self(self.0.clone().into_iter().filter(|(name, text)| other.0.get(name) != Some(text)).collect())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn one_effect_is_the_same_change_from_any_state_and_two_are_not() {
        assert_eq!(
            change(r#"{"ana": 10.10}"#, r#"{"ana": 7.60}"#),
            change(r#"{"ana": 1.3}"#, r#"{"ana": -1.2}"#)
        );
        assert_ne!(change("ana | 100", "ana | 90"), change("ana | 90", "ana | 70"));
        assert_eq!(change("", "1 | paid"), change("1 | paid", "1 | paid\n2 | paid"));
        assert_ne!(change("", "1 | paid"), change("", "2 | paid\n2 | paid"));
        assert_ne!(change("open", "paid"), change("paid", "paid"));
    }
}
