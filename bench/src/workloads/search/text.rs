//! Times ranked text search beside `ts_rank` over a GIN index. Both sides highlight their hits.

use anyhow::{Result, ensure};
use serde_json::json;

use super::{HITS, OURS, Scopes, Served, THEIRS, Times, WARM_UP};
use crate::harness::figures::Bound::AtMost;
use crate::harness::figures::Figures;
use crate::output::during;
use crate::pipeline::Pipeline;

const POOL_WORDS: u64 = 3_000_000;
const STREAM: &str = "exclude = ['words']\npin_retention = '1h'\n[stream.search]\nscope = ['tenant']\n\
     text = ['body']\nmatch = 'words'\nlanguage = 'english'\n";
/// Each with its number of words, and whether any will do.
const KINDS: [(&str, usize, bool); 3] =
    [("one word", 1, false), ("two words", 2, false), ("any of six words", 6, true)];

/// Each body is a window of 30 to 69 words on one long random text. Their frequencies follow Zipf's law from rank 50 to
/// 100,000, so there are no stop words, and the commonest is in about an eighth of the rows.
fn fill(largest: u64) -> String {
    format!(
        "CREATE TABLE documents (tenant bigint, id bigint, body text NOT NULL,
             words tsvector GENERATED ALWAYS AS (to_tsvector('english', body)) STORED);
         SELECT setseed(0.5);
         WITH pool AS MATERIALIZED (
             SELECT convert_to(string_agg('w' || to_char(floor(50 * 2000 ^ random()), 'FM00000'), ' '), 'UTF8') AS text
             FROM generate_series(1, {POOL_WORDS} + 70))
         INSERT INTO documents
         SELECT tenant, id, convert_from(substr(text, (id * 7919 % {POOL_WORDS} * 7 + 1)::int, (30 + id % 40)::int * 7), 'UTF8')
         FROM pool, ({}) keys;
         SET maintenance_work_mem = '1GB';
         ALTER TABLE documents ADD PRIMARY KEY (tenant, id); CREATE INDEX ON documents USING gin (words)",
        Scopes::keys(largest)
    )
}

async fn in_postgres(pipeline: &Pipeline, tenant: i64, query: &str) -> Result<usize> {
    let sql = format!(
        "SELECT id, body, ts_headline('english', body, to_tsquery('english', $2)) FROM (
             SELECT id, body FROM documents WHERE tenant = $1 AND words @@ to_tsquery('english', $2)
             ORDER BY ts_rank(words, to_tsquery('english', $2)) DESC LIMIT {HITS}) best"
    );
    Ok(pipeline.postgres.query(&sql, &[&tenant, &query]).await?.len())
}

async fn measure(
    pipeline: &Pipeline,
    served: &Served,
    scopes: &Scopes,
    length: usize,
    is_any: bool,
) -> Result<Times> {
    let mut times = Times::default();
    for number in 0..WARM_UP + scopes.questions {
        // The words are those that begin one of the tenant's rows.
        let tenant = scopes.tenant(number);
        let id = tenant + (number * 104_729 % scopes.rows) as i64;
        let body = "SELECT body FROM documents WHERE tenant = $1 AND id = $2";
        let body: String = pipeline.postgres.query_one(body, &[&tenant, &id]).await?.get(0);
        let words: Vec<_> = body.split(' ').take(length).collect();
        let request = |at: Option<i64>| json!({"scope": {"tenant": tenant}, "text": words.join(" "), "any": is_any, "at": at});
        // They take turns, so that noise falls on all alike.
        let (now, _) = times.of(OURS, served.find(request(None))).await?;
        // A large scope's history is read whole, and a few questions show that.
        if scopes.tenants > 1 || number < WARM_UP + 5 {
            let (pinned, _) = times.of("Pinned", served.find(request(Some(served.pin)))).await?;
            ensure!(now == pinned, "{words:?} finds {now:?}, and {pinned:?} at a pin");
        }
        let found = times
            .of(THEIRS, in_postgres(pipeline, tenant, &words.join(if is_any { "|" } else { "&" })))
            .await?;
        ensure!(now.len() == found && found > 0, "{words:?} finds {now:?}, and {found} rows in PostgreSQL");
    }
    Ok(times)
}

pub async fn run(largest: u64, figures: &mut Figures) -> Result<()> {
    let pipeline = Pipeline::create("search").await?;
    during("making the rows", pipeline.postgres.batch_execute(&fill(largest))).await?;
    pipeline.postgres.batch_execute("VACUUM ANALYZE documents").await?;
    Served::install(&pipeline, STREAM).await?;
    let served = Served::load(&pipeline).await?;
    for scopes in Scopes::all(largest) {
        for (kind, length, is_any) in KINDS {
            let label = scopes.label(kind);
            let ratio = during(&label, measure(&pipeline, &served, &scopes, length, is_any))
                .await?
                .record(&label, figures);
            let most = if scopes.rows < 10_000 { 3.0 } else { 1.0 };
            figures.target(format_args!("Search of {label}: p95, times PostgreSQL's"), ratio, AtMost(most));
        }
    }
    served.server.stop().await?;
    pipeline.discard().await
}
