//! Reports, for people or as JSON.

use std::io::{ErrorKind, Write};

use comfy_table::{Table, presets};
use estorno_core::{retry::until, text::one_line};
use jiff::Timestamp;
use serde::Serialize;

use crate::{
    Options,
    failure::{Doing, Outcome},
};

pub fn print(text: &str) -> Outcome {
    match writeln!(std::io::stdout(), "{}", text.trim_end()) {
        Err(error) if error.kind() == ErrorKind::BrokenPipe => Ok(()),
        written => written.doing("write to stdout"),
    }
}

impl Options {
    pub fn report(&self, value: &impl Serialize, for_people: impl FnOnce() -> String) -> Outcome {
        print(&if self.json {
            serde_json::to_string_pretty(value).doing("write JSON")?
        } else {
            for_people()
        })
    }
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
    let seconds = std::time::Duration::from_secs(until(Timestamp::now(), time).as_secs());
    humantime::format_duration(seconds).to_string().split(' ').take(2).collect::<Vec<_>>().join(" ")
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
