//! A view reads as its maker: with that user's rights, row policies and profile.

use clickhouse::Client;
use serde::Deserialize;
use tidemark_schemas::binding::Problem;
use tidemark_schemas::clickhouse::ddl::SERVED_VIEW;
use tidemark_schemas::clickhouse::literal;

use super::ClickHouse;
use super::client::REQUEST_TIMEOUT;
use crate::{Error, ErrorKind, Result};

impl ClickHouse {
    /// Refuses a user whose views would leave out rows.
    pub(super) async fn check_profile(&self) -> Result<()> {
        // By their effect, since newer servers show a query that it has no `limit` once they have applied it.
        let plan = |client: &Client| {
            self.fetch(client.query_raw("EXPLAIN SELECT number FROM numbers(9)"), "TSV", REQUEST_TIMEOUT)
        };
        if plan(&self.profiled).await? == plan(&self.client).await? {
            return Ok(());
        }
        Err(Error::refused(
            "this ClickHouse user has `limit`, `offset` or `additional_result_filter` set, so views that it makes would leave out rows",
            "take that setting out of its profile",
        ))
    }

    /// Views that an earlier release made read as their reader, to whom a row policy on a table behind them applies.
    /// They stay so, and this says why, unless it is certain that there is no such policy.
    pub async fn why_views_stay_invoker(&self) -> Result<Option<Problem>> {
        #[derive(Deserialize)]
        struct Policy {
            name: String,
        }
        if !self.list().await?.iter().any(|view| view.name == SERVED_VIEW && !view.is_definer) {
            return Ok(None);
        }
        let sql = format!(
            "SELECT name FROM system.row_policies WHERE database = {} AND match(table, '__|^_tidemark_') LIMIT 1",
            literal(self.names.database())
        );
        let (cause, mend) = match self.rows::<Policy>(&sql).await.map(|mut policies| policies.pop()) {
            Ok(None) => return Ok(None),
            Ok(Some(Policy { name })) => {
                (format!("row policy {name} would stop applying"), "move that policy to the stream's view")
            }
            Err(error) if error.kind == ErrorKind::Refused => (
                "a row policy on those tables would stop applying, and this user cannot see whether there is one".to_owned(),
                "GRANT SELECT ON system.row_policies to the user of `init`",
            ),
            Err(error) => return Err(error),
        };
        Ok(Some(Problem::new(
            format!("a reader of the views still needs the tables behind them, since {cause}"),
            format!("{mend}, and run `tidemark init`"),
        )))
    }
}
