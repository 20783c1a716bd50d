//! A rolling update trusts a standby's readiness, and ends the leader on the strength of it.

use tidemark_tests::{Pipeline, eventually};

use crate::cluster::private_address;

#[tokio::test]
async fn a_standby_that_could_not_lead_is_not_ready() {
    let mut pipeline = Pipeline::with_items().await;
    pipeline
        .sql("UPDATE {schema}.pipeline SET leader = 'another', lease_until = now() + interval '1 day'")
        .await;
    pipeline.start(&["produce"]).ready().await;

    let silent = std::net::TcpListener::bind((private_address(), 0)).unwrap();
    pipeline.servers.kafka = silent.local_addr().unwrap().to_string();
    let standby = pipeline.start(&["produce"]);
    eventually("the standby names Kafka", async || {
        let (status, reason) = standby.get("/readyz").await;
        assert_eq!(status, 503);
        reason.contains("Kafka")
    })
    .await;
}
