//! Reading a saga file.

use std::time::Duration;

use serde::Deserialize;
use sha2::{Digest, Sha256};
use toml::Spanned;

use super::{
    definition::{Definition, Signal, Step, Timeout, Work},
    endpoint::{self, UrlOrTable},
    wait::end_of_wait,
};
use crate::{
    environment::{Piece, Unresolved},
    expression::Expression,
    limits,
    retry::Retry,
    source::{Problem, RetryTable, Source, parse_duration, span},
    template::Template,
    text::{nearest, normalized, parse_name},
};

type Text = Spanned<String>;

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct File {
    deadline: Option<Text>,
    output: Option<Text>,
    secret: Option<Text>,
    #[serde(default)]
    step: Vec<StepTable>,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct StepTable {
    name: Text,
    after: Option<Vec<Text>>,
    when: Option<Text>,
    for_each: Option<Text>,
    action: Option<Spanned<UrlOrTable>>,
    compensate: Option<Spanned<UrlOrTable>>,
    signal: Option<Text>,
    sleep: Option<Text>,
    secret: Option<Text>,
    refused_on: Option<Spanned<Vec<u16>>>,
    refused_when: Option<Text>,
    refusal_is_final: Option<Spanned<bool>>,
    read_only: Option<Spanned<bool>>,
    pivot: Option<Spanned<bool>>,
    timeout: Option<Text>,
    on_timeout: Option<Text>,
    retry: Option<RetryTable>,
}

pub(super) fn read(source: Source) -> Result<Definition, Problem> {
    let file: File = source.parse()?;
    if !(1..=limits::STEPS).contains(&file.step.len()) {
        return Err(source.problem(format!("a saga has 1 to {} steps, each under [[step]]", limits::STEPS)));
    }
    let names: Vec<_> = file.step.iter().map(|step| normalized(step.name.get_ref())).collect();
    let names = Vec::from_iter(names.iter().map(String::as_str));
    let steps = file.step.iter().enumerate().map(|(index, step)| {
        source.read(&step.name, |name| match names[..index].contains(&names[index]) {
            true => Err("two steps have this name".to_owned()),
            false => parse_name("step", name),
        })?;
        step.read(source, step.after(source, index, &names)?, &file.secret)
    });
    let mut steps = steps.collect::<Result<Vec<_>, _>>()?;
    find_ancestors(&mut steps);
    refuse_cycles(&steps, source)?;
    Ok(Definition {
        hash: Sha256::digest(source.text).iter().take(16).map(|byte| format!("{byte:02x}")).collect(),
        text: source.text.to_owned(),
        deadline: source.duration(&file.deadline)?,
        output: source.read_optional(&file.output, |output| Expression::parse(output))?,
        steps,
    })
}

/// Warshall's transitive closure.
fn find_ancestors(steps: &mut [Step]) {
    const _: () = assert!(limits::STEPS <= u128::BITS as usize);
    for via in 0..steps.len() {
        let inherited = steps[via].ancestors;
        steps.iter_mut().filter(|step| step.follows(via)).for_each(|step| step.ancestors |= inherited);
    }
}

fn refuse_cycles(steps: &[Step], source: Source) -> Result<(), Problem> {
    let Some(first) = (0..steps.len()).find(|&index| steps[index].follows(index)) else { return Ok(()) };
    let members =
        (0..steps.len()).filter(|&index| steps[first].follows(index) && steps[index].follows(first));
    let members: Vec<_> = members.map(|index| steps[index].name.as_str()).collect();
    let message = format!(
        "`after` makes a cycle, of: {}. A step with no `after` comes after the one above it",
        members.join(", ")
    );
    Err(source.problem_at(steps[first].span.clone(), message))
}

impl StepTable {
    fn after(&self, source: Source, index: usize, names: &[&str]) -> Result<Vec<usize>, Problem> {
        let Some(after) = &self.after else { return Ok(index.checked_sub(1).into_iter().collect()) };
        let find = |name: &String| {
            names.iter().position(|known| *known == normalized(name)).ok_or_else(|| {
                let nearest = nearest(name, names.iter().copied()).unwrap_or_default();
                format!("`after` names no step; did you mean `{nearest}`?")
            })
        };
        after.iter().map(|name| source.read(name, find)).collect()
    }

    fn read(&self, source: Source, after: Vec<usize>, shared_secret: &Option<Text>) -> Result<Step, Problem> {
        let secret = if self.secret.is_some() { &self.secret } else { shared_secret };
        let secret = source.read_optional(secret, |text| read_secret(text))?;
        let refused_on = source.read_optional(&self.refused_on, |statuses| {
            if statuses.iter().all(|status| (300..600).contains(status)) {
                Ok(statuses.clone())
            } else {
                Err("`refused_on` takes statuses from 300 to 599; for a 2xx use `refused_when`".to_owned())
            }
        })?;
        let work = self.work(source)?;
        self.check_placement(source)?;
        let expression = |text| source.read_optional(text, |text: &String| Expression::parse(text));
        let is_set = |flag: &Option<Spanned<bool>>| flag.as_ref().is_some_and(|flag| *flag.get_ref());
        let no_retry = RetryTable::default();
        let retry = self.retry.as_ref().unwrap_or(&no_retry);
        Ok(Step {
            name: normalized(self.name.get_ref()),
            span: self.name.span(),
            ancestors: after.iter().fold(0, |bits, index| bits | 1 << index),
            after,
            when: expression(&self.when)?,
            for_each: expression(&self.for_each)?,
            work,
            compensate: self
                .compensate
                .as_ref()
                .map(|undo| endpoint::read_compensation(undo, self.action.as_ref(), source))
                .transpose()?,
            refused_on: refused_on.unwrap_or(vec![400, 402, 422]),
            refusal_is_final: is_set(&self.refusal_is_final),
            read_only: is_set(&self.read_only),
            pivot: is_set(&self.pivot),
            timeout: self.attempt_timeout(source)?,
            retry: retry.read(source, Retry::STEP)?,
            within: source.duration(&retry.within)?,
            secret,
        })
    }

    fn attempt_timeout(&self, source: Source) -> Result<Timeout, Problem> {
        const USUAL: Duration = Duration::from_secs(10);
        match &self.timeout {
            _ if self.action.is_none() => Ok(Timeout::Fixed(USUAL)),
            Some(text) if text.get_ref().contains("{{") => {
                source.read(text, |text| read_wait("timeout", text)).map(Timeout::Computed)
            }
            _ => Ok(Timeout::Fixed(source.duration(&self.timeout)?.unwrap_or(USUAL))),
        }
    }

    fn work(&self, source: Source) -> Result<Work, Problem> {
        match (&self.action, &self.signal, &self.sleep) {
            (Some(action), None, None) => Ok(Work::Call(endpoint::read(action, source)?.into())),
            (None, None, Some(sleep)) => source.read(sleep, |text| read_wait("sleep", text)).map(Work::Sleep),
            (None, Some(name), None) => {
                let skip_on_timeout = source.read_optional(&self.on_timeout, |text| match text.as_str() {
                    "undo" | "skip" => Ok(text == "skip"),
                    _ => Err("`on_timeout` is \"undo\" or \"skip\"".to_owned()),
                })?;
                Ok(Work::Signal(Box::new(Signal {
                    name: source.read(name, |name| parse_name("signal", name))?,
                    timeout: source.read_optional(&self.timeout, |text| match parse_duration(text) {
                        Ok(Duration::ZERO) => Err("this duration must be above zero".to_owned()),
                        _ => read_wait("timeout", text),
                    })?,
                    skip_on_timeout: skip_on_timeout.unwrap_or(false),
                    refused_when: source.read_optional(&self.refused_when, |text| Expression::parse(text))?,
                })))
            }
            _ => Err(source
                .problem_at(self.name.span(), "a step has exactly one of `action`, `signal` and `sleep`")),
        }
    }

    /// Refuses a key that would have no effect on this kind of step.
    fn check_placement(&self, source: Source) -> Result<(), Problem> {
        let for_calls = [
            span(&self.compensate),
            span(&self.for_each),
            span(&self.secret),
            span(&self.refused_on),
            span(&self.refusal_is_final),
            span(&self.read_only),
            span(&self.pivot),
        ];
        let is_call = self.action.is_some();
        source.check(for_calls.map(|key| (key, is_call, "this key is for a step with an `action`")))?;
        source.check([
            (
                Some(self.name.span()),
                is_call || self.retry.is_none(),
                "`retry` is for a step with an `action`",
            ),
            (span(&self.timeout), self.sleep.is_none(), "a sleep has no `timeout`"),
            (
                span(&self.refused_when),
                self.signal.is_some(),
                "`refused_when` goes in the table of the `action`",
            ),
            (
                span(&self.on_timeout),
                self.signal.is_some() && self.timeout.is_some(),
                "`on_timeout` is for a step with a `signal` and a `timeout`",
            ),
        ])
    }
}

fn read_secret(text: &str) -> Result<String, String> {
    match &Unresolved::parse(text)?.0[..] {
        [Piece::Variable { variable }] => Ok(variable.clone()),
        _ => Err(
            "a saga's file is stored in the database, so `secret` must be a variable such as \"${SECRET}\""
                .into(),
        ),
    }
}

fn read_wait(key: &str, text: &str) -> Result<Template, String> {
    let template = Template::parse(text)?;
    if template.variables().next().is_some() {
        return Err(format!("`{key}` takes no `${{NAME}}`"));
    }
    if template.expressions().next().is_none() {
        end_of_wait(text, jiff::Timestamp::UNIX_EPOCH)
            .map_err(|cause| format!("{cause}; an expression goes between `{{{{` and `}}}}`"))?;
    }
    Ok(template)
}
