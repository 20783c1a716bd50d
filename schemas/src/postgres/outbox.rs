//! Reading and writing an outbox, whether Tidemark's own or one that the application writes.

use serde_json::Value as Json;
use tidemark_rules::Seq;
use tidemark_rules::provenance::Provenance;

use super::rows::{MAX_KEY_BYTES, RowQueries, cut};
use super::settings::{BRIEF_WAIT, Needs};
use super::{ident, list, literal, text_form};
use crate::binding::{Binding, Problem};
use crate::source::{Attribute, Relation};
use crate::spec::OutboxSpec;

const REUSE_WINDOW: Seq = 10_000;

#[derive(Clone, Debug, PartialEq)]
pub struct Outbox {
    pub relation: Relation,
    /// Quoted and qualified.
    pub sequence: String,
    pub sequence_oid: u32,
    /// `None` for Tidemark's own.
    pub mapping: Option<OutboxSpec>,
}

#[derive(Clone, Debug)]
pub struct PageQuery {
    table: String,
    seq: String,
    /// The stream, the op and the time.
    marks: String,
    key: String,
    pub prelude: String,
    /// For each stream, where its key's parts are in the row's `key`. `None` if they are all of it.
    pub key_places: Vec<Option<Vec<usize>>>,
}

impl PageQuery {
    /// Reads `seq, stream, op, queued_at, key` above `$1`, at most `$2` rows. Unless it is `with_keys`, each key is NULL.
    /// `with_late_rows`, those whose seqs are in `$3` come among them under the seqs in `$4`, and with their own as a last
    /// column.
    pub fn sql(&self, with_keys: bool, with_late_rows: bool) -> String {
        let (Self { table, seq, marks, .. }, key) =
            (self, if with_keys { &self.key } else { "NULL::text[]" });
        // Statistics from when the outbox was nearly empty would have the whole backlog sorted for each page. A
        // limit that the planner cannot see makes it choose the plan that starts at once. The bound is
        // hidden as in `head`.
        let above = format!("FROM {table} o WHERE o.{seq} > (SELECT $1) ORDER BY o.{seq} LIMIT (SELECT $2)");
        if !with_late_rows {
            return format!("SELECT o.{seq}::int8, {marks}, {key} {above}");
        }
        format!(
            "(SELECT o.{seq}::int8, {marks}, {key}, o.{seq}::int8 {above}) UNION ALL \
             (SELECT _tidemark_seq, found.*, _tidemark_own FROM unnest($3, $4) late (_tidemark_own, _tidemark_seq), \
             LATERAL (SELECT {marks}, {key} FROM {table} o WHERE o.{seq} = _tidemark_own LIMIT 1) found ORDER BY 1) \
             ORDER BY 1 LIMIT (SELECT $2)"
        )
    }
}

impl Outbox {
    fn table(&self) -> String {
        self.relation.sql_name()
    }

    fn seq(&self) -> String {
        ident(self.mapping.as_ref().map_or("seq", |mapping| &mapping.seq))
    }

    /// Changes when the table loses its rows. Tidemark truncates its own, which has a trigger to tell of any loss.
    pub fn file(&self) -> u32 {
        if self.mapping.is_none() {
            return self.relation.oid;
        }
        self.relation.members.get(&self.relation.oid).map_or(0, |member| member.file)
    }

    pub fn is_trimmed(&self) -> bool {
        self.mapping.as_ref().is_none_or(|mapping| mapping.trim)
    }

    /// An expression for the highest visible seq, or `floor` if that is higher. The bound keeps the scan
    /// out of the dead entries that trimming leaves. It is hidden from the planner, which would walk through
    /// them to find where the index ends.
    pub fn head(&self, floor: &str) -> String {
        let seq = self.seq();
        format!(
            "(SELECT coalesce(max({seq})::int8, {floor}) FROM {} WHERE {seq} > (SELECT {floor}))",
            self.table()
        )
    }

    fn queued_at(&self) -> String {
        let column = self.mapping.as_ref().map_or(Some("queued_at"), |mapping| mapping.time.as_deref());
        column.map_or("NULL::timestamptz".to_owned(), |column| format!("{}::timestamptz", ident(column)))
    }

    /// The first seq above `$1`, and the seconds since it was queued.
    pub fn first_above(&self) -> String {
        let (seq, queued_at) = (self.seq(), self.queued_at());
        format!(
            "SELECT {seq}::int8, date_part('epoch', clock_timestamp()) - date_part('epoch', {queued_at}) \
             FROM {} WHERE {seq} > $1 ORDER BY {seq} LIMIT 1",
            self.table()
        )
    }

    pub fn trim(&self, after: Seq, through: Seq) -> String {
        format!("DELETE FROM {} WHERE {seq} > {after} AND {seq} <= {through}", self.table(), seq = self.seq())
    }

    /// The same for single rows.
    pub fn trim_rows(&self, seqs: &[Seq]) -> String {
        let seqs = list(seqs.iter().map(Seq::to_string));
        format!(
            "DELETE FROM {} WHERE {} = ANY ((SELECT '{{{seqs}}}'::int8[])::int8[])",
            self.table(),
            self.seq()
        )
    }

    /// The first `$3` seqs in the spans that start after those in `$1` and end with those in `$2`, which rise.
    pub fn seqs_within(&self) -> String {
        format!(
            "SELECT found.seq::int8 FROM unnest($1, $2) WITH ORDINALITY span (after, through, place), \
             LATERAL (SELECT o.{seq} AS seq FROM {} o WHERE o.{seq} > span.after AND o.{seq} <= span.through \
             ORDER BY 1 LIMIT (SELECT $3)) found ORDER BY place, 1 LIMIT (SELECT $3)",
            self.table(),
            seq = self.seq()
        )
    }

    /// It passes over a table that is being vacuumed, or that the role does not own.
    pub fn vacuum(&self) -> String {
        format!(
            "VACUUM (SKIP_LOCKED, INDEX_CLEANUP ON) {}",
            list(self.relation.members.values().map(|member| member.name.clone()))
        )
    }

    /// An expression for whether a row has turned up just below `trimmed`. A sequence that was set back leaves
    /// some there on its way up, and looking no lower keeps the scan out of most dead entries.
    pub fn has_reused_seq(&self, trimmed: &str) -> String {
        format!(
            "(SELECT max({seq}) IS NOT NULL FROM {} WHERE {seq} <= {trimmed} AND {seq} > {trimmed} - {REUSE_WINDOW})",
            self.table(),
            seq = self.seq()
        )
    }

    fn column(&self, setting: &str, name: &str) -> Result<&Attribute, Problem> {
        self.relation.column(name).ok_or_else(|| {
            Problem::new(
                format!("`{setting}` needs column {name:?}, which outbox {} does not have", self.relation),
                format!("choose among: {}", self.relation.column_list()),
            )
        })
    }

    fn key_columns(&self, binding: &Binding) -> Result<Vec<&Attribute>, Problem> {
        let same_names = || binding.schema.key.iter().map(|column| column.name.clone()).collect();
        let names: Vec<String> = binding.spec.outbox_key.clone().unwrap_or_else(same_names);
        if names.len() != binding.schema.key.len() {
            return Err(Problem::new(
                format!(
                    "`outbox_key` has {} columns and the key has {}",
                    names.len(),
                    binding.schema.key.len()
                ),
                "list one outbox column for each key column, in the key's order",
            ));
        }
        names.iter().map(|name| self.column("outbox_key", name)).collect()
    }

    pub fn page(&self, streams: &[&Binding]) -> Result<PageQuery, Problem> {
        let (stream, op, key, key_places) = match &self.mapping {
            None => {
                let key = format!(
                    "CASE WHEN pg_column_size(array_cat(key, NULL)) > {MAX_KEY_BYTES} THEN ARRAY(SELECT {} FROM unnest(key) part) ELSE key END",
                    cut("part")
                );
                ("stream".to_owned(), "NULL::text".to_owned(), key, vec![None; streams.len()])
            }
            Some(mapping) => {
                let optional = |setting, name: &Option<String>| match name {
                    Some(name) => Ok(text_form(&self.column(setting, name)?.sql_name())),
                    None => Ok("NULL::text".to_owned()),
                };
                optional("time", &mapping.time)?;
                let mut parts: Vec<String> = Vec::new();
                let mut place_of = |column: &Attribute| {
                    let part = cut(&text_form(&column.sql_name()));
                    parts.iter().position(|known| *known == part).unwrap_or_else(|| {
                        parts.push(part);
                        parts.len() - 1
                    })
                };
                let mut places = Vec::new();
                for binding in streams {
                    places.push(Some(self.key_columns(binding)?.into_iter().map(&mut place_of).collect()));
                }
                if mapping.stream.is_none() && places.windows(2).any(|pair| pair[0] != pair[1]) {
                    return Err(Problem::new(
                        "the streams have different keys, and the outbox has no column that says which one a row is for",
                        "set `stream` under [outbox]",
                    ));
                }
                let key = format!("ARRAY[{}]::text[]", list(parts));
                (optional("stream", &mapping.stream)?, optional("op", &mapping.op)?, key, places)
            }
        };
        let lc_monetary = streams.iter().find_map(|binding| binding.key_lc_monetary());
        Ok(PageQuery {
            table: self.table(),
            seq: self.seq(),
            marks: format!("{stream}, {op}, {}", self.queued_at()),
            key,
            key_places,
            prelude: Needs { lc_monetary, ..Needs::default() }.prelude(),
        })
    }

    /// Queues the keys that `keys` selects as the text columns `k0`, `k1` and so on. The statement
    /// returns how many there were and the highest seq that they drew.
    pub fn queue(&self, binding: &Binding, provenance: Provenance, keys: &str) -> Result<String, Problem> {
        let parts = (0..binding.schema.key.len()).map(|place| format!("keys.k{place}"));
        let (columns, values) = match &self.mapping {
            None => {
                let stream = literal(&format!("{}{}", binding.name(), provenance.suffix()));
                ("stream, key".to_owned(), format!("{stream}, ARRAY[{}]", list(parts)))
            }
            Some(mapping) => {
                let mut filled: Vec<_> = self.key_columns(binding)?.into_iter().zip(parts).collect();
                filled.extend(self.constants(mapping, binding)?);
                self.check_complete(&filled)?;
                let values = filled.iter().map(|(column, value)| format!("{value}::{}", column.cast()));
                (list(filled.iter().map(|(column, _)| column.sql_name())), list(values))
            }
        };
        Ok(format!(
            "WITH queued AS (INSERT INTO {} ({columns}) SELECT {values} FROM ({keys}) keys RETURNING {} AS seq) \
             SELECT pg_catalog.count(*), coalesce(pg_catalog.max(seq), 0)::bigint FROM queued",
            self.table(),
            self.seq()
        ))
    }

    /// For [`Self::queue`]. The application's own outbox may have triggers.
    pub fn queue_prelude(&self, binding: &Binding) -> String {
        RowQueries::new(binding).needs_with(self.mapping.is_some()).prelude()
    }

    /// The same for keys that are not read from the application's tables, which can afford to wait for the outbox.
    pub fn brief_queue_prelude(&self, binding: &Binding) -> String {
        format!("{}; {BRIEF_WAIT}", self.queue_prelude(binding))
    }

    fn constants(
        &self,
        mapping: &OutboxSpec,
        binding: &Binding,
    ) -> Result<Vec<(&Attribute, String)>, Problem> {
        let mut constants = Vec::new();
        if let Some(name) = &mapping.stream {
            constants.push((self.column("stream", name)?, literal(binding.spec.outbox_value())));
        }
        if let (Some(name), Some(upsert)) = (&mapping.op, mapping.upsert_ops.first()) {
            constants.push((self.column("op", name)?, literal(upsert)));
        }
        if let Some(name) = &mapping.time {
            constants.push((self.column("time", name)?, "pg_catalog.now()".to_owned()));
        }
        for (name, value) in &mapping.fill {
            let text = if let Json::String(text) = value { text.clone() } else { value.to_string() };
            constants.push((self.column("fill", name)?, literal(&text)));
        }
        Ok(constants)
    }

    fn check_complete(&self, filled: &[(&Attribute, String)]) -> Result<(), Problem> {
        let is_filled = |column: &Attribute| filled.iter().any(|(known, _)| known.number == column.number);
        match self.relation.columns.iter().find(|c| c.not_null && !c.has_default && !is_filled(c)) {
            Some(column) => Err(Problem::new(
                format!(
                    "outbox column {:?} is required, and the rows that Tidemark queues have no value for it",
                    column.name
                ),
                "give it one under [outbox.fill]",
            )),
            None => Ok(()),
        }
    }
}
