//! The nodes, the replication slot and the sources.

use std::sync::Arc;

use axum::extract::State;
use estorno_core::text::size;
use estorno_store::{SHARDS, SourceStatus};
use maud::{Markup, html};

use crate::{
    console::{
        action::Action,
        frame::{Shown, View},
        parts::{ago, badge, empty, facts, number, prose, table},
    },
    operator::{
        Operator,
        capture::{CaptureReport, state_of},
        status::nodes,
    },
};

pub async fn list(State(operator): State<Arc<Operator>>) -> Shown {
    let nodes = nodes(&operator.store().live_roster().await?);
    let capture = operator.capture().await?;
    Ok(View::of(
        "Nodes",
        html! {
            h1 { "Nodes" }
            @if nodes.is_empty() { (empty("No node has joined", "This one is starting, or has lost its lease.")) } @else {
                (table(["Node", "Started", "Saga shards", "Other work"], html! {
                    @for node in &nodes {
                        tr data-key=(node.name) {
                            td { (node.name) }
                            td { (ago(node.started_at)) }
                            td { (node.shards) @if node.shards <= SHARDS as usize { " of " (SHARDS) } }
                            td { @for lease in &node.work { code { (lease) } " " } }
                        }
                    }
                }))
            }
            @if let Some(capture) = &capture { (slot(capture)) (sources(&capture.sources)) }
        },
    ))
}

fn slot(capture: &CaptureReport) -> Markup {
    let status = &capture.status;
    let limit = capture.max_retained_wal;
    let slot = status.slot.as_ref();
    html! {
        h2 { "Replication slot" }
        @for problem in capture.problems() { .notice.bad { p { (prose(&problem)) } } }
        @if let Some(warning) = status.warning() { .notice.warn { p { (prose(&warning.to_string())) } } }
        @if !capture.has_to_do_with_wal() { (empty("There is none", "Routes poll the outbox. `capture = \"wal\"` reads the WAL instead.")) } @else {
            (facts([
                ("Reading", Some(html! { "the " (capture.reading.replace("wal", "WAL")) })),
                ("Slot", Some(html! { (slot.map_or("none", |slot| &slot.name)) })),
                ("Retained WAL", slot.map(|slot| html! {
                    (size(slot.retained_wal)) " of " (size(limit))
                    meter value=(slot.retained_wal) max=(limit) low=(limit / 2) high=(limit / 10 * 9) optimum="0" aria-label="Retained WAL" {}
                })),
                ("wal_status", slot.and_then(|slot| slot.wal_status.as_ref()).map(|word| html! { (word) })),
                ("Last loss", status.loss.as_ref().zip(status.lost_at).map(|(cause, time)| html! { (ago(time)) ": " (prose(cause)) })),
            ]))
        }
    }
}

fn sources(sources: &[SourceStatus]) -> Markup {
    html! {
        @if !sources.is_empty() {
            h2 { "Sources" }
            (table(["Table", "State", "Unsent", ""], html! {
                @for source in sources {
                    @let change = |label, verb, done| Action::new(label, &["sources", &source.table, verb], done);
                    tr data-key=(source.table) {
                        td { (source.table) }
                        td { (badge(state_of(source))) }
                        td { (number(source.unsent)) }
                        td { .buttons {
                            @if source.gap.is_some() {
                                (change("Accept the gap", "accept-gap", "Resumed.").warn(format!("Go on with {}?", source.table), html! {
                                    p { "The deleted rows that only the lost slot had will never be delivered." }
                                }))
                            }
                            @if !source.configured {
                                (change("Forget", "forget", "Forgotten.").warn(format!("Forget the source {}?", source.table), html! { p { "Its progress is dropped." } }))
                            }
                        } }
                    }
                }
            }))
        }
    }
}
