//! Statements that can run for hours without a word, which a load balancer takes for a dead connection.
//!
//! The server carries on with such a statement. So it is watched from other connections, and once it has ended there,
//! its answer is no longer waited for.

use std::time::Duration;

use tidemark_schemas::clickhouse::literal;

use super::client::{LONG_TIMEOUT, long_query};
use super::errors::code;
use super::{ClickHouse, Replicas};
use crate::{Error, ErrorKind, Result, Server};

const WATCH_INTERVAL: Duration = Duration::from_secs(2);

const SETTINGS: [(&str, &str); 5] = [
    ("mutations_sync", "2"),
    // A profile may have it at 0, as ClickHouse Cloud's does, and one step of a migration would overtake another.
    ("alter_sync", "2"),
    ("allow_nondeterministic_mutations", "1"),
    // A table is dropped only when the user has asked for that.
    ("max_table_size_to_drop", "0"),
    ("async_insert", "0"),
];

#[derive(PartialEq)]
enum Answer {
    Done,
    /// The statement is not running, and whether it succeeded is unknown.
    Lost,
}

impl ClickHouse {
    /// Runs a statement that can be repeated, and waits until every replica has carried it out.
    pub async fn mutate(&self, sql: &str) -> Result<()> {
        if sql.starts_with("CREATE") {
            self.check_replicas(Replicas::All).await?;
        }
        // The second time, its work is done and it is answered at once.
        for _ in 0..2 {
            if Box::pin(self.run_watched(sql)).await? == Answer::Done {
                return Ok(());
            }
        }
        Err(Error::new(
            ErrorKind::Unavailable,
            format!("ClickHouse at {}: the answer to a long statement was lost twice", self.shown()),
            "raise the idle timeout of the load balancer in between",
        )
        .at(Server::ClickHouse))
    }

    /// Returns when the delete has ended. The caller must count what is left. `table` is quoted.
    pub async fn delete(&self, table: &str, condition: &str) -> Result<()> {
        Box::pin(self.run_watched(&format!("ALTER TABLE {table} DELETE WHERE {condition}"))).await.map(drop)
    }

    async fn run_watched(&self, sql: &str) -> Result<Answer> {
        let id = format!("tidemark-{:032x}", fastrand::u128(..));
        let query = long_query(&self.writer().await?, sql).with_setting("query_id", &id);
        let query = SETTINGS.iter().fold(query, |query, (name, value)| query.with_setting(*name, *value));
        let error = tokio::select! {
            biased;
            answer = self.unsorted_answer(LONG_TIMEOUT, || query.clone().execute()) => match answer {
                Ok(()) => return Ok(Answer::Done),
                Err(error) => error,
            },
            // Where the server cannot be asked, the answer is all that there is to wait for.
            Ok(()) = self.until_ended(&id) => return Ok(Answer::Lost),
        };
        let was_cut_off = code(&error).is_none() && !matches!(error, clickhouse::error::Error::TimedOut);
        if was_cut_off && self.is_running(&id).await.is_ok() {
            tokio::time::timeout(LONG_TIMEOUT, self.until_ended(&id))
                .await
                .unwrap_or(Err(self.classify(&error)))?;
            return Ok(Answer::Lost);
        }
        Err(self.classify(&error))
    }

    /// Two looks in a row must miss it, which leaves an answer time to arrive.
    async fn until_ended(&self, id: &str) -> Result<()> {
        let mut misses = 0;
        while misses < 2 {
            tokio::time::sleep(WATCH_INTERVAL).await;
            misses = if self.is_running(id).await? { 0 } else { misses + 1 };
        }
        Ok(())
    }

    async fn is_running(&self, id: &str) -> Result<bool> {
        let processes = self.of_every_replica("system.processes").await?;
        let sql = format!("SELECT query_id FROM {processes} WHERE query_id = {}", literal(id));
        Ok(!self.rows::<serde::de::IgnoredAny>(&sql).await?.is_empty())
    }
}
