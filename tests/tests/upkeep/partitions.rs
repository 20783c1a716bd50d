//! Partitions come and go at their own cost, and with rights on their table alone.

use tidemark_tests::{Pipeline, assert_mentions};

use crate::support::*;

#[tokio::test]
async fn a_partition_that_goes_or_is_emptied_is_all_that_is_compared() {
    let pipeline = Pipeline::new().await;
    pipeline
        .sql(
            "CREATE TABLE items (id uuid DEFAULT gen_random_uuid(), region text, at timestamptz, v text DEFAULT 'v',
                                 PRIMARY KEY (id, region, at)) PARTITION BY LIST (region);
             CREATE TABLE quoted PARTITION OF items FOR VALUES IN ('o''hare, (il)', 'x');
             CREATE TABLE dated PARTITION OF items FOR VALUES IN ('dated') PARTITION BY RANGE (at);
             CREATE TABLE early PARTITION OF dated FOR VALUES FROM (MINVALUE) TO ('2025-01-01Z');
             CREATE TABLE late PARTITION OF dated FOR VALUES FROM ('2025-01-01Z') TO (MAXVALUE);
             CREATE TABLE spread PARTITION OF items FOR VALUES IN ('spread') PARTITION BY RANGE (id);
             CREATE TABLE low PARTITION OF spread FOR VALUES FROM (MINVALUE) TO ('80000000-0000-0000-0000-000000000000');
             CREATE TABLE high PARTITION OF spread DEFAULT;
             INSERT INTO items (region, at) SELECT region, at FROM generate_series(1, 20),
                 unnest(ARRAY['o''hare, (il)', 'x', 'dated', 'spread']) region,
                 unnest('{2024-12-31Z, 2025-01-01Z}'::timestamptz[]) at",
        )
        .await;
    pipeline.init(ITEMS).await;
    let _run = pipeline.run();
    pipeline.wait().await;
    // A comparison that went beyond the partitions' bounds would mend these.
    let neighbours = "region = 'dated' AND at >= toDateTime64('2025-01-01', 6, 'UTC')";
    tamper(&pipeline, "items", &format!("UPDATE v = 'untouched' WHERE {neighbours}")).await;
    pipeline.sql("TRUNCATE quoted; DROP TABLE early; ALTER TABLE spread DETACH PARTITION low").await;
    pipeline.ok(&["init"]).await;
    // No full pass gets to compare anything.
    let _service = pipeline.start_failing(&["reconcile"], "before_walk=return(SIGKILL)");
    pipeline.wait().await;
    pipeline.assert_equal("items", "id, region").await;
    assert_eq!(pipeline.clickhouse("SELECT count() FROM {db}.items WHERE v = 'untouched'").await, "20");
}

#[tokio::test]
async fn partitions_are_added_and_loaded_with_the_least_rights() {
    let mut pipeline = Pipeline::new().await;
    let [owner, producer] = ["owner", "producer"].map(|role| format!("{}_{role}", pipeline.name));
    pipeline
        .sql(&format!(
            "CREATE ROLE {owner}; CREATE ROLE {producer} LOGIN; GRANT CREATE ON SCHEMA public TO {owner};
             ALTER DEFAULT PRIVILEGES REVOKE EXECUTE ON FUNCTIONS FROM PUBLIC; SET ROLE {owner};
             CREATE TABLE items (id int PRIMARY KEY, v text) PARTITION BY RANGE (id);
             CREATE TABLE low PARTITION OF items FOR VALUES FROM (0) TO (10); INSERT INTO items VALUES (1, 'low');
             GRANT SELECT ON items TO {producer}"
        ))
        .await;
    pipeline.init(ITEMS).await;
    pipeline
        .sql(&format!(
            "GRANT USAGE ON SCHEMA {{schema}} TO {producer}; GRANT ALL ON ALL TABLES IN SCHEMA {{schema}} TO {producer};
             GRANT ALL ON {{schema}}.outbox_seq_seq TO {producer}"
        ))
        .await;
    pipeline.servers.postgres = pipeline.direct.postgres.replace("postgres@", &format!("{producer}@"));
    let _run = pipeline.run();
    pipeline.wait().await;
    let first = versions(&pipeline).await;
    let attach = async |name: &str, id: i32, bound: &str| {
        pipeline
            .sql(&format!(
                "SET ROLE {owner}; CREATE TABLE {name} (LIKE items); INSERT INTO {name} VALUES ({id}, '{name}');
                 ALTER TABLE items ATTACH PARTITION {name} {bound}"
            ))
            .await;
        pipeline.assert_items_arrive().await;
    };
    attach("high", 10, "FOR VALUES FROM (10) TO (20)").await;
    assert_eq!(versions(&pipeline).await.lines().next(), Some(&*first));
    attach("rest", -5, "DEFAULT").await;
}

/// The catalog is a stand-in for TimescaleDB's.
#[tokio::test]
async fn a_hypertable_is_refused_for_what_it_is_before_it_has_a_chunk() {
    let pipeline = Pipeline::new().await;
    pipeline
        .sql(
            "CREATE TABLE items (id int PRIMARY KEY); CREATE SCHEMA timescaledb_information;
             CREATE VIEW timescaledb_information.hypertables AS
             SELECT 'public'::name AS hypertable_schema, 'items'::name AS hypertable_name",
        )
        .await;
    pipeline.configure(ITEMS);
    for step in ["", "CREATE TABLE chunk () INHERITS (items)"] {
        pipeline.sql(step).await;
        assert_mentions(&pipeline.refused(&["init"]).await, &["TimescaleDB hypertable", "adopt an outbox"]);
    }
}
