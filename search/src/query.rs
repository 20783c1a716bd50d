//! Every query for rows. Each resolves the newest version of the scope's keys first, and matches second:
//! the other way round, a version that has been replaced would still be found.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use serde::de::DeserializeOwned;
use tidemark_connect::Error;
use tidemark_connect::clickhouse::ClickHouse;
use tidemark_rules::Seq;
use tidemark_schemas::clickhouse::layout::all_columns;
use tidemark_schemas::clickhouse::merged;
use tidemark_schemas::clickhouse::{archive, ident, is_expired, is_live};
use tidemark_schemas::codec::CodecError;
use tidemark_schemas::stream::Column;
use tidemark_schemas::value::value_of;
use tokio::sync::SetOnce;

use crate::allowance::{Allowance, too_large};
use crate::error::quoted;
use crate::filter::Filter;
use crate::parameters::{MAX_BOUND_BYTES, Parameters};
use crate::request::MAX_LIMIT;
use crate::standing::Sighting;
use crate::{Code, Failure, Object, Result, Scope};

pub const PATIENCE: Duration = Duration::from_secs(20);
/// What follows a stored row in every result.
const EXTRAS: [(&str, &str); 2] = [("_x__score", "Float64"), ("_x__expired", "Bool")];
const EXTRA_BYTES: usize = 9;

fn and<'a>(conditions: impl Iterator<Item = &'a String>) -> String {
    conditions.map(|condition| format!(" AND {condition}")).collect()
}

/// A row of the copy, which has yet to pass the guard.
#[derive(Clone, Debug)]
pub struct Candidate {
    pub key: Vec<u8>,
    /// The key and the values.
    pub content: Vec<u8>,
    pub seq: Seq,
    /// Only at a pin, whose order must not depend on the time.
    pub is_expired: bool,
    pub score: Option<f64>,
    pub ranks: BTreeMap<&'static str, usize>,
}

/// The rows that a request may see.
#[derive(Clone, Copy)]
pub struct Rows<'a> {
    pub clickhouse: &'a ClickHouse,
    pub scope: &'a Scope,
    pub filters: &'a [Filter],
    pub at: Option<Seq>,
    pub allowance: &'a Arc<Allowance>,
    /// The answer's watermark has to be seen before its rows are read.
    pub sighting: &'a SetOnce<Sighting>,
}

/// What an operation adds to [`Rows`].
pub struct Selection {
    pub parameters: Parameters,
    pub aliases: Vec<String>,
    /// Applied before versions are resolved, which is safe only for the key.
    pub on_key: Option<String>,
    pub conditions: Vec<String>,
    /// The fields that the conditions, the score and the order read.
    pub reads: Vec<String>,
    pub score: Option<String>,
    /// In place of the score's and the key's.
    pub order: Option<String>,
    pub limit: usize,
    pub settings: Option<&'static str>,
}

impl Rows<'_> {
    pub fn everything(&self) -> Selection {
        let parameters = Parameters::new(&self.scope.stream().table);
        Selection {
            parameters,
            aliases: Vec::new(),
            on_key: None,
            conditions: Vec::new(),
            reads: Vec::new(),
            score: None,
            order: None,
            limit: 0,
            settings: None,
        }
    }

    /// Of the columns that rows are chosen by, the one that was added last, if older versions lack it.
    fn youngest_column(&self, selection: &Selection) -> Option<&Column> {
        let stream = self.scope.stream();
        let filtered = self.filters.iter().map(|filter| &filter.column.field);
        let marks = stream.search.temporary.iter().chain(&stream.schema().serving.expiry);
        let columns =
            filtered.chain(marks).chain(&selection.reads).filter_map(|field| stream.schema().field(field));
        columns
            .map(|(_, column)| column)
            .filter(|column| column.filled_after.is_some())
            .max_by_key(|column| column.filled_after)
    }

    fn unfilled(&self, column: &Column) -> Failure {
        let cause = format!("column {} was added after some of these rows were copied", quoted(&column.name));
        match self.at {
            Some(_) => Failure::new(Code::Unpinnable, cause, "take a new pin from `tidemark wait`"),
            None => Failure::new(Code::NotServed, cause, "try again once `tidemark wait` returns"),
        }
    }

    /// What follows `FROM`, up to a condition that keeps the scope's live rows. Every hit and every statistic is read through
    /// here, so none is without its scope.
    fn live_rows(&self, Selection { parameters, on_key, .. }: &mut Selection) -> String {
        let stream = self.scope.stream();
        let (schema, table) = (stream.schema(), stream.table.queries.table());
        let keys = format!("{}{}", self.scope.predicate(parameters), and(on_key.iter()));
        match self.at {
            Some(pin) => {
                let pin = parameters.bind("Int64", pin.to_string());
                format!("({}) WHERE NOT _deleted", self.clickhouse.history(schema).versions_at(&pin, &keys))
            }
            None if merged::is_unsafe_to_split(schema) => {
                format!(
                    "({}) WHERE {}",
                    merged::select_final(schema, &all_columns(schema), table, &keys),
                    is_live(schema)
                )
            }
            // WHERE comes after FINAL, as long as ClickHouse may not move it to PREWHERE, which `bound` sees to.
            None => format!("{table} FINAL WHERE {keys} AND {}", is_live(schema)),
        }
    }

    fn is_shown(&self) -> Option<String> {
        self.scope
            .stream()
            .search
            .temporary
            .as_ref()
            .map(|field| format!("NOT ifNull({}, false)", ident(field)))
    }

    /// One row of `aggregates` over the scope, whatever the filters.
    pub async fn aggregate<T: DeserializeOwned>(
        &self,
        aggregates: &str,
        mut selection: Selection,
    ) -> Result<T> {
        let sql = format!(
            "SELECT {aggregates} FROM {}{} {}",
            self.live_rows(&mut selection),
            and(self.is_shown().iter().chain(&selection.conditions)),
            selection.settings.unwrap_or_default()
        );
        // Counting reads as much of a scope as finding does, so it waits for the same turn.
        self.allowance.admits(0).await?;
        Ok(self.clickhouse.bound_one(&sql, &selection.parameters.0, PATIENCE).await?)
    }

    fn render(&self, selection: &mut Selection) -> String {
        let filled_after = self.youngest_column(selection).and_then(|column| column.filled_after);
        let rows = self.live_rows(selection);
        let Selection { parameters, aliases, conditions, score, order, limit, settings, .. } = selection;
        let (schema, queries) = (self.scope.stream().schema(), &self.scope.stream().table.queries);
        let filters: Vec<_> = self.filters.iter().map(|filter| filter.predicate(parameters)).collect();
        let mut matches = and(self.is_shown().iter().chain(&filters).chain(&*conditions));
        let mut order = order.take().or(score.as_ref().map(|_| format!("_x__score DESC, {}", queries.key())));
        // A version that cannot be judged matches and ranks first, so it is among the candidates if it could be.
        if let Some(after) = filled_after {
            let is_unfilled = format!("(_seq <= {after}{})", archive::and_not_archived(schema, ""));
            matches = format!(" AND ({is_unfilled} OR (1{matches}))");
            order = order.map(|order| format!("NOT {is_unfilled}, {order}"));
        }
        format!(
            "{}SELECT {}, toFloat64({}) AS _x__score, toBool({}) AS _x__expired FROM {rows}{matches} ORDER BY {} LIMIT {limit} {}",
            if aliases.is_empty() { String::new() } else { format!("WITH {} ", aliases.join(", ")) },
            queries.stored_columns(),
            score.as_deref().unwrap_or("0"),
            self.at.and_then(|_| is_expired(schema)).as_deref().unwrap_or("0"),
            order.unwrap_or_else(|| queries.key()),
            settings.unwrap_or_default()
        )
    }

    pub fn too_large(&self) -> Failure {
        too_large(format!("{} bytes of rows", self.allowance.max_bytes()))
    }

    pub async fn select(&self, selection: Selection) -> Result<Vec<Candidate>> {
        let (candidates, is_cut) = self.select_what_fits(selection).await?;
        if is_cut { Err(self.too_large()) } else { Ok(candidates) }
    }

    /// Also says whether the allowance has cut it short.
    pub async fn select_what_fits(&self, mut selection: Selection) -> Result<(Vec<Candidate>, bool)> {
        let (sql, layout) = (self.render(&mut selection), self.scope.stream().table.layout());
        // The text holds no caller's words or scope, which are all parameters.
        tracing::debug!(sql, "querying");
        self.sighting.wait().await;
        let (mut body, mut is_cut) = (Vec::new(), !self.allowance.admits(0).await?);
        let mut chunks = self.clickhouse.bound(&sql, &selection.parameters.0, PATIENCE).await?;
        while let Some(chunk) = chunks.next().await?.filter(|_| !is_cut) {
            is_cut = !self.allowance.admits(chunk.len()).await?;
            body.extend_from_slice(&chunk);
        }
        let changed = || Error::changed("the stream's columns changed during the request");
        let mut rest = body.strip_prefix(&layout.header_with(&EXTRAS)[..]).ok_or_else(changed)?;
        let (mut candidates, youngest) = (Vec::new(), self.youngest_column(&selection));
        while !rest.is_empty() {
            let row = match layout.read(rest) {
                Err(CodecError::Truncated) if is_cut => break,
                Ok(row) if is_cut && rest.len() < row.bytes.len() + EXTRA_BYTES => break,
                row => row?,
            };
            if let Some(column) = youngest.filter(|column| !column.is_filled_at(row.seq))
                && !self.scope.stream().is_archived(row.key, row.seq)
            {
                return Err(self.unfilled(column));
            }
            let (score, after) = rest[row.bytes.len()..].split_first_chunk().ok_or(CodecError::Truncated)?;
            let (expired, after) = after.split_first().ok_or(CodecError::Truncated)?;
            candidates.push(Candidate {
                key: row.key.to_vec(),
                content: row.content.to_vec(),
                seq: row.seq,
                is_expired: *expired != 0,
                score: selection.score.is_some().then(|| f64::from_le_bytes(*score)),
                ranks: BTreeMap::new(),
            });
            rest = after;
        }
        Ok((candidates, is_cut))
    }

    /// In the order of `keys`, which may leave out the scope's columns.
    pub async fn by_keys(&self, keys: &[Object]) -> Result<Vec<Candidate>> {
        let too_large = || {
            let mend = format!("ask for at most {MAX_LIMIT} keys, of {MAX_BOUND_BYTES} bytes in all");
            Failure::new(Code::TooLarge, "there are too many keys", mend)
        };
        if keys.len() > MAX_LIMIT {
            return Err(too_large());
        }
        let schema = self.scope.stream().schema();
        let places = schema.lookup_key();
        let columns: Vec<_> = places.iter().map(|place| &schema.key[*place]).collect();
        let keys: Vec<_> = keys.iter().map(|key| self.stored_key(&columns, key)).collect::<Result<_>>()?;
        let (table, mut parameters) =
            (&self.scope.stream().table, Parameters::new(&self.scope.stream().table));
        let on_key = match keys.concat() {
            all if all.len() > MAX_BOUND_BYTES => return Err(too_large()),
            all if all.is_empty() => return Ok(Vec::new()),
            all => {
                let given = parameters.rows(columns.iter().map(|column| column.kind()), &all);
                let fields: Vec<_> = columns.iter().map(|column| ident(&column.field)).collect();
                Some(format!("({}) IN {given}", fields.join(", ")))
            }
        };
        let mut found =
            self.select(Selection { parameters, on_key, limit: MAX_LIMIT, ..self.everything() }).await?;
        found.sort_by_cached_key(|candidate| {
            let parts = table.layout().split_key(&candidate.key).ok()?;
            let its_key =
                places.iter().map(|place| parts.get(*place).copied()).collect::<Option<Vec<_>>>()?.concat();
            keys.iter().position(|key| *key == its_key)
        });
        Ok(found)
    }

    fn stored_key(&self, columns: &[&Column], given: &Object) -> Result<Vec<u8>> {
        let refusal = |name: &str, flaw: &str| {
            let names: Vec<_> = columns.iter().map(|column| column.name.as_str()).collect();
            let mend = format!("give [{}], of which the scope's may be left out", names.join(", "));
            Failure::invalid(format!("column {} of a key {flaw}", quoted(name)), mend)
        };
        if let Some(unknown) = given.keys().find(|name| !columns.iter().any(|column| column.name == **name)) {
            return Err(refusal(unknown, "is not a key column"));
        }
        let mut key = Vec::new();
        for column in columns {
            let value = match given.get(&column.name) {
                Some(json) => {
                    value_of(json, column.kind()).ok_or_else(|| refusal(&column.name, "is not of its type"))
                }
                None => self
                    .scope
                    .value(&column.field)
                    .cloned()
                    .ok_or_else(|| refusal(&column.name, "is missing")),
            };
            key.extend(value?.to_row_binary(column.kind()));
        }
        Ok(key)
    }
}
