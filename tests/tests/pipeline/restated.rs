//! Some rules ship as SQL, and the models use their Rust twins. Here the real servers hold each pair together.

use tidemark_rules::pins::is_in_hole;
use tidemark_rules::recovery::{Mark, may_intend};
use tidemark_rules::verdict::{Copy, Observation, Reason, Source, judge};
use tidemark_rules::versions::rank;
use tidemark_tests::Pipeline;

async fn intent_condition_agrees(pipeline: &Pipeline) {
    let mark = |epoch, watermark| Mark { epoch, watermark };
    for ours in [mark(5, 0), mark(5, 20)] {
        let condition = tidemark_control::lease::may_intend(ours);
        for stored in [mark(0, 0), mark(4, 21), mark(5, 19), mark(5, 20), mark(5, 21), mark(6, 1)] {
            for epoch in 4..=6 {
                let row = format!(
                    "epoch = {epoch}, intent_epoch = {}, intent = {}",
                    stored.epoch, stored.watermark
                );
                let answer = pipeline
                    .sql(&format!("UPDATE {{schema}}.pipeline SET {row} RETURNING {condition}"))
                    .await;
                assert_eq!(answer == "t", may_intend(ours, epoch, stored), "{ours:?} against {row}");
            }
        }
    }
}

async fn rank_agrees(pipeline: &Pipeline) {
    // By arrival, neither the first nor the last wins.
    let versions = [(7, 0), (9, 1 << 40), (9, 3), (9, i64::MAX), (8, 1), (1, 0)];
    for (seq, offset) in versions {
        let row = format!("(1, '{}', {seq}, {offset})", rank(seq, offset));
        pipeline
            .clickhouse(&format!("INSERT INTO {{db}}.items__rows (id, v, _seq, _offset) VALUES {row}"))
            .await;
    }
    let disagreeing = "SELECT count() FROM {db}.items__history WHERE v != toString(_rank)";
    assert_eq!(pipeline.clickhouse(disagreeing).await, "0");
    let winner =
        |pin| versions.iter().filter(|(seq, _)| *seq <= pin).map(|&(seq, offset)| rank(seq, offset)).max();
    for _before_and_after_merges in 0..2 {
        assert_eq!(pipeline.clickhouse("SELECT v FROM {db}.items").await.parse().ok(), winner(9));
        for pin in [6, 8, 9] {
            let read = format!("SELECT v FROM {{db}}.items_at(watermark = {pin})");
            assert_eq!(pipeline.clickhouse(&read).await.parse().ok(), winner(pin), "at {pin}");
        }
        for table in ["rows", "history"] {
            pipeline.clickhouse(&format!("OPTIMIZE TABLE {{db}}.items__{table} FINAL")).await;
        }
    }
}

async fn hole_condition_agrees(pipeline: &Pipeline) {
    for mended_at in [0, 4, 7] {
        book(pipeline, "holes", &format!("0, 3, 5, {mended_at}")).await;
        for pin in [3, 4, 6, 7] {
            let read =
                pipeline.try_clickhouse(&format!("SELECT * FROM {{db}}.items_at(watermark = {pin})")).await;
            let is_refused = read.is_err_and(|error| error.contains("lost or parked"));
            assert_eq!(is_refused, is_in_hole(pin, 3, mended_at), "pin {pin}, mended at {mended_at}");
        }
    }
}

async fn book(pipeline: &Pipeline, table: &str, values: &str) {
    let rows = "system.tables WHERE database = '{db}' AND name = 'items__rows'";
    let insert =
        format!("INSERT INTO {{db}}._tidemark_{table} SELECT 'items', toString(uuid), {values} FROM {rows}");
    pipeline.clickhouse(&insert).await;
}

#[tokio::test]
async fn the_rules_that_ship_as_sql_agree_with_the_ones_that_the_models_use() {
    let pipeline = Pipeline::new().await;
    pipeline.install_items("pin_retention = '1h'").await;
    book(&pipeline, "ledger", "-1, 9, 1, 1").await;
    rank_agrees(&pipeline).await;
    hole_condition_agrees(&pipeline).await;
    intent_condition_agrees(&pipeline).await;
}

#[tokio::test]
async fn the_served_view_gives_the_verdict_of_the_rules() {
    let pipeline = Pipeline::with_items().await;
    book(&pipeline, "ledger", "-1, 9, 1, 1").await;
    let said = Reason::ALL.iter().map(|reason| (vec![*reason], 0, 0, 0));
    let stored =
        [(1, 0, 0), (0, 1, 0), (0, 0, 0), (0, 0, 31), (1, 1, 31)].map(|(a, b, age)| (vec![], a, b, age));
    for (reasons, holes, parked, age) in said.chain(stored).chain([(vec![Reason::Load], 0, 1, 0)]) {
        for table in ["heartbeats", "holes", "parked"] {
            pipeline.clickhouse(&format!("TRUNCATE {{db}}._tidemark_{table}")).await;
        }
        let names = serde_json::json!(reasons).to_string().replace('"', "'");
        let observed_at = format!("toUnixTimestamp64Milli(now64(3)) - {age} * 1000");
        book(&pipeline, "heartbeats", &format!("1, {observed_at}, 30000, 1, {names}")).await;
        book(&pipeline, "holes", &format!("0, 3, 5, {}", 1 - holes)).await;
        book(&pipeline, "parked", &format!("0, 0, 1, '', '', '', {}, 0, now()", 1 - parked)).await;
        let verdict = judge(&Observation {
            // A heartbeat that has run out leaves open what has committed since.
            source: Source { head: 9 + age, reasons: reasons.into_iter().collect() },
            copy: Some(Copy { served: Some(9), covered: Some(9), holes, parked, ..Copy::default() }),
            intent: 9,
            has_failing_stage: false,
        });
        let mut names: Vec<_> = verdict.reasons.iter().map(|reason| reason.name()).collect();
        names.sort();
        let view =
            "SELECT whole, verdict, arrayStringConcat(arraySort(reasons), ' ') FROM {db}._tidemark_served";
        let expected =
            format!("{}\t{}\t{}", u8::from(names.is_empty()), verdict.state().name(), names.join(" "));
        assert_eq!(pipeline.clickhouse(view).await, expected);
    }
}
