//! A button that posts to the API.

use maud::{Markup, Render, html};
use percent_encoding::{NON_ALPHANUMERIC, utf8_percent_encode};
use serde_json::{Value, json};

pub struct Action {
    label: String,
    url: String,
    body: Value,
    done: &'static str,
    class: &'static str,
    /// A heading, and what follows it.
    question: Option<(String, Markup)>,
}

impl Action {
    /// `path` is the segments after `/v1`, and `done` what is said once it has worked.
    pub fn new(label: impl Into<String>, path: &[&str], done: &'static str) -> Self {
        let url = String::from_iter(
            path.iter().map(|segment| format!("/{}", utf8_percent_encode(segment, NON_ALPHANUMERIC))),
        );
        // A router matches its own words as they are written.
        let url = format!("v1{}", url.replace("%2D", "-"));
        Self { label: label.into(), url, body: json!({}), done, class: "", question: None }
    }

    pub fn query(self, query: &str) -> Self {
        Self { url: format!("{}?{query}", self.url), ..self }
    }

    pub fn body(self, body: Value) -> Self {
        Self { body, ..self }
    }

    pub fn primary(self) -> Self {
        Self { class: "primary", ..self }
    }

    /// Each field in `more` joins the body under its name.
    pub fn ask(self, question: impl Into<String>, more: Markup) -> Self {
        Self { question: Some((question.into(), more)), ..self }
    }

    /// For what cannot be taken back.
    pub fn warn(self, question: impl Into<String>, more: Markup) -> Self {
        Self { class: "danger", ..self.ask(question, more) }
    }
}

impl Render for Action {
    fn render(&self) -> Markup {
        html! {
            span.action data-key={ (self.url) (self.body) } {
                button class=(self.class) type="button" data-post=(self.url) data-body=(self.body) data-done=(self.done) {
                    (self.label) @if self.question.is_some() { "…" }
                }
                @if let Some((question, more)) = &self.question {
                    div hidden {
                        h2 { (question) }
                        (more)
                        p.error role="alert" {}
                        .buttons {
                            button type="button" data-cancel { "Cancel" }
                            button class={ "primary " (self.class) } { (self.label) }
                        }
                    }
                }
            }
        }
    }
}

pub fn note_field(is_required: bool) -> Markup {
    html! {
        label { (if is_required { "How do you know?" } else { "Why? (optional)" }) input name="note" maxlength="500" required[is_required] autocomplete="off"; }
    }
}
