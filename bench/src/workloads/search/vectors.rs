//! Times vector search with `vector_index` beside pgvector's HNSW index, and measures the recall of both.

use anyhow::{Result, ensure};
use fastrand::Rng;
use serde_json::json;

use super::{HITS, OURS, Scopes, Served, THEIRS, Times, WARM_UP};
use crate::harness::figures::Bound::{AtLeast, AtMost};
use crate::harness::figures::{Figures, Table};
use crate::output::during;
use crate::pipeline::Pipeline;

const CLUSTERS: u64 = 1000;
const RECALL: Table = Table { title: "Percent of the ten nearest rows that were found", shows_spread: false };

/// Rows lie around random centres, as embeddings lie around their topics.
fn fill(largest: u64, dimensions: u32) -> String {
    format!(
        "CREATE EXTENSION vector; SELECT setseed(0.5);
         CREATE TABLE centres AS SELECT cluster, array_agg((random() - 0.5)::real) AS centre
         FROM generate_series(0, {CLUSTERS} - 1) cluster, generate_series(1, {dimensions}) GROUP BY cluster;
         CREATE TABLE documents AS
         SELECT tenant, id, ARRAY(SELECT part + random() - 0.5 FROM unnest(centre) part)::vector({dimensions}) AS embedding
         FROM ({}) keys JOIN centres ON cluster = id % {CLUSTERS};
         ALTER TABLE documents ADD PRIMARY KEY (tenant, id)",
        Scopes::keys(largest)
    )
}

async fn in_postgres(pipeline: &Pipeline, tenant: i64, vector: &[f32]) -> Result<Vec<i64>> {
    let sql = format!(
        "SELECT id FROM documents WHERE tenant = $1 ORDER BY embedding <=> $2::real[]::vector LIMIT {HITS}"
    );
    Ok(pipeline.postgres.query(&sql, &[&tenant, &vector]).await?.iter().map(|row| row.get(0)).collect())
}

async fn measure(pipeline: &Pipeline, served: &Served, scopes: &Scopes, figures: &mut Figures) -> Result<()> {
    let (mut times, mut random, mut recalled) = (Times::default(), Rng::with_seed(1), [0; 2]);
    let questions = WARM_UP + scopes.questions;
    for number in 0..questions {
        let centre = "SELECT centre FROM centres WHERE cluster = $1";
        let centre: Vec<f32> =
            pipeline.postgres.query_one(centre, &[&random.i32(0..CLUSTERS as i32)]).await?.get(0);
        let (tenant, vector) =
            (scopes.tenant(number), centre.iter().map(|part| part + random.f32() - 0.5).collect::<Vec<_>>());
        let request = |exact: bool| json!({"scope": {"tenant": tenant}, "vector": vector, "exact": exact});
        let (found, is_approximate) = times.of(OURS, served.find(request(false))).await?;
        let (nearest, _) = times.of("Exact", served.find(request(true))).await?;
        ensure!(
            nearest.len() == HITS && (is_approximate || found == nearest),
            "{found:?} are not the nearest: {nearest:?}"
        );
        let theirs = times.of(THEIRS, in_postgres(pipeline, tenant, &vector)).await?;
        for (recalled, found) in recalled.iter_mut().zip([found, theirs]) {
            *recalled += found.iter().filter(|id| nearest.contains(id)).count();
        }
    }
    let label = scopes.label("a vector");
    let ratio = times.record(&label, figures);
    if scopes.rows < 10_000 {
        figures.target(format_args!("Search of {label}: p95, times PostgreSQL's"), ratio, AtMost(3.0));
    }
    for (contender, recalled) in [OURS, THEIRS].into_iter().zip(recalled) {
        figures.record(
            RECALL,
            &label,
            contender,
            100.0 * recalled as f64 / (questions as usize * HITS) as f64,
        );
    }
    figures.target(
        format_args!("Search of {label}: recall in percent"),
        figures.median(RECALL, &label, OURS),
        AtLeast(95.0),
    );
    Ok(())
}

pub async fn run(largest: u64, dimensions: u32, figures: &mut Figures) -> Result<()> {
    let pipeline = Pipeline::create("nearest").await?;
    during("making the rows", pipeline.postgres.batch_execute(&fill(largest, dimensions))).await?;
    pipeline.postgres.batch_execute("VACUUM ANALYZE documents").await?;
    let search = format!(
        "[stream.search]\nscope = ['tenant']\nvector = 'embedding'\ndimensions = {dimensions}\nvector_index = true\n"
    );
    Served::install(&pipeline, &search).await?;
    // With iterative scans, pgvector goes on until it has enough rows of the tenant.
    let index = "SET maintenance_work_mem = '4GB'; SET max_parallel_maintenance_workers = 0; SET hnsw.iterative_scan = strict_order;
         CREATE INDEX ON documents USING hnsw (embedding vector_cosine_ops)";
    let (served, indexed) = tokio::join!(Served::load(&pipeline), pipeline.postgres.batch_execute(index));
    let (served, ()) = (served?, indexed?);
    for scopes in Scopes::all(largest) {
        during(scopes.label("a vector"), measure(&pipeline, &served, &scopes, figures)).await?;
    }
    served.server.stop().await?;
    pipeline.discard().await
}
