//! Which installation the tables belong to.

use serde::{Deserialize, Serialize};
use tidemark_rules::ownership::Owner;
use tidemark_schemas::clickhouse::ddl::OWNER;

use super::ClickHouse;
use super::books::or_empty;
use crate::{Error, Result};

#[derive(Serialize, Deserialize)]
struct Row {
    /// As JSON.
    owner: String,
}

impl ClickHouse {
    pub async fn owner(&self) -> Result<Option<Owner>> {
        let sql = format!("SELECT owner FROM {} ORDER BY changed_at DESC LIMIT 1", self.table(OWNER));
        let row = or_empty(self.rows::<Row>(&sql).await)?.pop();
        row.map(|row| serde_json::from_str(&row.owner)).transpose().map_err(|error| {
            let cause = format!("table {} cannot be read: {error}", self.table(OWNER));
            Error::refused(cause, "run `tidemark init --take-over`")
        })
    }

    pub async fn write_owner(&self, owner: &Owner) -> Result<()> {
        self.append(OWNER, &[Row { owner: serde_json::json!(owner).to_string() }]).await
    }
}
