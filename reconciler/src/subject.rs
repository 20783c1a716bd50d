//! One stream under comparison: its two sides, read so that their rows can be told equal or not.

use std::collections::HashMap;

use serde_json::Value as Json;
use tidemark_connect::clickhouse::{Books, ClickHouse, Table};
use tidemark_connect::config::ReconcilerConfig;
use tidemark_connect::kafka::KafkaEndpoint;
use tidemark_connect::postgres::{RowReader, SourceRow};
use tidemark_connect::{Error, ErrorKind, Result};
use tidemark_control::{Store, Survey};
use tidemark_rules::Seq;
use tidemark_rules::comparison::Digest;
use tidemark_rules::provenance::Provenance;
use tidemark_schemas::archive::Places;
use tidemark_schemas::binding::Binding;
use tidemark_schemas::codec::Transcoder;

use crate::patience::Patience;
use crate::round::Round;

/// A key as ClickHouse stores it.
pub type Key = Vec<u8>;

/// Stands for a row that cannot be carried, and so equals nothing in the copy.
const UNCARRIED: Digest = Digest::MAX;

/// PostgreSQL's text cannot hold NUL, so the copy has no row under such a key unless it is damaged.
pub fn can_be_sent(key: &[String]) -> bool {
    key.iter().all(|part| !part.contains('\0'))
}

pub struct Subject<'a> {
    round: &'a Round<'a>,
    pub store: &'a Store,
    pub clickhouse: &'a ClickHouse,
    pub kafka: Option<&'a KafkaEndpoint>,
    pub config: &'a ReconcilerConfig,
    patience: &'a Patience,
    pub survey: &'a Survey,
    /// The served watermark before anything was compared, and whether there was a hole then.
    pub first_served: Seq,
    pub has_holes: bool,
    pub rows: RowReader,
    pub table: Table,
    transcoder: Transcoder,
    places: Option<Places>,
}

/// Takes source rows through the codecs that the pipeline uses, to the bytes that ClickHouse should hold.
pub struct Digester<'a> {
    subject: &'a Subject<'a>,
    event: Vec<u8>,
    stored: Vec<u8>,
    pub bytes: usize,
}

impl Digester<'_> {
    fn transcode(&mut self) -> Option<(Key, Option<Digest>)> {
        let digest = self.subject.transcoder.digest(&self.event, &mut self.stored).ok()?;
        self.bytes += self.stored.len();
        Some((self.subject.table.layout().read_key(&self.stored).ok()?.to_vec(), digest))
    }

    /// `None` for a key that cannot be carried, which the copy therefore cannot have.
    pub fn key(&mut self, row: &SourceRow<'_>) -> Option<Key> {
        self.event.clear();
        row.put_tombstone(1, &mut self.event).ok()?;
        Some(self.transcode()?.0)
    }

    /// `None` if there is no row, or as for [`Self::key`].
    pub fn row(&mut self, row: &SourceRow<'_>) -> Option<(Key, Digest)> {
        self.event.clear();
        match row.put_event(1, &mut self.event) {
            Ok(()) => self.transcode().and_then(|(key, digest)| Some((key, digest?))),
            Err(_) => Some((self.key(row)?, UNCARRIED)),
        }
    }
}

impl<'a> Subject<'a> {
    /// `books` must have been read once the stream had caught up.
    pub fn new(round: &'a Round<'a>, rows: RowReader, tables: &[Table], books: &Books) -> Result<Self> {
        let (Round { reconciler, store, survey }, schema) = (round, &rows.binding.schema);
        let table = tables.iter().find(|table| **table.schema() == *schema);
        let table =
            table.ok_or_else(|| Error::changed("the stream's table in ClickHouse has changed"))?.clone();
        table.check_intact()?;
        Ok(Self {
            store,
            clickhouse: &reconciler.clickhouse,
            kafka: reconciler.kafka.as_ref(),
            config: &reconciler.config.reconciler,
            patience: &reconciler.patience,
            places: Places::of(&rows.binding),
            transcoder: Transcoder::new(schema, table.layout()).expect("a schema fits its own table"),
            first_served: books.served(schema).unwrap_or(0),
            has_holes: books.open_holes(&table) > 0,
            round,
            survey,
            rows,
            table,
        })
    }

    pub fn binding(&self) -> &Binding {
        &self.rows.binding
    }

    pub fn digester(&self) -> Digester<'_> {
        Digester { subject: self, event: Vec::new(), stored: Vec::new(), bytes: 0 }
    }

    pub async fn head(&self) -> Result<Seq> {
        self.store.head(&self.survey.outbox).await
    }

    /// Returns the served watermark once the copy covers `seq`.
    pub async fn served(&self, seq: Seq) -> Result<Seq> {
        let served = self.patience.served(self.clickhouse, self.table.schema(), seq).await?;
        self.round.check_not_ahead(served).await.map(|()| served)
    }

    /// Waits until the transactions that have written to the table by now have ended.
    pub async fn outlast_writers(&self) -> Result<()> {
        let open = self.store.writers(self.binding()).await?;
        let look = || async {
            let left = self.store.writers(self.binding()).await?.intersection(&open).count();
            Ok((left == 0, left))
        };
        self.patience.until("an open transaction that has written to the table", look).await.map(drop)
    }

    /// Fails if a table has changed since the pass began, which would make its comparisons meaningless.
    pub async fn check_unchanged(&self) -> Result<()> {
        self.round.check_unchanged(&[self]).await
    }

    pub async fn queue<S: AsRef<str>>(&self, provenance: Provenance, keys: &[Vec<S>]) -> Result<Seq> {
        self.store.queue_keys(&self.survey.outbox, self.binding(), provenance, keys).await
    }

    /// Whether the copy's newest version of a key is one that PostgreSQL need not have.
    pub fn is_archived(&self, key: &Key, seq: Seq) -> bool {
        let text = || self.table.layout().key_to_text(key).ok();
        self.places.as_ref().is_some_and(|places| text().is_some_and(|key| places.place(&key).keeps(seq)))
    }

    pub fn texts(&self, keys: &[Key]) -> Result<Vec<Vec<String>>> {
        Ok(keys.iter().map(|key| self.table.layout().key_to_text(key)).collect::<Result<_, _>>()?)
    }

    /// A key as reports show it.
    pub fn shown(&self, key: &Key) -> Json {
        let parts =
            self.table.schema().key.iter().zip(self.table.layout().key_to_text(key).unwrap_or_default());
        parts.map(|(column, text)| (column.name.clone(), text)).collect()
    }

    /// The digests of those of `keys` that have a row in PostgreSQL, and the bytes of those rows.
    pub async fn source_rows(&self, keys: &[Key]) -> Result<(HashMap<Key, Digest>, usize)> {
        let mut texts: Vec<_> = keys.iter().zip(self.texts(keys)?).collect();
        texts.retain(|(_, key)| can_be_sent(key));
        let (keys, texts): (Vec<_>, Vec<_>) = texts.into_iter().unzip();
        let (mut digester, mut found) = (self.digester(), HashMap::with_capacity(keys.len()));
        let mut pending = Vec::from_iter(Some(0..keys.len()));
        while let Some(part) = pending.pop() {
            let each = |row: SourceRow<'_>| {
                found.extend(digester.row(&row));
                Ok(())
            };
            match self.rows.by_keys(self.store, &self.rows.columns_of(&texts[part.clone()]), &[], each).await
            {
                // PostgreSQL fails over one of the rows, which is found by halving. The producer parks it.
                Err(error) if error.kind == ErrorKind::BadData && part.len() > 1 => {
                    let middle = part.start.midpoint(part.end);
                    pending.extend([part.start..middle, middle..part.end]);
                }
                Err(error) if error.kind == ErrorKind::BadData && part.len() == 1 => {
                    found.insert(keys[part.start].clone(), UNCARRIED);
                }
                outcome => outcome?,
            }
        }
        Ok((found, digester.bytes))
    }
}
