//! Checks candidates against PostgreSQL, in one batch and under the request's scope.

use std::collections::HashMap;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex, PoisonError};
use std::time::{Duration, Instant};

use deadpool::managed::{self, Metrics, Object, Pool, PoolError, RecycleError, RecycleResult};
use tidemark_connect::config::Config;
use tidemark_connect::postgres::{PostgresEndpoint, RowReader, SourceRow};
use tidemark_connect::{Error, ErrorKind, Result};
use tidemark_control::Store;
use tidemark_rules::backoff::Backoff;
use tidemark_rules::guard::Current;
use tidemark_schemas::names::Names;

use crate::allowance::SMALL_BYTES;
use crate::comparison::Comparison;
use crate::filter::Filter;
use crate::query::Candidate;
use crate::{Code, Failure, Scope, Stream};

const CONNECTIONS: usize = 8;
const PATIENCE: Duration = Duration::from_secs(5);
/// How long a stream's binding is used before it is read again.
const BINDING_LIFETIME: Duration = Duration::from_secs(1);
const UNDEFINED_COLUMN: &str = "42703";
const SET: &str = "SELECT set_config(name, value, true) FROM unnest($1, $2) AS settings (name, value)";
/// Those of the relations in $1 that have row-level security, and whether it applies to the current role. A view that is
/// not `security_invoker` reads as its owner.
const SECURED: &str = "SELECT oid::regclass::text, row_security_active(oid) AND NOT EXISTS (SELECT FROM pg_class v \
     WHERE v.oid = ANY ($1) AND v.relkind = 'v' AND NOT EXISTS (SELECT FROM pg_options_to_table(v.reloptions) \
     WHERE CASE option_name WHEN 'security_invoker' THEN option_value::bool END)) \
     FROM pg_class WHERE oid = ANY ($1) AND relrowsecurity";
/// Of a small request. A row that has grown beyond this since it was copied is not fetched, and counts as changed.
const MAX_GROWN_BYTES: usize = 8 * SMALL_BYTES;

pub struct Rows {
    /// Each candidate's row as it is now, if there is one.
    pub current: Vec<Option<Current>>,
    pub has_policies: bool,
}

struct Connections {
    /// A stream that has its guard off needs no PostgreSQL, so a missing URL is reported only on use.
    endpoint: Result<PostgresEndpoint>,
    names: Names,
}

impl managed::Manager for Connections {
    type Type = Store;
    type Error = Error;

    async fn create(&self) -> Result<Store> {
        Store::connect(self.endpoint.as_ref().map_err(Error::clone)?, &self.names).await
    }

    async fn recycle(&self, store: &mut Store, _: &Metrics) -> RecycleResult<Error> {
        if store.is_closed() { Err(RecycleError::message("it is closed")) } else { Ok(()) }
    }
}

/// Leaves the pool unless it is given back, since a request that was cut short may still be running on it.
struct Lent(Option<Object<Connections>>);

impl Drop for Lent {
    fn drop(&mut self) {
        drop(self.0.take().map(Object::take));
    }
}

type Known = (Instant, Arc<RowReader>);

pub struct Guard {
    pool: Pool<Connections>,
    max_row_bytes: usize,
    /// By stream and size limit.
    readers: Mutex<HashMap<(String, usize), Known>>,
}

impl Guard {
    pub fn new(config: &Config) -> Self {
        let connections =
            Connections { endpoint: PostgresEndpoint::from_environment(), names: config.names() };
        Self {
            pool: Pool::builder(connections)
                .max_size(CONNECTIONS)
                .build()
                .expect("it has no timeout that needs a runtime"),
            max_row_bytes: config.producer.max_row_bytes.as_u64() as usize,
            readers: Mutex::default(),
        }
    }

    pub async fn look_up(
        &self,
        scope: &Scope,
        filters: &[Filter],
        candidates: &[Candidate],
        is_large: bool,
    ) -> Result<Rows, Failure> {
        let max_bytes = if is_large { self.max_row_bytes } else { self.max_row_bytes.min(MAX_GROWN_BYTES) };
        let is_locked = AtomicBool::new(false);
        let work = async {
            let mut backoff = Backoff::new(Duration::from_millis(5), Duration::from_millis(100));
            loop {
                let store = self.pool.get().await.map_err(|error| match error {
                    PoolError::Backend(error) => error,
                    error => Error::new(ErrorKind::Unavailable, error.to_string(), "try again"),
                })?;
                let (was_idle, mut lent) = (Object::metrics(&store).recycle_count > 0, Lent(None));
                match self.on(lent.0.insert(store), scope, filters, candidates, max_bytes).await {
                    // The server may have restarted while the connection lay idle.
                    Err(error) if was_idle && error.kind == ErrorKind::Unavailable => {}
                    Err(error) if error.kind == ErrorKind::Busy => {
                        drop(lent.0.take());
                        is_locked.store(true, Ordering::Relaxed);
                        tokio::time::sleep(backoff.next_delay()).await
                    }
                    // The connection would keep the buffer of its largest row.
                    outcome if is_large => return outcome,
                    outcome => return outcome.inspect(|_| drop(lent.0.take())),
                }
            }
        };
        let late = |_| match is_locked.load(Ordering::Relaxed) {
            true => Error::new(
                ErrorKind::Unavailable,
                "the stream's table is locked",
                "try again when that transaction has ended",
            ),
            false => {
                Error::new(ErrorKind::Unavailable, "PostgreSQL did not answer in time", "check its load")
            }
        };
        tokio::time::timeout(PATIENCE, work).await.map_err(late).flatten().map_err(|error| Failure {
            code: Code::GuardUnavailable,
            ..error.during("the guard cannot check the candidates, so none is admitted").into()
        })?
    }

    /// The scope's settings end with the transaction.
    async fn on(
        &self,
        store: &Store,
        scope: &Scope,
        filters: &[Filter],
        candidates: &[Candidate],
        max_bytes: usize,
    ) -> Result<Result<Rows, Failure>> {
        let stream = scope.stream();
        let reader = self.reader(store, stream, max_bytes).await?;
        let comparison = Comparison::new(stream, &reader, filters)?;
        let mut keys = Vec::new();
        for candidate in candidates {
            keys.push(stream.table.layout().key_to_text(&candidate.key)?);
        }
        let unfit = outside(scope, &keys);
        let places = stream.schema().lookup_key();
        keys.iter_mut()
            .for_each(|key| *key = places.iter().map(|place| std::mem::take(&mut key[*place])).collect());
        // PostgreSQL's text cannot hold NUL, so only damage can have put such a key into the copy.
        keys.iter_mut().flatten().for_each(|part| part.retain(|c| c != '\0'));
        let (names, values) = settings(scope, &reader)?;

        let mut found = vec![None; candidates.len()];
        let transaction = store.begin().await?;
        transaction.query(SET, &[&names, &values]).await?;
        let each = |row: SourceRow<'_>| {
            if row.exists() {
                let [is_deleted, is_expired, is_temporary] = row.marks();
                let (is_same, is_identical) =
                    comparison.of(&row, &candidates[row.place()]).unwrap_or_default();
                found[row.place()] = Some(Current {
                    is_deleted,
                    is_expired,
                    is_temporary,
                    has_changed: !is_same,
                    is_identical,
                });
            }
            Ok(())
        };
        match reader.by_keys(&transaction, &reader.columns_of(&keys), &unfit, each).await {
            Err(error)
                if error.kind == ErrorKind::BadData
                    && reader.binding.schema.generation > stream.schema().generation =>
            {
                let cause = "the key has a new type, under which the old rows cannot be found";
                return Err(Error::new(ErrorKind::Unavailable, cause, "try again when the rebuild is done"));
            }
            Err(error) if error.code.as_deref() == Some(UNDEFINED_COLUMN) => {
                let cause = "a column was dropped or renamed, and the stream has not followed";
                return Err(Error::new(error.kind, cause, "try again, or see `tidemark status`"));
            }
            outcome => outcome?,
        }
        // The tables are locked by now, so no policy can have come since they were read.
        let mut secured = Vec::new();
        if reader.binding.spec.search.as_ref().is_none_or(|spec| !spec.ignore_policies) {
            let named: Vec<u32> = reader.binding.source.named_members().map(|(oid, _)| oid).collect();
            secured = transaction.query(SECURED, &[&named]).await?;
        }
        if let Some(table) =
            secured.iter().find(|row| !row.get::<_, bool>(1)).map(|row| row.get::<_, &str>(0))
        {
            return Ok(Err(Failure::unguarded(format!(
                "{table} has row-level security, which does not apply to the guard's role, or through a view that is not security_invoker"
            ))));
        }
        transaction.commit().await?;
        Ok(Ok(Rows { current: found, has_policies: !secured.is_empty() }))
    }

    async fn reader(&self, store: &Store, stream: &Stream, max_bytes: usize) -> Result<Arc<RowReader>> {
        let readers = || self.readers.lock().unwrap_or_else(PoisonError::into_inner);
        let wanted = (stream.name().to_owned(), max_bytes);
        let known = readers().get(&wanted).cloned();
        if let Some((_, reader)) = known.filter(|(read_at, reader)| {
            read_at.elapsed() < BINDING_LIFETIME && reader.binding.schema.rank() == stream.schema().rank()
        }) {
            return Ok(reader);
        }
        let state = store.streams_named(Some(stream.name())).await?.pop();
        let removed =
            || Error::refused(format!("stream {} is not installed", stream.name()), "run `tidemark init`");
        let reader =
            Arc::new(RowReader::new(state.ok_or_else(removed)?.binding.by_lookup_key(), max_bytes).marked());
        readers().insert(wanted, (Instant::now(), reader.clone()));
        Ok(reader)
    }
}

/// The places of the keys that are not to be looked up. The queries give none: this is a second fence.
fn outside(scope: &Scope, keys: &[Vec<String>]) -> Vec<usize> {
    let columns = &scope.stream().schema().key;
    let is_inside = |key: &Vec<String>| {
        columns.iter().zip(key).all(|(column, part)| {
            !part.contains('\0')
                && scope.value(&column.field).is_none_or(|value| value.to_text(column.kind()) == *part)
        })
    };
    (0..keys.len()).filter(|place| !is_inside(&keys[*place])).collect()
}

/// Unlike the pipeline, the guard wants row-level security to hide what it hides.
fn settings(scope: &Scope, reader: &RowReader) -> Result<(Vec<String>, Vec<String>)> {
    let changed = || Error::changed("the stream's search settings are being changed");
    let spec = reader.binding.spec.search.as_ref().ok_or_else(changed)?;
    let mut settings = vec![
        ("row_security".to_owned(), "on".to_owned()),
        ("statement_timeout".to_owned(), PATIENCE.as_millis().to_string()),
    ];
    settings.extend(spec.guard_role.clone().map(|role| ("role".to_owned(), role)));
    for (setting, name) in &spec.guard_settings {
        let (column, value) =
            scope.values().iter().find(|(column, _)| column.name == *name).ok_or_else(changed)?;
        // No key of a scope with NUL is looked up, and PostgreSQL would refuse the setting.
        settings.push((setting.clone(), value.to_text(column.kind()).replace('\0', "")));
    }
    Ok(settings.into_iter().unzip())
}
