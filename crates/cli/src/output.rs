//! Reports, for people or as JSON.

use std::{
    cell::Cell,
    io::{ErrorKind, Write},
    time::{Duration, Instant},
};

use comfy_table::{Table, presets};
use estorno_core::{retry::until, text::one_line};
use indicatif::{ProgressBar, ProgressFinish, ProgressStyle};
use jiff::Timestamp;
use serde::Serialize;

use crate::{
    failure::{Doing, Outcome},
    options::Options,
};

pub fn print(text: &str) -> Outcome {
    match writeln!(std::io::stdout(), "{}", text.trim_end()) {
        Err(error) if error.kind() == ErrorKind::BrokenPipe => Ok(()),
        written => written.doing("write to stdout"),
    }
}

impl Options {
    /// How a command that is suggested starts.
    pub fn program(&self) -> String {
        match self.has_usual_config() {
            true => "estorno".to_owned(),
            false => format!("estorno -c {}", quote(&self.config.to_string_lossy())),
        }
    }

    pub fn has_usual_config(&self) -> bool {
        self.config.as_os_str() == "estorno.toml"
    }

    /// Gives each command that `text` suggests, in backticks, the `-c` that this one had.
    pub fn with_config(&self, text: &str) -> String {
        with_program(text, &self.program())
    }

    /// For a report that is all Estorno's own advice. Its JSON suggests commands too.
    pub fn report_advice(&self, value: &impl Serialize, for_people: impl FnOnce() -> String) -> Outcome {
        if !self.json {
            return print(&self.with_config(&for_people()));
        }
        let program = serde_json::json!(self.program()).to_string();
        print(&with_program(
            &serde_json::to_string_pretty(value).doing("write JSON")?,
            &program[1..program.len() - 1],
        ))
    }

    pub fn report(&self, value: &impl Serialize, for_people: impl FnOnce() -> String) -> Outcome {
        print(&if self.json {
            serde_json::to_string_pretty(value).doing("write JSON")?
        } else {
            for_people()
        })
    }
}

fn with_program(text: &str, program: &str) -> String {
    let mut parts = text.split("`estorno ");
    let first = parts.next().unwrap_or_default().to_owned();
    parts.fold(first, |all, command| {
        all + "`" + if command.starts_with("-c ") { "estorno" } else { program } + " " + command
    })
}

/// Cells are users' text, so they are kept from steering the terminal.
pub fn table<const N: usize>(header: [&str; N], rows: impl IntoIterator<Item = [String; N]>) -> String {
    let mut table = Table::new();
    table.load_style(presets::NOTHING);
    if header.iter().any(|title| !title.is_empty()) {
        table.set_header(header);
    }
    table.add_rows(rows.into_iter().map(|row| row.map(|cell| one_line(&cell))));
    table.column_iter_mut().for_each(|column| _ = column.set_padding((0, 2)));
    table.trim_fmt()
}

/// Names and values, leaving out those with no value.
pub fn fields<'a>(fields: impl IntoIterator<Item = (&'a str, Option<String>)>) -> String {
    table(["", ""], fields.into_iter().filter_map(|(name, value)| Some([name.to_owned(), value?])))
}

/// The time since then, in its two largest units.
pub fn age(time: Option<Timestamp>) -> String {
    let Some(time) = time else { return String::new() };
    let seconds = Duration::from_secs(until(Timestamp::now(), time).as_secs());
    duration(seconds)
}

/// In its two largest units, down to milliseconds.
pub fn duration(duration: Duration) -> String {
    let text = humantime::format_duration(Duration::from_millis(duration.as_millis() as u64)).to_string();
    text.split(' ').take(2).collect::<Vec<_>>().join(" ")
}

/// As one word of a shell's command.
pub fn quote(text: &str) -> String {
    shlex::try_quote(&text.replace(char::is_control, "?")).unwrap_or_default().into_owned()
}

/// A bar on a terminal, and elsewhere a line now and then.
pub struct Progress {
    bar: ProgressBar,
    done: &'static str,
    last_line: Cell<Instant>,
}

impl Progress {
    const LINE_GAP: Duration = Duration::from_secs(10);

    pub fn new(done: &'static str) -> Self {
        let style = ProgressStyle::with_template("{bar:40} {percent}% {msg}, {eta} left")
            .expect("the template is valid");
        let bar = ProgressBar::no_length()
            .with_style(style)
            .with_message(done)
            .with_finish(ProgressFinish::AndClear);
        Self { bar, done, last_line: Instant::now().into() }
    }

    pub fn show(&self, position: u64, total: u64) {
        self.bar.set_length(total);
        self.bar.set_position(position);
        if self.bar.is_hidden() && self.last_line.get().elapsed() >= Self::LINE_GAP {
            self.last_line.set(Instant::now());
            eprintln!("{}% {}", position * 100 / total, self.done);
        }
    }
}

/// The name that JSON gives a state.
pub fn word(state: impl Serialize) -> String {
    serde_json::json!(state).as_str().unwrap_or_default().to_owned()
}

pub fn count(count: impl TryInto<u64>, noun: &str) -> String {
    match count.try_into().unwrap_or(u64::MAX) {
        1 => format!("1 {noun}"),
        count => format!("{count} {noun}s"),
    }
}
