//! `init` as a deployment's hook, which is run again and again with the same arguments.

use tidemark_tests::{Pipeline, assert_mentions};

use crate::support::*;

const STANDING: [&str; 4] = ["init", "--once", "--rebuild", "items"];

async fn generation(pipeline: &Pipeline) -> String {
    pipeline.sql("SELECT binding -> 'schema' ->> 'generation' FROM {schema}.streams").await
}

#[tokio::test]
async fn a_standing_rebuild_is_made_once_and_again_only_after_it_was_withdrawn() {
    let (pipeline, _run) = serving(5, "").await;
    pipeline.ok(&STANDING).await;
    assert_eq!(generation(&pipeline).await, "2");

    // Neither the producer's own changes to the stream, nor a rollback's plain `init`, make it forget.
    pipeline.sql("ALTER TABLE items ADD n int; UPDATE items SET v = 'later'").await;
    pipeline.assert_items_arrive().await;
    pipeline.ok(&["init"]).await;
    assert_mentions(&pipeline.tidemark(&STANDING).await.text(), &["already rebuilt", "ready"]);
    assert_eq!(generation(&pipeline).await, "2");

    pipeline.ok(&["init", "--rebuild", "items"]).await;
    pipeline.ok(&STANDING).await;
    assert_eq!(generation(&pipeline).await, "3", "an operator's own command always rebuilds");

    pipeline.wait().await;
    pipeline.ok(&["init", "--once"]).await;
    pipeline.ok(&STANDING).await;
    assert_eq!(generation(&pipeline).await, "4");
    pipeline.assert_items_arrive().await;
}
