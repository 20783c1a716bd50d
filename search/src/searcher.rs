//! Answers a request: the watermark, then the rows, then the checks on the table beside the guard.

use std::collections::BTreeMap;
use std::pin::pin;
use std::sync::Arc;

use futures_util::FutureExt;
use tidemark_connect::clickhouse::ClickHouse;
use tidemark_connect::config::Config;
use tidemark_connect::{Error, failpoint, metrics};
use tidemark_rules::guard::{Reason, withholds};
use tokio::sync::SetOnce;

use crate::allowance::{Allowance, Turns};
use crate::answer::check_elements;
use crate::catalog::Catalog;
use crate::cursor;
use crate::filter::Filter;
use crate::finding::{Found, Question, find};
use crate::guard::Guard;
use crate::listing::Order;
use crate::query::{Candidate, Rows};
use crate::standing::Sighting;
use crate::text::Text;
use crate::{
    Answer, Code, Degradation, Failure, Hit, Operation, Request, Result, Scope, archived, policies, standing,
    vector,
};

pub struct Searcher {
    clickhouse: ClickHouse,
    catalog: Catalog,
    guard: Guard,
    turns: Arc<Turns>,
}

/// A request's candidates, with what is known of each and of the copy.
struct Judged {
    found: Found,
    seen: Sighting,
    whole: bool,
    verdicts: Vec<Option<Reason>>,
    has_policies: bool,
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
        let may_be_new = |failure| Failure { is_stale: true, ..failure };
        let filters = &Filter::parse_all(stream, &request.filters).map_err(may_be_new)?;
        let cursor = request.cursor.as_ref().map(|text| cursor::decode(text, scope, request)).transpose()?;
        let at = match &cursor {
            Some(cursor) if request.at.is_some_and(|at| Some(at) != cursor.at) => {
                return Err(Failure::invalid("`at` is not the cursor's own pin", "leave it out"));
            }
            Some(cursor) => cursor.at,
            None => request.at,
        };
        let question = match operation {
            Operation::Search => Question::Search {
                text: request
                    .text
                    .as_ref()
                    .map(|given| Text::parse(stream, given, request.any))
                    .transpose()?,
                vector: (request.vector.as_ref())
                    .map(|given| vector::check(&stream.search, given, request.space.as_deref()))
                    .transpose()?,
            },
            Operation::Get => Question::Get,
            Operation::List => Question::List {
                order: Order::parse(stream, request.newest_first.as_ref()).map_err(may_be_new)?,
                cursor,
            },
        };

        let (sighting, allowance) = (&SetOnce::new(), &Allowance::new(&self.turns));
        let rows = Rows { clickhouse: &self.clickhouse, scope, filters, at, allowance, sighting };
        let mut sight = pin!(self.sight(rows, request).fuse());
        // Otherwise what comes before the rows, such as counting words, need not wait for the watermark.
        if at.is_some() || request.at_least.is_some() || operation == Operation::List {
            sight.as_mut().await?;
        }
        let unpinned = match (&question, at) {
            (Question::List { cursor: None, .. }, None) => {
                match self
                    .read(Rows { at: Some(sighting.wait().await.served), ..rows }, &question, request)
                    .await
                {
                    Err(failure) if failure.code == Code::Unpinnable => Some(failure.cause),
                    outcome => return outcome,
                }
            }
            (Question::List { .. }, None) => Some("the listing began without a pin".to_owned()),
            _ => None,
        };
        let mut answer = tokio::select! {
            biased;
            Err(failure) = sight => Err(failure),
            answer = self.read(rows, &question, request) => answer,
        }?;
        answer.degraded.extend(unpinned.map(|reason| Degradation { missing: "pin", reason }));
        for degradation in &answer.degraded {
            metrics::SEARCH_DEGRADED.with_label_values(&[stream.name(), degradation.missing]).inc();
        }
        Ok(answer)
    }

    /// A watermark that was served stays so, which saves a pinned read from asking again.
    async fn sight(&self, rows: Rows<'_>, request: &Request) -> Result<()> {
        let (stream, is_pinned) = (rows.scope.stream(), rows.at.is_some());
        let suffices = |seen: &Sighting| is_pinned && Some(seen.served) >= rows.at.max(request.at_least);
        let known = stream.last_sighting().filter(suffices);
        _ = rows.sighting.set(match known {
            Some(seen) => seen,
            None => {
                standing::served(&self.clickhouse, stream, request.at_least, is_pinned, request.wait())
                    .await?
            }
        });
        Ok(())
    }

    async fn read(&self, rows: Rows<'_>, question: &Question, request: &Request) -> Result<Answer> {
        let stream = rows.scope.stream();
        if let Some(pin) = rows.at {
            standing::check_before(stream, pin, rows.sighting.wait().await.served)?;
        }
        failpoint("before_read");
        let text = if let Question::Search { text, .. } = question { text.clone() } else { None };
        let Judged { mut found, seen, whole, verdicts, has_policies } =
            self.find_judged(rows, question, request).await?;
        check_elements(stream, &found.candidates)?;
        let page_end = |found: &Found| match question {
            Question::List { order, .. } => found.cursor(rows, order, request),
            _ => Ok(None),
        };
        // Under policies it must name a row that may be seen.
        let mut cursor = if has_policies { None } else { page_end(&found)? };
        let mut dropped = BTreeMap::new();
        for (candidate, verdict) in std::mem::take(&mut found.candidates).into_iter().zip(verdicts) {
            match verdict {
                None => found.candidates.push(candidate),
                Some(reason) => {
                    // A count would say which words a hidden row has.
                    if !has_policies {
                        *dropped.entry(reason).or_default() += 1;
                    }
                    metrics::SEARCH_DROPPED.with_label_values(&[stream.name(), reason.name()]).inc();
                }
            }
        }
        if has_policies && matches!(question, Question::List { .. }) {
            policies::end_page(&mut found, request.limit())?;
            cursor = page_end(&found)?;
        } else if has_policies && !found.arms.is_empty() {
            policies::rank_again(&mut found, request.limit());
        }
        let admitted = found.candidates;
        // Highlighting large rows takes long enough to hold other requests up.
        let (shared, allowance) = (stream.clone(), rows.allowance.clone());
        let hits = tokio::task::spawn_blocking(move || {
            let _held = allowance;
            admitted.into_iter().map(|row| Hit::new(&shared, row, text.as_ref())).collect::<Result<_>>()
        });
        Ok(Answer {
            stream: stream.name().to_owned(),
            watermark: rows.at.unwrap_or(seen.served),
            pinned: rows.at.is_some(),
            whole,
            guarded: stream.search.guard,
            approximate: found.is_approximate,
            hits: hits.await.map_err(|_| Failure::busy())??,
            dropped,
            degraded: found.degraded,
            cursor,
            allowance: rows.allowance.clone(),
        })
    }

    /// Under policies it reads deeper until enough candidates may be seen.
    async fn find_judged(&self, rows: Rows<'_>, question: &Question, request: &Request) -> Result<Judged> {
        let stream = rows.scope.stream();
        let counts_rows =
            matches!(question, Question::Search { text: Some(Text::Words(_)), .. }) && !stream.has_policies();
        let mut depth = request.limit();
        loop {
            rows.allowance.start_over();
            let (found, is_vouched_for) = tokio::join!(
                find(rows, question, request, depth),
                standing::is_vouched_for(&self.clickhouse, stream)
            );
            let (found, seen) = (found?, *rows.sighting.wait().await);
            let (has_no_gap, verdicts) = tokio::join!(
                standing::check_after(&self.clickhouse, stream, rows.at, seen),
                self.judge(rows, &found.candidates)
            );
            let (whole, (verdicts, has_policies)) = (has_no_gap? & is_vouched_for?, verdicts?);
            if has_policies && counts_rows {
                return Err(
                    Error::changed("the table was given row-level security during the request").into()
                );
            }
            match policies::deeper(&found, &verdicts, depth, request.limit()).filter(|_| has_policies) {
                Some(deeper) => depth = deeper,
                None => return Ok(Judged { found, seen, whole, verdicts, has_policies }),
            }
        }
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
        rows.scope.stream().note_policies(found.has_policies);
        // A policy can judge only a row that PostgreSQL has.
        if !found.has_policies {
            archived::stand_in(rows, candidates, &mut found.current).await?;
        }
        let withheld =
            found.current.into_iter().map(|row| withholds(row, rows.at.is_some(), found.has_policies));
        Ok((withheld.collect(), found.has_policies))
    }
}
