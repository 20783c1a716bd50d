//! One pass over one stream: drives the walk, counts what is confirmed, and applies the brake.

use std::collections::HashSet;
use std::time::{Duration, Instant};

use tidemark_connect::clickhouse::{Books, ParkedRecord, ParkedState};
use tidemark_connect::{Error, ErrorKind, Result, failpoint, metrics};
use tidemark_rules::batching::{KeyBudget, PageSize};
use tidemark_rules::comparison::brakes;
use tidemark_schemas::binding::Problem;

use crate::checkpoint::{Checkpoint, Ending, Premise};
use crate::confirm::Finding;
use crate::report::{Depth, StreamReport};
use crate::subject::{Key, Subject};
use crate::walk::Position;
use crate::{Options, Progress};

/// The bytes of rows that one chunk may stream past.
const CHUNK_BYTES: usize = 64 << 20;
/// How many chunks are read at once where PostgreSQL has no part in it. Each of the copy's parts has such keys from all
/// over, and is read in whole granules.
const SORTED_CHUNKS: usize = 3;
/// Confirming waits for the served watermark, so suspects are gathered up to this many, up to a
/// [`KeyBudget`], or for this long.
const MAX_SUSPECTS: usize = 10_000;
const CHECKPOINT_INTERVAL: Duration = Duration::from_secs(5);
/// With more deletions to hold back than this, or than a [`KeyBudget`] admits, they are found again by a second walk.
const MAX_HELD: usize = 20_000;

#[derive(Clone, Copy, PartialEq)]
enum Deletions {
    /// Nothing is deleted until the whole walk has shown how much that would be.
    Hold,
    AtOnce,
    /// The second walk, which counts nothing and repairs only these.
    Only,
}

pub struct Pass<'a> {
    subject: &'a Subject<'a>,
    options: Options,
    report: &'a mut StreamReport,
    progress: Progress<'a>,
    deletions: Deletions,
    held: Vec<Finding>,
    held_keys: KeyBudget,
    /// What the brake's share is a share of.
    brake_rows: Option<u64>,
    brake: Option<Problem>,
    /// Of a full pass that has walked both sides.
    premise: Option<Premise>,
}

impl<'a> Pass<'a> {
    pub fn new(
        subject: &'a Subject<'a>,
        options: Options,
        report: &'a mut StreamReport,
        progress: Progress<'a>,
    ) -> Self {
        let deletions = if options.allow_deletes { Deletions::AtOnce } else { Deletions::Hold };
        Self {
            subject,
            options,
            report,
            progress,
            deletions,
            held: Vec::new(),
            held_keys: KeyBudget::default(),
            brake_rows: None,
            brake: None,
            premise: None,
        }
    }

    /// `estimate` is of PostgreSQL's rows. Nothing counts until [`Self::end`].
    pub async fn run(&mut self, estimate: u64) -> Result<()> {
        self.report.watermark = Some(self.subject.first_served);
        let outcome = match self.options.depth {
            Depth::Summary => self.summary(estimate).await,
            Depth::Partitions => self.partitions().await,
            Depth::Full => self.full(estimate).await,
        };
        match outcome {
            // It may come of a migration, after which the pass starts again.
            Err(error) if error.kind != ErrorKind::Unavailable => {
                self.subject.check_unchanged().await.and(Err(error))
            }
            outcome => outcome,
        }
    }

    async fn summary(&mut self, estimate: u64) -> Result<()> {
        let subject = self.subject;
        let stored = subject
            .clickhouse
            .count(&format!("SELECT count() FROM {}", subject.table.queries.table()))
            .await?;
        let keys = subject.sample(estimate, stored).await?;
        (self.report.source_rows, self.report.copy_rows, self.report.compared) =
            (estimate, stored, keys.len() as u64);
        // Only the half of the sample that came from the copy can need deleting.
        self.brake_rows = Some(keys.len() as u64 / 2);
        self.settle(subject.suspects_among(keys).await?).await?;
        if !self.applies_brake().await? {
            let held = std::mem::take(&mut self.held);
            self.repair(&held).await?;
        }
        Ok(())
    }

    /// A partition that has gone or was emptied gains no row, so only the copy's keys are suspects.
    async fn partitions(&mut self) -> Result<()> {
        let (subject, mut settled) = (self.subject, Vec::new());
        self.deletions = Deletions::AtOnce;
        for resync in subject.store.resyncs().await? {
            let Some(slice) = resync.slice.filter(|_| resync.stream == self.report.stream) else { continue };
            let mut after = None;
            loop {
                let keys = subject.keys_within(&slice, after.as_ref(), MAX_SUSPECTS).await?;
                let Some(last) = keys.last() else { break };
                after = Some(last.clone());
                self.report.compared += keys.len() as u64;
                self.settle(keys).await?;
            }
            settled.push(resync.id);
        }
        if self.options.repair && !settled.is_empty() {
            subject.retry_parked().await?;
        }
        if self.report.unmended() == 0 {
            subject.store.settle_resyncs(settled).await?;
        }
        Ok(())
    }

    async fn full(&mut self, estimate: u64) -> Result<()> {
        let (subject, runner) = (self.subject, self.options.runner);
        let resyncs = subject.store.begin_resyncs(&self.report.stream).await?;
        // Renaming a label waits for no writer, and the key that one has queued under the old label will find no row.
        let binding = subject.binding();
        if !resyncs.is_empty()
            && (binding.keyless.is_some() || binding.table_key_columns().any(|column| column.is_enum()))
        {
            subject.outlast_writers().await?;
        }
        // A table without its trigger may be one that is still being restored.
        if resyncs.iter().any(|resync| resync.explained) && !subject.binding().loses_changes() {
            self.deletions = Deletions::AtOnce;
        }
        let premise = Premise {
            table_uuid: subject.table.uuid.clone(),
            schema: subject.table.schema().rank(),
            files: binding.source.table.members.values().map(|member| member.file).collect(),
            resyncs: resyncs.iter().map(|resync| resync.id).collect(),
            holes: match subject.has_holes {
                true => subject.clickhouse.open_holes(std::slice::from_ref(&subject.table)).await?,
                false => Vec::new(),
            },
            repair: self.options.repair,
            brake: self.deletions == Deletions::Hold,
        };
        let mut position = Position::START;
        if let Some(checkpoint) = subject.take_up(runner, &premise, self.options.resume).await? {
            (position, *self.report) = (checkpoint.position, checkpoint.report);
        }

        failpoint("before_walk");
        self.walk(position, Some(&premise), estimate).await?;
        if self.options.repair && self.deletions == Deletions::Hold && !self.applies_brake().await? {
            let held = std::mem::take(&mut self.held);
            if held.len() as u64 == self.report.deletions() {
                self.repair(&held).await?;
            } else {
                self.deletions = Deletions::Only;
                self.walk(Position::START, None, estimate).await?;
            }
        }
        self.premise = Some(premise);
        Ok(())
    }

    /// Its subject, if it has walked both sides.
    pub fn walked(&self) -> Option<&'a Subject<'a>> {
        self.premise.as_ref().map(|_| self.subject)
    }

    pub async fn retry_parked(&self) -> Result<()> {
        if self.options.repair && self.premise.as_ref().is_some_and(|premise| !premise.resyncs.is_empty()) {
            self.subject.retry_parked().await?;
        }
        Ok(())
    }

    /// `books` must have been read after [`Self::retry_parked`].
    pub async fn end(mut self, books: &Books) -> Result<Option<Ending<'a>>> {
        if books.parked(&self.subject.table) > 0 && self.options.depth != Depth::Partitions {
            self.count_parked().await?;
        }
        let Some(premise) = self.premise else { return Ok(None) };
        self.subject.ending(self.options.runner, premise, self.report, self.brake).await.map(Some)
    }

    async fn walk(&mut self, mut position: Position, premise: Option<&Premise>, estimate: u64) -> Result<()> {
        let subject = self.subject;
        let [mut usual_page, mut sorted_page] = [1, SORTED_CHUNKS].map(|chunks| {
            let max_rows = subject.config.chunk_rows.get() * chunks;
            PageSize::new(max_rows.min(self.options.rows_per_second.unwrap_or(usize::MAX)), CHUNK_BYTES)
        });
        let (mut suspects, mut gathered) = (HashSet::new(), KeyBudget::default());
        let (mut settled_at, mut moved_at) = (Instant::now(), Instant::now());
        while position != Position::End {
            let began = Instant::now();
            let page =
                if matches!(position, Position::Sorted { .. }) { &mut sorted_page } else { &mut usual_page };
            let chunk = match subject.chunk(&position, page.rows()).await {
                Ok(chunk) => chunk,
                Err(error)
                    if error.kind == ErrorKind::Busy && moved_at.elapsed() < subject.config.patience =>
                {
                    continue;
                }
                Err(error) => return Err(error),
            };
            moved_at = Instant::now();
            let rows = chunk.source_rows.max(chunk.copy_rows);
            page.record(rows, chunk.bytes);
            if self.deletions != Deletions::Only {
                if matches!((&position, &chunk.next), (Position::Both(_), Position::Sorting { .. })) {
                    *self.report = StreamReport {
                        watermark: self.report.watermark,
                        ..StreamReport::new(&self.report.stream, Depth::Full)
                    };
                    (self.held, self.held_keys, suspects) = Default::default();
                }
                self.report.source_rows += chunk.source_rows as u64;
                self.report.copy_rows += chunk.copy_rows as u64;
                self.report.compared = self.report.source_rows.max(self.report.copy_rows);
                (self.progress)(
                    &self.report.stream,
                    self.report.source_rows.midpoint(self.report.copy_rows),
                    estimate,
                );
            }
            chunk.suspects.iter().for_each(|key| _ = gathered.admits(key));
            suspects.extend(chunk.suspects);
            position = chunk.next;
            if suspects.len() >= MAX_SUSPECTS
                || gathered.is_spent()
                || settled_at.elapsed() > CHECKPOINT_INTERVAL
                || position == Position::End
            {
                self.settle(suspects.drain().collect()).await?;
                if let Some(premise) = premise.filter(|_| position != Position::End) {
                    let checkpoint = Checkpoint {
                        premise: premise.clone(),
                        position: position.clone(),
                        report: self.report.clone(),
                    };
                    subject.save_checkpoint(self.options.runner, Some(&checkpoint)).await?;
                    failpoint("after_checkpoint");
                }
                (settled_at, gathered) = (Instant::now(), KeyBudget::default());
            }
            if let Some(rate) = self.options.rows_per_second {
                tokio::time::sleep_until((began + Duration::from_secs_f64(rows as f64 / rate as f64)).into())
                    .await;
            }
        }
        Ok(())
    }

    async fn settle(&mut self, suspects: Vec<Key>) -> Result<()> {
        let subject = self.subject;
        for suspects in suspects.chunks(MAX_SUSPECTS) {
            let confirmed = subject.confirm(suspects.to_vec()).await?;
            self.report.rechecked += suspects.len() as u64;
            let (deletions, mut repairs): (Vec<_>, Vec<_>) =
                confirmed.findings.into_iter().partition(|finding| finding.kind.repair_deletes());
            if self.deletions == Deletions::Only {
                self.repair(&deletions).await?;
                continue;
            }
            for finding in deletions.iter().chain(&repairs) {
                *self.report.differences.entry(finding.kind).or_default() += 1;
                self.report.sample(finding.kind.name(), || subject.shown(&finding.key));
                // The full pass that follows a summary finds the same rows again.
                if self.options.depth != Depth::Summary {
                    metrics::DIFFERENCES.with_label_values(&[&self.report.stream, finding.kind.name()]).inc();
                }
            }
            for key in &confirmed.in_flight {
                self.report.unchecked += 1;
                self.report.sample("unchecked", || subject.shown(key));
            }
            if self.deletions == Deletions::AtOnce {
                repairs.extend(deletions);
            } else if self.options.repair && !deletions.is_empty() {
                self.brake_rows().await?;
                let fitting = deletions.into_iter().take(MAX_HELD - self.held.len());
                self.held.extend(fitting.filter(|finding| self.held_keys.admits(&finding.key)));
            }
            self.repair(&repairs).await?;
        }
        Ok(())
    }

    /// The copy's rows, counted before the pass has added many.
    async fn brake_rows(&mut self) -> Result<u64> {
        let subject = self.subject;
        Ok(match self.brake_rows {
            Some(rows) => rows,
            None => {
                *self.brake_rows.insert(subject.clickhouse.count(&subject.table.queries.count_live()).await?)
            }
        })
    }

    /// Whether the deletions that were found have to wait. All else has been repaired by now.
    async fn applies_brake(&mut self) -> Result<bool> {
        let (deletions, share) = (self.report.deletions(), self.subject.config.max_delete_share);
        if deletions == 0 || !self.options.repair || self.deletions != Deletions::Hold {
            return Ok(false);
        }
        let rows = self.brake_rows().await?;
        if brakes(deletions, rows, share) {
            let (subject, stream) = (self.subject, &self.report.stream);
            let resyncs = subject.store.resyncs_with_queued(subject.survey).await?;
            let is_explained = resyncs.iter().any(|resync| resync.stream == *stream && resync.explained);
            if is_explained && self.options.depth == Depth::Full && !subject.binding().loses_changes() {
                return Err(Error::changed("a change that takes many rows away came during the pass"));
            }
            let brake = Problem::new(
                format!(
                    "the pass ended with nothing deleted, because {deletions} of {rows} rows are not in PostgreSQL, \
                     which is above `max_delete_share` ({share})"
                ),
                format!(
                    "check that this is the right database and that no rows are hidden from its role, then run \
                     `tidemark reconcile --once --repair --allow-deletes {}`",
                    self.report.stream
                ),
            );
            (self.report.braked, self.brake) = (Some(brake.to_string()), Some(brake));
        }
        Ok(self.report.braked.is_some())
    }

    async fn repair(&mut self, findings: &[Finding]) -> Result<()> {
        if self.options.repair {
            let repaired = self.subject.repair(findings).await?;
            self.report.repaired += repaired;
            metrics::REPAIRS.with_label_values(&[&self.report.stream]).inc_by(repaired);
        }
        Ok(())
    }

    async fn count_parked(&mut self) -> Result<()> {
        let mut rows = [0; 2];
        for (rows, state) in rows.iter_mut().zip([ParkedState::Waiting, ParkedState::Dropped]) {
            let count =
                |page: &[ParkedRecord]| *rows += page.iter().filter(|record| record.seq > 0).count() as u64;
            self.subject.each_parked_page(state, count).await?;
        }
        (self.report.parked, self.report.dropped) = (rows[0], rows[1].saturating_sub(rows[0]));
        Ok(())
    }
}
