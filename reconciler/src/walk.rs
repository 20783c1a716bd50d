//! Finds suspects, a chunk at a time. Each chunk is one short statement on each side.
//!
//! A chunk is one range of keys from both sides. Where the databases may sort the key differently, PostgreSQL's digests
//! are first written to ClickHouse and read back in its order. So each side is read once however many rows are being
//! written, the suspects come in the copy's order, and no collation has to be reproduced.

use std::collections::HashSet;

use serde::{Deserialize, Serialize};
use tidemark_connect::clickhouse::Digests;
use tidemark_connect::postgres::{KeyBound, RowReader, SourceRow};
use tidemark_connect::{Error, ErrorKind, Result, failpoint};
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
    /// The next range of both sides.
    Both(KeyBound),
    /// PostgreSQL's next range, which goes to `digests`.
    Sorting {
        digests: Digests,
        by_pages: bool,
        lower: KeyBound,
    },
    /// The next range of `digests` and of the copy.
    Sorted {
        digests: Digests,
        after: Option<Key>,
    },
    /// The copy's rows in a range where it has many more than PostgreSQL. Every one is a suspect.
    Surplus {
        after: Key,
        through: Option<Key>,
        then: Box<Position>,
    },
    /// All of `digests` has been compared.
    Spent(Digests),
    End,
}

impl Position {
    pub const START: Self = Self::Both(None);

    pub fn digests(&self) -> Option<Digests> {
        match self {
            Self::Sorting { digests, .. } | Self::Sorted { digests, .. } | Self::Spent(digests) => {
                Some(*digests)
            }
            Self::Surplus { then, .. } => then.digests(),
            Self::Both(_) | Self::End => None,
        }
    }

    /// This one, after what is left of the copy's range.
    fn after_surplus(self, after: Option<Key>, through: Option<Key>) -> Self {
        match after {
            Some(after) => Self::Surplus { after, through, then: self.into() },
            None => self,
        }
    }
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
    bytes: usize,
}

/// A range of PostgreSQL's rows.
#[derive(Default)]
struct SourcePage {
    live: Vec<(Key, Digest)>,
    rows: usize,
    bytes: usize,
}

impl Subject<'_> {
    fn sorts_alike(&self) -> bool {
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
        binding.keyless.is_none() && binding.walk_order().into_iter().enumerate().all(sorts_alike)
    }

    /// Takes fewer than `rows` where their keys would not fit.
    pub async fn chunk(&self, position: &Position, mut rows: usize) -> Result<Chunk> {
        loop {
            let mut budget = KeyBudget::default();
            let chunk = self.read_chunk(position, rows, &mut budget).await?;
            if !budget.has_refused {
                return Ok(Chunk { bytes: chunk.bytes.max(budget.bytes * KEY_WEIGHT), ..chunk });
            }
            rows = rows.min(budget.keys);
        }
    }

    /// The chunk is incomplete if `budget` has refused one of PostgreSQL's keys.
    async fn read_chunk(&self, position: &Position, rows: usize, budget: &mut KeyBudget) -> Result<Chunk> {
        match position {
            Position::Both(lower) => self.both_sides(lower, rows, budget).await,
            Position::Sorting { digests, by_pages, lower } => {
                self.sort(*digests, *by_pages, lower, rows, budget).await
            }
            Position::Sorted { digests, after } => self.sorted(*digests, after.as_ref(), rows, budget).await,
            Position::Surplus { after, through, then } => {
                let page = self.copy_page(Some(after), through.as_ref(), rows).await?;
                Ok(Chunk {
                    copy_rows: page.live.len(),
                    suspects: page.live.into_iter().map(|(key, _)| key).collect(),
                    ..Chunk::empty((**then).clone().after_surplus(page.more_after, through.clone()))
                })
            }
            Position::Spent(digests) => {
                // A row that is in neither them nor the copy would pass unseen.
                let is_whole = self.clickhouse.has_digests(*digests).await?;
                self.clickhouse.drop_digests(*digests).await;
                match is_whole {
                    true => Ok(Chunk::empty(Position::End)),
                    false => Err(Error::changed("ClickHouse lost some of a pass's digests")),
                }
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
        let (mut page, mut seen) = (CopyPage { live: Vec::new(), more_after: None, bytes: 0 }, 0);
        let mut budget = KeyBudget::default();
        self.clickhouse
            .stored_rows(&self.table, &sql, |row| {
                if page.more_after.is_some() {
                    return;
                }
                let digest = self.table.layout().summarise(&row).content.filter(|_| budget.admits(row.key));
                page.live.extend(digest.map(|digest| (row.key.to_vec(), digest)));
                (seen, page.bytes) = (seen + 1, page.bytes + row.bytes.len());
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
        reader: &RowReader,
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
        reader.in_range(self.store, None, range, values, limit, each).await?;
        if seen < limit {
            Ok(seen)
        } else {
            Err(Error::new(ErrorKind::Busy, "a range of keys grew while it was read", "run the pass again"))
        }
    }

    async fn source_page(
        &self,
        reader: &RowReader,
        range: (&KeyBound, &KeyBound),
        rows: usize,
        budget: &mut KeyBudget,
    ) -> Result<SourcePage> {
        let (mut digester, mut live) = (self.digester(), Vec::with_capacity(rows));
        // Only a look-up can count the duplicates in a table without a key.
        if self.binding().keyless.is_none() {
            let each =
                |row: &SourceRow<'_>| live.extend(digester.row(row).filter(|(key, _)| budget.admits(key)));
            match self.source_range(reader, range, true, rows, each).await {
                // PostgreSQL fails over some row's values, which a look-up finds.
                Err(error) if error.kind == ErrorKind::BadData => *budget = KeyBudget::default(),
                seen => return Ok(SourcePage { rows: seen?, live, bytes: digester.bytes }),
            }
        }
        let mut keys = HashSet::new();
        let each = |row: &SourceRow<'_>| keys.extend(digester.key(row).filter(|key| budget.admits(key)));
        let rows = self.source_range(reader, range, false, rows, each).await?;
        let (live, bytes) = self.source_rows(&Vec::from_iter(keys)).await?;
        Ok(SourcePage { live: live.into_iter().collect(), rows, bytes })
    }

    /// Compares the two sides of a range that ends at `through`.
    async fn compare(
        &self,
        source: SourcePage,
        copy: CopyPage,
        through: Option<Key>,
        then: Position,
    ) -> Result<Chunk> {
        let (source_rows, copy_rows, bytes) = (source.rows, copy.live.len(), source.bytes.max(copy.bytes));
        let (mut unseen, mut suspects) = unmatched(source.live, copy.live);
        if copy.more_after.is_some() {
            // The rest of the copy's range becomes suspect anyway, so only keys that it lacks are added here.
            unseen = self.not_live(unseen).await?;
        }
        suspects.extend(unseen);
        Ok(Chunk {
            suspects,
            source_rows,
            copy_rows,
            bytes,
            next: then.after_surplus(copy.more_after, through),
        })
    }

    async fn both_sides(&self, lower: &KeyBound, rows: usize, budget: &mut KeyBudget) -> Result<Chunk> {
        let upper = self.rows.chunk_end(self.store, None, lower, rows).await?;
        // A table that is one chunk needs no order.
        let is_shared = upper.is_none() || self.sorts_alike();
        let bounds = is_shared.then(|| self.stored_bound(lower).zip(self.stored_bound(&upper))).flatten();
        let Some((after, through)) = bounds else {
            let by_pages = self.rows.may_walk_pages(self.store).await?;
            return Ok(Chunk::empty(Position::Sorting {
                digests: Digests::of_new_pass(),
                by_pages,
                lower: None,
            }));
        };
        let (source, copy) = tokio::join!(
            self.source_page(&self.rows, (lower, &upper), rows, budget),
            self.copy_page(after.as_ref(), through.as_ref(), 2 * rows + 1000)
        );
        let then = if upper.is_some() { Position::Both(upper) } else { Position::End };
        self.compare(source?, copy?, through, then).await
    }

    async fn sort(
        &self,
        mut digests: Digests,
        by_pages: bool,
        lower: &KeyBound,
        rows: usize,
        budget: &mut KeyBudget,
    ) -> Result<Chunk> {
        let reader = if by_pages { &self.rows.clone().by_pages() } else { &self.rows };
        let upper = reader.chunk_end(self.store, None, lower, rows).await?;
        let page = self.source_page(reader, (lower, &upper), rows, budget).await?;
        if !budget.has_refused {
            digests = self.clickhouse.add_digests(&self.table, digests, &page.live).await?;
        }
        failpoint("after_digests");
        let next = match upper {
            Some(_) => Position::Sorting { digests, by_pages, lower: upper },
            None => Position::Sorted { digests, after: None },
        };
        Ok(Chunk { source_rows: page.rows, bytes: page.bytes, ..Chunk::empty(next) })
    }

    async fn sorted(
        &self,
        digests: Digests,
        after: Option<&Key>,
        rows: usize,
        budget: &mut KeyBudget,
    ) -> Result<Chunk> {
        let mut live = Vec::with_capacity(rows);
        let each = |row: (Key, Digest)| live.extend(budget.admits(&row.0).then_some(row));
        self.clickhouse.digests_after(&self.table, digests, after.map(Vec::as_slice), rows, each).await?;
        if budget.has_refused {
            return Ok(Chunk::empty(Position::Sorted { digests, after: after.cloned() }));
        }
        let through = live.get(rows - 1).map(|(key, _)| key.clone());
        live.dedup_by(|later, first| later.0 == first.0);
        let copy = self.copy_page(after, through.as_ref(), 2 * rows + 1000).await?;
        let then = match through {
            Some(_) => Position::Sorted { digests, after: through.clone() },
            None => Position::Spent(digests),
        };
        self.compare(SourcePage { live, ..SourcePage::default() }, copy, through, then).await
    }

    /// Those of `keys` that differ at a first look, which waits for nothing.
    pub async fn suspects_among(&self, mut keys: Vec<Key>) -> Result<Vec<Key>> {
        let ((source, _), copy) =
            tokio::try_join!(self.source_rows(&keys), self.clickhouse.newest(&self.table, &keys))?;
        keys.retain(|key| source.get(key).copied() != copy.get(key).and_then(|row| row.content));
        Ok(keys)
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
        self.rows.sample(self.store, percent, 2 * wanted, each).await?;
        let sql = self.table.queries.sampled_keys((copy_rows / wanted as u64).max(1), 2 * wanted);
        self.clickhouse
            .stored_keys(&self.table, &sql, |key| keys.extend(budgets[1].admits(key).then(|| key.to_vec())))
            .await?;
        Ok(keys.into_iter().collect())
    }
}
