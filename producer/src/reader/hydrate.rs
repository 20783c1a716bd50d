//! Reads the rows of a page's keys, and decides what a failure to read one means.

use tidemark_connect::{Error, ErrorKind, Result};
use tidemark_control::Store;

use super::Reader;
use crate::batch::Events;
use crate::changes::Changes;
use crate::plan::Plan;
use crate::scan::Reservation;

/// Why a page has to be read again.
pub(super) enum Retry {
    /// Shorter, with one of its rows parked, or without the chunk.
    Again,
    Without {
        stream: usize,
        error: Error,
    },
}

impl Reader<'_> {
    pub(super) async fn hydrate(
        &mut self,
        store: &Store,
        plan: &Plan,
        changes: &Changes<'_>,
        chunk: Option<&Reservation>,
    ) -> Result<Result<Vec<Events>, Retry>> {
        let (mut streams, mut bytes, mut rows) = (Vec::new(), 0, 0);
        let (watermark, is_one_row) = (self.frontier.watermark(), changes.rows == 1 && chunk.is_none());
        for (index, (stream, keys)) in plan.streams.iter().zip(&changes.by_stream).enumerate() {
            let mut events = Events::default();
            if self.aside.is_suspended(index) {
                streams.push(events);
                continue;
            }
            let poisoned =
                self.poisoned.iter().find(|poisoned| (poisoned.0, poisoned.1) == (watermark, index));
            if let (Some((.., reason)), [change], true) = (poisoned, &keys[..], is_one_row) {
                events.park_key(stream, change, reason.clone());
                streams.push(events);
                continue;
            }
            let mut check_size = |more| {
                rows += 1;
                if is_one_row || !self.page.overflows(bytes + more) {
                    return Ok(());
                }
                Err(Error::new(ErrorKind::TooLarge, "the batch is too large", "fewer rows are read"))
            };
            let read = async {
                events.hydrate(store, stream, keys, &mut check_size).await?;
                match chunk.filter(|chunk| chunk.scan.stream == index) {
                    Some(chunk) => events.scan(store, stream, chunk, &mut check_size).await,
                    None => Ok(true),
                }
            };
            match read.await {
                Ok(true) => {}
                Ok(false) => return Ok(Err(Retry::Again)),
                Err(error) if error.kind == ErrorKind::TooLarge => {
                    self.page.shrink(if chunk.is_some() { rows } else { rows.min(changes.rows) });
                    return Err(error);
                }
                Err(error) if error.is_servers() => return Err(error),
                // The fault may be the chunk's, and then it is met again where its keys are queued or read.
                Err(_) if chunk.is_some() => return Ok(Err(Retry::Again)),
                Err(error) if error.kind == ErrorKind::BadData => {
                    if is_one_row {
                        self.poisoned.push((watermark, index, error.problem.cause));
                    }
                    self.page.shrink(changes.rows);
                    return Ok(Err(Retry::Again));
                }
                Err(error) => {
                    if error.is_cancelled() {
                        self.page.shrink(changes.rows);
                    }
                    return Ok(Err(Retry::Without { stream: index, error }));
                }
            }
            bytes += events.bytes.len();
            streams.push(events);
        }
        Ok(Ok(streams))
    }
}
