//! Removes deleted and overwritten values from ClickHouse's tables.
//!
//! A delete is atomic only for each part, so removing a key's rows together would uncover an old version in one
//! part while the tombstone was already gone from another. The versions that a later one covers therefore go first,
//! that is verified, and only then do tombstones go.

mod expire;
mod purge;
mod schedule;

use std::collections::BTreeSet;
use std::time::Duration;

use serde::Serialize;
use tidemark_connect::clickhouse::{ClickHouse, PARKED, ParkedState, Table};
use tidemark_connect::kafka::{Kafka, PartitionReader, Reach};
use tidemark_connect::{Error, ErrorKind, Result, failpoint};
use tidemark_control::{Store, Survey};
use tidemark_rules::Seq;
use tidemark_rules::reclaim::removable_through;
use tidemark_schemas::clickhouse::history::history_table;
use tidemark_schemas::clickhouse::versions::Versions;
use tidemark_schemas::clickhouse::{literal, rows_table};

use self::purge::Purge;

#[derive(Clone, Debug, Default, Serialize)]
pub struct Reclaimed {
    pub stream: String,
    /// Versions that were deleted or overwritten.
    pub versions_removed: u64,
    pub tombstones_removed: u64,
    /// Kept because Kafka could still replay an older version. They hold only their keys.
    pub tombstones_kept: u64,
    /// Rows that had expired, and were first made tombstones.
    pub expired: u64,
    /// Versions that no retained pin needs.
    pub history_removed: u64,
    /// The lowest watermark that can still be pinned.
    pub pin_floor: Option<Seq>,
    /// Changes above this are left to the next run.
    pub watermark: Seq,
    pub bytes_before: u64,
    pub bytes_after: u64,
}

pub struct Reclaimer<'a> {
    store: &'a Store,
    survey: &'a Survey,
    clickhouse: &'a ClickHouse,
    /// Without it, nothing says which tombstones may go.
    kafka: Option<Kafka>,
    purge: Purge<'a>,
}

impl<'a> Reclaimer<'a> {
    /// With `dry_run` it only counts. `patience` is how long a server may leave a step untouched.
    pub fn new(
        (store, survey): (&'a Store, &'a Survey),
        clickhouse: &'a ClickHouse,
        kafka: Option<Kafka>,
        dry_run: bool,
        patience: Duration,
    ) -> Self {
        Self { store, survey, clickhouse, kafka, purge: Purge { clickhouse, dry_run, patience } }
    }

    /// `None` if ClickHouse has no table of it.
    pub async fn stream(&mut self, name: &str) -> Result<Option<Reclaimed>> {
        let mut earlier = self.clickhouse.tables_of(name).await?;
        let Some(table) = earlier.pop() else { return Ok(None) };
        if table.awaits_swap() {
            return Err(Error::refused(
                format!("stream {name} is being rebuilt, and its view still reads the old table"),
                "run this again after `tidemark wait`; the old table is dropped at the swap",
            ));
        }
        table.check_engine()?;
        let tables: Vec<_> = earlier.iter().chain([&table]).flat_map(names_of).collect();
        let bytes_before = self.purge.bytes(&tables).await?;
        let mut done = Reclaimed { stream: name.to_owned(), bytes_before, ..Reclaimed::default() };
        if !earlier.is_empty() && !self.purge.dry_run {
            Box::pin(self.clickhouse.carry_archive(name)).await?;
        }
        // The view has left these, so no reader can see them empty out.
        for old in &earlier {
            for name in names_of(old) {
                match self.purge.delete(&name, "1").await {
                    // A sink has dropped it meanwhile.
                    Err(error) if error.kind == ErrorKind::Missing => {}
                    removed => done.versions_removed += removed?,
                }
            }
            self.purge.delete(PARKED, &of_table(&old.uuid)).await?;
        }
        if let Ok(stream) = self.survey.stream(name) {
            done.expired = Box::pin(self.expire(stream.binding(), &table)).await?;
        }
        Box::pin(self.newest_generation(&table, &mut done)).await?;
        done.bytes_after = self.purge.bytes(&tables).await?;
        if !self.purge.dry_run {
            self.store.note_reclaimed(name).await?;
        }
        Ok(Some(done))
    }

    /// The same for the streams that were removed and whose tables stayed. Records of tables that are gone go too.
    pub async fn leftovers(&mut self) -> Result<Vec<Reclaimed>> {
        // In this order, since a table is made before its first record.
        let (parked, tables) = (self.clickhouse.tables_with_parked().await?, self.clickhouse.tables().await?);
        for gone in parked.iter().filter(|uuid| tables.iter().all(|table| table.uuid != **uuid)) {
            self.purge.delete(PARKED, &of_table(gone)).await?;
        }
        let removed: BTreeSet<_> =
            tables.iter().map(Table::stream).filter(|name| self.survey.stream(name).is_err()).collect();
        let mut done = Vec::new();
        for name in removed {
            done.extend(self.stream(name).await?);
        }
        Ok(done)
    }

    async fn newest_generation(&mut self, table: &Table, done: &mut Reclaimed) -> Result<()> {
        let books = self.clickhouse.books().await?;
        let served = books.served(table.schema()).unwrap_or(0);
        let has_hole = books.open_holes(table) > 0;
        if has_hole && self.survey.stream(table.stream()).is_ok() {
            return Err(Error::refused(
                format!("stream {} has a hole", table.stream()),
                "close it with `tidemark reconcile --once --repair`",
            ));
        }
        // A replay could fill a hole with a version below a tombstone.
        let removable = if has_hole { 0 } else { self.removable(table, served).await };
        (done.history_removed, done.pin_floor) = self.prune_history(table, served, removable).await?;

        let (purge, rows) = (&self.purge, rows_table(table.schema()));
        let tombstones = |range: String| {
            format!("SELECT count() FROM {} FINAL WHERE _deleted AND {range}", table.queries.table())
        };
        done.versions_removed +=
            purge.delete_covered(&rows, &Versions::of_rows(table.schema(), served)).await?;
        done.tombstones_removed = self.clickhouse.count(&tombstones(format!("_seq <= {removable}"))).await?;
        done.tombstones_kept =
            self.clickhouse.count(&tombstones(format!("_seq > {removable} AND _seq <= {served}"))).await?;
        failpoint("after_buried_versions");
        purge.delete(&rows, &format!("_deleted AND _seq <= {removable}")).await?;
        done.watermark = served;

        if self.clickhouse.tables_with_parked().await?.contains(&table.uuid) {
            self.delete_under_parked(table, done).await?;
            self.clear_parked(table, removable.min(done.pin_floor.unwrap_or(Seq::MAX))).await?;
        }
        Ok(())
    }

    async fn removable(&mut self, table: &Table, served: Seq) -> Seq {
        let Some(kafka) = &self.kafka else { return 0 };
        let topic = kafka.names().topic_of(table.schema());
        match kafka.blocking(move |kafka| oldest_events(kafka, &topic)).await {
            Ok(oldest) => removable_through(served, oldest),
            Err(error) => {
                tracing::warn!("tombstones are kept, since Kafka cannot say what it could replay: {error}");
                self.kafka = None;
                0
            }
        }
    }

    /// Returns the versions that no retained pin needed, and the floor.
    async fn prune_history(&self, table: &Table, served: Seq, removable: Seq) -> Result<(u64, Option<Seq>)> {
        let (clickhouse, schema) = (self.clickhouse, table.schema());
        let (Some(retention), Some(floor)) = (schema.serving.pin_retention, clickhouse.floor(table).await?)
        else {
            return Ok((0, None));
        };
        let floor = floor
            .max(clickhouse.count(&clickhouse.history(schema).due_floor(retention, served)).await? as Seq);
        // Readers look at the floor after they have read, so it rises before anything goes.
        if !self.purge.dry_run {
            clickhouse.raise_floor(table, floor).await?;
            failpoint("after_floor");
        }
        // A seed's floor can lie above the served watermark, and versions up to it may still be on their way.
        let (settled, history) = (floor.min(served), history_table(schema));
        let covered = self.purge.delete_covered(&history, &Versions::of_rows(schema, settled)).await?;
        let spent =
            self.purge.delete(&history, &format!("_deleted AND _seq <= {}", settled.min(removable))).await?;
        Ok((covered + spent, Some(floor)))
    }

    /// A parked record covers the older versions of its key, as its tombstone would have.
    async fn delete_under_parked(&self, table: &Table, done: &mut Reclaimed) -> Result<()> {
        let history = done.pin_floor.map(|floor| (history_table(table.schema()), floor.min(done.watermark)));
        let tables: Vec<_> =
            history.into_iter().chain([(rows_table(table.schema()), done.watermark)]).collect();
        let mut page = Vec::new();
        loop {
            page = self
                .clickhouse
                .parked(std::slice::from_ref(table), ParkedState::Dropped, page.last())
                .await?;
            if page.is_empty() {
                return Ok(());
            }
            for (name, through) in &tables {
                let records: Vec<_> = page.iter().filter(|record| record.seq <= *through).collect();
                if let Some(uncovered) = self.clickhouse.uncovered_by(table, &records, *through).await? {
                    done.versions_removed += self.purge.delete(name, &uncovered).await?;
                }
            }
        }
    }

    /// A closed record keeps only its key, until no replay can park it again and no pin lies before its repair.
    async fn clear_parked(&self, table: &Table, through: Seq) -> Result<()> {
        let of_table = of_table(&table.uuid);
        if !self.purge.dry_run {
            self.clickhouse.strip_parked(&of_table).await?;
        }
        self.purge.delete_covered(PARKED, &Versions::of_parked(&of_table)).await?;
        let spent = format!("{of_table} AND state = 2 AND mended_at <= {through}");
        self.purge.delete(PARKED, &spent).await.map(drop)
    }
}

/// The tables that hold a generation's values.
fn names_of(table: &Table) -> Vec<String> {
    let history = table.history.as_ref().map(|_| history_table(table.schema()));
    history.into_iter().chain([rows_table(table.schema())]).collect()
}

fn of_table(uuid: &str) -> String {
    format!("table_uuid = {}", literal(uuid))
}

fn oldest_events(kafka: &Kafka, topic: &str) -> Result<Vec<Seq>> {
    let reader = PartitionReader::new(kafka)?;
    let mut oldest = Vec::new();
    let partitions = kafka.describe(&[topic.to_owned()])?.get(topic).map_or(0, |info| info.partitions);
    for partition in 0..partitions as i32 {
        let end = reader.end(topic, partition, Reach::Written)?;
        oldest.extend(reader.first_event(topic, partition, 0..end)?.map(|(.., seq)| seq));
    }
    Ok(oldest)
}
