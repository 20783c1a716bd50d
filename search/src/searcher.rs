//! Answers a request: the watermark, then the rows, then the books again and the guard.

use std::collections::BTreeMap;
use std::sync::Arc;

use futures_util::future::OptionFuture;
use tidemark_connect::clickhouse::ClickHouse;
use tidemark_connect::config::Config;
use tidemark_connect::{failpoint, metrics};
use tidemark_rules::fusion::fuse;
use tidemark_rules::guard::{Reason, withholds};
use tidemark_schemas::codec::cell_json;

use crate::allowance::{Allowance, Turns};
use crate::answer::check_elements;
use crate::catalog::Catalog;
use crate::cursor;
use crate::filter::Filter;
use crate::guard::Guard;
use crate::query::{Candidate, Rows};
use crate::standing::Sighting;
use crate::{
    Answer, Code, Degradation, Failure, Hit, Operation, Request, Result, Scope, archived, standing, terms,
    vector,
};

pub struct Searcher {
    clickhouse: ClickHouse,
    catalog: Catalog,
    guard: Guard,
    turns: Arc<Turns>,
}

/// What the copy gave.
#[derive(Default)]
struct Found {
    candidates: Vec<Candidate>,
    degraded: Vec<Degradation>,
    cursor: Option<String>,
}

/// A request's own part, checked before any server is asked.
enum Question {
    Search { terms: Option<Vec<String>>, vector: Option<Vec<f32>> },
    Get,
    List { after: Option<Vec<u8>> },
}

impl Searcher {
    /// Connections come from the environment, and are made when they are needed.
    pub fn new(config: &Config) -> tidemark_connect::Result<Self> {
        let searched = config.streams.iter().filter(|stream| stream.search.is_some());
        Ok(Self {
            clickhouse: ClickHouse::from_environment(&config.names())?,
            catalog: Catalog::new(searched.map(|stream| stream.name.clone()).collect()),
            guard: Guard::new(config),
            turns: Turns::new(config.producer.max_row_bytes.as_u64() as usize),
        })
    }

    /// Takes up what `init` has changed. A process that lives long calls this now and then.
    pub async fn refresh(&self) -> tidemark_connect::Result<()> {
        self.catalog.refresh(&self.clickhouse).await
    }

    pub async fn answer(&self, stream: &str, operation: Operation, request: &Request) -> Result<Answer> {
        request.check(operation)?;
        match self.attempt(stream, operation, request).await {
            Err(failure) if failure.is_stale => {
                self.refresh().await?;
                self.attempt(stream, operation, request).await
            }
            outcome => outcome,
        }
    }

    async fn attempt(&self, stream: &str, operation: Operation, request: &Request) -> Result<Answer> {
        let scope = &Scope::new(self.catalog.stream(&self.clickhouse, stream).await?, &request.scope)?;
        let stream = scope.stream();
        if stream.search.has_policies && !stream.search.guard {
            return Err(Failure::unguarded(format!(
                "stream {} reads a table with row-level security, and its guard is off",
                stream.name()
            )));
        }
        // A migration may have added the column or the label since the tables were listed.
        let filters = &Filter::parse_all(stream, &request.filters)
            .map_err(|failure| Failure { is_stale: true, ..failure })?;
        let cursor =
            request.cursor.as_ref().map(|text| cursor::decode(text, scope, &request.filters)).transpose()?;
        let at = match &cursor {
            Some(cursor) if request.at.is_some_and(|at| Some(at) != cursor.at) => {
                return Err(Failure::invalid("`at` is not the cursor's own pin", "leave it out"));
            }
            Some(cursor) => cursor.at,
            None => request.at,
        };
        let question = match operation {
            Operation::Search => Question::Search {
                terms: request.text.as_deref().map(terms::parse).transpose()?,
                vector: (request.vector.as_ref())
                    .map(|given| vector::check(&stream.search, given, request.space.as_deref()))
                    .transpose()?,
            },
            Operation::Get => Question::Get,
            Operation::List => Question::List { after: cursor.map(|cursor| cursor.after) },
        };

        let suffices = |seen: &Sighting| at.is_some() && Some(seen.served) >= at.max(request.at_least);
        let known = stream.last_sighting().filter(suffices);
        let seen = match known {
            Some(seen) => seen,
            None => {
                standing::served(&self.clickhouse, stream, request.at_least, at.is_some(), request.wait())
                    .await?
            }
        };
        let rows = Rows {
            clickhouse: &self.clickhouse,
            scope,
            filters,
            at,
            allowance: &Allowance::new(&self.turns),
        };
        let unpinned = match (&question, at) {
            (Question::List { after: None }, None) => {
                match self.read(Rows { at: Some(seen.served), ..rows }, &question, request, seen).await {
                    Err(failure) if failure.code == Code::Unpinnable => Some(failure.cause),
                    outcome => return outcome,
                }
            }
            (Question::List { .. }, None) => Some("the listing began without a pin".to_owned()),
            _ => None,
        };
        let mut answer = self.read(rows, &question, request, seen).await?;
        answer.degraded.extend(unpinned.map(|reason| Degradation { missing: "pin", reason }));
        for degradation in &answer.degraded {
            metrics::SEARCH_DEGRADED.with_label_values(&[stream.name(), degradation.missing]).inc();
        }
        Ok(answer)
    }

    async fn read(
        &self,
        rows: Rows<'_>,
        question: &Question,
        request: &Request,
        seen: Sighting,
    ) -> Result<Answer> {
        let (stream, watermark) = (rows.scope.stream(), rows.at.unwrap_or(seen.served));
        if let Some(pin) = rows.at {
            standing::check_before(stream, pin, seen.served)?;
        }
        failpoint("before_read");
        rows.allowance.start_over();
        let found = find(rows, question, request).await?;
        let (whole, verdicts) = tokio::join!(
            standing::check_after(&self.clickhouse, stream, rows.at, seen),
            self.judge(rows, &found.candidates)
        );
        let (whole, (verdicts, has_policies)) = (whole?, verdicts?);
        check_elements(stream, &found.candidates)?;
        let (mut hits, mut dropped) = (Vec::new(), BTreeMap::new());
        for (candidate, verdict) in found.candidates.into_iter().zip(verdicts) {
            match verdict {
                None => hits.push(Hit::new(stream, candidate)?),
                Some(reason) => {
                    // A count would say which words a hidden row has.
                    if !has_policies {
                        *dropped.entry(reason).or_default() += 1;
                    }
                    metrics::SEARCH_DROPPED.with_label_values(&[stream.name(), reason.name()]).inc();
                }
            }
        }
        Ok(Answer {
            stream: stream.name().to_owned(),
            watermark,
            pinned: rows.at.is_some(),
            whole,
            guarded: stream.search.guard,
            hits,
            dropped,
            degraded: found.degraded,
            cursor: found.cursor,
            allowance: rows.allowance.clone(),
        })
    }

    /// Why each candidate is withheld, if it is, and whether policies had a say. Without the guard, the copy's own
    /// expiry is all there is to go by.
    async fn judge(&self, rows: Rows<'_>, candidates: &[Candidate]) -> Result<(Vec<Option<Reason>>, bool)> {
        let search = &rows.scope.stream().search;
        if (candidates.is_empty() && !search.has_policies) || !search.guard {
            let expired = candidates.iter().map(|candidate| candidate.is_expired.then_some(Reason::Expired));
            return Ok((expired.collect(), false));
        }
        let mut found =
            self.guard.look_up(rows.scope, rows.filters, candidates, rows.allowance.is_large()).await?;
        // A policy can judge only a row that PostgreSQL has.
        if !found.has_policies {
            archived::stand_in(rows, candidates, &mut found.current).await?;
        }
        let withheld =
            found.current.into_iter().map(|row| withholds(row, rows.at.is_some(), found.has_policies));
        Ok((withheld.collect(), found.has_policies))
    }
}

async fn find(rows: Rows<'_>, question: &Question, request: &Request) -> Result<Found> {
    match question {
        Question::Search { terms, vector } => {
            search(rows, terms.as_deref(), vector.as_deref(), request.limit()).await
        }
        Question::Get => {
            let candidates = rows.by_keys(request.keys.as_deref().unwrap_or_default()).await?;
            Ok(Found { candidates, ..Found::default() })
        }
        Question::List { after } => list(rows, after.as_deref(), request).await,
    }
}

async fn list(rows: Rows<'_>, after: Option<&[u8]>, request: &Request) -> Result<Found> {
    let (candidates, has_more) = rows.page(after, request.limit()).await?;
    let last = candidates.last().filter(|_| has_more);
    let cursor = last.map(|last| cursor::encode(rows.scope, &request.filters, rows.at, &last.key));
    Ok(Found { candidates, cursor, ..Found::default() })
}

async fn search(
    rows: Rows<'_>,
    terms: Option<&[String]>,
    vector: Option<&[f32]>,
    limit: usize,
) -> Result<Found> {
    let (text, vector) = tokio::join!(
        OptionFuture::from(terms.map(|terms| text_arm(rows, terms, limit))),
        OptionFuture::from(vector.map(|vector| vector_arm(rows, vector, limit)))
    );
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
    let fused = fuse(lists, |candidate| candidate.key.clone()).into_iter().map(|fused| Candidate {
        score: if names.len() > 1 { Some(fused.score) } else { fused.item.score },
        ranks: names.iter().zip(fused.ranks).filter_map(|(name, rank)| Some((*name, rank?))).collect(),
        ..fused.item
    });
    let degraded =
        failures.into_iter().map(|(missing, failure)| Degradation { missing, reason: failure.cause });
    Ok(Found { candidates: fused.collect(), degraded: degraded.collect(), cursor: None })
}

fn unconfigured(rows: Rows<'_>, arm: &str) -> Failure {
    Failure::new(
        Code::NotFound,
        format!("stream {} has no {arm} column to search", rows.scope.stream().name()),
        format!("set `search.{arm}`, and run `tidemark init`"),
    )
}

async fn text_arm(rows: Rows<'_>, terms: &[String], limit: usize) -> Result<Vec<Candidate>> {
    if rows.scope.stream().search.text.is_empty() {
        return Err(unconfigured(rows, "text"));
    }
    rows.matching(terms, limit).await
}

async fn vector_arm(rows: Rows<'_>, vector: &[f32], limit: usize) -> Result<Vec<Candidate>> {
    let stream = rows.scope.stream();
    let (place, column) =
        stream.field(stream.search.vector.as_ref().ok_or_else(|| unconfigured(rows, "vector"))?)?;
    let nearest = rows.nearest(column, vector, limit).await?;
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
    Ok(nearest)
}
