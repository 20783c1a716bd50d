//! An application whose pipeline the release has set up, and that either binary can run.

use std::ops::{Deref, DerefMut};
use std::path::PathBuf;

use serde_json::{Value as Json, json};
use tidemark_tests::{Pipeline, Servers, install, todays_binary};

const TABLES: &str = "CREATE TABLE orders (owner text, id int, note text NOT NULL, total numeric(8, 2),
         quantity smallint NOT NULL DEFAULT 1, placed timestamptz DEFAULT now(),
         reference uuid DEFAULT gen_random_uuid(), PRIMARY KEY (owner, id));
     INSERT INTO orders SELECT 'ann', n, 'apple ' || n, n * 1.25 FROM generate_series(1, 50) n;
     CREATE TABLE notes (id serial PRIMARY KEY, body text);
     INSERT INTO notes (body) SELECT 'note ' || n FROM generate_series(1, 500) n";

pub const STREAMS: &str = "[[stream]]\nname = 'notes'\ntable = 'notes'
     [[stream]]\nname = 'orders'\ntable = 'orders'\npin_retention = '1h'
     [stream.search]\nscope = ['owner']\ntext = ['note']
     [kafka]\npartitions = 2";

/// As both servers print it alike.
pub const ORDER: &str = "owner, id, note, CAST(total * 10000 AS bigint), quantity, reference";

#[derive(Clone, Copy, Debug)]
pub enum Binary {
    Released,
    Todays,
}

pub struct Shop {
    pipeline: Pipeline,
    released: PathBuf,
}

impl Deref for Shop {
    type Target = Pipeline;

    fn deref(&self) -> &Pipeline {
        &self.pipeline
    }
}

impl DerefMut for Shop {
    fn deref_mut(&mut self) -> &mut Pipeline {
        &mut self.pipeline
    }
}

impl Shop {
    /// No stage has run yet, and commands are the release's.
    pub async fn released() -> Self {
        Self::released_on(Servers::shared()).await
    }

    pub async fn released_on(servers: Servers) -> Self {
        let released = install("released").await.join("tidemark");
        let mut shop = Self { pipeline: Pipeline::on(servers).await, released };
        shop.switch_to(Binary::Released);
        shop.sql(TABLES).await;
        shop.init(STREAMS).await;
        shop
    }

    pub fn switch_to(&mut self, binary: Binary) {
        self.pipeline.binary = match binary {
            Binary::Released => self.released.clone(),
            Binary::Todays => todays_binary(),
        };
    }

    /// Runs today's `init`, which must leave no more work to do and keep every table. Commands are then today's.
    pub async fn upgrade(&mut self) {
        let before = self.work_and_tables().await;
        self.switch_to(Binary::Todays);
        self.ok(&["init"]).await;
        assert_eq!(self.work_and_tables().await, before);
    }

    async fn work_and_tables(&self) -> Json {
        let status = self.status().await;
        let of_stream = |stream: &Json| json!([stream["table"], stream["loads"], stream["resyncs"]]);
        let streams: Vec<_> = status["streams"].as_array().unwrap().iter().map(of_stream).collect();
        assert_eq!(streams.len(), 2, "{status:#}");
        let tables = "SELECT name, uuid FROM system.tables
             WHERE database = '{db}' AND match(name, '__(rows|history)') AND engine LIKE '%MergeTree' ORDER BY name";
        json!([streams, self.clickhouse(tables).await])
    }

    /// The views that need the reader's own rights on the tables behind them.
    pub async fn views_without_a_definer(&self) -> String {
        let sql = "SELECT name FROM system.tables WHERE database = '{db}' AND engine = 'View'
             AND create_table_query NOT LIKE '%SQL SECURITY DEFINER%' ORDER BY name";
        self.clickhouse(sql).await
    }

    pub async fn assert_copied(&self) {
        self.assert_equal("orders", ORDER).await;
        self.assert_equal("notes", "id, body").await;
    }

    /// A pass that may repair, and must find nothing to.
    pub async fn assert_clean_pass(&self) {
        let report = self.tidemark(&["reconcile", "--once", "--repair", "--json"]).await.json();
        let streams = report["streams"].as_array().unwrap();
        let mut counts =
            streams.iter().flat_map(|stream| stream["differences"].as_object().unwrap().values());
        assert!(report["outcome"] == "equal" && counts.all(|count| count == 0), "{report:#}");
    }

    pub async fn orders_at(&self, pin: i64) -> String {
        self.clickhouse(&format!("SELECT {ORDER} FROM {{db}}.orders_at(watermark = {pin}) ORDER BY id")).await
    }
}
