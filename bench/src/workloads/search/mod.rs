//! Search through the server, guard included, beside PostgreSQL with indexes of its own.

pub mod relevance;
pub mod text;
pub mod vectors;

use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use serde_json::{Value as Json, json};

use crate::harness::figures::{Figures, Table};
use crate::harness::topics::until;
use crate::output::{count, during};
use crate::pipeline::Pipeline;
use crate::process::Process;

const TOKEN: &str = "benchmark";
const HITS: usize = 10;
const WARM_UP: u64 = 5;
const MEDIANS: Table = Table { title: "Milliseconds for a search, at the median", shows_spread: false };
const P95: Table = Table { title: "Milliseconds for a search, at the 95th percentile", shows_spread: false };
const OURS: &str = "Tidemark";
const THEIRS: &str = "PostgreSQL";

/// Tenants of one size. Their rows have neighbouring ids, and lie together in PostgreSQL's heap, which is its best case.
struct Scopes {
    first_id: u64,
    tenants: u64,
    rows: u64,
    /// For each kind of question.
    questions: u64,
}

impl Scopes {
    fn all(largest: u64) -> [Self; 3] {
        [
            Self { first_id: 0, tenants: 100, rows: 400, questions: 100 },
            Self { first_id: 40_000, tenants: 6, rows: 10_000, questions: 100 },
            Self { first_id: 100_000, tenants: 1, rows: largest, questions: 40 },
        ]
    }

    /// A query for every row's `tenant` and `id`. A tenant is numbered by its first id.
    fn keys(largest: u64) -> String {
        let of = |Self { first_id, tenants, rows, .. }| {
            format!(
                "SELECT {first_id} + n / {rows} * {rows} AS tenant, {first_id} + n AS id FROM generate_series(0::bigint, {}) n",
                tenants * rows - 1
            )
        };
        Self::all(largest).map(of).join(" UNION ALL ")
    }

    fn tenant(&self, question: u64) -> i64 {
        (self.first_id + question % self.tenants * self.rows) as i64
    }

    fn label(&self, kind: &str) -> String {
        format!("{} rows, {kind}", count(self.rows))
    }
}

/// A search server on the loaded stream `documents`, with the other stages stopped.
struct Served {
    server: Process,
    http: reqwest::Client,
    url: String,
    pin: i64,
}

impl Served {
    /// `settings` end the stream's part of the file.
    async fn install(pipeline: &Pipeline, settings: &str) -> Result<()> {
        pipeline.write_file(&(pipeline.configure(&["documents"])? + settings))?;
        pipeline.run("init", &[0]).await.map(drop)
    }

    async fn load(pipeline: &Pipeline) -> Result<Self> {
        let stages = pipeline.start_stages()?;
        during("loading the rows", pipeline.wait(&stages)).await?;
        let pin = pipeline.run("wait", &[0]).await?.stdout.trim().parse()?;
        stages.stop().await?;
        let merges = "SELECT count() FROM system.merges";
        until("merges ended", async || Ok(pipeline.clickhouse(merges).await?.trim() == "0")).await?;
        let server = pipeline.start_with("serve", &[("TIDEMARK_SEARCH_TOKEN", TOKEN)])?;
        let logged = |line: &str| {
            Some(serde_json::from_str::<Json>(line).ok()?["search_address"].as_str()?.to_owned())
        };
        until("the server listens", async || {
            server.usage().and(server.log()).map(|log| log.lines().any(|line| logged(line).is_some()))
        })
        .await?;
        let address = server.log()?.lines().find_map(logged).context("no address")?;
        let http = reqwest::Client::builder().no_proxy().build()?;
        Ok(Self { server, http, url: format!("http://{address}/v1/streams/documents/search"), pin })
    }

    /// The ids of the best hits, and whether they are approximate.
    async fn find(&self, mut request: Json) -> Result<(Vec<i64>, bool)> {
        request["limit"] = HITS.into();
        let answer: Json =
            self.http.post(&self.url).bearer_auth(TOKEN).json(&request).send().await?.json().await?;
        ensure!(answer["guarded"] == true && answer["dropped"] == json!({}), "not a full answer: {answer}");
        let ids = answer["hits"]
            .as_array()
            .context("no hits")?
            .iter()
            .map(|hit| hit["key"]["id"].as_i64().context("no id"));
        Ok((ids.collect::<Result<_>>()?, answer["approximate"] == true))
    }
}

/// Each contender's times for one kind of question.
#[derive(Default)]
struct Times(Vec<(&'static str, Vec<Duration>)>);

impl Times {
    async fn of<T>(&mut self, contender: &'static str, work: impl Future<Output = Result<T>>) -> Result<T> {
        let began = Instant::now();
        let (answer, took) = (work.await?, began.elapsed());
        match self.0.iter_mut().find(|(name, _)| *name == contender) {
            Some((_, times)) => times.push(took),
            None => self.0.push((contender, vec![took])),
        }
        Ok(answer)
    }

    /// Returns how many times as long as PostgreSQL's our 95th percentile is.
    fn record(self, row: &str, figures: &mut Figures) -> f64 {
        for (contender, mut times) in self.0 {
            times.drain(..WARM_UP as usize);
            times.sort();
            for (table, percent) in [(MEDIANS, 50), (P95, 95)] {
                figures.record(
                    table,
                    row,
                    contender,
                    times[(times.len() * percent).div_ceil(100) - 1].as_secs_f64() * 1000.0,
                );
            }
        }
        figures.median(P95, row, OURS) / figures.median(P95, row, THEIRS)
    }
}
