//! The demo, and the projects in `examples/`.

use crate::{
    docs::{Reader, repository},
    support::*,
};

#[tokio::test(flavor = "multi_thread")]
async fn the_demo_balances_under_every_kind_of_fault() {
    let project = Project::empty(Database::new(Kind::Sqlite).await);
    let report: serde_json::Value = serde_json::from_str(&project.estorno("demo --json").await.ok()).unwrap();
    assert_eq!(report["balanced"], true);
    assert!(report["faults"].as_object().unwrap().values().all(|count| count.as_u64() > Some(0)), "{report}");
}

#[tokio::test(flavor = "multi_thread")]
async fn the_naive_demo_does_not_balance() {
    let project = Project::empty(Database::new(Kind::Sqlite).await);
    project.estorno("demo --naive").await.fails(1, "The ledger does not balance");
}

#[tokio::test(flavor = "multi_thread")]
async fn a_transfer_moves_money_or_is_reversed() {
    let mut reader = Reader::new(Project::empty(Database::new(Kind::Sqlite).await));
    for file in ["bank.py", "estorno.toml", "bank-b.toml", "sagas/transfer.toml"] {
        reader.copy(&repository().join("examples/transfer"), file);
    }
    reader.follow("examples/transfer/README.md").await;
}

#[tokio::test(flavor = "multi_thread")]
async fn a_choreography_is_watched_traced_rehearsed_and_audited() {
    let mut reader = Reader::new(Project::empty(Database::new(Kind::Sqlite).await));
    for file in
        ["services.py", "place", "order.json", "estorno.toml", "billing/estorno.toml", "flows/order.toml"]
    {
        reader.copy(&repository().join("examples/choreography"), file);
    }
    reader.follow("examples/choreography/README.md").await;
}
