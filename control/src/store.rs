//! A connection that knows which pipeline it serves.

use std::ops::Deref;

use serde::de::DeserializeOwned;
use serde_json::Value as Json;
use tidemark_connect::postgres::{self, Postgres, PostgresEndpoint};
use tidemark_connect::{Error, Result};
use tidemark_schemas::names::Names;
use tidemark_schemas::postgres::ident;

pub struct Store {
    postgres: Postgres,
    pub names: Names,
    /// Quoted.
    pub(crate) schema: String,
}

impl Deref for Store {
    type Target = Postgres;

    fn deref(&self) -> &Postgres {
        &self.postgres
    }
}

/// A [`Store`] inside a transaction, which rolls back when it is dropped. What takes several statements is done
/// only through one.
pub struct Transaction<'a>(pub(crate) postgres::Transaction<'a, Store>);

impl Deref for Transaction<'_> {
    type Target = Store;

    fn deref(&self) -> &Store {
        &self.0
    }
}

impl Transaction<'_> {
    pub async fn commit(self) -> Result<()> {
        self.0.commit().await
    }
}

pub(crate) fn from_json<T: DeserializeOwned>(json: Json) -> Result<T> {
    serde_json::from_value(json).map_err(|error| {
        Error::refused(
            format!("the pipeline's state in PostgreSQL cannot be read: {error}"),
            "if a later release wrote it, run that release",
        )
    })
}

impl Store {
    fn over(postgres: Postgres, names: &Names) -> Self {
        Self { postgres, names: names.clone(), schema: ident(&names.postgres_schema()) }
    }

    pub async fn connect(endpoint: &PostgresEndpoint, names: &Names) -> Result<Self> {
        Ok(Self::over(Postgres::connect(endpoint).await?, names))
    }

    /// Also refuses a standby, and a version that is too old.
    pub async fn connect_to_primary(endpoint: &PostgresEndpoint, names: &Names) -> Result<Self> {
        let store = Self::connect(endpoint, names).await?;
        store.check_server().await?;
        Ok(store)
    }

    pub async fn begin(&self) -> Result<Transaction<'_>> {
        Ok(Transaction(self.postgres.begin().await?.map(|inside| Self::over(inside, &self.names))))
    }

    pub async fn begin_snapshot(&self) -> Result<Transaction<'_>> {
        Ok(Transaction(self.postgres.begin_snapshot().await?.map(|inside| Self::over(inside, &self.names))))
    }

    pub(crate) async fn has_table(&self, name: &str) -> Result<bool> {
        Ok(self.oids("to_regclass", vec![format!("{}.{name}", self.schema)]).await? != [0])
    }
}
