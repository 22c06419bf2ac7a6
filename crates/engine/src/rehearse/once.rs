//! The checks that fit any call which must take effect once: repeating it, and racing copies of it.

use std::time::{Duration, Instant};

use estorno_core::{
    error::Result,
    invalid,
    probe::{Change, State},
    saga::Reading,
};
use futures_util::future::join_all;
use tokio::time::sleep;

use super::{Checked, Finding, PLACEHOLDER, Rehearsal, Rule, Sheet, unjudged};

const COPIES: u32 = 8;
/// For the races in turn, how far apart its copies leave, in sixteenths of the time of one call.
const STAGGERS: [u32; 5] = [0, 1, 0, 2, 3];

/// A call that can be made anew, and then repeated.
pub(super) trait Subject {
    type Trial;
    /// The names of the two checks.
    const CHECKS: [&'static str; 2];
    /// What a second effect breaks.
    const TWICE: Rule = Rule::NoGuard;

    async fn begin(&self) -> Result<Self::Trial>;
    async fn send(&self, trial: &Self::Trial) -> Reading;
    /// Whether copies that leave together also arrive together.
    fn vouch_for_races(&self) -> Checked {
        Ok(())
    }
    /// Undoes what it can.
    async fn end(&self, _: Self::Trial) {}
}

pub(super) fn expect_done(reading: Reading, what: &str) -> Result<()> {
    match reading {
        Reading::Done => Ok(()),
        Reading::Refused(why) => Err(invalid!("{what} was refused, so try another input: {why}")),
        Reading::Unknown(why) => Err(invalid!("{what} failed: {why}")),
    }
}

/// One call alone.
struct Single {
    before: State,
    after: State,
    took: Duration,
}

impl Rehearsal<'_> {
    /// Says whether the call itself works.
    pub(super) async fn check_once<S: Subject>(&self, subject: &S, sheet: &mut Sheet) -> bool {
        let repeated = self.with_trial(subject, async |trial| self.repeat(subject, trial).await).await;
        let works = !matches!(repeated, Err(Finding::Failed { .. }));
        sheet.add(S::CHECKS[0], repeated.as_ref().map(drop).map_err(Finding::clone));
        // A race could only show the same fault again.
        match repeated {
            Ok(single) => sheet.add(
                S::CHECKS[1],
                self.race_often(subject, &single).await.and_then(|()| subject.vouch_for_races()),
            ),
            Err(finding @ Finding::Unjudged { .. }) => sheet.add(S::CHECKS[1], Err(finding)),
            Err(_) => sheet.add(S::CHECKS[1], Err(unjudged("the check before it must pass first"))),
        }
        works
    }

    pub(super) async fn with_trial<S: Subject, T>(
        &self,
        subject: &S,
        check: impl AsyncFnOnce(&S::Trial) -> Result<T, Finding>,
    ) -> Result<T, Finding> {
        let trial = subject.begin().await?;
        let checked = check(&trial).await;
        subject.end(trial).await;
        checked
    }

    async fn single<S: Subject>(&self, subject: &S, trial: &S::Trial) -> Result<Single, Finding> {
        let before = self.state().await?;
        let started = Instant::now();
        expect_done(subject.send(trial).await, "the first call")?;
        Ok(Single { took: started.elapsed(), after: self.state().await?, before })
    }

    async fn repeat<S: Subject>(&self, subject: &S, trial: &S::Trial) -> Result<Single, Finding> {
        let single = self.single(subject, trial).await?;
        let reading = subject.send(trial).await;
        let again = self.state().await?;
        S::TWICE.unless_changed(
            "The same call was sent again, and changed the state again.",
            &single.after,
            &again,
        )?;
        match reading {
            Reading::Refused(why) | Reading::Unknown(why) => Err(Rule::RepeatNotAnswered.broken(
                format!("The first call succeeded, and its repeat got: {why}"),
                &again,
                &again,
            )),
            Reading::Done if single.before == single.after => Err(self.unseen()),
            Reading::Done => Ok(single),
        }
    }

    async fn race_often<S: Subject>(&self, subject: &S, first: &Single) -> Checked {
        let second = self.with_trial(subject, async |trial| self.single(subject, trial).await).await?;
        let Some(usual) =
            first.before.change_to(&first.after).shared_with(&second.before.change_to(&second.after))
        else {
            return Err(unjudged(&format!(
                "two calls alone changed the state in different ways: put {PLACEHOLDER} in the input's ids, and make the \
                 probes show totals and counts"
            )));
        };
        for stagger in STAGGERS.into_iter().cycle().take(self.races) {
            self.with_trial(subject, async |trial| {
                self.race(subject, trial, (&second, &usual), second.took * stagger / 16).await
            })
            .await?;
        }
        Ok(())
    }

    async fn race<S: Subject>(
        &self,
        subject: &S,
        trial: &S::Trial,
        (single, usual): (&Single, &Change),
        gap: Duration,
    ) -> Checked {
        let before = self.state().await?;
        let copy = async |number| {
            sleep(gap * number).await;
            let reading = subject.send(trial).await;
            let is_due = reading == Reading::Done && self.settle.is_zero();
            (reading, is_due && self.state().await.is_ok_and(|state| state == before))
        };
        let (readings, early): (Vec<_>, Vec<_>) = join_all((0..COPIES).map(copy)).await.into_iter().unzip();
        // Some copies may rightly be told to come back. A retry must then succeed.
        let retry = subject.send(trial).await;
        let after = self.state().await?;
        let alone = Vec::from_iter(
            single
                .before
                .unlike(&single.after)
                .0
                .into_iter()
                .map(|(name, text)| format!("`{name}` from {text} to {}", single.after.0[&name])),
        );
        let race = format!("{COPIES} copies were sent together");
        let refusal =
            readings.iter().find(|reading| matches!(reading, Reading::Refused(_))).unwrap_or(&retry);
        let (rule, happened) = match refusal {
            _ if after == before => (Rule::GuardApartFromEffect, format!("{race}, and none took effect.")),
            _ if !before.change_to(&after).matches(usual) => {
                let happened = format!(
                    "{race}, and had more than one effect. Earlier, one call alone changed {}.",
                    alone.join(", ")
                );
                // A copy that fails on the guard's unique key has rolled back, unless its effect was not in that transaction.
                let failed = readings
                    .iter()
                    .any(|reading| matches!(reading, Reading::Unknown(why) if why.starts_with("HTTP 5")));
                (if failed { Rule::GuardApartFromEffect } else { Rule::CheckThenInsert }, happened)
            }
            _ if early.contains(&true) => (
                Rule::GuardApartFromEffect,
                format!(
                    "{race}, and one was answered as done while the state was still as before. The effect came later."
                ),
            ),
            Reading::Refused(why) | Reading::Unknown(why) => {
                (Rule::RepeatNotAnswered, format!("{race}. One took effect, and another got: {why}"))
            }
            Reading::Done => return Ok(()),
        };
        Err(rule.broken(happened, &before, &after))
    }
}
