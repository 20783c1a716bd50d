//! A stream's history: every version of every row, which is what a pinned read is answered from.
//!
//! A materialized view, the feed, copies each insert into the stream's table. So every writer keeps the history,
//! even a sink that has yet to hear of it. The floor, the lowest pin that can be answered, is tied to the UUIDs
//! of all three, so that it is void as soon as one of them is lost.

use super::cluster::{everywhere, replicated};
use super::ddl::{self, Migration};
use super::dialect::Dialect;
use super::layout::all_columns;
use super::{inserted_columns, key_fields, literal, of_generation, qualified, rows_table};
use crate::names::Names;
use crate::stream::StreamSchema;

pub const FLOORS: &str = "_tidemark_floors";

pub fn history_table(schema: &StreamSchema) -> String {
    of_generation(schema, "history")
}

pub fn feed(schema: &StreamSchema) -> String {
    of_generation(schema, "feed")
}

/// SQL expressions for what the books say of a stream's table. Each is one value.
#[derive(Clone, Debug)]
pub struct Standing {
    /// NULL until something is served.
    pub served: String,
    /// NULL while the history is not seeded.
    pub floor: String,
    /// Whether the watermark lies between an event that was held back, lost or parked, and its repair.
    pub is_in_gap: String,
    /// When a hole was last closed, in microseconds by the server's clock.
    pub last_mended: String,
}

#[derive(Clone, Copy, Debug)]
pub struct History<'a> {
    pub names: &'a Names,
    pub schema: &'a StreamSchema,
}

impl History<'_> {
    /// Quoted and qualified.
    pub fn table(&self) -> String {
        qualified(self.names, &history_table(self.schema))
    }

    fn rows(&self) -> String {
        qualified(self.names, &rows_table(self.schema))
    }

    fn copy(&self) -> String {
        format!("SELECT {} FROM {}", inserted_columns(self.schema), self.rows())
    }

    pub fn create(&self, dialect: Dialect) -> Vec<String> {
        let (names, replicated) = (self.names, replicated(self.names));
        vec![
            format!(
                "CREATE TABLE IF NOT EXISTS {} (stream String, rows_uuid String, history_uuid String, \
                 feed_uuid String, floor Int64) ENGINE = {replicated}ReplacingMergeTree(floor) \
                 ORDER BY (stream, rows_uuid, history_uuid, feed_uuid) SETTINGS {}",
                everywhere(names, FLOORS),
                ddl::durable(names)
            ),
            format!(
                "CREATE TABLE IF NOT EXISTS {} (\n    {},\n    _x__stored_at DateTime64(3, 'UTC') MATERIALIZED now64(3)\n) \
                 ENGINE = {replicated}ReplacingMergeTree(_rank) ORDER BY ({}, _seq)\nSETTINGS {}",
                everywhere(names, &history_table(self.schema)),
                ddl::column_definitions(self.schema, dialect),
                key_fields(self.schema),
                ddl::table_settings(names, self.schema)
            ),
            format!(
                "CREATE MATERIALIZED VIEW IF NOT EXISTS {} TO {} AS {}",
                everywhere(names, &feed(self.schema)),
                self.table(),
                self.copy()
            ),
        ]
    }

    pub fn seed(&self) -> String {
        format!("INSERT INTO {} ({}) {}", self.table(), inserted_columns(self.schema), self.copy())
    }

    /// Runs ahead of the table's own migration, so that the feed has every column before a sink writes it.
    pub fn follow(&self, existing: &StreamSchema, dialect: Dialect) -> Migration {
        let [rows, history, feed] =
            [rows_table, history_table, feed].map(|name| everywhere(self.names, &name(self.schema)));
        let before = [
            ddl::widen(&rows, existing, self.schema, dialect),
            ddl::widen(&history, existing, self.schema, dialect),
            Some(format!("ALTER TABLE {feed} MODIFY QUERY {}", self.copy())),
        ];
        Migration {
            before: before.into_iter().flatten().collect(),
            after: ddl::narrow(&history, existing, self.schema),
        }
    }

    /// What a pin means, for every reader: each key's highest seq up to the watermark, and of two events with
    /// that seq the first published. Tombstones are included. `condition` may speak only of the key.
    pub fn versions_at(&self, watermark: &str, condition: &str) -> String {
        let key = key_fields(self.schema);
        format!(
            "SELECT {} FROM {} WHERE _seq <= {watermark} AND {condition} ORDER BY {key}, _rank DESC LIMIT 1 BY {key}",
            all_columns(self.schema),
            self.table()
        )
    }

    /// `uuids` gives the UUIDs of the tables that it is passed, as the right side of an `IN`.
    pub fn standing(&self, watermark: &str, uuids: impl Fn(String) -> String) -> Standing {
        let (table, rows) = (|name| qualified(self.names, name), uuids(rows_table(self.schema)));
        Standing {
            served: format!(
                "(SELECT maxOrNull(through) FROM {} WHERE partition = -1 AND table_uuid IN {rows})",
                table("_tidemark_ledger")
            ),
            floor: format!(
                "(SELECT maxOrNull(floor) FROM {} WHERE rows_uuid IN {rows} AND history_uuid IN {} AND feed_uuid IN {})",
                table(FLOORS),
                uuids(history_table(self.schema)),
                uuids(feed(self.schema))
            ),
            is_in_gap: format!(
                "((SELECT count() FROM {} FINAL WHERE table_uuid IN {rows} AND after < {watermark} \
                 AND (mended_at = 0 OR {watermark} < mended_at)) + \
                 (SELECT count() FROM {} FINAL WHERE table_uuid IN {rows} AND seq BETWEEN 1 AND {watermark} \
                 AND (state = 0 OR {watermark} < mended_at)) > 0)",
                table("_tidemark_holes"),
                table("_tidemark_parked")
            ),
            last_mended: format!(
                "(SELECT max(toUnixTimestamp64Micro(changed_at)) FROM {} WHERE table_uuid IN {rows} AND mended_at > 0)",
                table("_tidemark_holes")
            ),
        }
    }

    /// A view's query for the live rows that meet `condition`, at the pin in its parameter.
    pub(super) fn pinned_rows(&self, condition: &str) -> String {
        let (database, watermark) = (literal(self.names.database()), "{watermark:Int64}");
        let Standing { served, floor, is_in_gap, .. } = self.standing(watermark, |name| {
            format!(
                "(SELECT toString(uuid) FROM system.tables WHERE database = {database} AND name = {})",
                literal(&name)
            )
        });
        // As a subquery of its own it is evaluated even when there is no row to read.
        let checks = format!(
            "(SELECT throwIf(ifNull({watermark} > {served}, 1), 'this pin is above the served watermark') \
             + throwIf(ifNull({watermark} < {floor}, 1), 'this pin is below the history that is retained') \
             + throwIf(ifNull({is_in_gap}, 1), 'an event up to this pin was held back, lost or parked')) = 0"
        );
        format!(
            "SELECT * FROM ({}) WHERE NOT _deleted AND {checks} AND {condition}",
            self.versions_at(watermark, "1")
        )
    }

    /// A query for the floor that retention allows: the last seq of the stretch that was stored long enough ago.
    pub fn due_floor(&self, retention: std::time::Duration, served: i64) -> String {
        let (table, millis) = (self.table(), retention.as_millis().min(1 << 50));
        format!(
            "SELECT max(_seq) FROM {table} WHERE _seq <= {served} AND _seq < ifNull((SELECT minOrNull(_seq) FROM {table} \
             WHERE toUnixTimestamp64Milli(_x__stored_at) > toUnixTimestamp64Milli(now64(3)) - {millis}), {})",
            i64::MAX
        )
    }
}
