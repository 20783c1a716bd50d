//! What the passes over several streams share: one connection, one survey, one wait, and one look at the end for
//! changes to their tables.

use std::collections::BTreeMap;
use std::time::Instant;

use tidemark_connect::postgres::RowReader;
use tidemark_connect::suspension::Trouble;
use tidemark_connect::{Error, Result, failpoint};
use tidemark_control::{Store, Survey};
use tidemark_rules::Seq;
use tidemark_rules::suspension::Cause;
use tidemark_rules::verdict::State;

use crate::pass::Pass;
use crate::subject::Subject;
use crate::{Depth, Options, Progress, Reconciler, StreamReport};

/// A larger table has a round of its own, which a change to another table does not interrupt.
const MAX_SHARING_ROWS: u64 = 20_000;

pub struct Round<'a> {
    pub reconciler: &'a Reconciler,
    pub store: Store,
    pub survey: Survey,
}

impl<'a> Round<'a> {
    /// For one stream, or for all.
    pub async fn open(reconciler: &'a Reconciler, only: Option<&str>) -> Result<Self> {
        let store = reconciler.connect().await?;
        Ok(Self { survey: store.follow(only).await?, store, reconciler })
    }

    /// Why each suspended stream is.
    async fn troubles(&self) -> Result<BTreeMap<String, Trouble>> {
        let (of_producer, mut troubles) =
            tokio::try_join!(self.store.suspensions(), self.reconciler.clickhouse.suspensions())?;
        for stream in self.survey.streams.iter().map(|stream| stream.binding().name()) {
            troubles.extend(of_producer.trouble(stream).map(|trouble| (stream.to_owned(), trouble.clone())));
        }
        Ok(troubles)
    }

    fn reader(&self, stream: &str) -> Result<RowReader> {
        let surveyed = self.survey.stream(stream)?;
        let max_row_bytes = self.reconciler.config.producer.max_row_bytes.as_u64() as usize;
        match surveyed.blocked() {
            Some(problem) => Err(problem.clone().into()),
            None => Ok(RowReader::new(surveyed.binding().clone(), max_row_bytes)),
        }
    }

    /// Waits until all that has committed is served, since until then most differences would only be rows on their way.
    async fn catch_up(&self, readers: &[RowReader]) -> Result<()> {
        let Reconciler { clickhouse, patience, .. } = self.reconciler;
        let (head, mut ledger) = (self.store.head(&self.survey.outbox).await?, clickhouse.ledger().await?);
        for schema in readers.iter().map(|reader| &reader.binding.schema) {
            if ledger.covered(schema) < Some(head) {
                patience.served(clickhouse, schema, head).await?;
                ledger = clickhouse.ledger().await?;
            }
        }
        Ok(())
    }

    async fn check_may_write(&self) -> Result<()> {
        let Reconciler { clickhouse, config, .. } = self.reconciler;
        self.store.check_may_write(&self.survey.pipeline, clickhouse, config).await
    }

    pub async fn check_not_ahead(&self, served: Seq) -> Result<()> {
        if served > self.store.pipeline().await?.intent.watermark {
            return Err(Error::changed(
                "the copy is ahead of PostgreSQL, which has gone back in time or is the wrong database",
            ));
        }
        Ok(())
    }

    /// For streams that have caught up.
    async fn subjects(&self, readers: Vec<RowReader>) -> Result<Vec<Result<Subject<'_>>>> {
        let (clickhouse, streams) =
            (&self.reconciler.clickhouse, readers.iter().map(|it| it.binding.name()).collect::<Vec<_>>());
        let (tables, books) = tokio::try_join!(clickhouse.tables_among(&streams), clickhouse.books())?;
        let subjects: Vec<_> =
            readers.into_iter().map(|rows| Subject::new(self, rows, &tables, &books)).collect();
        let served = subjects.iter().flatten().map(|subject| subject.first_served).max();
        self.check_not_ahead(served.unwrap_or(0)).await.map(|()| subjects)
    }

    /// Waits until the stream has caught up, its loads included.
    pub async fn subject(&self, stream: &str) -> Result<Subject<'_>> {
        let readers = vec![self.reader(stream)?];
        // A lock or a migration may be over in a moment. Any other suspension would only be waited for in vain.
        let is_lasting =
            |it: &Trouble| it.cause != Cause::Blocked && it.cause.reason().state() == State::NotWhole;
        if let Some(trouble) = self.troubles().await?.remove(stream).filter(is_lasting) {
            return Err(trouble.in_words(stream).into());
        }
        readers[0].probe(&self.store).await?;
        self.check_may_write().await?;
        let loading = || async {
            let loads =
                self.store.loads_of(Some(stream)).await?.into_iter().filter(|load| !load.has_failed());
            let scanned: Vec<_> = loads.map(|load| (load.id, load.scanned)).collect();
            Ok((scanned.is_empty(), scanned))
        };
        let (is_loaded, _) = loading().await?;
        // First, so that a pipeline that is stuck is known by the one thing that all of its streams wait for.
        self.catch_up(&readers).await?;
        if !is_loaded {
            self.reconciler.patience.until("a load", loading).await?;
            self.catch_up(&readers).await?;
        }
        self.subjects(readers).await?.remove(0)
    }

    /// Fails if a table has changed since the survey, which would make the comparisons meaningless.
    pub async fn check_unchanged(&self, subjects: &[&Subject<'_>]) -> Result<()> {
        let streams: Vec<_> = subjects.iter().map(|subject| subject.table.stream()).collect();
        let tables = self.reconciler.clickhouse.tables_among(&streams).await?;
        let has_table = |subject: &&Subject<'_>| tables.iter().any(|table| table.uuid == subject.table.uuid);
        if subjects.iter().all(has_table) && self.store.is_current(&self.survey).await? {
            Ok(())
        } else {
            Err(Error::changed("a table changed during the pass"))
        }
    }

    /// Records how the passes ended, once their tables are known not to have changed.
    async fn conclude(&self, passes: Vec<Pass<'_>>) -> Result<()> {
        failpoint("before_conclusion");
        // A TRUNCATE in the middle of a walk yields no suspect, and must not pass for a clean result.
        let walked: Vec<_> = passes.iter().filter_map(Pass::walked).collect();
        if !walked.is_empty() {
            self.check_unchanged(&walked).await?;
        }
        for pass in &passes {
            pass.retry_parked().await?;
        }
        let (books, mut endings) = (self.reconciler.clickhouse.books().await?, Vec::new());
        for pass in passes {
            endings.extend(pass.end(&books).await?);
        }
        let transaction = self.store.begin().await?;
        for ending in endings {
            ending.record(&transaction).await?;
        }
        transaction.commit().await
    }

    pub async fn pass(
        &self,
        options: Options,
        report: &mut StreamReport,
        progress: Progress<'_>,
    ) -> Result<()> {
        let subject = self.subject(&report.stream).await?;
        let estimate = self.store.estimate_rows(subject.binding(), None).await?;
        let mut pass = Pass::new(&subject, options, report, progress);
        pass.run(estimate).await?;
        self.conclude(vec![pass]).await
    }

    /// Makes the passes that are short and need no waiting of their own. The other streams get no report.
    pub async fn short_passes(
        &self,
        streams: &[&str],
        options: Options,
        progress: Progress<'_>,
    ) -> Result<Vec<StreamReport>> {
        let (troubles, loads) = (self.troubles().await?, self.store.loads().await?);
        let is_calm =
            |stream: &&&str| !troubles.contains_key(**stream) && loads.iter().all(|it| it.stream != **stream);
        let (mut readers, mut estimates) = (Vec::new(), Vec::new());
        for reader in streams.iter().filter(is_calm).filter_map(|stream| self.reader(stream).ok()) {
            if let Ok(estimate) = self.store.estimate_rows(&reader.binding, None).await
                && (estimate <= MAX_SHARING_ROWS || options.depth == Depth::Summary)
                && reader.probe(&self.store).await.is_ok()
            {
                readers.push(reader);
                estimates.push(estimate);
            }
        }
        if readers.is_empty() {
            return Ok(Vec::new());
        }
        self.check_may_write().await?;
        self.catch_up(&readers).await?;
        let subjects = self.subjects(readers).await?.into_iter().zip(estimates);
        let subjects: Vec<_> =
            subjects.filter_map(|(subject, estimate)| Some((subject.ok()?, estimate))).collect();
        let mut reports: Vec<_> = subjects
            .iter()
            .map(|(subject, _)| StreamReport::new(subject.table.stream(), options.depth))
            .collect();
        let (mut passes, mut outcomes) = (Vec::new(), Vec::new());
        for ((subject, estimate), report) in subjects.iter().zip(&mut reports) {
            let (mut pass, began) = (Pass::new(subject, options, report, progress), Instant::now());
            let outcome = Box::pin(pass.run(*estimate)).await;
            passes.extend(outcome.is_ok().then_some(pass));
            outcomes.push((outcome, began.elapsed()));
        }
        let concluded = self.conclude(passes).await;
        for (report, (outcome, took)) in reports.iter_mut().zip(outcomes) {
            report.end(outcome.and(concluded.clone()), took);
        }
        Ok(reports)
    }
}
