//! Finds suspects, a chunk at a time. Each chunk is one short statement on each side.
//!
//! No order of keys is assumed to be shared. Where both databases are known to sort alike, one range is read
//! from each. Elsewhere each side is walked in its own order and its keys are looked up in the other, so that
//! PostgreSQL's collation never has to be reproduced.

use std::collections::HashSet;

use serde::{Deserialize, Serialize};
use tidemark_connect::postgres::{KeyBound, SourceRow};
use tidemark_connect::{Error, ErrorKind, Result};
use tidemark_rules::batching::KeyBudget;
use tidemark_rules::comparison::{Digest, unmatched};
use tidemark_schemas::partitions::Slice;
use tidemark_schemas::types::Kind;

use crate::subject::{Key, Subject};

/// A key weighs this much more than a value in a chunk's byte budget, since keys are held and values are not.
const KEY_WEIGHT: usize = 16;

/// Where a walk stands.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum Position {
    /// The same range of both sides.
    Both(KeyBound),
    /// The copy's rows, each looked up in PostgreSQL.
    Copy(Option<Key>),
    /// PostgreSQL's keys, each looked up in the copy.
    Source(KeyBound),
    /// The copy's rows in a range where it has many more than PostgreSQL. Every one is a suspect.
    Surplus {
        after: Key,
        upper: KeyBound,
    },
    End,
}

#[derive(Debug)]
pub struct Chunk {
    pub suspects: Vec<Key>,
    pub source_rows: usize,
    pub copy_rows: usize,
    pub bytes: usize,
    pub next: Position,
}

impl Chunk {
    fn empty(next: Position) -> Self {
        Self { suspects: Vec::new(), source_rows: 0, copy_rows: 0, bytes: 0, next }
    }
}

/// Some of the copy's keys in its own order, with the digests of the live ones.
struct CopyPage {
    live: Vec<(Key, Digest)>,
    /// The last key, if the page was full.
    more_after: Option<Key>,
}

impl Subject<'_> {
    pub fn start(&self) -> Position {
        let (binding, key) = (self.binding(), &self.table.schema().key);
        let sorts_alike = |(place, column): (usize, usize)| {
            let attribute = binding.attribute(&key[column]);
            place == column
                && match attribute.binary_kind().filter(|_| !attribute.is_array) {
                    Some(Kind::Text) => attribute.sorts_by_bytes && attribute.type_name != "bpchar",
                    // ClickHouse sorts a UUID by its second half.
                    None | Some(Kind::Uuid | Kind::Float32 | Kind::Float64) => false,
                    Some(_) => true,
                }
        };
        if binding.keyless.is_none() && binding.walk_order().into_iter().enumerate().all(sorts_alike) {
            Position::Both(None)
        } else {
            Position::Copy(None)
        }
    }

    /// Takes fewer than `rows` where their keys would not fit.
    pub async fn chunk(&self, position: &Position, mut rows: usize) -> Result<Chunk> {
        loop {
            let mut budget = KeyBudget::default();
            let chunk = self.read_chunk(position, rows, &mut budget).await?;
            if !budget.has_refused {
                return Ok(chunk);
            }
            rows = rows.min(budget.keys);
        }
    }

    /// The chunk is incomplete if `budget` has refused one of PostgreSQL's keys.
    async fn read_chunk(&self, position: &Position, rows: usize, budget: &mut KeyBudget) -> Result<Chunk> {
        match position {
            Position::Both(lower) => self.both_sides(lower, rows, budget).await,
            Position::Copy(after) => self.copy_side(after.as_ref(), rows).await,
            Position::Source(lower) => self.source_side(lower, rows, budget).await,
            Position::Surplus { after, upper } => {
                let page =
                    self.copy_page(Some(after), self.stored_bound(upper).flatten().as_ref(), rows).await?;
                let (copy_rows, next) = (page.live.len(), after_range(page.more_after, upper.clone()));
                Ok(Chunk {
                    suspects: page.live.into_iter().map(|(key, _)| key).collect(),
                    copy_rows,
                    ..Chunk::empty(next)
                })
            }
            Position::End => Ok(Chunk::empty(Position::End)),
        }
    }

    /// `None` for a bound that ClickHouse cannot hold.
    fn stored_bound(&self, bound: &KeyBound) -> Option<Option<Key>> {
        bound.as_ref().map(|parts| self.table.layout().key_prefix_from_text(parts)).transpose().ok()
    }

    async fn copy_page(&self, after: Option<&Key>, upper: Option<&Key>, rows: usize) -> Result<CopyPage> {
        let queries = &self.table.queries;
        let sql = queries
            .newest_page(&queries.key_between(after.map(Vec::as_slice), upper.map(Vec::as_slice))?, rows);
        let (mut page, mut seen) = (CopyPage { live: Vec::new(), more_after: None }, 0);
        let mut budget = KeyBudget::default();
        self.clickhouse
            .stored_rows(&self.table, &sql, |row| {
                if page.more_after.is_some() {
                    return;
                }
                let digest = self.table.layout().summarise(&row).content.filter(|_| budget.admits(row.key));
                page.live.extend(digest.map(|digest| (row.key.to_vec(), digest)));
                seen += 1;
                if seen == rows || budget.is_spent() {
                    page.more_after = Some(row.key.to_vec());
                }
            })
            .await?;
        Ok(page)
    }

    /// Yields a range that was measured to have `rows` rows, and gives up if it has since gained many more.
    async fn source_range(
        &self,
        range: (&KeyBound, &KeyBound),
        values: bool,
        rows: usize,
        mut each: impl FnMut(&SourceRow<'_>),
    ) -> Result<usize> {
        let (limit, mut seen) = (2 * rows + 1000, 0);
        let each = |row: SourceRow<'_>| {
            each(&row);
            seen += 1;
            Ok(())
        };
        self.rows.in_range(&self.store, None, range, values, limit, each).await?;
        if seen < limit {
            Ok(seen)
        } else {
            Err(Error::new(ErrorKind::Busy, "a range of keys grew while it was read", "run the pass again"))
        }
    }

    async fn source_chunk_end(&self, lower: &KeyBound, rows: usize) -> Result<KeyBound> {
        self.rows.chunk_end(&self.store, None, lower, rows).await
    }

    async fn both_sides(&self, lower: &KeyBound, rows: usize, budget: &mut KeyBudget) -> Result<Chunk> {
        let upper = self.source_chunk_end(lower, rows).await?;
        let (Some(after), Some(through)) = (self.stored_bound(lower), self.stored_bound(&upper)) else {
            return Ok(Chunk::empty(Position::Copy(None)));
        };
        let (mut digester, mut source) = (self.digester(), Vec::with_capacity(rows));
        let each =
            |row: &SourceRow<'_>| source.extend(digester.row(row).filter(|(key, _)| budget.admits(key)));
        let (source_rows, page) = tokio::join!(
            self.source_range((lower, &upper), true, rows, each),
            self.copy_page(after.as_ref(), through.as_ref(), 2 * rows + 1000)
        );
        let source_rows = match source_rows {
            // PostgreSQL fails over some row's values, so the keys are read first.
            Err(error) if error.kind == ErrorKind::BadData => {
                let mut keys = Vec::new();
                *budget = KeyBudget::default();
                let each =
                    |row: &SourceRow<'_>| keys.extend(digester.key(row).filter(|key| budget.admits(key)));
                let seen = self.source_range((lower, &upper), false, rows, each).await?;
                source = self.source_rows(&keys).await?.0.into_iter().collect();
                seen
            }
            seen => seen?,
        };
        let page = page?;
        let copy_rows = page.live.len();
        let (mut unseen, mut suspects) = unmatched(source, page.live);
        if page.more_after.is_some() {
            // The rest of the copy's range becomes suspect anyway, so only keys that it lacks are added here.
            unseen = self.not_live(unseen).await?;
        }
        suspects.extend(unseen);
        let bytes = digester.bytes.max(budget.bytes * KEY_WEIGHT);
        Ok(Chunk { suspects, source_rows, copy_rows, bytes, next: after_range(page.more_after, upper) })
    }

    async fn copy_side(&self, after: Option<&Key>, rows: usize) -> Result<Chunk> {
        let page = self.copy_page(after, None, rows).await?;
        let (keys, digests): (Vec<Key>, Vec<Digest>) = page.live.into_iter().unzip();
        let (source, bytes) = self.source_rows(&keys).await?;
        let (copy_rows, bytes) =
            (keys.len(), bytes.max(keys.iter().map(Vec::len).sum::<usize>() * KEY_WEIGHT));
        let suspects = keys
            .into_iter()
            .zip(digests)
            .filter(|(key, digest)| source.get(key) != Some(digest))
            .map(|(key, _)| key)
            .collect();
        let next = page.more_after.map_or(Position::Source(None), |last| Position::Copy(Some(last)));
        Ok(Chunk { suspects, source_rows: 0, copy_rows, bytes, next })
    }

    async fn source_side(&self, lower: &KeyBound, rows: usize, budget: &mut KeyBudget) -> Result<Chunk> {
        let upper = self.source_chunk_end(lower, rows).await?;
        let (mut digester, mut keys) = (self.digester(), Vec::new());
        let each = |row: &SourceRow<'_>| keys.extend(digester.key(row).filter(|key| budget.admits(key)));
        let source_rows = self.source_range((lower, &upper), false, rows, each).await?;
        let bytes = budget.bytes * KEY_WEIGHT;
        let next = if upper.is_some() { Position::Source(upper) } else { Position::End };
        Ok(Chunk { suspects: self.not_live(keys).await?, source_rows, copy_rows: 0, bytes, next })
    }

    /// Those of `keys` that have no live row in the copy.
    async fn not_live(&self, keys: Vec<Key>) -> Result<Vec<Key>> {
        if keys.is_empty() {
            return Ok(keys);
        }
        let sql = self.table.queries.live_keys(&self.table.queries.key_in(&keys.concat()));
        let mut absent: HashSet<Key> = keys.into_iter().collect();
        self.clickhouse.stored_keys(&self.table, &sql, |key| _ = absent.remove(key)).await?;
        Ok(absent.into_iter().collect())
    }

    /// The next of the copy's live keys within a partition's bounds, in its own order.
    pub async fn keys_within(&self, slice: &Slice, after: Option<&Key>, rows: usize) -> Result<Vec<Key>> {
        let queries = &self.table.queries;
        let (within, beyond) =
            (queries.key_within(slice), queries.key_between(after.map(Vec::as_slice), None)?);
        let live = queries.live_keys(&queries.unarchived(&format!("{within} AND {beyond}")));
        let sql = format!("{live} ORDER BY {} LIMIT {rows}", queries.key());
        let (mut keys, mut budget) = (Vec::new(), KeyBudget::default());
        let each = |key: &[u8]| keys.extend(budget.admits(key).then(|| key.to_vec()));
        self.clickhouse.stored_keys(&self.table, &sql, each).await?;
        Ok(keys)
    }

    /// Keys from all over both sides, whose row counts are about as given. Small tables are taken whole.
    pub async fn sample(&self, source_rows: u64, copy_rows: u64) -> Result<Vec<Key>> {
        let wanted = self.config.sample_keys.get();
        let (mut digester, mut keys) = (self.digester(), HashSet::new());
        let mut budgets = [KeyBudget::default(); 2];
        let percent = (100.0 * wanted as f64 / source_rows.max(1) as f64).min(100.0);
        let each = |row: SourceRow<'_>| {
            keys.extend(digester.key(&row).filter(|key| budgets[0].admits(key)));
            Ok(())
        };
        self.rows.sample(&self.store, percent, 2 * wanted, each).await?;
        let sql = self.table.queries.sampled_keys((copy_rows / wanted as u64).max(1), 2 * wanted);
        self.clickhouse
            .stored_keys(&self.table, &sql, |key| keys.extend(budgets[1].admits(key).then(|| key.to_vec())))
            .await?;
        Ok(keys.into_iter().collect())
    }
}

fn after_range(more_after: Option<Key>, upper: KeyBound) -> Position {
    match (more_after, upper) {
        (Some(after), upper) => Position::Surplus { after, upper },
        (None, None) => Position::End,
        (None, upper) => Position::Both(upper),
    }
}
