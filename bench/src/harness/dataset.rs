//! The tables that one trial measures, in databases and topics of their own.

use std::process::Command;
use std::sync::atomic::{AtomicU32, Ordering};

use anyhow::Result;

use super::meter::{Measurement, Meter};
use super::topics::{Topics, until};
use crate::compare::Comparison;
use crate::output::during;
use crate::pipeline::Pipeline;
use crate::process::{beside, succeed};

pub const TABLE: &str = "items";

/// The columns after the key. With a bigint key, a row has 300 bytes.
pub const COLUMNS: &str = "number bigint NOT NULL, revision int NOT NULL, amount numeric(12, 2), \
     status text NOT NULL, updated_at timestamptz NOT NULL, body text";

/// Their values for the row numbered `n`. The body is hexadecimal noise, so that no stage gains more from
/// compression than it would on real text.
pub const VALUES: &str = "n, 0, n % 1000000 / 100.0, (ARRAY['received', 'approved', 'returned'])[n % 3 + 1], \
     clock_timestamp(), encode(sha512(int8send(n)) || sha512(int8send(-n)), 'hex')";

/// In each transaction of a backlog. One for all would make PostgreSQL spill Debezium's changes to disk.
const TRANSACTION_ROWS: u64 = 1000;

#[derive(Clone, Copy)]
pub enum KeyType {
    Bigint,
    Uuid,
    /// Text in a language's order.
    Collated,
}

pub struct Dataset {
    pub pipeline: Pipeline,
    pub topics: Topics,
    pub tables: Vec<String>,
    pub rows: u64,
    /// The column by which rows are numbered from 1, and which has an index if any such column does.
    position: &'static str,
}

impl Dataset {
    /// Runs `script`, which must make `tables`.
    pub async fn with_tables(tables: Vec<String>, script: &str) -> Result<Self> {
        static TRIALS: AtomicU32 = AtomicU32::new(1);
        let pipeline = Pipeline::create(&format!("trial{}", TRIALS.fetch_add(1, Ordering::Relaxed))).await?;
        during("filling the tables", pipeline.postgres.batch_execute(script)).await?;
        Ok(Self { topics: Topics::of(&pipeline.name)?, pipeline, tables, rows: 0, position: "id" })
    }

    /// One full table, which nothing captures yet.
    pub async fn filled(key: KeyType, rows: u64) -> Result<Self> {
        let (key_type, key, position) = match key {
            KeyType::Bigint => ("bigint", "n", "id"),
            KeyType::Uuid => ("uuid", "md5(n::text)::uuid", "number"),
            KeyType::Collated => {
                ("text COLLATE \"en-x-icu\"", "initcap(left(md5(n::text), 12)) || '-' || n", "number")
            }
        };
        let fill = format!(
            "CREATE TABLE {TABLE} (id {key_type} NOT NULL, {COLUMNS});
             INSERT INTO {TABLE} SELECT {key}, {VALUES} FROM (SELECT generate_series(1, {rows}::bigint)) g (n);
             ALTER TABLE {TABLE} ADD PRIMARY KEY (id)"
        );
        Ok(Self { rows, position, ..Self::with_tables(vec![TABLE.to_owned()], &fill).await? })
    }

    /// Runs `tidemark init`, which leaves the first load owed. `settings` end the file.
    pub async fn capture(&self, settings: &str) -> Result<()> {
        let tables: Vec<_> = self.tables.iter().map(String::as_str).collect();
        self.pipeline.write_file(&(self.pipeline.configure(&tables)? + settings))?;
        self.pipeline.run("init", &[0]).await.map(drop)
    }

    /// Updates every row once, in an order unrelated to its key.
    pub async fn scatter_updates(&self) -> Result<()> {
        // Only a nested loop updates the rows in the order of the shuffled keys.
        let update = format!(
            "DO $$ DECLARE ids bigint[]; BEGIN
                 FOR ids IN SELECT array_agg(n ORDER BY hashint8(-n)) FROM generate_series(1, {}::bigint) n
                             GROUP BY abs(hashint8(n)::bigint) % {} LOOP
                     SET LOCAL enable_hashjoin = off; SET LOCAL enable_mergejoin = off;
                     SET LOCAL enable_material = off; SET LOCAL synchronous_commit = off;
                     UPDATE {TABLE} SET revision = revision + 1, updated_at = clock_timestamp()
                       FROM unnest(ids) n WHERE id = n;
                     COMMIT;
                 END LOOP;
             END $$",
            self.rows,
            self.rows.div_ceil(TRANSACTION_ROWS)
        );
        Ok(during("updating every row", self.pipeline.postgres.batch_execute(&update)).await?)
    }

    /// Does the upkeep that earlier writes leave owing, which would otherwise fall into the measurement.
    pub async fn settle(&self) -> Result<()> {
        for sql in [&format!("VACUUM ANALYZE {}", self.tables.join(", ")), "CHECKPOINT"] {
            during("vacuuming", self.pipeline.postgres.batch_execute(sql)).await?;
        }
        let merges = "SELECT count() FROM system.merges";
        until("merges ended", async || Ok(self.pipeline.clickhouse(merges).await?.trim() == "0")).await?;
        succeed("sync", &mut Command::new("sync")).await.map(drop)
    }

    /// Returns once Kafka has every load, and all that is committed now.
    pub async fn until_published(&self) -> Result<()> {
        let (pipeline, name) = (&self.pipeline, &self.pipeline.name);
        let head = format!("SELECT coalesce(max(seq), 0) FROM {}", pipeline.outbox());
        let head: i64 = pipeline.postgres.query_one(&head, &[]).await?.get(0);
        let sql = format!(
            "SELECT greatest(max(loaded_through), {head}) FROM tidemark_{name}.streams
             HAVING NOT EXISTS (SELECT FROM tidemark_{name}.loads)"
        );
        let needed = pipeline.postgres.prepare(&sql).await?;
        let needed = async || Ok(pipeline.postgres.query_opt(&needed, &[]).await?.map(|row| row.get(0)));
        self.topics.until_published(needed).await
    }

    /// `tidemark wait`, which is called only near the end: its queries would be a load that the peers are spared.
    pub async fn until_served(&self) -> Result<()> {
        self.until_published().await?;
        self.until_stored().await
    }

    pub async fn until_stored(&self) -> Result<()> {
        self.topics.until_consumed(1).await?;
        self.pipeline.served().await
    }

    /// Times a new producer and sink from their start until all is served, and requires that the copy is equal.
    pub async fn catch_up(&self) -> Result<Measurement> {
        self.settle().await?;
        let meter = Meter::start(&Vec::new())?;
        let stages = self.pipeline.start_stages()?;
        during("catching up", beside(&[&stages.producer, &stages.sink], self.until_served())).await?;
        let measurement = meter.stop(&stages.usages()?)?;
        stages.stop().await?;
        self.require_equal().await?;
        Ok(measurement)
    }

    pub async fn require_equal(&self) -> Result<()> {
        for table in &self.tables {
            let comparison = Comparison::of(&self.pipeline, table, self.position);
            during("comparing every row", comparison).await?.require_equal(table)?;
        }
        Ok(())
    }

    pub async fn discard(self) -> Result<()> {
        self.pipeline.discard().await?;
        self.topics.delete().await
    }
}
