//! From a page of outbox rows to the keys that each stream has to read.

use std::collections::HashSet;
use std::time::SystemTime;

use tidemark_connect::unix_millis;
use tidemark_rules::Seq;
use tidemark_rules::versions::keep_last_of_each_key;
use tidemark_schemas::binding::Problem;
use tokio_postgres::Row;

use crate::plan::Plan;

/// A key to hydrate, under the last seq that it has in the batch.
pub struct Change<'a> {
    pub seq: Seq,
    pub key: Vec<&'a str>,
    pub deleted: bool,
}

/// The admitted rows of a page, sorted out by stream.
pub struct Changes<'a> {
    pub by_stream: Vec<Vec<Change<'a>>>,
    /// How many of the rows are dealt with. The rest wait behind `obstacle`.
    pub rows: usize,
    pub obstacle: Option<Problem>,
    /// Streams for which the trigger could not say which key had changed.
    pub unreadable: HashSet<usize>,
    pub queued_at: i64,
}

pub fn seq_of(row: &Row) -> Seq {
    row.get(0)
}

/// Reads the columns of [`tidemark_schemas::postgres::outbox::PageQuery`].
pub fn changes<'a>(plan: &Plan, page: &'a [Row]) -> Changes<'a> {
    let queued_at = page.first().and_then(|row| row.try_get(3).ok());
    let mut changes = Changes {
        by_stream: plan.streams.iter().map(|_| Vec::new()).collect(),
        rows: 0,
        obstacle: None,
        unreadable: HashSet::new(),
        queued_at: unix_millis(queued_at.unwrap_or_else(SystemTime::now)),
    };
    for row in page {
        if let Err(obstacle) = changes.take(plan, row) {
            changes
                .by_stream
                .iter_mut()
                .for_each(|stream| _ = stream.pop_if(|change| change.seq == seq_of(row)));
            changes.obstacle = Some(obstacle);
            break;
        }
        changes.rows += 1;
    }
    for stream in &mut changes.by_stream {
        keep_last_of_each_key(stream, |change| &change.key);
    }
    changes
}

impl<'a> Changes<'a> {
    fn take(&mut self, plan: &Plan, row: &'a Row) -> Result<(), Problem> {
        let seq = seq_of(row);
        for &index in plan.streams_of(row.get(1)) {
            let stream = &plan.streams[index];
            // The first load covers these, and their keys may be an earlier generation's.
            if seq <= stream.binding().schema.since {
                continue;
            }
            stream.blocked.clone().map_or(Ok(()), Err)?;
            let parts: Vec<Option<&str>> = row.try_get(4).unwrap_or_default();
            let key: Option<Vec<&str>> = match &plan.page.key_places[index] {
                Some(places) => places.iter().map(|place| parts[*place]).collect(),
                None => parts.into_iter().collect(),
            };
            let deleted = is_delete(plan, seq, row.get(2))?;
            match key.filter(|key| key.len() == stream.binding().schema.key.len()) {
                Some(key) => self.by_stream[index].push(Change { seq, key, deleted }),
                None if plan.survey.outbox.mapping.is_none() => _ = self.unreadable.insert(index),
                None => {
                    return Err(Problem::new(
                        format!("outbox row {seq} has NULL in its key"),
                        "correct or delete that row",
                    ));
                }
            }
        }
        Ok(())
    }
}

fn is_delete(plan: &Plan, seq: Seq, op: Option<&str>) -> Result<bool, Problem> {
    let Some(mapping) = plan.survey.outbox.mapping.as_ref().filter(|mapping| mapping.op.is_some()) else {
        return Ok(false);
    };
    let is_among = |known: &[String]| op.is_some_and(|op| known.iter().any(|known| known == op));
    if is_among(&mapping.upsert_ops) || is_among(&mapping.delete_ops) {
        return Ok(is_among(&mapping.delete_ops));
    }
    Err(Problem::new(
        format!(
            "outbox row {seq} has the unknown op {:?}",
            op.unwrap_or("NULL").chars().take(80).collect::<String>()
        ),
        "correct that row, or list the op under `upsert_ops` or `delete_ops` and run `tidemark init`",
    ))
}
