//! The streams that can be searched, as ClickHouse alone describes them.

use std::collections::BTreeMap;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use tidemark_connect::clickhouse::{ClickHouse, Table};
use tidemark_connect::{Error, Result};
use tidemark_rules::Seq;
use tidemark_schemas::archive::Places;
use tidemark_schemas::clickhouse::{is_of_streams, literal};
use tidemark_schemas::serving::Search;
use tidemark_schemas::stream::{Column, StreamSchema};
use tokio::time::Instant;

use crate::error::quoted;
use crate::standing::Sighting;
use crate::{Code, Failure};

/// A stream that has a `[stream.search]`.
#[derive(Debug)]
pub struct Stream {
    pub(crate) table: Table,
    pub(crate) search: Search,
    places: Places,
    sighting: Mutex<Option<Sighting>>,
    vouched_for: Mutex<Option<Instant>>,
    /// The guard has met policies, perhaps before the producer has told of them.
    has_met_policies: AtomicBool,
}

impl Stream {
    pub(crate) fn new(table: Table) -> Option<Self> {
        let (search, places) = (
            table.schema().serving.search.clone()?,
            Places::new(table.schema(), &table.schema().serving.archive),
        );
        Some(Self {
            search,
            places,
            table,
            sighting: Mutex::default(),
            vouched_for: Mutex::default(),
            has_met_policies: false.into(),
        })
    }

    pub(crate) fn has_policies(&self) -> bool {
        self.search.has_policies || self.has_met_policies.load(Ordering::Relaxed)
    }

    pub(crate) fn note_policies(&self, are_there: bool) {
        self.has_met_policies.store(are_there, Ordering::Relaxed);
    }

    /// Whether PostgreSQL need not have this version of a key.
    pub(crate) fn is_archived(&self, key: &[u8], seq: Seq) -> bool {
        self.schema().has_archive()
            && self.table.layout().key_to_text(key).is_ok_and(|key| self.places.place(&key).keeps(seq))
    }

    pub(crate) fn last_sighting(&self) -> MutexGuard<'_, Option<Sighting>> {
        self.sighting.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// When the heartbeats were last seen to call it whole.
    pub(crate) fn last_vouched_for(&self) -> MutexGuard<'_, Option<Instant>> {
        self.vouched_for.lock().unwrap_or_else(PoisonError::into_inner)
    }

    pub(crate) fn name(&self) -> &str {
        self.table.stream()
    }

    pub(crate) fn schema(&self) -> &StreamSchema {
        self.table.schema()
    }

    /// One of the columns that the schema's own settings name, with its place.
    pub(crate) fn field(&self, field: &str) -> Result<(usize, &Column)> {
        self.schema().field(field).ok_or_else(|| {
            let mend = format!("run `tidemark init --rebuild {}`", self.name());
            Error::refused(format!("the comment of table {} was altered", self.table.queries.table()), mend)
        })
    }
}

pub struct Catalog {
    /// Only the streams that the file has: a table outlives its stream's removal.
    configured: Vec<String>,
    listing: Mutex<Listing>,
}

#[derive(Default)]
struct Listing {
    /// A digest of the streams' tables, taken before they were listed.
    stamp: Option<u64>,
    streams: BTreeMap<String, Arc<Stream>>,
}

impl Catalog {
    pub fn new(configured: Vec<String>) -> Self {
        Self { configured, listing: Mutex::default() }
    }

    fn listing(&self) -> MutexGuard<'_, Listing> {
        self.listing.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// Listing the tables costs ClickHouse as much as a search does, so it waits until one has changed.
    pub async fn refresh(&self, clickhouse: &ClickHouse) -> Result<()> {
        let configured: Vec<_> = self.configured.iter().map(String::as_str).collect();
        let sql = format!(
            "SELECT sum(cityHash64(name, toString(uuid), create_table_query)) FROM system.tables WHERE database = {} AND {}",
            literal(clickhouse.names.database()),
            is_of_streams("name", &configured)
        );
        let stamp = Some(clickhouse.count(&sql).await?);
        if self.listing().stamp == stamp {
            return Ok(());
        }
        // Later generations come later, and replace the earlier ones once they have the view.
        let tables: BTreeMap<_, _> = clickhouse
            .tables_among(&configured)
            .await?
            .into_iter()
            .filter(|table| !table.awaits_swap())
            .map(|table| (table.stream().to_owned(), table))
            .collect();
        let streams =
            tables.into_iter().filter_map(|(name, table)| Some((name, Arc::new(Stream::new(table)?))));
        *self.listing() = Listing { stamp, streams: streams.collect() };
        Ok(())
    }

    fn known(&self, name: &str) -> Option<Arc<Stream>> {
        self.listing().streams.get(name).cloned()
    }

    pub async fn stream(&self, clickhouse: &ClickHouse, name: &str) -> Result<Arc<Stream>, Failure> {
        if !self.configured.iter().any(|configured| configured == name) {
            return Err(Failure::new(
                Code::NotFound,
                format!("no stream {} has a [stream.search]", quoted(name)),
                format!("add one, or choose among [{}]", self.configured.join(", ")),
            ));
        }
        if self.known(name).is_none() {
            self.refresh(clickhouse).await?;
        }
        self.known(name).ok_or_else(|| {
            let cause = format!("ClickHouse has no searchable table for stream {name}");
            Failure::new(Code::Unavailable, cause, "run `tidemark init`")
        })
    }
}
