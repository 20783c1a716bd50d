//! Takes back the streams that a failed `init` added. Their triggers would fill an outbox that nothing drains.

use std::time::Duration;

use tidemark_connect::Result;
use tidemark_connect::clickhouse::{ClickHouse, Table};
use tidemark_schemas::binding::Binding;

use super::stream::{function_of, remove_stream};
use super::{Report, Reporter};
use crate::context::Context;
use crate::store::Store;
use crate::streams::StreamState;

pub struct Undo<'a> {
    new_streams: Vec<&'a Binding>,
    earlier_tables: &'a [Table],
}

impl<'a> Undo<'a> {
    /// Capture that a DBA has installed is not ours to take away.
    pub async fn before(
        store: &Store,
        planned: impl Iterator<Item = &'a Binding>,
        installed: &[StreamState],
        earlier_tables: &'a [Table],
    ) -> Result<Self> {
        let mut new_streams = Vec::new();
        for binding in planned {
            let is_installed = installed.iter().any(|state| state.binding.name() == binding.name());
            if !is_installed && function_of(store, binding.name()).await? == 0 {
                new_streams.push(binding);
            }
        }
        Ok(Self { new_streams, earlier_tables })
    }

    /// For those of the new streams that `is_chosen` picks.
    pub async fn run(
        &self,
        context: &Context,
        clickhouse: &ClickHouse,
        patience: Duration,
        is_chosen: impl Fn(&str) -> bool,
        report: Reporter,
    ) -> Result<()> {
        let mut added = self.new_streams.clone();
        added.retain(|binding| is_chosen(binding.name()));
        if added.is_empty() {
            return Ok(());
        }
        // The failure may have been that of the connection.
        let store = context.store().await?;
        if store.installed().await?.is_none() {
            return Ok(());
        }
        let installed = store.streams().await?;
        added.retain(|binding| installed.iter().any(|state| state.binding.name() == binding.name()));
        for binding in &added {
            let removed = remove_stream(&store, binding, patience).await;
            removed.map_err(|error| error.during(format!("stream {} is still captured", binding.name())))?;
            report(Report::Done(format!("stream {}: taken back", binding.name())));
        }
        for binding in added {
            if !self.earlier_tables.iter().any(|table| table.stream() == binding.name()) {
                clickhouse.drop_stream(binding.name(), None).await?;
            }
        }
        Ok(())
    }
}
