//! Times each arm through the search server, guard included, and the same questions on PostgreSQL.

use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use serde_json::{Value as Json, json};

use crate::harness::figures::Bound::AtMost;
use crate::harness::figures::Figures;
use crate::output::{count, during, heading, indented, table};
use crate::pipeline::Pipeline;
use crate::process::Process;

const ROWS_PER_USER: u64 = 400;
const DIMENSIONS: u64 = 384;
const WORDS: u64 = 300;
const WARM_UP: u64 = 10;
const QUERIES: u64 = 200;
const TARGET: Duration = Duration::from_millis(50);
const TARGET_PINNED_RATIO: f64 = 1.3;
const TOKEN: &str = "benchmark";

const STREAM: &str = "pin_retention = '24h'\n[stream.search]\nscope = ['tenant_id', 'user_id']\n\
     text = ['body']\nvector = 'embedding'\ndimensions = 384\n";

/// Each body and each vector is a window on one long random one. A user's rows lie together in PostgreSQL's
/// heap, which is its best case.
fn fill(rows: u64) -> String {
    format!(
        "CREATE TABLE documents (tenant_id text, user_id text, id bigint, body text NOT NULL, embedding real[]); \
         WITH pool AS MATERIALIZED ( \
             SELECT array_agg((random() - 0.5)::real) AS numbers, \
                    convert_to(string_agg('w' || (100 + floor(random() * {WORDS})) || 'x', ' '), 'UTF8') AS words \
             FROM generate_series(1, 101000)) \
         INSERT INTO documents \
         SELECT 't' || n / {ROWS_PER_USER} % 50, 'u' || n / {ROWS_PER_USER}, n, \
                convert_from(substr(words, start * 6 + 1, 300), 'UTF8'), numbers[start + 1 : start + {DIMENSIONS}] \
         FROM pool, generate_series(0::bigint, {rows} - 1) n, LATERAL (SELECT (n * 7919 % 100000)::int AS start) s; \
         ALTER TABLE documents ADD PRIMARY KEY (tenant_id, user_id, id); ANALYZE documents"
    )
}

struct Question {
    tenant: String,
    user: String,
    word: String,
    vector: Vec<f32>,
}

impl Question {
    fn new(number: u64, users: u64) -> Self {
        let user = number * 104_729 % users;
        Self {
            tenant: format!("t{}", user % 50),
            user: format!("u{user}"),
            word: format!("w{}x", 100 + number % WORDS),
            vector: (0..DIMENSIONS).map(|place| ((place * (number + 1)) as f32).sin()).collect(),
        }
    }
}

struct Bench<'a> {
    pipeline: &'a Pipeline,
    http: reqwest::Client,
    url: String,
    /// PostgreSQL's expression for the cosine distance to `$3`.
    distance: &'static str,
}

impl Bench<'_> {
    async fn tidemark(&self, arm: &str, question: &Question, at: Option<i64>) -> Result<Vec<i64>> {
        let mut request =
            json!({"scope": {"tenant_id": question.tenant, "user_id": question.user}, "at": at});
        request[arm] = if arm == "text" { json!(question.word) } else { json!(question.vector) };
        let answer: Json =
            self.http.post(&self.url).bearer_auth(TOKEN).json(&request).send().await?.json().await?;
        ensure!(answer["guarded"] == true && answer["dropped"] == json!({}), "not a full answer: {answer}");
        let hits = answer["hits"].as_array().context("no hits")?;
        hits.iter().map(|hit| hit["key"]["id"].as_i64().context("no id")).collect()
    }

    async fn postgres(&self, arm: &str, question: &Question) -> Result<Vec<i64>> {
        let Question { tenant, user, word, vector } = question;
        let scoped = "SELECT id, body FROM documents WHERE tenant_id = $1 AND user_id = $2";
        let rows = if arm == "text" {
            let sql = format!(
                "{scoped} AND strpos(lower(body), $3) > 0 ORDER BY length(replace(lower(body), $3, '')), id LIMIT 50"
            );
            self.pipeline.postgres.query(&sql, &[tenant, user, word]).await?
        } else {
            let sql = format!("{scoped} ORDER BY {}, id LIMIT 50", self.distance);
            self.pipeline.postgres.query(&sql, &[tenant, user, vector]).await?
        };
        Ok(rows.iter().map(|row| row.get(0)).collect())
    }

    /// Sorted times: unpinned, pinned, and on PostgreSQL. They take turns, so that noise falls on all alike.
    async fn measure(&self, arm: &str, users: u64, pin: i64) -> Result<[Vec<Duration>; 3]> {
        let mut times: [Vec<Duration>; 3] = Default::default();
        for number in 0..WARM_UP + QUERIES {
            let question = &Question::new(number, users);
            let (now, pinned, source) = (
                timed(self.tidemark(arm, question, None)).await?,
                timed(self.tidemark(arm, question, Some(pin))).await?,
                timed(self.postgres(arm, question)).await?,
            );
            // Rounding may swap two neighbours at the cut.
            let strays = source.0.iter().filter(|id| !now.0.contains(id)).count();
            ensure!(
                now.0 == pinned.0 && now.0.len() == source.0.len() && strays <= 1,
                "the {arm} answers for {} differ: {now:?}, pinned {pinned:?}, PostgreSQL {source:?}",
                question.user
            );
            if number >= WARM_UP {
                times.iter_mut().zip([now.1, pinned.1, source.1]).for_each(|(times, took)| times.push(took));
            }
        }
        times.iter_mut().for_each(|times| times.sort());
        Ok(times)
    }
}

async fn timed<T>(work: impl Future<Output = Result<T>>) -> Result<(T, Duration)> {
    let began = Instant::now();
    Ok((work.await?, began.elapsed()))
}

fn milliseconds(sorted: &[Duration], percent: usize) -> f64 {
    sorted[(sorted.len() * percent).div_ceil(100) - 1].as_secs_f64() * 1000.0
}

fn logged(log: &str, field: &str) -> Option<String> {
    log.lines().find_map(|line| Some(serde_json::from_str::<Json>(line).ok()?[field].as_str()?.to_owned()))
}

async fn address_of(server: &Process) -> Result<String> {
    loop {
        server.usage()?;
        if let Some(address) = logged(&server.log()?, "search_address") {
            return Ok(address);
        }
        tokio::time::sleep(Duration::from_millis(20)).await;
    }
}

/// What `EXPLAIN` says that the primary key leaves of the product's own query: granules read, and in all.
async fn granules(pipeline: &Pipeline) -> Result<(u64, u64)> {
    let search = "--log-format json search documents --scope tenant_id=t1 user_id=u1 --text w100x";
    let finished =
        pipeline.start_with(search, &[("TIDEMARK_LOG", "debug")])?.finish().await?.with_code(&[0])?;
    let mut sql = logged(&finished.stderr, "sql").context("the query was not logged")?;
    for (place, value) in ["w100x", "t1", "u1"].iter().enumerate() {
        sql = sql.replace(&format!("{{p{place}:String}}"), &format!("hex('{value}')"));
    }
    let plan = pipeline.clickhouse(&format!("EXPLAIN indexes = 1 {sql}")).await?;
    let counts = || {
        let (_, rest) = plan.split_once("PrimaryKey")?.1.split_once("Granules: ")?;
        let (read, all) = rest.lines().next()?.split_once('/')?;
        Some((read.parse().ok()?, all.parse().ok()?))
    };
    counts().with_context(|| format!("the plan does not use the primary key:\n{plan}"))
}

pub async fn run(rows: u64, figures: &mut Figures) -> Result<()> {
    let (pipeline, users) = (&Pipeline::create("search").await?, rows / ROWS_PER_USER);
    during("making the rows", pipeline.postgres.batch_execute(&fill(rows))).await?;
    let has_pgvector = pipeline.postgres.batch_execute("CREATE EXTENSION vector").await.is_ok();
    pipeline.write_file(&(pipeline.configure(&["documents"])? + STREAM))?;
    pipeline.run("init", &[0]).await?;
    let stages = pipeline.start_stages()?;
    during("loading them", pipeline.wait(&stages)).await?;
    let pin = pipeline.run("wait", &[0]).await?.stdout.trim().parse()?;
    stages.stop().await?;
    let merging = async {
        while pipeline.clickhouse("SELECT count() FROM system.merges WHERE database = 'search'").await?.trim()
            != "0"
        {
            tokio::time::sleep(Duration::from_secs(1)).await;
        }
        anyhow::Ok(())
    };
    during("letting the load's merges end", merging).await?;

    let server = pipeline.start_with("serve", &[("TIDEMARK_SEARCH_TOKEN", TOKEN)])?;
    let bench = Bench {
        pipeline,
        http: reqwest::Client::builder().no_proxy().build()?,
        url: format!("http://{}/v1/streams/documents/search", address_of(&server).await?),
        distance: match has_pgvector {
            true => "embedding::vector <=> $3::real[]::vector",
            false => {
                "(SELECT -sum(a * b) / sqrt(sum(a * a)) FROM unnest(embedding, $3::real[]) AS pair (a, b))"
            }
        },
    };
    let mut lines = Vec::new();
    for arm in ["text", "vector"] {
        let times = during(format!("searching by {arm}"), bench.measure(arm, users, pin)).await?;
        for (way, times) in ["", ", pinned", ", PostgreSQL alone"].iter().zip(&times) {
            let [median, p95] = [50, 95].map(|percent| format!("{:.1}", milliseconds(times, percent)));
            lines.push([format!("{arm}{way}"), median, p95]);
        }
        let (p95, target) = (milliseconds(&times[0], 95), TARGET.as_secs_f64() * 1000.0);
        figures.target(format_args!("Search by {arm}: p95 in ms"), p95, AtMost(target));
        let ratio = milliseconds(&times[1], 95) / p95;
        figures.target(
            format_args!("Search by {arm}: a pinned p95, times that"),
            ratio,
            AtMost(TARGET_PINNED_RATIO),
        );
    }
    let (read, all) = granules(pipeline).await?;
    let what = format_args!("Search: granules that the scope leaves, of {all}");
    figures.target(what, read as f64, AtMost(all as f64 / 10.0));
    heading(format_args!("Milliseconds for 50 hits, among {} rows of {} users", count(rows), count(users)));
    table(&["SEARCH", "MEDIAN", "P95"], lines);
    indented(format_args!(
        "PostgreSQL computes cosines {}",
        if has_pgvector { "with pgvector" } else { "in SQL" }
    ));
    server.stop().await
}
