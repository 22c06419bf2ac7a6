//! An application's own outbox tables, by polling.
//!
//! Each row is marked or deleted once it is sent, so no cursor is needed, and a late commit is found like any other row.
//! From its copy until then, a row has a **link** in the table `imports`, which keeps a scan from taking it again.

mod cleanup;
mod column;
mod mapping;
mod operations;
mod source;
mod table;
