//! The signals and replies that no saga could use.

use std::sync::Arc;

use axum::extract::State;
use estorno_store::{Stray, StraySignal};
use maud::{Markup, html};

use crate::{
    api::{paging::Listing, paging::NoFilter},
    console::{
        frame::{Shown, View},
        parts::{ago, block, empty, pager, prose, saga_link, table, trace_link},
    },
    operator::Operator,
};

pub async fn list(State(operator): State<Arc<Operator>>, listing: Listing<NoFilter>) -> Shown {
    let page = listing.find(operator.store()).await?;
    let body = html! {
        h1 { "Strays" }
        @if page.items.is_empty() {
            (empty("There are none", "A stray is a signal or a reply that no saga could use, such as one that came too late."))
        } @else {
            .notice.warn { p { "No saga could use these signals and replies. One may stand for a payment, which you then settle or refund by hand." } }
            (table(["What", "Received", "Why it had no effect", "Body"], html! { @for stray in &page.items { (row(stray)) } }))
        }
        (pager("strays", &page, listing.is_later()))
    };
    Ok(View::of("Sagas", body).titled("Strays"))
}

fn row(Stray { received_at, event_id, reply_to, signal, body, .. }: &Stray) -> Markup {
    let (what, why) = match signal {
        Some(StraySignal { name, saga, reason }) => (
            html! { "The signal " code { (name) } " for " a.id href=(saga_link(&saga.name, &saga.id)) { (saga.name) " " (saga.id) } },
            reason.as_str(),
        ),
        None => (
            html! { "A reply" @if let Some(call) = reply_to { " to " span.id { (call) } } },
            "it names no saga's call",
        ),
    };
    html! {
        tr {
            td { (what) @if let Some(id) = event_id { small.muted { "from the event " (trace_link(id, "event")) } } }
            td { (ago(*received_at)) }
            td { span.why { (prose(why)) } }
            td { (block(body)) }
        }
    }
}
