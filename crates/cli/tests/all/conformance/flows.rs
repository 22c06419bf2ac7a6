//! A flow's cursor.

use estorno_core::flow::Flow;

use super::*;

on_every_server!(a_flow_reads_each_start_until_it_commits_and_is_no_route);

async fn a_flow_reads_each_start_until_it_commits_and_is_no_route(database: Database) {
    let store = database.store().await;
    let text = "start = 'orders'\ndeadline = '1h'\ndone = ['Paid']\nnext.orders = ['Paid']";
    let flow = Flow::parse("order", Source { path: "test", text }, &[]).unwrap();
    store.register_flow(&flow).await.unwrap();
    let token = lease(&store, "first").await;
    let app = database.session().await;
    app.emit("start", "k").await;
    app.run("INSERT INTO estorno.outbox (id, topic) VALUES ('other', 'Paid')").await;

    let mut replaced = store.open_flow(&flow, token).await.unwrap();
    assert_eq!(replaced.read(AMPLE).await.unwrap().events.len(), 1);
    let mut reader = store.open_flow(&flow, token).await.unwrap();
    let page = reader.read(AMPLE).await.unwrap();
    assert_eq!(Vec::from_iter(page.events.iter().map(|(event, _)| &event.id)), ["start"]);
    assert!(is_stale(replaced.commit(page.passed.clone(), None).await));
    reader.commit(page.passed, None).await.unwrap();
    assert!(store.open_flow(&flow, token).await.unwrap().read(AMPLE).await.unwrap().events.is_empty());
    assert!(store.route_names().await.unwrap().is_empty());
}
