//! What AMQP shows of a queue or an exchange. It tells a setting only by refusing a declaration that differs, and
//! never tells of a policy.

use std::collections::BTreeMap;

use estorno_core::{
    checkup::Finding,
    error::{Kind, Result},
};
use lapin::{
    Connection, ExchangeKind,
    options::{ExchangeDeclareOptions, QueueDeclareOptions},
    types::{AMQPValue, FieldTable, ShortString},
};

use super::{failure, short};
use crate::broker::link::weakness;

/// More than a queue has.
const MOST_ARGUMENTS: usize = 24;

/// From `inequivalent arg 'NAME' for queue …: received none but current is the value 'VALUE' of type 'TYPE'`.
fn difference(refusal: &str) -> Option<(&str, &str)> {
    let quoted_after = |start| refusal.split_once(start)?.1.split('\'').nth(1);
    quoted_after("inequivalent arg").zip(quoted_after("but current is"))
}

/// `None` if there is no such queue. It has `durable` only if that is false.
async fn settings(connection: &Connection, queue: &str) -> Result<Option<BTreeMap<String, String>>> {
    let name = short("a queue's name", queue).map_err(|failure| Kind::Invalid.error(failure.message))?;
    let declare = async |passive, known: &BTreeMap<String, String>| {
        let durable = !known.contains_key("durable");
        let auto_delete = known.contains_key("auto_delete");
        let mut arguments = FieldTable::default();
        for (name, value) in known.iter().filter(|(name, _)| name.starts_with("x-")) {
            let typed = value.parse().map(AMQPValue::LongLongInt).or(value.parse().map(AMQPValue::Boolean));
            arguments
                .insert(name.as_str().into(), typed.unwrap_or(AMQPValue::LongString(value.as_str().into())));
        }
        let options = QueueDeclareOptions { passive, durable, auto_delete, ..Default::default() };
        connection.create_channel().await?.queue_declare(name.clone(), options, arguments).await
    };
    let mut known = BTreeMap::new();
    if declare(true, &known).await.is_err() {
        return Ok(None);
    }
    for _ in 0..MOST_ARGUMENTS {
        let Err(refusal) = declare(false, &known).await.map_err(failure) else { break };
        let (name, value) =
            difference(&refusal.message).ok_or_else(|| Kind::Refused.error(&refusal.message))?;
        known.insert(name.to_owned(), value.to_owned());
    }
    Ok(Some(known))
}

pub(super) async fn examine(connection: &Connection, queues: &[String]) -> Result<Vec<Finding>> {
    let mut findings = Vec::new();
    for queue in queues {
        let Some(settings) = settings(connection, queue).await? else {
            findings.push(weakness(format!("there is no queue named `{queue}`"), "declare it, as durable"));
            continue;
        };
        let has = |name| settings.contains_key(name);
        let is = |name, start| settings.get(name).is_some_and(|value| value.starts_with(start));
        let keeps_dropped = has("x-dead-letter-exchange") || is("x-queue-type", "stream");
        let drops_oldest =
            (has("x-max-length") || has("x-max-length-bytes")) && !is("x-overflow", "reject-publish");
        let risks = [
            (has("durable"), "is not durable, so a restart loses its messages", "as durable"),
            (
                drops_oldest && !keeps_dropped,
                "drops its oldest messages when it is full (`drop-head`)",
                "with `x-overflow` set to reject-publish",
            ),
            (
                has("x-message-ttl") && !keeps_dropped,
                "drops the messages that outlast its `x-message-ttl`",
                "with no TTL, or with a dead-letter exchange",
            ),
            (
                has("auto_delete") || has("x-expires"),
                "is deleted, with its messages, when nothing uses it",
                "without `auto_delete` and `x-expires`",
            ),
        ];
        findings.extend(risks.into_iter().filter(|(holds, ..)| *holds).map(|(_, risk, how)| {
            weakness(
                format!("the queue `{queue}` {risk}"),
                format!("empty it, delete it, and declare it again {how}"),
            )
        }));
    }
    Ok(findings)
}

/// `None` if this user may not ask.
pub(super) async fn is_delayed(connection: &Connection, exchange: &ShortString) -> Option<bool> {
    let options = ExchangeDeclareOptions { durable: true, ..Default::default() };
    let channel = connection.create_channel().await.ok()?;
    match channel
        .exchange_declare(exchange.clone(), ExchangeKind::Direct, options, FieldTable::default())
        .await
    {
        Ok(()) => Some(false),
        Err(error) => difference(&failure(error).message).map(|found| found == ("type", "x-delayed-message")),
    }
}
