//! What a saga does, and in which order.

use std::{ops::Range, time::Duration};

use jiff::Timestamp;

use super::endpoint::{Endpoint, Target};
use crate::{
    error::Result,
    expression::Expression,
    invalid,
    retry::{Retry, after},
    saga::place::Phase,
    source::parse_duration,
    template::Template,
    text::one_line,
};

/// The default one has no steps, and stands in for a file that no node has.
#[derive(Debug, Default)]
pub struct Definition {
    /// Identifies `text`, which is stored so that a saga ends on the definition that it began with.
    pub hash: String,
    pub text: String,
    pub deadline: Option<Duration>,
    pub steps: Vec<Step>,
    pub(crate) output: Option<Expression>,
}

#[derive(Debug)]
pub struct Step {
    pub name: String,
    /// Where its name stands in the file.
    pub(crate) span: Range<usize>,
    pub after: Vec<usize>,
    /// One bit for each step that it comes after, directly or not.
    pub(crate) ancestors: u128,
    pub(crate) when: Option<Expression>,
    pub(crate) for_each: Option<Expression>,
    pub(crate) work: Work,
    pub(crate) compensate: Option<Endpoint>,
    pub(crate) refused_on: Vec<u16>,
    pub(crate) refusal_is_final: bool,
    pub(crate) read_only: bool,
    pub(crate) pivot: bool,
    pub(crate) timeout: Timeout,
    pub(crate) retry: Retry,
    pub(crate) within: Option<Duration>,
    /// The variable that holds the secret which signs its calls.
    pub(crate) secret: Option<String>,
}

/// Of one attempt.
#[derive(Debug)]
pub(crate) enum Timeout {
    Fixed(Duration),
    Computed(Template),
}

impl Timeout {
    pub fn expressions(&self) -> impl Iterator<Item = &Expression> {
        let template = if let Self::Computed(template) = self { Some(template) } else { None };
        template.into_iter().flat_map(Template::expressions)
    }
}

#[derive(Debug)]
pub(crate) enum Work {
    Call(Box<Endpoint>),
    Signal(Box<Signal>),
    Sleep(Template),
}

#[derive(Debug)]
pub(crate) struct Signal {
    pub name: String,
    /// A duration or a time.
    pub timeout: Option<Template>,
    pub skip_on_timeout: bool,
    pub refused_when: Option<Expression>,
}

impl Step {
    /// The expressions that make its calls, and those that read their answers.
    pub(crate) fn call_expressions(&self) -> impl Iterator<Item = &Expression> {
        let endpoints =
            [Phase::Action, Phase::Compensate].into_iter().filter_map(|phase| self.endpoint(phase));
        let of_endpoints = endpoints.flat_map(|endpoint| {
            endpoint.expressions().chain(&endpoint.done_when).chain(&endpoint.refused_when)
        });
        of_endpoints.chain(self.timeout.expressions())
    }

    fn expressions(&self) -> impl Iterator<Item = &Expression> {
        let (time, test) = match &self.work {
            Work::Call(_) => (None, None),
            Work::Signal(signal) => (signal.timeout.as_ref(), signal.refused_when.as_ref()),
            Work::Sleep(sleep) => (Some(sleep), None),
        };
        let of_wait = time.into_iter().flat_map(Template::expressions).chain(test);
        self.call_expressions().chain(of_wait).chain(&self.when).chain(&self.for_each)
    }
}

impl Definition {
    /// Whether any expression has a loop. Without one, an expression's time is bounded by the size of its data.
    pub fn has_loop(&self) -> bool {
        self.steps.iter().flat_map(Step::expressions).chain(&self.output).any(Expression::has_loop)
    }

    pub(crate) fn pivot(&self) -> Option<usize> {
        self.steps.iter().position(|step| step.pivot)
    }

    pub(crate) fn endpoints(&self) -> impl Iterator<Item = &Endpoint> {
        self.steps
            .iter()
            .flat_map(|step| [Phase::Action, Phase::Compensate].map(|phase| step.endpoint(phase)))
            .flatten()
    }

    pub(crate) fn takes_replies(&self) -> bool {
        self.endpoints().any(Endpoint::answers_later)
    }

    /// The topics of its commands.
    pub fn topics(&self) -> impl Iterator<Item = &str> {
        self.endpoints().filter_map(|endpoint| match &endpoint.target {
            Target::Message { topic, .. } => Some(topic.as_str()),
            _ => None,
        })
    }

    /// The steps that send a command with an effect, to a participant that may forget a refusal.
    pub fn unguarded_commands(&self) -> impl Iterator<Item = &str> {
        let is_command = |step: &&Step| step.endpoint(Phase::Action).is_some_and(Endpoint::is_command);
        let unguarded = self.steps.iter().filter(|step| !step.read_only && !step.refusal_is_final);
        unguarded.filter(is_command).map(|step| step.name.as_str())
    }

    pub fn waits_for(&self, signal: &str) -> bool {
        self.steps.iter().filter_map(Step::signal).any(|known| known.name == signal)
    }

    pub fn variables(&self) -> impl Iterator<Item = &str> {
        let secrets = self.steps.iter().filter_map(|step| step.secret.as_deref());
        self.endpoints().flat_map(Endpoint::variables).chain(secrets)
    }

    /// The variables that one call needs.
    pub fn variables_of(&self, step: usize, phase: Phase) -> impl Iterator<Item = &str> {
        let step = &self.steps[step];
        step.endpoint(phase).into_iter().flat_map(Endpoint::variables).chain(step.secret.as_deref())
    }

    /// The Rust functions that it calls.
    pub fn functions(&self) -> impl Iterator<Item = &str> {
        self.endpoints().filter_map(|endpoint| match &endpoint.target {
            Target::Function(name) => Some(name.as_str()),
            _ => None,
        })
    }
}

impl Step {
    pub(crate) fn follows(&self, other: usize) -> bool {
        self.ancestors >> other & 1 == 1
    }

    pub(crate) fn endpoint(&self, phase: Phase) -> Option<&Endpoint> {
        match (phase, &self.work) {
            (Phase::Action, Work::Call(action)) => Some(action),
            (Phase::Action, _) => None,
            (Phase::Compensate, _) => self.compensate.as_ref(),
        }
    }

    /// The name of the signal that it waits for.
    pub fn awaited_signal(&self) -> Option<&str> {
        self.signal().map(|signal| signal.name.as_str())
    }

    pub(crate) fn signal(&self) -> Option<&Signal> {
        if let Work::Signal(signal) = &self.work { Some(signal) } else { None }
    }
}

/// Reads a duration, which counts from `now`, or a time.
pub(crate) fn end_of_wait(text: &str, now: Timestamp) -> Result<Timestamp> {
    text.parse().or_else(|_| parse_duration(text).map(|wait| after(now, wait))).map_err(|_| {
        invalid!(
            "`{}` is not a duration such as \"24h\" or a time such as \"2026-01-31T00:00:00Z\"",
            one_line(text)
        )
    })
}
