//! How a route reshapes what it sends, for consumers that cannot change.

use std::{borrow::Cow, cell::LazyCell};

use crate::{
    environment::Environment, error::Result, event::Event, expression::Expression, invalid, limits,
    template::Template,
};

#[derive(Clone)]
pub struct Shape {
    pub(super) topic: Option<Template>,
    pub(super) body: Option<Expression>,
    pub(super) headers: Vec<(String, Template)>,
    pub(super) exchange: Option<Template>,
    pub(super) routing_key: Option<Template>,
}

pub struct Shaped<'a> {
    pub event: Cow<'a, Event>,
    /// In the order of [`Shape::header_names`].
    pub header_values: Vec<String>,
    pub exchange: Option<String>,
    pub routing_key: Option<String>,
}

impl Shaped<'_> {
    pub fn into_owned(self) -> Shaped<'static> {
        let Self { event, header_values, exchange, routing_key } = self;
        Shaped { event: Cow::Owned(event.into_owned()), header_values, exchange, routing_key }
    }
}

impl Shape {
    pub fn header_names(&self) -> impl Iterator<Item = &str> {
        self.headers.iter().map(|(name, _)| name.as_str())
    }

    /// The topic, subject, stream or queue that a topic's events go to. `None` if an exchange says, or each event.
    pub fn place(&self, topic: &str, environment: &Environment) -> Option<String> {
        let chosen = self.routing_key.as_ref().or(self.topic.as_ref());
        let mut expressions = chosen.into_iter().flat_map(Template::expressions);
        if expressions.any(|expression| expression.source().replace("event.topic", "").contains("event")) {
            return None;
        }
        let scope = Event { topic: topic.to_owned(), ..Event::default() }.scope();
        let render = |template: &Template| template.render_line(|| &scope).ok()?.resolve(environment).ok();
        chosen.map_or(Some(topic.to_owned()), render).filter(|_| self.exchange.is_none())
    }

    /// Every expression sees the event as it was written.
    pub fn apply<'a>(&'a self, event: &'a Event, environment: &Environment) -> Result<Shaped<'a>> {
        let scope = LazyCell::new(|| event.scope());
        let render = |template: &Template| {
            template.render_line(|| &scope).map_err(|failed| event.explain(failed))?.resolve(environment)
        };
        let optional = |template: &Option<Template>| template.as_ref().map(render).transpose();
        let mut shaped = Cow::Borrowed(event);
        if let Some(topic) = optional(&self.topic)? {
            if !(1..=limits::ATTRIBUTE_BYTES).contains(&topic.len()) {
                return Err(invalid!(
                    "the route's `topic` must come to 1 to {} bytes",
                    limits::ATTRIBUTE_BYTES
                ));
            }
            shaped.to_mut().kind = Some(event.kind_or_topic().to_owned());
            shaped.to_mut().topic = topic;
        }
        if let Some(body) = &self.body {
            let json = body.json(&scope).map_err(|failed| event.explain(failed))?.to_string();
            if json.len() > limits::PAYLOAD_BYTES {
                return Err(invalid!(
                    "the route's `body` is over the limit of {} bytes",
                    limits::PAYLOAD_BYTES
                ));
            }
            shaped.to_mut().payload = Some(json.into());
            shaped.to_mut().content_type = "application/json".into();
        }
        let headers = self.headers.iter().map(|(_, template)| render(template));
        Ok(Shaped {
            event: shaped,
            header_values: headers.collect::<Result<_>>()?,
            exchange: optional(&self.exchange)?,
            routing_key: optional(&self.routing_key)?,
        })
    }
}
