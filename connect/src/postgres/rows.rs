//! Reads a stream's rows as events. The producer and the reconciler both go through here, so they cannot
//! disagree about a value.

use std::sync::Arc;

use tidemark_schemas::absence::IMPLAUSIBLE_TIME;
use tidemark_schemas::binding::{Binding, Problem};
use tidemark_schemas::codec::{CodecError, EventEncoder, Fields, Stamp};
use tidemark_schemas::postgres::rows::{
    Bounds, FIRST_KEY, MARKS, MAX_KEY_BYTES, PLACE, RowQueries, SIZE, UNCLEAR,
};
use tidemark_schemas::types::Kind;
use tokio_postgres::Row;
use tokio_postgres::types::{FromSql, Type};

use super::{KeyText, Param, Postgres};
use crate::Result;

/// One end of a range of keys: the text of the columns in walk order, or `None` for no limit.
pub type KeyBound = Option<Vec<String>>;

struct Raw<'a>(&'a [u8]);

impl<'a> FromSql<'a> for Raw<'a> {
    fn from_sql(_: &Type, raw: &'a [u8]) -> Result<Self, Box<dyn std::error::Error + Sync + Send>> {
        Ok(Self(raw))
    }

    fn accepts(_: &Type) -> bool {
        true
    }
}

/// One array for each key column, from one list for each key.
pub fn transpose<'a>(
    keys: impl Iterator<Item = impl Iterator<Item = &'a str>>,
    width: usize,
) -> Vec<Vec<&'a str>> {
    let mut columns = vec![Vec::new(); width];
    for key in keys {
        columns.iter_mut().zip(key).for_each(|(column, part)| column.push(part));
    }
    columns
}

#[derive(Clone, Debug)]
pub struct RowReader {
    pub binding: Arc<Binding>,
    pub encoder: EventEncoder,
    max_row_bytes: usize,
    prelude: String,
    can_be_unclear: bool,
    walks_pages: bool,
    by_keys: String,
    among_keys: Option<String>,
    /// The query that tells whether the table is too large for its look-ups, and what to say then.
    size_limit: Option<(String, Problem)>,
}

/// A key, and its row if there is one.
pub struct SourceRow<'a> {
    reader: &'a RowReader,
    row: Row,
}

impl SourceRow<'_> {
    fn fields(&self, first: usize) -> impl Fields<'_> {
        move |index| self.row.get::<_, Option<Raw<'_>>>(first + index).map(|raw| raw.0)
    }

    /// Where the key was among those asked for.
    pub fn place(&self) -> usize {
        self.row.get::<_, i64>(PLACE) as usize - 1
    }

    fn size(&self) -> Option<i64> {
        self.row.get(SIZE)
    }

    fn has_long_key(&self) -> bool {
        self.reader.binding.schema.key.iter().enumerate().any(|(place, column)| {
            let length =
                || self.row.get::<_, Option<Raw<'_>>>(FIRST_KEY + place).map_or(0, |raw| raw.0.len());
            match column.kind() {
                Kind::Text => length() > MAX_KEY_BYTES,
                // Its text is hexadecimal, after `\x`.
                Kind::Bytes => 2 * length() + 2 > MAX_KEY_BYTES,
                _ => false,
            }
        })
    }

    pub fn exists(&self) -> bool {
        self.size().is_some()
    }

    /// From a [`RowReader::marked`] reader: whether the row is soft-deleted, expired and temporary.
    pub fn marks(&self) -> [bool; 3] {
        MARKS.map(|name| self.row.try_get(name).unwrap_or(false))
    }

    /// The key of the Kafka record.
    pub fn put_record_key(&self, out: &mut Vec<u8>) -> Result<(), CodecError> {
        self.reader.encoder.record_key(self.fields(FIRST_KEY), out)
    }

    /// Appends an Avro event with the key alone.
    pub fn put_tombstone(&self, stamp: impl Into<Stamp>, out: &mut Vec<u8>) -> Result<(), CodecError> {
        self.reader.encoder.key(self.fields(FIRST_KEY), out)?;
        self.reader.encoder.tombstone(stamp, out);
        Ok(())
    }

    /// Appends an Avro event that says why the row is parked.
    pub fn put_parked(
        &self,
        stamp: impl Into<Stamp>,
        reason: &str,
        out: &mut Vec<u8>,
    ) -> Result<(), CodecError> {
        self.reader.encoder.key(self.fields(FIRST_KEY), out)?;
        self.reader.encoder.parked(stamp, reason, out);
        Ok(())
    }

    /// Appends an Avro event with the row, or a tombstone if there is none. The error says why the row cannot
    /// be carried, and leaves part of an event behind.
    pub fn put_event(&self, stamp: impl Into<Stamp>, out: &mut Vec<u8>) -> Result<(), String> {
        let (RowReader { encoder, binding, max_row_bytes, .. }, size) = (self.reader, self.size());
        match size {
            // It may have been cut short, and so have found no row.
            _ if self.has_long_key() => {
                return Err(format!("a column of the key has more than {MAX_KEY_BYTES} bytes"));
            }
            None => self.put_tombstone(stamp, out),
            Some(size) if size as usize > *max_row_bytes => {
                return Err(format!("the row has {size} bytes, and `max_row_bytes` is {max_row_bytes}"));
            }
            Some(_) if self.reader.can_be_unclear && self.row.get(UNCLEAR) => {
                return Err(IMPLAUSIBLE_TIME.to_owned());
            }
            Some(_) => (encoder.key(self.fields(FIRST_KEY), out))
                .and_then(|()| encoder.row(self.fields(FIRST_KEY + binding.schema.key.len()), stamp, out)),
        }
        .map_err(|error| error.to_string())
    }
}

impl RowReader {
    pub fn new(binding: Binding, max_row_bytes: usize) -> Self {
        Self {
            encoder: EventEncoder::new(Arc::new(binding.schema.clone())),
            prelude: RowQueries::new(&binding).needs().prelude(),
            can_be_unclear: RowQueries::new(&binding).can_be_unclear(),
            by_keys: RowQueries::new(&binding).by_keys(max_row_bytes),
            among_keys: RowQueries::new(&binding).among_keys(max_row_bytes),
            size_limit: binding
                .when_too_large()
                .map(|problem| (RowQueries::new(&binding).too_large(), problem)),
            binding: Arc::new(binding),
            max_row_bytes,
            walks_pages: false,
        }
    }

    /// Its ranges are those of [`RowQueries::by_pages`].
    pub fn by_pages(self) -> Self {
        Self { walks_pages: true, ..self }
    }

    /// Whether [`Self::by_pages`] will do. The role needs a right to `ctid`, and each update must queue its key.
    pub async fn may_walk_pages(&self, postgres: &Postgres) -> Result<bool> {
        let (binding, relation) = (&self.binding, self.binding.source.relation());
        if !relation.is_table() || binding.captured.is_empty() || binding.loses_changes() {
            return Ok(false);
        }
        let sql = "SELECT FROM pg_class c LEFT JOIN pg_am a ON a.oid = c.relam WHERE c.oid = ANY ($2) \
             HAVING bool_and(c.relkind = 'p' OR a.amname IS NOT DISTINCT FROM 'heap') AND has_table_privilege($1, 'SELECT')";
        let members: Vec<u32> = relation.members.keys().copied().collect();
        Ok(postgres.optional(sql, &[&relation.oid, &members]).await?.is_some())
    }

    /// Its [`Self::by_keys`] also finds rows that are soft-deleted or have expired.
    pub fn marked(self) -> Self {
        let queries = self.queries().marked();
        let (by_keys, prelude) = (queries.by_keys(self.max_row_bytes), queries.needs().prelude());
        Self { by_keys, prelude, can_be_unclear: false, ..self }
    }

    pub fn queries(&self) -> RowQueries<'_> {
        let queries = RowQueries::new(&self.binding);
        if self.walks_pages { queries.by_pages() } else { queries }
    }

    async fn read(
        &self,
        postgres: &Postgres,
        sql: &str,
        params: &[&dyn Param],
        mut each: impl FnMut(SourceRow<'_>) -> Result<()>,
    ) -> Result<()> {
        postgres.under(&self.prelude).for_each(sql, params, |row| each(SourceRow { reader: self, row })).await
    }

    /// Yields each key in turn, more than once if a view has several rows for it. `columns` has one array for
    /// each key column. The keys at the places in `deleted` are not looked up.
    pub async fn by_keys(
        &self,
        postgres: &Postgres,
        columns: &[Vec<&str>],
        deleted: &[usize],
        each: impl FnMut(SourceRow<'_>) -> Result<()>,
    ) -> Result<()> {
        if let Some((sql, problem)) = &self.size_limit
            && postgres.under(&self.prelude).optional(sql, &[]).await?.is_some()
        {
            return Err(problem.clone().into());
        }
        let deleted: Vec<i64> = deleted.iter().map(|place| *place as i64 + 1).collect();
        let params: Vec<&dyn Param> =
            columns.iter().map(|column| column as &dyn Param).chain([&deleted as &dyn Param]).collect();
        self.read(postgres, &self.by_keys, &params, each).await
    }

    pub fn can_read_among(&self) -> bool {
        self.among_keys.is_some()
    }

    /// Yields, in any order, the rows whose one key column equals one of `keys`, if [`Self::can_read_among`].
    pub async fn among(
        &self,
        postgres: &Postgres,
        keys: Vec<&str>,
        each: impl FnMut(SourceRow<'_>) -> Result<()>,
    ) -> Result<()> {
        let Some(sql) = &self.among_keys else { return Ok(()) };
        self.read(postgres, sql, &[&keys], each).await
    }

    /// Reads nothing, and fails as a real read would for want of a right or an operator.
    pub async fn probe(&self, postgres: &Postgres) -> Result<()> {
        self.by_keys(postgres, &self.columns_of(&[]), &[], |_| Ok(())).await?;
        let sql = format!("EXPLAIN {}", self.queries().chunk_end(false, 1));
        postgres.under(&self.prelude).query(&sql, &[]).await.map(drop)
    }

    pub fn columns_of<'a>(&self, keys: &'a [Vec<String>]) -> Vec<Vec<&'a str>> {
        transpose(keys.iter().map(|key| key.iter().map(String::as_str)), self.binding.schema.key.len())
    }

    /// Where the next `rows` rows after `lower` end. `None` if fewer are left.
    pub async fn chunk_end(
        &self,
        postgres: &Postgres,
        partition: Option<&str>,
        lower: &KeyBound,
        rows: usize,
    ) -> Result<KeyBound> {
        let sql = self.queries().within(partition).chunk_end(lower.is_some(), rows);
        Ok(postgres
            .under(&self.prelude)
            .optional(&sql, &[lower])
            .await?
            .map(|row| KeyText::owned(row.get(0))))
    }

    /// Yields at most `limit` rows above `lower` and up to `upper`. Without `values`, only their keys may be asked for.
    pub async fn in_range(
        &self,
        postgres: &Postgres,
        partition: Option<&str>,
        (lower, upper): (&KeyBound, &KeyBound),
        values: bool,
        limit: usize,
        each: impl FnMut(SourceRow<'_>) -> Result<()>,
    ) -> Result<()> {
        let bounds = Bounds { lower: lower.is_some(), upper: upper.is_some() };
        let queries = self.queries().within(partition);
        let sql = if values {
            queries.rows_in_range(bounds, self.max_row_bytes)
        } else {
            queries.keys_in_range(bounds)
        };
        self.read(postgres, &format!("{sql} LIMIT {limit}"), &[lower, upper], each).await
    }

    /// Yields at most `limit` keys from about `percent` of the table. Only their keys may be asked for.
    pub async fn sample(
        &self,
        postgres: &Postgres,
        percent: f64,
        limit: usize,
        each: impl FnMut(SourceRow<'_>) -> Result<()>,
    ) -> Result<()> {
        let queries = self.queries();
        let sql = if self.binding.source.relation().is_table() {
            queries.sampled_keys(percent)
        } else {
            queries.keys_in_range(Bounds { lower: false, upper: false })
        };
        self.read(postgres, &format!("{sql} LIMIT {limit}"), &[], each).await
    }
}
