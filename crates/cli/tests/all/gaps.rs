//! Brokers that lose messages, and producers that share a stream.

use std::collections::BTreeSet;

use crate::{
    consuming::{message, number, reading, route, wait_for_backlog},
    support::*,
};

on_each!([kafka: BrokerKind::Kafka, nats: BrokerKind::Nats, redis: BrokerKind::Redis] what_a_broker_removes_unread_is_a_gap);

async fn accept_gap(project: &Project, cause: &str) {
    eventually("a gap is reported", async || project.json("routes list").await[0]["state"] == "gap").await;
    project.estorno("status").await.fails(1, cause);
    project.estorno("routes accept-gap main").await.ok();
}

async fn assert_no_gap(project: &Project) {
    wait_for_backlog(project, 0).await;
    project.estorno("routes accept-gap main").await.fails(1, "has no gap");
}

async fn what_a_broker_removes_unread_is_a_gap(kind: BrokerKind) {
    let (broker, endpoint) = (Broker::any(kind).await, Endpoint::accepting());
    let (project, _) = reading(&broker, &endpoint.url, "").await;
    let (twin, _) = reading(&broker, &endpoint.url, "").await;
    let arrives = async |n: usize| {
        broker.write([message("a", n)]).await;
        endpoint.wait(|calls| calls.iter().any(|call| number(call) == n)).await;
    };
    // Two services of one name each get every message.
    for each in [&project, &twin] {
        each.configure(&format!("service = 'shop'\n{}", route(&broker, &endpoint.url, "")));
    }
    broker.write([message("a", 1)]).await;
    for (count, each) in [(1, &twin), (2, &project)] {
        let node = each.start().await;
        endpoint.wait_for_calls(count).await;
        node.stop().await;
    }

    broker.change("trim").await;
    let node = project.start().await;
    arrives(2).await;
    assert_no_gap(&project).await;
    node.stop().await;

    broker.write([message("a", 3)]).await;
    broker.change("trim").await;
    let node = project.start().await;
    arrives(4).await;
    assert_has(
        String::from_utf8_lossy(&node.get("/metrics").await.body),
        "estorno_route_gap{route=\"main\"} 1",
    );
    accept_gap(&project, "before they were read").await;
    node.stop().await;
    let node = project.start().await;
    arrives(5).await;
    assert_no_gap(&project).await;
    node.stop().await;

    broker.change("delete").await;
    broker.create(&broker.topic).await;
    let _node = project.start().await;
    arrives(6).await;
    accept_gap(&project, "made again").await;
}

#[tokio::test(flavor = "multi_thread")]
async fn retention_that_overtakes_a_running_route_is_a_gap() {
    for kind in [BrokerKind::Nats, BrokerKind::Redis] {
        let (broker, mut endpoint) = (Broker::any(kind).await, Endpoint::down());
        let (project, _) = reading(&broker, &endpoint.url, "retry.max_backoff = '200ms'").await;
        broker.write((0..5000).map(|number| message("a", number))).await;
        let _node = project.start().await;
        project.wait_until_down("connect").await;
        broker.change("trim").await;
        endpoint.listen();
        accept_gap(&project, "may have missed messages").await;
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn rabbitmq_reads_a_stream_whole_and_reports_what_can_lose_messages() {
    let (mut broker, endpoint) = (Broker::started(BrokerKind::Amqp).await, Endpoint::accepting());
    let (project, _) = reading(&broker, &endpoint.url, "").await;
    let node = project.start().await;
    broker.write([message("a", 0)]).await;
    endpoint.wait_for_calls(1).await;
    broker.change("delete").await;
    broker.create("orders").await;
    accept_gap(&project, "was deleted").await;
    node.stop().await;

    broker.topic = "orders-stream".into();
    broker.create(&broker.topic).await;
    project.configure(&route(&broker, &endpoint.url, "concurrency = 1"));
    for round in [1, 3] {
        broker.write([message("a", round), message("a", round + 1)]).await;
        let node = project.start().await;
        endpoint.wait_for_calls(round + 2).await;
        node.stop().await;
    }
    assert_eq!(Vec::from_iter(endpoint.calls().iter().map(number)), [0, 1, 2, 3, 4]);
    assert_no_gap(&project).await;
    broker.change("delete").await;
    broker.create(&broker.topic).await;
    broker.write((5..12).map(|number| message("a", number))).await;
    let node = project.start().await;
    endpoint.wait_for_calls(12).await;
    accept_gap(&project, "made again").await;
    node.stop().await;

    broker.create("orders-capped").await;
    let (mut sender, app) = Project::routing_to(
        Database::new(Kind::Sqlite).await,
        "${BROKER}",
        "topics = ['orders', 'orders-capped']\ntimeout = '1s'",
    )
    .await;
    sender.environment = broker.environment(PASSWORD);
    assert_has(sender.estorno("doctor").await.stdout, "`orders-capped` drops its oldest messages");
    let _node = sender.start().await;
    broker.control("set_vm_memory_high_watermark 0").await;
    app.emit_many("e", 5, 5).await;
    sender.wait_until_down("alarm").await;
    broker.control("set_vm_memory_high_watermark 0.9").await;
    sender.wait_until_drained().await;
}

#[tokio::test(flavor = "multi_thread")]
async fn rabbitmq_gets_a_message_back_only_once_in_an_outage() {
    let (mut broker, mut endpoint) = (Broker::started(BrokerKind::Amqp).await, Endpoint::down());
    broker.topic = "orders-later".into();
    broker.create(&broker.topic).await;
    let (project, _) = reading(&broker, &endpoint.url, "retry.max_backoff = '200ms'").await;
    broker.write([message("a", 1)]).await;
    let _node = project.start().await;
    project.wait_until_down("connect").await;
    // As its `consumer_timeout` would.
    for _ in 0..3 {
        broker.control("close_all_connections timeout").await;
    }
    assert_eq!(broker.control("list_connections --silent").await.trim(), "");
    endpoint.listen();
    let again = endpoint.wait_for_calls(2).await.remove(1);
    assert_eq!(again.header("x-delivery-count"), "1");
}

#[tokio::test(flavor = "multi_thread")]
async fn two_producers_with_one_id_are_two_events_and_forget_keeps_an_only_copy() {
    let (broker, endpoint) = (Broker::any(BrokerKind::Nats).await, Endpoint::new(|_| Reply::Status(422)));
    // A list of servers, of which the first is down.
    let down = reserve_port();
    let list = broker.url().replacen("@", &format!("@{},", down.local_addr().unwrap()), 1);
    for service in ["one", "two"] {
        let route = format!(
            "service = '{service}'\n[[route]]\nname = 'main'\nto = '{list}'\ntopic = '{}'\nheaders.ce-subject = 'a'",
            broker.topic
        );
        let (producer, app) = Project::new(Database::new(Kind::Sqlite).await, &route).await;
        app.emit("1", service).await;
        let _node = producer.start().await;
        producer.wait_until_drained().await;
    }
    let (project, _) = reading(&broker, &endpoint.url, "retry.attempts = 1").await;
    let node = project.start().await;
    project.wait_for_state("parked", 2).await;
    assert_eq!(BTreeSet::from_iter(endpoint.ids()).len(), 2);
    assert!(endpoint.ids().contains(&"1".to_owned()));
    node.stop().await;

    project.configure("");
    project.estorno("routes forget main").await.fails(1, "only copy of 2 undelivered messages");
    assert_has(project.estorno("routes forget main --yes").await.ok(), "deleted 2 undelivered messages");
}

#[tokio::test(flavor = "multi_thread")]
async fn kafka_messages_keep_their_cloud_event_and_leave_nothing_pending() {
    let (broker, endpoint) = (Broker::started(BrokerKind::Kafka).await, Endpoint::accepting());
    let (project, _) = reading(&broker, &endpoint.url, "").await;
    let _node = project.start().await;
    broker.change("send_structured").await;
    let calls = endpoint.wait_for_calls(2).await;
    assert!(
        calls.iter().all(|call| [call.id(), call.header("ce-source"), call.header("ce-subject")]
            == ["e1", "shop", "a%20b"])
    );
    broker.change("wait_until_read").await;
    wait_for_backlog(&project, 0).await;
    broker.change("trim").await;
    broker.write([message("a", 1)]).await;
    endpoint.wait_for_calls(3).await;
    assert_no_gap(&project).await;
}

#[tokio::test(flavor = "multi_thread")]
async fn a_message_that_is_purged_while_only_the_node_has_it_is_a_gap_after_a_restart() {
    let (broker, endpoint) = (Broker::any(BrokerKind::Nats).await, Endpoint::down());
    let (project, _) = reading(&broker, &endpoint.url, "").await;
    broker.write([message("a", 1)]).await;
    let node = project.start().await;
    project.wait_until_down("connect").await;
    wait_for_backlog(&project, 1).await;
    broker.change("trim").await;
    wait_for_backlog(&project, 0).await;
    node.stop().await;
    let _node = project.start().await;
    accept_gap(&project, "removed its messages 1 to 1").await;
}
