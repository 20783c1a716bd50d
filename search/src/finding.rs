//! Finds an operation's candidates in the copy. A search runs its arms side by side, and fuses what they give.

use futures_util::future::OptionFuture;
use tidemark_rules::fusion::fuse;
use tidemark_schemas::codec::{Cursor, cell_json};

use crate::listing::Order;
use crate::query::{Candidate, Rows};
use crate::text::Text;
use crate::{Code, Degradation, Failure, Request, Result, cursor, vector};

/// What the copy gave.
#[derive(Default)]
pub struct Found {
    pub candidates: Vec<Candidate>,
    pub degraded: Vec<Degradation>,
    /// A listing goes on after the candidates.
    pub has_more: bool,
    pub is_approximate: bool,
    /// Those of a search that gave candidates.
    pub arms: Vec<&'static str>,
}

/// A request's own part, checked before any server is asked.
pub enum Question {
    Search { text: Option<Text>, vector: Option<Vec<f32>> },
    Get,
    List { order: Order, cursor: Option<Cursor> },
}

/// `depth` is the most rows for each arm, or for a page.
pub async fn find(rows: Rows<'_>, question: &Question, request: &Request, depth: usize) -> Result<Found> {
    match question {
        Question::Search { text, vector } => {
            search(rows, text.as_ref(), vector.as_deref(), request, depth).await
        }
        Question::Get => {
            let candidates = rows.by_keys(request.keys.as_deref().unwrap_or_default()).await?;
            Ok(Found { candidates, ..Found::default() })
        }
        Question::List { order, cursor } => {
            let (candidates, has_more) = rows.page(order, cursor.as_ref(), depth).await?;
            Ok(Found { candidates, has_more, ..Found::default() })
        }
    }
}

impl Found {
    /// Where a listing goes on from.
    pub fn cursor(&self, rows: Rows<'_>, order: &Order, request: &Request) -> Result<Option<String>> {
        let Some(last) = self.candidates.last().filter(|_| self.has_more) else { return Ok(None) };
        let (listing, value) =
            (cursor::listing(rows.scope, request), order.value_of(rows.scope.stream(), last)?);
        Ok(Some(Cursor { listing, at: rows.at, after: last.key.clone(), value }.to_text()))
    }
}

async fn search(
    rows: Rows<'_>,
    text: Option<&Text>,
    vector: Option<&[f32]>,
    request: &Request,
    depth: usize,
) -> Result<Found> {
    let (text, vector) = tokio::join!(
        OptionFuture::from(text.map(|text| text_arm(rows, text, request, depth))),
        OptionFuture::from(vector.map(|vector| vector_arm(rows, vector, request, depth)))
    );
    let is_approximate = matches!(vector, Some(Ok((_, true))));
    let vector = vector.map(|outcome| outcome.map(|(nearest, _)| nearest));
    let (mut names, mut lists, mut failures) = (Vec::new(), Vec::new(), Vec::new());
    for (name, outcome) in [("text", text), ("vector", vector)] {
        match outcome {
            None => {}
            Some(Ok(list)) => {
                names.push(name);
                lists.push(list);
            }
            // A mistake in the request is the caller's to mend, and a stale table is worth another attempt.
            Some(Err(failure))
                if matches!(failure.code, Code::InvalidRequest | Code::TooLarge) || failure.is_stale =>
            {
                return Err(failure);
            }
            Some(Err(failure)) => failures.push((name, failure)),
        }
    }
    if lists.is_empty() && !failures.is_empty() {
        return Err(failures.swap_remove(0).1);
    }
    let degraded =
        failures.into_iter().map(|(missing, failure)| Degradation { missing, reason: failure.cause });
    Ok(Found {
        candidates: fused(&names, lists),
        arms: names,
        degraded: degraded.collect(),
        has_more: false,
        is_approximate,
    })
}

pub fn fused(arms: &[&'static str], lists: Vec<Vec<Candidate>>) -> Vec<Candidate> {
    let fused = fuse(lists, |candidate| candidate.key.clone()).into_iter().map(|fused| Candidate {
        score: if arms.len() > 1 { Some(fused.score) } else { fused.item.score },
        ranks: arms.iter().zip(fused.ranks).filter_map(|(name, rank)| Some((*name, rank?))).collect(),
        ..fused.item
    });
    fused.collect()
}

fn unconfigured(rows: Rows<'_>, arm: &str) -> Failure {
    Failure::new(
        Code::NotFound,
        format!("stream {} has no {arm} column to search", rows.scope.stream().name()),
        format!("set `search.{arm}`, and run `tidemark init`"),
    )
}

async fn text_arm(rows: Rows<'_>, text: &Text, request: &Request, depth: usize) -> Result<Vec<Candidate>> {
    if rows.scope.stream().search.text.is_empty() {
        return Err(unconfigured(rows, "text"));
    }
    rows.matching(text, request.any, depth).await
}

/// Also says whether it is approximate.
async fn vector_arm(
    rows: Rows<'_>,
    vector: &[f32],
    request: &Request,
    depth: usize,
) -> Result<(Vec<Candidate>, bool)> {
    let stream = rows.scope.stream();
    let (place, column) =
        stream.field(stream.search.vector.as_ref().ok_or_else(|| unconfigured(rows, "vector"))?)?;
    let (nearest, is_approximate) = rows.nearest(column, vector, depth, request.exact).await?;
    // Where no length is configured, the scope's own vectors tell a wrong one from an empty answer.
    if nearest.is_empty()
        && stream.search.dimensions.is_none()
        && let Some(row) = rows.with_vector(column, vector.len()).await?
    {
        let stored = cell_json(stream.table.layout().cells(&row.content)?[place], column.column_type)?;
        if let Some(stored) = stored.as_array().map(Vec::len).filter(|stored| *stored != vector.len()) {
            return Err(vector::wrong_dimensions(vector.len(), stored));
        }
    }
    Ok((nearest, is_approximate))
}
