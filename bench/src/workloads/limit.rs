//! The limit: what the three servers spend on a backlog's rows when nothing else is asked of them.
//!
//! Only their CPU time counts. The limit is the rate at which that would fill every core.

use std::time::Duration;

use anyhow::{Result, anyhow, ensure};
use rdkafka::producer::{BaseProducer, BaseRecord, Producer};

use crate::harness::dataset::{Dataset, TABLE};
use crate::harness::figures::Figures;
use crate::harness::meter::{Measurement, Meter};
use crate::harness::topics::client_config;
use crate::output::during;

pub const ROW: &str = "Backlog: the servers' bare limit";

const KEYS_IN_A_QUERY: usize = 20_000;
const ROWS_IN_AN_INSERT: u64 = 50_000;

/// `dataset` has an equal copy, from which the rows for Kafka and ClickHouse are taken.
pub async fn measure(dataset: &Dataset, figures: &mut Figures) -> Result<()> {
    let (name, slices) = (&dataset.pipeline.name, dataset.rows.div_ceil(ROWS_IN_AN_INSERT));
    let mut bodies = Vec::new();
    for slice in 0..slices {
        let rows = format!(
            "SELECT * FROM {name}.{TABLE} WHERE intHash64(id) % {slices} = {slice} ORDER BY intHash64(id) FORMAT RowBinary"
        );
        bodies.push(dataset.pipeline.clickhouse_bytes(rows.into_bytes()).await?);
    }
    dataset.settle().await?;
    let cpu_seconds = vec![
        ("PostgreSQL", during("a bare hydration", hydrate(dataset)).await?.cpu_seconds_of("PostgreSQL")),
        ("Kafka", during("a bare produce", produce(dataset, &bodies)).await?.cpu_seconds_of("Kafka")),
        ("ClickHouse", during("a bare insert", insert(dataset, &bodies)).await?.cpu_seconds_of("ClickHouse")),
    ];
    let all: f64 = cpu_seconds.iter().map(|(_, seconds)| seconds).sum();
    let took = Duration::from_secs_f64(all / std::thread::available_parallelism()?.get() as f64);
    figures.record_work(ROW, dataset.rows, &Measurement { took, cpu_seconds, peak_bytes: Vec::new() });
    Ok(())
}

/// The keys come in the backlog's order, and are looked up in the quickest way that is known.
async fn hydrate(dataset: &Dataset) -> Result<Measurement> {
    let postgres = &dataset.pipeline.postgres;
    let changed = postgres.query(&format!("SELECT id FROM {TABLE} ORDER BY updated_at"), &[]).await?;
    let keys: Vec<i64> = changed.iter().map(|row| row.get(0)).collect();
    postgres
        .batch_execute("SET enable_seqscan = off; SET max_parallel_workers_per_gather = 0; SET jit = off")
        .await?;
    let meter = Meter::start(&Vec::new())?;
    for keys in keys.chunks(KEYS_IN_A_QUERY) {
        let found = postgres.query(&format!("SELECT * FROM {TABLE} WHERE id = ANY ($1)"), &[&keys]).await?;
        ensure!(found.len() == keys.len(), "the bare hydration missed some rows");
    }
    let measured = meter.stop(&Vec::new());
    postgres.batch_execute("RESET ALL").await?;
    measured
}

/// As many records as rows, with as many bytes, without headers or transactions.
async fn produce(dataset: &Dataset, bodies: &[Vec<u8>]) -> Result<Measurement> {
    let topic = dataset.topics.create("_bare").await?;
    let producer: BaseProducer =
        client_config()?.set("linger.ms", "20").set("enable.idempotence", "true").create()?;
    let row_bytes = bodies.iter().map(Vec::len).sum::<usize>() / dataset.rows as usize;
    let written = || dataset.topics.written(&dataset.topics.partitions(true)?);
    let before = written()?;
    let (meter, mut sent) = (Meter::start(&Vec::new())?, 0);
    for body in bodies {
        for row in body.chunks_exact(row_bytes) {
            sent += 1;
            let key = i64::to_string(&sent);
            let record = BaseRecord::to(&topic).key(&key).payload(row);
            producer.send(record).map_err(|(error, _)| anyhow!("the bare produce failed: {error}"))?;
        }
        producer.flush(Duration::from_secs(60))?;
    }
    let measured = meter.stop(&Vec::new());
    ensure!(written()? - before == sent, "the bare produce lost some records");
    measured
}

/// Into a table with the source's columns alone, which is not synced to disk.
async fn insert(dataset: &Dataset, bodies: &[Vec<u8>]) -> Result<Measurement> {
    let (pipeline, name) = (&dataset.pipeline, &dataset.pipeline.name);
    let create = format!(
        "CREATE TABLE {name}.bare ENGINE = ReplacingMergeTree ORDER BY id EMPTY AS SELECT * FROM {name}.{TABLE}"
    );
    pipeline.clickhouse(&create).await?;
    pipeline.clickhouse(&format!("SYSTEM STOP MERGES {name}.bare")).await?;
    let meter = Meter::start(&Vec::new())?;
    for body in bodies {
        pipeline
            .clickhouse_bytes(
                [format!("INSERT INTO {name}.bare FORMAT RowBinary\n").as_bytes(), body].concat(),
            )
            .await?;
    }
    let measured = meter.stop(&Vec::new());
    let stored: u64 =
        pipeline.clickhouse(&format!("SELECT count() FROM {name}.bare")).await?.trim().parse()?;
    ensure!(stored == dataset.rows, "the bare insert stored {stored} rows");
    measured
}
