//! Finds the versions that a later one covers, which merges would remove if they ever came.

use super::key_fields;
use crate::stream::StreamSchema;

/// A parked record has no more than it needs: an event's bytes are in Kafka, and a closed record needs no reason.
pub const IS_STRIPPED: &str = "(payload_hex = '' AND (state = 0 OR reason = ''))";

#[derive(Clone, Debug)]
pub struct Versions {
    key: String,
    rank: String,
    condition: String,
}

impl Versions {
    /// Of a stream's rows or its history, up to a seq.
    pub fn of_rows(schema: &StreamSchema, through: i64) -> Self {
        Self { key: key_fields(schema), rank: "_rank".to_owned(), condition: format!("_seq <= {through}") }
    }

    pub fn of_parked(condition: &str) -> Self {
        Self {
            key: "stream, table_uuid, partition, offset, seq".to_owned(),
            rank: format!("state * 2 + {IS_STRIPPED}"),
            condition: condition.to_owned(),
        }
    }

    /// Those of one in `slices` keys.
    pub fn slice(&self, slice: u64, slices: u64) -> Self {
        let Self { key, condition, .. } = self;
        let share = format!(" AND cityHash64(toString(tuple({key}))) % {slices} = {slice}");
        Self { condition: format!("{condition}{}", if slices > 1 { &share } else { "" }), ..self.clone() }
    }

    /// A subquery for their keys and ranks. It reads in key order, so its memory does not grow with the table.
    pub fn covered(&self, table: &str) -> String {
        let Self { key, rank, condition } = self;
        format!(
            "(SELECT {key}, arrayJoin(arrayPopBack(arraySort(arrayDistinct(groupArray({rank}))))) FROM {table} \
             WHERE {condition} GROUP BY {key} SETTINGS optimize_aggregation_in_order = 1)"
        )
    }

    /// A condition on a row.
    pub fn is_covered(&self, table: &str) -> String {
        format!("({}, {}) IN {}", self.key, self.rank, self.covered(table))
    }
}
