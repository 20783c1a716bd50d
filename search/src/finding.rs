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
    pub cursor: Option<String>,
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

pub async fn find(rows: Rows<'_>, question: &Question, request: &Request) -> Result<Found> {
    match question {
        Question::Search { text, vector } => search(rows, text.as_ref(), vector.as_deref(), request).await,
        Question::Get => {
            let candidates = rows.by_keys(request.keys.as_deref().unwrap_or_default()).await?;
            Ok(Found { candidates, ..Found::default() })
        }
        Question::List { order, cursor } => list(rows, order, cursor.as_ref(), request).await,
    }
}

async fn list(rows: Rows<'_>, order: &Order, cursor: Option<&Cursor>, request: &Request) -> Result<Found> {
    let (candidates, has_more) = rows.page(order, cursor, request.limit()).await?;
    let after = |last: &Candidate| {
        let (listing, value) =
            (cursor::listing(rows.scope, request), order.value_of(rows.scope.stream(), last)?);
        Ok::<_, Failure>(Cursor { listing, at: rows.at, after: last.key.clone(), value }.to_text())
    };
    let cursor = candidates.last().filter(|_| has_more).map(after).transpose()?;
    Ok(Found { candidates, cursor, ..Found::default() })
}

async fn search(
    rows: Rows<'_>,
    text: Option<&Text>,
    vector: Option<&[f32]>,
    request: &Request,
) -> Result<Found> {
    let (text, vector) = tokio::join!(
        OptionFuture::from(text.map(|text| text_arm(rows, text, request))),
        OptionFuture::from(vector.map(|vector| vector_arm(rows, vector, request)))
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
        cursor: None,
        is_approximate,
    })
}

fn fused(arms: &[&'static str], lists: Vec<Vec<Candidate>>) -> Vec<Candidate> {
    let fused = fuse(lists, |candidate| candidate.key.clone()).into_iter().map(|fused| Candidate {
        score: if arms.len() > 1 { Some(fused.score) } else { fused.item.score },
        ranks: arms.iter().zip(fused.ranks).filter_map(|(name, rank)| Some((*name, rank?))).collect(),
        ..fused.item
    });
    fused.collect()
}

/// Ranks a search's `admitted` candidates as if there had been no others.
pub fn among_themselves(arms: &[&'static str], admitted: &[Candidate]) -> Vec<Candidate> {
    let of_arm = |arm: &&str| {
        let mut list: Vec<_> = admitted.iter().filter(|row| row.ranks.contains_key(arm)).cloned().collect();
        list.sort_by_key(|row| row.ranks[arm]);
        list
    };
    fused(arms, arms.iter().map(of_arm).collect())
}

fn unconfigured(rows: Rows<'_>, arm: &str) -> Failure {
    Failure::new(
        Code::NotFound,
        format!("stream {} has no {arm} column to search", rows.scope.stream().name()),
        format!("set `search.{arm}`, and run `tidemark init`"),
    )
}

async fn text_arm(rows: Rows<'_>, text: &Text, request: &Request) -> Result<Vec<Candidate>> {
    if rows.scope.stream().search.text.is_empty() {
        return Err(unconfigured(rows, "text"));
    }
    rows.matching(text, request.any, request.limit()).await
}

/// Also says whether it is approximate.
async fn vector_arm(rows: Rows<'_>, vector: &[f32], request: &Request) -> Result<(Vec<Candidate>, bool)> {
    let stream = rows.scope.stream();
    let (place, column) =
        stream.field(stream.search.vector.as_ref().ok_or_else(|| unconfigured(rows, "vector"))?)?;
    let (nearest, is_approximate) = rows.nearest(column, vector, request.limit(), request.exact).await?;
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
