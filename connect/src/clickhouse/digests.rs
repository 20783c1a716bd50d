//! The keys and digests of PostgreSQL's rows, which a pass has ClickHouse sort into its own order.

use serde::{Deserialize, Serialize};
use tidemark_rules::comparison::Digest;
use tidemark_schemas::clickhouse::ddl::DIGESTS;

use super::{ClickHouse, Table};
use crate::Result;

/// Those of one pass.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct Digests {
    pass: u64,
    written: u64,
}

impl Digests {
    pub fn of_new_pass() -> Self {
        Self { pass: fastrand::u64(..), written: 0 }
    }
}

impl ClickHouse {
    pub async fn add_digests(
        &self,
        table: &Table,
        to: Digests,
        rows: &[(Vec<u8>, Digest)],
    ) -> Result<Digests> {
        if !rows.is_empty() {
            let sql = format!(
                "INSERT INTO {} (pass, number, key, digest) FORMAT RowBinaryWithNamesAndTypes",
                self.table(DIGESTS)
            );
            self.insert(&sql, [table.layout().digest_rows(to.pass, to.written, rows)?.into()]).await?;
        }
        Ok(Digests { written: to.written + rows.len() as u64, ..to })
    }

    /// Yields the first `limit` above the key `after`, in the table's order. A key can come more than once.
    pub async fn digests_after(
        &self,
        table: &Table,
        Digests { pass, .. }: Digests,
        after: Option<&[u8]>,
        limit: usize,
        mut each: impl FnMut((Vec<u8>, Digest)),
    ) -> Result<()> {
        let mut bound = Vec::new();
        after.map(|key| table.layout().put_sorting_key(&mut bound, key)).transpose()?;
        // Each part is read a block ahead.
        let sql = format!(
            "SELECT key, digest FROM {} WHERE pass = {pass} AND key > unhex('{}') ORDER BY key LIMIT {limit} \
             SETTINGS max_threads = 1, max_block_size = 8192",
            self.table(DIGESTS),
            hex::encode(bound)
        );
        let row = |bytes: &[u8]| {
            let (row, length) = table.layout().read_digest_row(bytes)?;
            each(row);
            Ok(length)
        };
        self.stream(&sql, row).await
    }

    /// Whether none has expired or been deleted.
    pub async fn has_digests(&self, Digests { pass, written }: Digests) -> Result<bool> {
        // A resumed pass writes again what came after its checkpoint, and those must not stand in for lost ones.
        let sql = format!(
            "SELECT groupBitmap(number) FROM {} WHERE pass = {pass} AND number < {written}",
            self.table(DIGESTS)
        );
        Ok(self.count(&sql).await? >= written)
    }

    /// What cannot be dropped expires.
    pub async fn drop_digests(&self, Digests { pass, .. }: Digests) {
        if let Err(error) =
            self.execute(&format!("ALTER TABLE {} DROP PARTITION {pass}", self.table(DIGESTS))).await
        {
            tracing::warn!("a pass leaves its digests in ClickHouse for a week: {error}");
        }
    }
}
