//! Whether `acks=all` means more than one copy.

use std::{collections::HashMap, time::Duration};

use estorno_core::{
    checkup::Finding,
    error::{Kind, Result},
};
use rdkafka::{
    ClientConfig,
    admin::{AdminClient, AdminOptions, ResourceSpecifier},
};

use super::client::{Apart, LastError, blocking, describe};
use crate::broker::link::weakness;

pub(super) async fn examine(
    config: &ClientConfig,
    timeout: Duration,
    topics: &[String],
) -> Result<Vec<Finding>> {
    let config = config.clone();
    let (admin, copies) = blocking(move || {
        let admin: AdminClient<_> = config.create_with_context(LastError::default()).map_err(describe)?;
        // Asking for a topic by its name could create it.
        let metadata = admin.inner().fetch_metadata(None, timeout / 2).map_err(describe)?;
        let copies = metadata.topics().iter().map(|topic| {
            (
                topic.name().to_owned(),
                topic.partitions().iter().map(|partition| partition.replicas().len()).min(),
            )
        });
        Ok((Apart::new(admin), HashMap::<_, _>::from_iter(copies)))
    })
    .await?;
    let mut findings = Vec::new();
    for topic in topics {
        let Some(copies) = copies.get(topic).copied().flatten() else {
            findings.push(weakness(format!("there is no topic `{topic}` yet"), "create it, with 3 replicas"));
            continue;
        };
        let settings = admin.describe_configs(&[ResourceSpecifier::Topic(topic)], &AdminOptions::new()).await;
        let settings = settings.map_err(describe)?.remove(0).map_err(|code| Kind::Unavailable.wrap(code))?;
        let setting = |name| {
            settings
                .get(name)
                .and_then(|entry| entry.value.as_deref())
                .ok_or_else(|| Kind::Unavailable.error(format!("`{name}` is hidden")))
        };
        if copies < 2 || setting("min.insync.replicas")? == "1" {
            findings.push(weakness(
                format!("the topic `{topic}` acknowledges an event that only one broker has"),
                "give it 3 replicas and `min.insync.replicas=2`",
            ));
        }
        if setting("unclean.leader.election.enable")? == "true" {
            findings.push(weakness(
                format!("a replica that lacks events may come to lead the topic `{topic}`"),
                "set `unclean.leader.election.enable=false`",
            ));
        }
    }
    Ok(findings)
}
