//! A saga's history in few lines: the attempts of a step that end alike share one, and so do the items of a list.

use std::{
    collections::{HashMap, HashSet},
    hash::Hash,
    mem::discriminant,
};

use estorno_core::saga::{Entry, Happening};
use maud::{Markup, html};

use super::parts::{ago, prose};
use crate::{operator::saga_words::entry_row, output::count};

/// Of the different answers that a line's items got.
const SHOWN_DETAILS: usize = 3;

/// For `reserve[2]`, that is `reserve`.
fn list_of(entry: &Entry) -> Option<&str> {
    Some(entry.step.as_ref()?.split_once('[')?.0)
}

/// Groups the moments into lines, each where its first moment was. `entry_of` gives a moment's saga and its entry there.
///
/// No line reaches across what befell its whole saga, such as an operator's retry.
pub fn fold<'a, T, S: Hash + Eq>(
    moments: &'a [T],
    entry_of: impl Fn(&'a T) -> Option<(S, &'a Entry)>,
) -> Vec<Vec<&'a T>> {
    let mut lines = Vec::<Vec<_>>::new();
    let mut open_lines = HashMap::<S, HashMap<_, usize>>::new();
    for moment in moments {
        let mut line = lines.len();
        if let Some((saga, entry)) = entry_of(moment) {
            let open = open_lines.entry(saga).or_default();
            let kind = (entry.phase.map(|phase| discriminant(&phase)), discriminant(&entry.what));
            match (list_of(entry), entry.step.as_deref()) {
                (_, None) => open.clear(),
                _ if entry.note.is_some() => {}
                (Some(list), _) => line = *open.entry((list, kind, None)).or_insert(line),
                (None, Some(step)) if entry.attempt.is_some() => {
                    line = *open.entry((step, kind, Some(&entry.detail))).or_insert(line)
                }
                _ => {}
            }
        }
        match lines.get_mut(line) {
            Some(line) => line.push(moment),
            None => lines.push(vec![moment]),
        }
    }
    lines
}

pub fn entry_tone(entry: &Entry) -> &'static str {
    match entry.what {
        Happening::Done => "good",
        Happening::Refused | Happening::Failed | Happening::Stuck => "bad",
        Happening::Unknown | Happening::NotSent | Happening::Undoing => "warn",
        Happening::Signal | Happening::Retry | Happening::Abort | Happening::Resolve | Happening::Upgrade => {
            "busy"
        }
        _ => "idle",
    }
}

/// The words for one line of [`fold`].
pub fn describe(entries: &[&Entry]) -> Markup {
    let [_, step, what, took, _] = entry_row(entries[0]);
    let items = HashSet::<_>::from_iter(entries.iter().map(|entry| &entry.step)).len();
    let mut seen = HashSet::new();
    let distinct = Vec::from_iter(entries.iter().filter(|entry| seen.insert(&entry.detail)));
    let (shown, others) = distinct.split_at(distinct.len().min(SHOWN_DETAILS));
    html! {
        b { (step) } " " (what) " " span.muted { (took) }
        @for (index, entry) in shown.iter().enumerate() {
            @let [_, item, _, _, detail] = entry_row(entry);
            @if !detail.is_empty() { span.why { @if index > 0 { (item) ": " } (prose(&detail)) } }
        }
        @if let [_, .., last] = entries {
            span.why {
                (if distinct.len() == 1 { "The same for " } else { "Likewise for " })
                @if items == 1 { (count(entries.len() - 1, "more attempt")) } @else {
                    (count(items - 1, "more item"))
                    @if entries.len() > items { ", in " (count(entries.len(), "attempt")) " in all" }
                }
                @if !others.is_empty() { ", with " (count(others.len(), "other answer")) }
                ", the last " (ago(last.at)) "."
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn attempts_fold_across_other_steps_and_not_across_a_repair() {
        let steps = [Some("a[0]"), Some("b"), Some("a[1]"), Some("b"), Some("a[0]"), None, Some("b")];
        let history =
            steps.map(|step| Entry { step: step.map(str::to_owned), attempt: Some(1), ..Entry::default() });
        let lines = fold(&history, |entry| Some(((), entry)));
        assert_eq!(Vec::from_iter(lines.iter().map(Vec::len)), [3, 2, 1, 1]);
        assert!(describe(&lines[0]).into_string().contains("The same for 1 more item, in 3 attempts in all"));
    }
}
