//! What `tidemark run` costs, reconciler included, while nothing is written.

use std::time::Duration;

use anyhow::Result;
use tokio::time::sleep;

use crate::harness::dataset::{Dataset, KeyType};
use crate::harness::figures::{Bound, Figures, Table};
use crate::harness::meter::{Measurement, Meter, SERVERS};
use crate::output::during;

const IDLE_CPU: Table = Table { title: "Percent of a core while idle", shows_spread: false };
const GROWTH: Table = Table { title: "Growth in an idle minute", shows_spread: false };
const ROWS: u64 = 100_000;
/// For the reconciler's first pass, and for the stages to slow their polls.
const QUIETING: Duration = Duration::from_secs(45);
/// Holds one of the reconciler's summaries.
const WATCHED: Duration = Duration::from_secs(60);

/// All that is stored, and last the WAL's position.
async fn stored(dataset: &Dataset) -> Result<[(&'static str, f64); 4]> {
    let (pipeline, topics) = (&dataset.pipeline, &dataset.topics);
    let size =
        pipeline.postgres.query_one("SELECT pg_database_size(current_database())::float8", &[]).await?;
    let inserts = format!(
        "SELECT sum(last) FROM (SELECT max(max_block_number) AS last FROM system.parts WHERE database = '{}' GROUP BY table)",
        pipeline.name
    );
    Ok([
        ("PostgreSQL's tables, bytes", size.get(0)),
        ("Kafka, records", topics.written(&topics.partitions(true)?)? as f64),
        ("ClickHouse, inserts", pipeline.clickhouse(&inserts).await?.trim().parse()?),
        ("WAL written, bytes", pipeline.wal_position().await?),
    ])
}

fn percent(measured: &Measurement, process: &str) -> f64 {
    100.0 * measured.cpu_seconds_of(process) / measured.took.as_secs_f64()
}

pub async fn run(figures: &mut Figures) -> Result<()> {
    let dataset = Dataset::filled(KeyType::Bigint, ROWS).await?;
    dataset.capture("").await?;
    let stage = dataset.pipeline.start("run")?;
    dataset.pipeline.served().await?;
    dataset.require_equal().await?;
    dataset.settle().await?;
    during("letting it quieten", sleep(QUIETING)).await;

    let before = stored(&dataset).await?;
    let meter = Meter::start(&vec![("Tidemark", stage.usage()?)])?;
    during("watching it", sleep(WATCHED)).await;
    let running = meter.stop(&vec![("Tidemark", stage.usage()?)])?;
    let after = stored(&dataset).await?;
    stage.stop().await?;
    let meter = Meter::start(&Vec::new())?;
    during("watching the servers alone", sleep(WATCHED / 2)).await;
    let alone = meter.stop(&Vec::new())?;

    let own = percent(&running, "Tidemark");
    figures.record(IDLE_CPU, "With `tidemark run`", "Tidemark", own);
    let mut added = 0.0;
    for (server, _) in SERVERS {
        figures.record(IDLE_CPU, "With `tidemark run`", server, percent(&running, server));
        figures.record(IDLE_CPU, "The servers alone", server, percent(&alone, server));
        added += percent(&running, server) - percent(&alone, server);
    }
    figures.target("Idle: % of a core in Tidemark", own, Bound::AtMost(1.0));
    figures.target("Idle: % of a core, with what it adds to the servers", own + added, Bound::AtMost(1.0));
    for (place, ((what, before), (_, after))) in before.into_iter().zip(after).enumerate() {
        figures.record(GROWTH, what, "Growth", after - before);
        if place < SERVERS.len() {
            figures.target(format_args!("Idle: growth of {what}"), after - before, Bound::AtMost(0.0));
        }
    }
    dataset.discard().await
}
