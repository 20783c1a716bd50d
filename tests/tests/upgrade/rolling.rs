//! An upgrade that is cut short, or that meets the release's stages still running, loses and reloads nothing.

use serde_json::{Value as Json, json};
use tidemark_tests::{HTTP, Stage, assert_mentions, eventually};

use crate::shop::Binary::Todays;
use crate::shop::{STREAMS, Shop};

const TOKEN: &str = "a-token-for-tests";
const UNTOUCHED: &str = "SELECT id, _seq FROM {db}.orders__rows FINAL WHERE id > 20 ORDER BY id";

/// The orders that a search server finds, or `None` while it refuses.
async fn find(server: &Stage, text: &str, at: i64) -> Option<Vec<Json>> {
    let url = format!("http://{}/v1/streams/orders/search", server.logged("search_address").await);
    let request = json!({"scope": {"owner": "ann"}, "text": text, "at": at});
    let answer: Json =
        HTTP.post(url).bearer_auth(TOKEN).json(&request).send().await.ok()?.json().await.ok()?;
    Some(answer["hits"].as_array()?.iter().map(|hit| hit["key"]["id"].clone()).collect())
}

#[tokio::test]
async fn the_releases_stages_stop_at_the_new_formats_and_its_search_goes_on() {
    let mut shop = Shop::released().await;
    shop.environment.push(("TIDEMARK_SEARCH_TOKEN".into(), TOKEN.into()));
    let [producer, sink, reconciler] = ["produce", "sink", "reconcile"].map(|stage| shop.start(&[stage]));
    shop.sql("UPDATE orders SET note = 'pear' WHERE id = 1").await;
    let pin = shop.wait().await;
    let (at_pin, seqs, server) =
        (shop.orders_at(pin).await, shop.clickhouse(UNTOUCHED).await, shop.start(&["serve"]));
    assert_eq!(find(&server, "pear", pin).await, Some(vec![json!(1)]));

    shop.upgrade().await;
    producer.logs("this release reads format 1").await;
    shop.sql("TRUNCATE notes; ALTER TABLE orders ALTER total TYPE numeric(12, 4); UPDATE orders SET total = 0.0625 WHERE id = 2")
        .await;
    assert_eq!(find(&server, "pear", pin).await, Some(vec![json!(1)]));
    let _todays = ["produce", "sink", "reconcile"].map(|stage| shop.start(&[stage]));
    sink.logs("this release reads format 1").await;
    shop.wait().await;
    shop.assert_copied().await;
    for stage in [producer, sink, reconciler, server] {
        stage.stop().await;
    }

    let server = shop.start(&["serve"]);
    eventually("today's server answers", async || find(&server, "pear", pin).await == Some(vec![json!(1)]))
        .await;
    assert_eq!((shop.orders_at(pin).await, shop.clickhouse(UNTOUCHED).await), (at_pin, seqs));
    shop.assert_clean_pass().await;
    let status = shop.status().await;
    assert_eq!((&status["problems"], &status["last_incident"]), (&json!([]), &Json::Null));
}

#[tokio::test]
async fn stages_that_are_replaced_before_init_migrate_what_they_may() {
    let mut shop = Shop::released().await;
    let run = shop.run();
    shop.wait().await;
    run.stop().await;
    shop.switch_to(Todays);
    assert_mentions(&shop.refused(&["status"]).await, &["format 1", "tidemark init"]);
    shop.sql("UPDATE orders SET note = 'between' WHERE id = 1").await;
    let _run = shop.run();
    shop.wait().await;
    shop.assert_copied().await;
    assert_eq!(shop.clickhouse("SELECT min(whole) FROM {db}._tidemark_served").await, "1");
}

#[tokio::test]
async fn an_upgrade_that_is_killed_at_any_point_can_be_repeated() {
    let mut shop = Shop::released().await;
    shop.sql(
        "CREATE TABLE parts (id int PRIMARY KEY) PARTITION BY RANGE (id);
         CREATE TABLE part AS SELECT n AS id FROM generate_series(1, 9) n; ALTER TABLE part ADD PRIMARY KEY (id)",
    )
    .await;
    shop.init(&format!("[[stream]]\nname = 'parts'\ntable = 'parts'\n{STREAMS}")).await;
    let run = shop.run();
    let pin = shop.wait().await;
    let (at_pin, seqs) = (shop.orders_at(pin).await, shop.clickhouse(UNTOUCHED).await);
    run.stop().await;
    // The release records this load by the partition's name.
    shop.sql("ALTER TABLE parts ATTACH PARTITION part DEFAULT").await;
    shop.ok(&["init"]).await;

    shop.switch_to(Todays);
    let formats = "SELECT format FROM {schema}.pipeline";
    shop.start_failing(&["init"], "in_migration=return(SIGKILL)").exited().await;
    assert_eq!(shop.sql(formats).await, "1");
    assert_eq!(shop.sql("SELECT partition FROM {schema}.loads").await, "public.part");

    // The first run gets as far as the second step, and so on. Later runs stop inside ClickHouse's migration.
    let steps = (0..7).map(|passed| ("after_init_step", passed));
    let mut kills = 0;
    for (failpoint, passed) in steps.chain((0..4).map(|passed| ("in_migration", passed))) {
        let mut init = shop.start_failing(&["init"], &format!("{failpoint}={passed}*off->return(SIGKILL)"));
        kills += usize::from(init.exited().await.code().is_none());
        shop.sql(&format!("UPDATE orders SET note = '{failpoint}' WHERE id = {passed} + 1")).await;
        assert_eq!(shop.clickhouse("SELECT count() FROM {db}.orders").await, "50");
    }
    assert!(kills >= 10, "only {kills} runs were killed");
    shop.sql("ALTER TABLE part RENAME TO renamed").await;
    shop.ok(&["init"]).await;
    assert_eq!(shop.sql(formats).await, "2");
    let outdated = "SELECT name FROM system.tables WHERE database = '{db}' AND match(name, '__rows|_served')
         AND JSONExtractInt(comment, 'tidemark') != 2";
    assert_eq!(shop.clickhouse(outdated).await, "");
    assert_mentions(&shop.clickhouse("SHOW CREATE {db}.orders__rows").await, &["tombstone_has_no_content"]);

    let _run = shop.run();
    shop.wait().await;
    shop.assert_copied().await;
    shop.assert_equal("parts", "id").await;
    assert_eq!((shop.orders_at(pin).await, shop.clickhouse(UNTOUCHED).await), (at_pin, seqs));
    shop.ok(&["check"]).await;
}
