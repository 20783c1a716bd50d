//! The part of a plan that makes the pipeline's own tables, and what capture needs beside them.

use tidemark_connect::{Error, Result};
use tidemark_rules::space::Room;
use tidemark_schemas::postgres::{ddl, support};

use super::Plan;
use super::locks::retrying;
use crate::store::{Store, Transaction};

impl Plan<'_> {
    /// What is missing of the schema, to go before the migrations, and of the pipeline's row and its outbox, after them.
    pub(super) async fn around_migrations(&self, store: &Store) -> Result<[String; 2]> {
        let names = &store.names;
        let schema = store
            .optional("SELECT FROM pg_namespace WHERE nspname = $1", &[&names.postgres_schema()])
            .await?;
        let mut after = String::new();
        if self.pipeline.is_none() {
            after += &format!("INSERT INTO {}.pipeline DEFAULT VALUES;\n", store.schema);
        }
        if self.context.config.outbox.is_none() && !store.has_table("outbox").await? {
            after += &support::create_outbox(names);
        }
        Ok([schema.map_or_else(|| ddl::create_schema(names), |_| String::new()), after])
    }

    fn max_outbox_bytes(&self) -> u64 {
        self.context.config.producer.max_outbox_bytes.as_u64()
    }

    /// Empty if capture has all that it needs, unless `is_forced`.
    pub(super) async fn support_ddl(&self, store: &Store, is_forced: bool) -> Result<String> {
        let is_needed =
            self.context.config.outbox.is_none() && (is_forced || store.lack_of_capture().await?.is_some());
        let room = Room::new(self.max_outbox_bytes());
        Ok(if is_needed { support::install(&store.names, room.number()) } else { String::new() })
    }

    /// Makes or migrates the pipeline's own tables.
    pub(super) async fn install_state(&self) -> Result<()> {
        let install = async |transaction: &Transaction<'_>| {
            let [before, after] = self.around_migrations(transaction).await?;
            transaction.script(&before).await?;
            transaction.migrate().await?;
            transaction.script(&after).await?;
            self.support_capture(transaction).await?;
            transaction.set_patterns(&self.context.config.tables).await?;
            transaction.set_mapping(self.context.config.outbox.as_ref()).await
        };
        retrying(self.store, &format!("{}.pipeline", self.store.schema), self.request.timeout, install).await
    }

    pub(super) async fn support_capture(&self, transaction: &Transaction<'_>) -> Result<()> {
        if self.context.config.outbox.is_some() {
            return Ok(());
        }
        transaction.script(&self.support_ddl(transaction, false).await?).await?;
        // A grant by someone other than the owner only warns.
        if let Some(lack) = transaction.lack_of_capture().await? {
            return Err(Error::refused(lack.cause, "have a DBA run what `tidemark init --print` shows"));
        }
        transaction.grant_own_sequences().await?;
        let state = transaction.capture_state().await?;
        transaction.begin_following_marks(&state).await?;
        match state.room {
            Some(room) if room != room.with_limit(self.max_outbox_bytes()) => {
                transaction.set_room(room.with_limit(self.max_outbox_bytes())).await
            }
            _ => Ok(()),
        }
    }
}
