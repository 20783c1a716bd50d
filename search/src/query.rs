//! Every query for rows. Each resolves the newest version of the scope's keys first, and matches second:
//! the other way round, a version that has been replaced would still be found.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use tidemark_connect::Error;
use tidemark_connect::clickhouse::ClickHouse;
use tidemark_rules::Seq;
use tidemark_schemas::clickhouse::merged;
use tidemark_schemas::clickhouse::{archive, ident, is_expired, is_live};
use tidemark_schemas::codec::CodecError;
use tidemark_schemas::stream::Column;
use tidemark_schemas::types::ColumnType;
use tidemark_schemas::value::value_of;

use crate::allowance::{Allowance, too_large};
use crate::error::quoted;
use crate::filter::Filter;
use crate::parameters::{MAX_BOUND_BYTES, Parameters};
use crate::request::MAX_LIMIT;
use crate::{Code, Failure, Object, Result, Scope};

const PATIENCE: Duration = Duration::from_secs(20);
/// What follows a stored row in every result.
const EXTRAS: [(&str, &str); 2] = [("_x__score", "Float64"), ("_x__expired", "Bool")];
const EXTRA_BYTES: usize = 9;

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
}

/// What an operation adds to [`Rows`].
struct Selection {
    parameters: Parameters,
    aliases: Vec<String>,
    /// Applied before versions are resolved, which is safe only for the key.
    on_key: Option<String>,
    conditions: Vec<String>,
    /// The fields that the conditions and the score read.
    reads: Vec<String>,
    score: Option<String>,
    limit: usize,
}

impl Rows<'_> {
    fn everything(&self) -> Selection {
        let parameters = Parameters::new(&self.scope.stream().table);
        Selection {
            parameters,
            aliases: Vec::new(),
            on_key: None,
            conditions: Vec::new(),
            reads: Vec::new(),
            score: None,
            limit: 0,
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

    /// The one place that names a table, so no query is without its scope.
    fn render(&self, selection: &mut Selection) -> String {
        let filled_after = self.youngest_column(selection).and_then(|column| column.filled_after);
        let Selection { parameters, aliases, on_key, conditions, score, limit, .. } = selection;
        let stream = self.scope.stream();
        let (schema, queries) = (stream.schema(), &stream.table.queries);
        let keys = format!("{} AND {}", self.scope.predicate(parameters), on_key.as_deref().unwrap_or("1"));
        let (versions, live, expired) = match self.at {
            Some(pin) => {
                let pin = parameters.bind("Int64", pin.to_string());
                let versions = self.clickhouse.history(schema).versions_at(&pin, &keys);
                (format!("({versions})"), "NOT _deleted".to_owned(), is_expired(schema))
            }
            None if merged::is_unsafe_to_split(schema) => (
                format!("({})", merged::select_final(schema, "*", queries.table(), &keys)),
                is_live(schema),
                None,
            ),
            // WHERE comes after FINAL, as long as ClickHouse may not move it to PREWHERE, which `bound` sees to.
            None => (format!("{} FINAL", queries.table()), format!("{keys} AND {}", is_live(schema)), None),
        };
        let mut all = vec!["1".to_owned()];
        all.extend(
            stream.search.temporary.iter().map(|field| format!("NOT ifNull({}, false)", ident(field))),
        );
        all.extend(self.filters.iter().map(|filter| filter.predicate(parameters)));
        all.append(conditions);
        let (mut matches, mut order) =
            (all.join(" AND "), score.as_ref().map(|_| "_x__score DESC, ".to_owned()));
        // A version that cannot be judged matches and ranks first, so it is among the candidates if it could be.
        if let Some(after) = filled_after {
            let is_unfilled = format!("(_seq <= {after}{})", archive::and_not_archived(schema, ""));
            matches = format!("({is_unfilled} OR ({matches}))");
            order = order.map(|by_score| format!("NOT {is_unfilled}, {by_score}"));
        }
        format!(
            "{}SELECT {}, toFloat64({}) AS _x__score, toBool({}) AS _x__expired FROM {versions} WHERE {live} AND {matches} \
             ORDER BY {}{} LIMIT {limit}",
            if aliases.is_empty() { String::new() } else { format!("WITH {} ", aliases.join(", ")) },
            queries.stored_columns(),
            score.as_deref().unwrap_or("0"),
            expired.as_deref().unwrap_or("0"),
            order.unwrap_or_default(),
            queries.key()
        )
    }

    fn too_large(&self) -> Failure {
        too_large(format!("{} bytes of rows", self.allowance.max_bytes()))
    }

    async fn select(&self, selection: Selection) -> Result<Vec<Candidate>> {
        let (candidates, is_cut) = self.select_what_fits(selection).await?;
        if is_cut { Err(self.too_large()) } else { Ok(candidates) }
    }

    /// Also says whether the allowance has cut it short.
    async fn select_what_fits(&self, mut selection: Selection) -> Result<(Vec<Candidate>, bool)> {
        let (sql, layout) = (self.render(&mut selection), self.scope.stream().table.layout());
        // The text holds no caller's words or scope, which are all parameters.
        tracing::debug!(sql, "querying");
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

    /// Every term must occur in some column. The score uses nothing but the row, so that it holds still at a pin
    /// and says nothing of other scopes.
    pub async fn matching(&self, terms: &[String], limit: usize) -> Result<Vec<Candidate>> {
        let (stream, mut selection) = (self.scope.stream(), Selection { limit, ..self.everything() });
        let has_phrase = terms.iter().any(|term| term.contains(' '));
        for (place, text) in stream.search.text.iter().enumerate() {
            let folded = folded(stream.field(&text.field)?.1, has_phrase);
            selection.reads.push(text.field.clone());
            selection.aliases.push(format!("{folded} AS _x__text{place}"));
        }
        let mut shares = Vec::new();
        for term in terms {
            let term = format!("upperUTF8({})", selection.parameters.bytes(term.as_bytes()));
            let mut occurs = Vec::new();
            for (place, text) in stream.search.text.iter().enumerate() {
                let count = format!("countSubstrings(_x__text{place}, {term})");
                // As in BM25, repeats add less and less, and count for less in a long text.
                shares.push(format!(
                    "{} * {count} / ({count} + 1 + length(_x__text{place}) / 1000)",
                    text.weight
                ));
                occurs.push(format!("position(_x__text{place}, {term}) > 0"));
            }
            selection.conditions.push(format!("({})", occurs.join(" OR ")));
        }
        self.select(Selection { score: Some(format!("arraySum([{}])", shares.join(", "))), ..selection })
            .await
    }

    /// By exact cosine. A row whose vector is absent, of another length or without a direction is passed over.
    pub async fn nearest(&self, column: &Column, vector: &[f32], limit: usize) -> Result<Vec<Candidate>> {
        let (field, mut parameters) = (ident(&column.field), Parameters::new(&self.scope.stream().table));
        let numbers: Vec<_> = vector.iter().map(|number| format!("{number:e}")).collect();
        // It makes ClickHouse reckon in Float64, where no square of a Float32 overflows or vanishes.
        let query = parameters.bind("Array(Float64)", format!("[{}]", numbers.join(",")));
        let stored = match column.column_type {
            ColumnType::Vector => field.clone(),
            _ => format!("arrayMap(_x__number -> ifNull(_x__number, toFloat32(nan)), {field})"),
        };
        // Resized, because ClickHouse may measure a row before it has applied the condition on its length.
        let score = format!("1 - cosineDistance(arrayResize({stored}, {}), {query})", vector.len());
        let conditions =
            vec![format!("length({field}) = {}", vector.len()), "isFinite(_x__score)".to_owned()];
        let reads = vec![column.field.clone()];
        self.select(Selection {
            parameters,
            conditions,
            reads,
            score: Some(score),
            limit,
            ..self.everything()
        })
        .await
    }

    /// A row that has a vector, and one of this length if there is any.
    pub async fn with_vector(&self, column: &Column, length: usize) -> Result<Option<Candidate>> {
        let field = ident(&column.field);
        let (conditions, score) =
            (vec![format!("notEmpty({field})")], Some(format!("length({field}) = {length}")));
        Ok(self.select(Selection { conditions, score, limit: 1, ..self.everything() }).await?.pop())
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

    /// In key order, with whether more may follow. Large rows make it shorter than `limit`.
    pub async fn page(&self, after: Option<&[u8]>, limit: usize) -> Result<(Vec<Candidate>, bool)> {
        let on_key = Some(self.scope.stream().table.queries.key_between(after, None)?);
        let (mut candidates, is_cut) =
            self.select_what_fits(Selection { on_key, limit: limit + 1, ..self.everything() }).await?;
        if is_cut && candidates.is_empty() {
            return Err(self.too_large());
        }
        let has_more = is_cut || candidates.len() > limit;
        candidates.truncate(limit);
        Ok((candidates, has_more))
    }
}

/// A column as terms are compared with it. Upper case also unites ß with ss, and the two forms of sigma.
fn folded(column: &Column, has_phrase: bool) -> String {
    let field = ident(&column.field);
    // The separator is not white space, so a phrase does not run from one element into the next.
    let text = if column.is_scalar() {
        format!("ifNull({field}, '')")
    } else {
        format!("arrayStringConcat({field}, char(31))")
    };
    if has_phrase {
        format!("upperUTF8(replaceRegexpAll({text}, '[\\\\s\\\\pZ]{{2,}}|[^\\\\S ]|[^\\\\PZ ]', ' '))")
    } else {
        format!("upperUTF8({text})")
    }
}
