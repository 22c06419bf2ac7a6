//! A table's newest rows, and what a mapping would make of them.

use std::collections::BTreeSet;

use jiff::{Timestamp, tz::TimeZone};

use super::{Cells, Column, ColumnType};
use crate::{config::Mapping, error::Result, event::Event, invalid, text::one_line};

pub struct Sample {
    pub columns: Vec<Column>,
    /// The newest first. Each value is as [`Cells`] has it.
    pub rows: Vec<Vec<Option<Vec<u8>>>>,
}

/// What one row would become.
pub struct Preview {
    /// Where Estorno would make its id, that is only a sketch.
    pub event: Event,
    /// The value that keeps it from being sent, if it has one.
    pub mark: Option<String>,
}

impl Sample {
    /// The column that best tells which rows are the newest.
    pub fn age_column<C: AsRef<Column>>(columns: &[C]) -> Option<&C> {
        let first = |test: fn(&Column) -> bool| columns.iter().find(|column| test(column.as_ref()));
        first(|column| column.is_counter)
            .or(first(|column| column.kind == ColumnType::Integer && column.is_key()))
            .or(first(|column| super::suggest::is_named_for("created_at", column)))
            .or(first(|column| column.kind == ColumnType::Time))
    }

    pub(super) fn values_of(&self, column: &Column) -> BTreeSet<String> {
        let place = self.columns.iter().position(|other| other.name == column.name);
        self.rows
            .iter()
            .filter_map(|row| Some(String::from_utf8_lossy(row[place?].as_ref()?).into_owned()))
            .collect()
    }

    /// It takes every time for UTC.
    pub fn preview(&self, mapping: &Mapping, now: Timestamp) -> Result<Vec<Preview>> {
        let columns = mapping.assign(&self.columns)?;
        let preview = |row: &Vec<Option<Vec<u8>>>| {
            let value = |column: &Column| {
                row[self.columns.iter().position(|other| other.name == column.name)?].clone()
            };
            let by_role =
                columns.iter().map(|(role, column)| (role.as_str(), (column, value(column)))).collect();
            let cells = Cells { mapping, zone: &TimeZone::UTC, by_role };
            let mut row = cells.event();
            let id = match cells.text("id") {
                Some(number) if columns["id"].kind == ColumnType::Integer => format!("…-{number}-…"),
                id => id.unwrap_or_else(|| "…".into()),
            };
            (row.id, row.time) = (Some(id.into()), row.time.or(Some(now)));
            let mark = match (cells.text("published"), mapping.status()) {
                (value, Some(status)) => {
                    Some(value.unwrap_or_else(|| "null".into())).filter(|value| *value != status.unsent)
                }
                (value, None) => value.filter(|value| !matches!(&**value, "0" | "false")),
            };
            Preview { event: row.into(), mark }
        };
        Ok(self.rows.iter().map(preview).collect())
    }

    /// Fails if the rows show that the mapping cannot work. Otherwise it gives what looks wrong.
    pub fn judge(&self, mapping: &Mapping, reads_wal: bool, now: Timestamp) -> Result<Vec<String>> {
        let previews = self.preview(mapping, now)?;
        let mut warnings = Vec::new();
        let rows = previews.len();
        let defects = Vec::from_iter(previews.iter().filter_map(|preview| preview.event.defect.as_ref()));
        if let Some(defect) = defects.first() {
            let finding =
                format!("{} of its {rows} newest rows would be parked: {}", defects.len(), defect.message);
            if defects.len() == rows && rows > 1 {
                return Err(invalid!("{finding}"));
            }
            warnings.push(finding);
        }
        let has_key_field = mapping.has_key_field();
        if has_key_field && rows > 0 && previews.iter().all(|preview| preview.event.key.is_none()) {
            warnings.push(
                "none of its newest rows has the key's field, so they would be sent in any order".into(),
            );
        }
        let columns = mapping.assign(&self.columns)?;
        let is_by_time = columns.get("order").is_some_and(|order| order.kind == ColumnType::Time);
        if (has_key_field || columns.contains_key("key")) && is_by_time && !reads_wal {
            warnings.push(
                "`columns.order` is a time, so two rows of one key can swap if their transactions overlap or their \
                 writers' clocks differ. A column that the database counts up keeps their order"
                    .into(),
            );
        }
        if let Some(status) = mapping.status() {
            let values = self.values_of(&columns["published"]);
            let is_alike =
                |value: &&String| value.trim().to_lowercase() == status.unsent.trim().to_lowercase();
            if let Some(value) = values.iter().find(is_alike).filter(|_| !values.contains(&status.unsent)) {
                return Err(invalid!(
                    "`unsent` is `{}`, and its rows spell that `{}`",
                    status.unsent,
                    one_line(value)
                ));
            }
            if !values.is_empty() && !values.contains(&status.unsent) && !values.contains(&status.sent) {
                let values = one_line(&Vec::from_iter(values).join(", "));
                warnings.push(format!(
                    "none of its newest rows is `{}` or `{}`; they have: {values}",
                    status.unsent, status.sent
                ));
            }
        }
        Ok(warnings)
    }
}
