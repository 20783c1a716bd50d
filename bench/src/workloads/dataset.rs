//! The table that is measured, and its pipeline.

use anyhow::Result;

use crate::compare::Comparison;
use crate::output::during;
use crate::pipeline::Pipeline;

pub const TABLE: &str = "items";

/// The values after the key for the row numbered `n`. With a bigint key, a row has 300 bytes. The body is
/// hexadecimal noise, so that no stage gains more from compression than it would on real text.
pub const VALUES: &str = "n, 0, n % 1000000 / 100.0, (ARRAY['received', 'approved', 'returned'])[n % 3 + 1], \
     clock_timestamp(), encode(sha512(int8send(n)) || sha512(int8send(-n)), 'hex')";

#[derive(Clone, Copy)]
pub enum KeyType {
    Bigint,
    Uuid,
}

pub struct Dataset {
    pub pipeline: Pipeline,
    pub rows: u64,
    /// The column by which rows are numbered from 1, and which has an index if any such column does.
    position: &'static str,
}

impl Dataset {
    /// Fills the table and runs `init`, which leaves the first load owed.
    pub async fn create(key: KeyType, rows: u64) -> Result<Self> {
        let (key_type, key, position) = match key {
            KeyType::Bigint => ("bigint", "n", "id"),
            KeyType::Uuid => ("uuid", "md5(n::text)::uuid", "number"),
        };
        let pipeline = Pipeline::create(&format!("bench_{key_type}")).await?;
        let fill = format!(
            "CREATE TABLE {TABLE} (
                 id {key_type} NOT NULL, number bigint NOT NULL, revision int NOT NULL, amount numeric(12, 2),
                 status text NOT NULL, updated_at timestamptz NOT NULL, body text);
             INSERT INTO {TABLE} SELECT {key}, {VALUES} FROM (SELECT generate_series(1, {rows}::bigint)) g (n);
             ALTER TABLE {TABLE} ADD PRIMARY KEY (id)"
        );
        during("filling the table", pipeline.postgres.batch_execute(&fill)).await?;
        pipeline.configure(&[TABLE])?;
        pipeline.run("init", &[0]).await?;
        let dataset = Self { pipeline, rows, position };
        dataset.settle().await?;
        Ok(dataset)
    }

    /// Does the upkeep that a bulk write leaves owing, which would otherwise fall into the measurement.
    pub async fn settle(&self) -> Result<()> {
        for sql in [&format!("VACUUM ANALYZE {TABLE}"), "CHECKPOINT"] {
            during("vacuuming", self.pipeline.postgres.batch_execute(sql)).await?;
        }
        Ok(())
    }

    pub async fn require_equal(&self) -> Result<()> {
        let comparison = Comparison::of(&self.pipeline, TABLE, self.position);
        during("comparing every row", comparison).await?.require_equal(TABLE)
    }
}
