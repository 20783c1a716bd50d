//! Scores the ranking of questions in prose on a judged collection, beside SQLite's FTS5 and PostgreSQL's `ts_rank`.

use std::path::Path;
use std::process::Command;

use anyhow::{Context, Result, ensure};
use serde::Deserialize;
use serde::de::DeserializeOwned;
use serde_json::{Value as Json, json};
use tempfile::TempDir;

use super::{HITS, OURS, Served, THEIRS};
use crate::harness::figures::Bound::AtLeast;
use crate::harness::figures::{Figures, Table};
use crate::pipeline::Pipeline;

const NDCG: Table = Table { title: "nDCG@10, in percent", shows_spread: false };
const STREAM: &str =
    "[stream.search]\nscope = []\ntext = ['title', 'body']\nmatch = 'words'\nlanguage = 'english'\n";
const FTS5: &str = "CREATE VIRTUAL TABLE documents USING fts5(title, body, tokenize = 'porter unicode61');
    INSERT INTO documents (rowid, title, body) SELECT value ->> 'id', value ->> 'title', value ->> 'body' FROM json_each(readfile('documents'));
    SELECT (SELECT json_group_array(rowid) FROM (SELECT rowid FROM documents(value) ORDER BY rank LIMIT 10)) FROM json_each(readfile('questions'))";

#[derive(Deserialize)]
struct Question {
    text: String,
    relevant: Vec<i64>,
}

fn read<T: DeserializeOwned>(path: &Path) -> Result<Vec<T>> {
    let text = std::fs::read_to_string(path).with_context(|| format!("cannot read {}", path.display()))?;
    let lines = serde_json::Deserializer::from_str(text.trim_start_matches('\u{feff}')).into_iter();
    lines
        .collect::<Result<_, _>>()
        .with_context(|| format!("{} is not as docs/performance.md describes it", path.display()))
}

/// With binary gains.
fn ndcg(ranked: &[i64], relevant: &[i64]) -> f64 {
    let gain = |place: usize| 1.0 / (place as f64 + 2.0).log2();
    let gained: f64 = (0..ranked.len()).filter(|place| relevant.contains(&ranked[*place])).map(gain).sum();
    gained / (0..relevant.len().min(HITS)).map(gain).sum::<f64>()
}

fn in_sqlite(documents: &Json, questions: &[Question]) -> Result<Vec<Vec<i64>>> {
    let any_word = |question: &Question| {
        let words = question.text.split(|c: char| !c.is_alphanumeric()).filter(|word| !word.is_empty());
        words.map(|word| format!("\"{word}\"")).collect::<Vec<_>>().join(" OR ")
    };
    let folder = TempDir::new()?;
    std::fs::write(folder.path().join("documents"), documents.to_string())?;
    std::fs::write(
        folder.path().join("questions"),
        questions.iter().map(any_word).collect::<Json>().to_string(),
    )?;
    let output = Command::new("sqlite3").args([":memory:", FTS5]).current_dir(folder.path()).output();
    let output = output.context("cannot run sqlite3; install it")?;
    ensure!(output.status.success(), "sqlite3 failed: {}", String::from_utf8_lossy(&output.stderr));
    Ok(serde_json::Deserializer::from_slice(&output.stdout).into_iter().collect::<Result<_, _>>()?)
}

pub async fn run(folder: &Path, figures: &mut Figures) -> Result<()> {
    let documents = Json::Array(read(&folder.join("documents.jsonl"))?);
    let mut questions: Vec<Question> = read(&folder.join("queries.jsonl"))?;
    questions.retain(|question| !question.relevant.is_empty());
    let pipeline = Pipeline::create("relevance").await?;
    let create = "CREATE TABLE documents (id bigint PRIMARY KEY, title text, body text,
         words tsvector GENERATED ALWAYS AS (to_tsvector('english', coalesce(title, '') || ' ' || coalesce(body, ''))) STORED)";
    pipeline.postgres.batch_execute(create).await?;
    let fill =
        "INSERT INTO documents SELECT id, title, body FROM jsonb_populate_recordset(NULL::documents, $1)";
    pipeline.postgres.execute(fill, &[&documents]).await?;
    Served::install(&pipeline, &format!("exclude = ['words']\n{STREAM}")).await?;
    let (served, mut ours, mut theirs) = (Served::load(&pipeline).await?, Vec::new(), Vec::new());
    let ranked = format!(
        "SELECT id FROM documents, CAST(replace(plainto_tsquery('english', $1)::text, '&', '|') AS tsquery) any_word
         WHERE words @@ any_word ORDER BY ts_rank(words, any_word) DESC, id LIMIT {HITS}"
    );
    for Question { text, .. } in &questions {
        ours.push(served.find(json!({"text": text, "any": true})).await?.0);
        theirs.push(pipeline.postgres.query(&ranked, &[text]).await?.iter().map(|row| row.get(0)).collect());
    }
    let row = format!("{} questions", questions.len());
    for (contender, rankings) in
        [(OURS, ours), ("SQLite", in_sqlite(&documents, &questions)?), (THEIRS, theirs)]
    {
        ensure!(rankings.len() == questions.len(), "{contender} has not answered every question");
        let sum: f64 =
            rankings.iter().zip(&questions).map(|(ranked, question)| ndcg(ranked, &question.relevant)).sum();
        figures.record(NDCG, &row, contender, 100.0 * sum / questions.len() as f64);
    }
    figures.target("Relevance: nDCG@10 in percent", figures.median(NDCG, &row, OURS), AtLeast(36.0));
    served.server.stop().await?;
    pipeline.discard().await
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_later_place_gains_less() {
        assert_eq!([ndcg(&[1, 2, 9], &[2, 1]), ndcg(&[8, 9, 1], &[1]), ndcg(&[], &[1])], [1.0, 0.5, 0.0]);
    }
}
