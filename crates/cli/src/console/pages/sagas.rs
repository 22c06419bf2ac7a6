//! The list of sagas.

use std::sync::Arc;

use axum::extract::State;
use estorno_core::{retry::until, saga::SagaState};
use estorno_engine::orchestrator::Repair;
use estorno_store::SagaFilter;
use maud::html;
use serde_json::json;

use crate::{
    api::{paging::Listing, sagas::SagaQuery},
    console::{
        action::Action,
        frame::{Shown, View},
        parts::{ago, amount, badge, empty, field, link, number, pager, prose, saga_link, table, tabs},
    },
    operator::Operator,
    output::duration,
};

/// `stuck` is how many there are, of this name.
pub fn retry_stuck(name: Option<&str>, stuck: u64) -> Action {
    let filter = link("", [("stuck", "true"), ("name", name.unwrap_or_default())]);
    let taken = stuck.min(Repair::USUAL_SAGAS as u64);
    let action = Action::new(format!("Retry {}", number(taken)), &["saga-repairs", "retry"], "Retrying");
    action.query(&filter[1..]).in_bulk("saga").primary().ask(
        format!("Retry {}?", amount(taken, "stuck saga")),
        html! {
            @if let Some(name) = name { p { "Only those named " code { (name) } "." } }
            p { "Each makes its failed calls again now, and any call that awaits a reply. " (RETRY_RISK) }
            p { "Those whose " code { "retry.within" } " has passed are left alone if their call may have taken effect." }
            @if stuck > taken { p { "These are the newest, and more are stuck." } }
        },
    )
}

pub const RETRY_RISK: &str =
    "A participant that has forgotten a call's idempotency key may run it a second time.";

pub async fn list(State(operator): State<Arc<Operator>>, listing: Listing<SagaQuery>) -> Shown {
    let page = listing.find(operator.store()).await?;
    let names = operator.store().saga_names().await?;
    let SagaQuery { name, id, state, stuck } = &listing.filter;
    let chosen = (state.map_or("", SagaState::as_str), if *stuck == Some(true) { "true" } else { "" });
    let in_state = |(state, stuck)| {
        link(
            "sagas",
            [
                ("name", name.as_deref().unwrap_or_default()),
                ("id", id.as_deref().unwrap_or_default()),
                ("state", state),
                ("stuck", stuck),
            ],
        )
    };
    let states = [
        ("All", ("", "")),
        ("Stuck", ("", "true")),
        ("Running", ("running", "")),
        ("Compensating", ("compensating", "")),
        ("Completed", ("completed", "")),
        ("Compensated", ("compensated", "")),
        ("Abandoned", ("abandoned", "")),
    ];
    let stuck = match chosen == ("", "true") && id.is_none() {
        true => {
            let filter = SagaFilter { name: name.clone(), stuck: true, ..SagaFilter::default() };
            operator.store().sagas(&filter, Repair::USUAL_SAGAS + 1).await?.len() as u64
        }
        false => 0,
    };
    Ok(View::of(
        "Sagas",
        html! {
            .spread {
                h1 { "Sagas" }
                .buttons {
                    @if stuck > 0 { (retry_stuck(name.as_deref(), stuck)) }
                    a.button href="strays" { "Strays" }
                }
            }
            (tabs(states.map(|(label, state)| (label, in_state(state), state == chosen))))
            form.filters action="sagas" {
                input type="hidden" name="state" value=(chosen.0);
                input type="hidden" name="stuck" value=(chosen.1);
                label { "Name" select name="name" { option value="" { "any" } @for known in &names { option selected[name.as_ref() == Some(known)] { (known) } } } }
                (field("Id or correlation id", "id", id, "the whole id"))
                button { "Search" }
            }
            @if names.is_empty() {
                (empty("No sagas yet", "Start one with `estorno sagas start NAME`, or with `PUT /v1/sagas/NAME/ID`."))
            } @else if page.items.is_empty() {
                (empty("No saga matches", "Those that have ended are kept for 30 days, unless `retention.sagas` says otherwise."))
            } @else {
                (table(["Id", "Name", "State", "Started", "Took"], html! {
                    @for saga in &page.items {
                        tr data-key=(json!([saga.name, saga.id])) {
                            td { a.id href=(saga_link(&saga.name, &saga.id)) { (saga.id) } }
                            td { (saga.name) }
                            td { (badge(&saga.state)) @if let Some(reason) = &saga.stuck_reason { " " (badge("stuck")) span.why { (prose(reason)) } } }
                            td { (ago(saga.started_at)) }
                            td { @if let Some(end) = saga.ended_at { (duration(until(end, saga.started_at))) } }
                        }
                    }
                }))
            }
            (pager(&in_state(chosen), &page, listing.is_later()))
        },
    ))
}
