//! Which keys have a parked record, so that a batch which has none of them need not read the records.

use std::collections::HashSet;
use std::time::{Duration, Instant};

use tidemark_connect::Result;
use tidemark_connect::clickhouse::{ClickHouse, ParkedState, Table};

use crate::batch::key_digest;

/// With more, every batch reads them.
const MAX_KEYS: i64 = 1_000_000;
/// Others can park one record and close another, which leaves the count as it was.
const LIFETIME: Duration = Duration::from_secs(600);

/// Of one table.
pub struct OpenRecords {
    count: i64,
    keys: HashSet<u64>,
    read_at: Instant,
}

impl OpenRecords {
    /// `count` is how many the books have.
    pub async fn read(clickhouse: &ClickHouse, table: &Table, count: i64) -> Result<Self> {
        let (mut keys, mut page) = (HashSet::new(), Vec::new());
        let mut has_more = count <= MAX_KEYS;
        while has_more {
            page = clickhouse.parked(std::slice::from_ref(table), ParkedState::Dropped, page.last()).await?;
            keys.extend(page.iter().filter_map(|record| Some(key_digest(&record.stored_key(table)?))));
            has_more = !page.is_empty();
        }
        Ok(Self { count, keys, read_at: Instant::now() })
    }

    pub fn is_current(&self, count: i64) -> bool {
        self.count == count && self.read_at.elapsed() < LIFETIME
    }

    pub fn may_have_any(&self, keys: &[u64]) -> bool {
        self.count > MAX_KEYS || keys.iter().any(|key| self.keys.contains(key))
    }
}
