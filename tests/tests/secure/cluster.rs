//! A pipeline's whole life with `cluster` set. The server here cannot replicate, so a relay hands each statement
//! to its parser as it was sent, and runs it with the cluster's parts taken out. Nothing is replicated here.

use std::collections::{BTreeMap, VecDeque};
use std::sync::{Arc, Mutex};

use axum::body::Bytes;
use axum::extract::State;
use axum::http::{HeaderMap, StatusCode, Uri};
use tidemark_tests::{HTTP, Pipeline, assert_mentions, eventually};

use crate::support::{assert_check_names, sql_blocks};

const ON_CLUSTER: &str = " ON CLUSTER 'main'";
const FILE: &str = "[[stream]]\nname = 'items'\ntable = 'items'\npin_retention = '1s'\n\
     [stream.search]\nscope = ['id']\ntext = ['v']\n";
const CLUSTER: &str = "[clickhouse]\ncluster = 'main'\n";

#[derive(Default)]
struct Relay {
    server: String,
    /// The shard of each host.
    shards: Vec<u8>,
    /// What the last of three replicas has in `system.tables`, if not the same as the others.
    odd_replica: Option<&'static str>,
    /// Whether tables are listed with the engines that they really have.
    is_unreplicated: bool,
    /// Further replacements in each statement. `{n}` is the request's number.
    disguises: Vec<(&'static str, &'static str)>,
    /// For the next requests that start so, the error that a lagging replica would give.
    refusals: VecDeque<(&'static str, u32)>,
    /// Each statement, with its settings.
    seen: Vec<(String, BTreeMap<String, String>)>,
}

type Shared = Arc<Mutex<Relay>>;

impl Relay {
    fn on_one_server(&self, sql: &str) -> String {
        if sql.starts_with("SYSTEM SYNC REPLICA") {
            return "SELECT 1 FORMAT Null".to_owned();
        }
        let same = "SELECT database, name, engine, uuid FROM system.tables";
        let tables = format!("({same} UNION ALL {same} UNION ALL {})", self.odd_replica.unwrap_or(same));
        let number = self.seen.len().to_string();
        let disguise =
            |sql: String, (from, to): &(&str, &str)| sql.replace(from, &to.replace("{n}", &number));
        let sql = self.disguises.iter().fold(sql.to_owned(), disguise);
        sql.replace(ON_CLUSTER, "")
            .replace("ENGINE = Replicated", "ENGINE = ")
            .replace("clusterAllReplicas('main', system.tables)", &tables)
            .replace("clusterAllReplicas('main', system.processes)", "system.processes")
            .replace("clusterAllReplicas('main', system.merges)", "system.merges")
            .replace("clusterAllReplicas('main', system.mutations)", "system.mutations")
            .replace(
                "system.clusters",
                &format!("(SELECT 'main' AS cluster, arrayJoin({:?}) AS shard_num)", self.shards),
            )
    }
}

async fn pass_on(
    State(relay): State<Shared>,
    uri: Uri,
    headers: HeaderMap,
    mut body: Bytes,
) -> (StatusCode, Vec<u8>) {
    let url = {
        let mut relay = relay.lock().unwrap();
        let url = reqwest::Url::parse(&relay.server).unwrap().join(&uri.to_string()).unwrap();
        let mut settings: BTreeMap<String, String> = url.query_pairs().into_owned().collect();
        let in_url = settings.remove("query");
        let sql = in_url.clone().unwrap_or_else(|| String::from_utf8_lossy(&body).into_owned());
        if in_url.is_none() {
            body = relay.on_one_server(&sql).into();
        }
        if let Some((_, code)) = relay.refusals.pop_front_if(|(start, _)| sql.starts_with(*start)) {
            return (
                StatusCode::INTERNAL_SERVER_ERROR,
                format!("Code: {code}. DB::Exception: not yet").into(),
            );
        }
        relay.seen.push((sql, settings));
        url
    };
    let mut request = HTTP.post(url).body(body);
    for (name, value) in
        headers.iter().filter(|(name, _)| *name == "content-type" || name.as_str().starts_with("x-"))
    {
        request = request.header(name, value);
    }
    let response = request.send().await.unwrap();
    let (status, body) = (response.status(), response.bytes().await.unwrap());
    if relay.lock().unwrap().is_unreplicated {
        return (status, body.to_vec());
    }
    let listing = str::from_utf8(&body)
        .map(|text| text.replace("\"engine_full\":\"Repla", "\"engine_full\":\"ReplicatedRepla"));
    (status, listing.map_or(body.to_vec(), String::into_bytes))
}

async fn start_relay(pipeline: &mut Pipeline) -> Shared {
    let relay = Relay { server: pipeline.direct.clickhouse.clone(), shards: vec![1; 3], ..Relay::default() };
    let relay = Arc::new(Mutex::new(relay));
    let listener = tokio::net::TcpListener::bind("127.0.0.1:0").await.unwrap();
    pipeline.servers.clickhouse = format!("http://{}", listener.local_addr().unwrap());
    tokio::spawn(
        axum::serve(listener, axum::Router::new().fallback(pass_on).with_state(relay.clone())).into_future(),
    );
    relay
}

/// The statement as the engine's parser understood it.
async fn parsed(pipeline: &Pipeline, sql: &str) -> String {
    pipeline
        .clickhouse(&format!("SELECT formatQuerySingleLine({})", tidemark_schemas::clickhouse::literal(sql)))
        .await
}

#[tokio::test(flavor = "multi_thread")]
async fn on_a_cluster_every_statement_reaches_all_replicas_and_every_request_keeps_the_quorum() {
    let mut pipeline = Pipeline::new().await;
    let relay = start_relay(&mut pipeline).await;
    pipeline.sql("CREATE TABLE items (id int PRIMARY KEY, v text, n int, old int)").await;
    pipeline.init(&format!("{FILE}{CLUSTER}")).await;
    let stage = pipeline.run();
    for change in [
        "INSERT INTO items SELECT n, 'apple' FROM generate_series(1, 9) n",
        "ALTER TABLE items ADD new text, ALTER n TYPE bigint, DROP old; DELETE FROM items WHERE id > 7; UPDATE items SET v = 'pear'",
    ] {
        pipeline.sql(change).await;
        pipeline.ok(&["reconcile", "--once", "--repair"]).await;
        pipeline.assert_items_arrive().await;
    }
    let pin = pipeline.wait().await;
    assert_eq!(
        pipeline.clickhouse(&format!("SELECT count() FROM {{db}}.items_at(watermark = {pin})")).await,
        "7"
    );
    pipeline.clickhouse("SYSTEM STOP MERGES {db}.items__rows").await;
    pipeline.sql("DELETE FROM items WHERE id = 7").await;
    pipeline.wait().await;
    stage.stop().await;

    // A replica that is a moment behind, and an insert that must wait its turn, fail no command.
    relay.lock().unwrap().refusals = [("SELECT", 289), ("SELECT", 289), ("INSERT", 286)].into();
    let merge_once_asked = async {
        let asked = "SELECT count() FROM system.mutations WHERE database = '{db}' AND NOT is_done";
        eventually("reclaim deletes", async || pipeline.clickhouse(asked).await != "0").await;
        pipeline.clickhouse("SYSTEM START MERGES {db}.items__rows").await
    };
    tokio::join!(pipeline.ok(&["reclaim"]), merge_once_asked);
    assert!(relay.lock().unwrap().refusals.is_empty());
    pipeline.ok(&["check"]).await;
    let printed = pipeline.ok(&["init", "--print", "clickhouse"]).await;
    assert_mentions(&printed, &[ON_CLUSTER, "ReplicatedReplacingMergeTree(_rank)"]);
    pipeline.ok(&["uninstall", "--drop-data"]).await;

    let seen = std::mem::take(&mut relay.lock().unwrap().seen);
    // What reclaim reads of a table, it reads after every replica has been given all of it.
    let is_of_rows = |sql: &&String| sql.contains("`items__rows`") && !sql.starts_with("INSERT INTO");
    let on_rows: Vec<&String> = seen.iter().map(|(sql, _)| sql).filter(is_of_rows).collect();
    let follows_sync = |place: usize| on_rows[place - 1].starts_with("SYSTEM SYNC REPLICA");
    let deleted = on_rows.iter().position(|sql| sql.contains(" DELETE WHERE ")).unwrap();
    assert!(follows_sync(deleted - 1) && follows_sync(deleted + 2), "{on_rows:#?}");

    let mut statements = Vec::new();
    for (sql, settings) in &seen {
        for (name, value) in [
            ("select_sequential_consistency", "1"),
            ("optimize_trivial_count_query", "0"),
            ("insert_quorum_parallel", "0"),
        ] {
            assert_eq!(settings.get(name).map(String::as_str), Some(value), "{name} of {sql}");
        }
        if sql.starts_with("INSERT") {
            assert_eq!(settings["insert_quorum"], "3", "{sql}");
        }
        if ["CREATE", "ALTER", "DROP", "SYSTEM"].iter().any(|verb| sql.starts_with(verb))
            || sql.contains("clusterAll")
        {
            statements.push(sql);
        }
    }
    statements.sort();
    statements.dedup();
    let mut all = String::new();
    for sql in statements {
        let sql = parsed(&pipeline, sql).await;
        // A mutation replicates by itself.
        let is_local = sql.starts_with("SELECT") || sql.contains("DELETE WHERE");
        assert_eq!(sql.contains(" ON CLUSTER main"), !is_local, "{sql}");
        if sql.starts_with("CREATE TABLE") {
            assert_mentions(&sql, &["ENGINE = Replicated"]);
            assert!(sql.contains("replicated_deduplication_window = 0"), "{sql}");
        } else if sql.starts_with("CREATE VIEW") || sql.starts_with("CREATE OR REPLACE VIEW") {
            assert_mentions(&sql, &["SETTINGS select_sequential_consistency = 1"]);
        }
        all += &format!("{sql} \n");
    }
    assert_mentions(
        &all,
        &[
            "CREATE DATABASE",
            "_tidemark_floors",
            "CREATE MATERIALIZED VIEW",
            "ADD COLUMN",
            "MODIFY COLUMN",
            "DROP COLUMN",
            "ADD CONSTRAINT",
            "MODIFY COMMENT",
            "MODIFY QUERY",
            "SYSTEM SYNC REPLICA",
            "DELETE WHERE",
            "clusterAllReplicas('main', system.processes)",
            "DROP TABLE",
            "DROP DATABASE",
        ],
    );
}

#[tokio::test(flavor = "multi_thread")]
async fn a_cluster_that_cannot_hold_one_copy_is_refused() {
    let mut pipeline = Pipeline::with_items().await;
    let plain = "[[stream]]\nname = 'items'\ntable = 'items'\n";
    pipeline.configure(&format!("{plain}{CLUSTER}"));
    assert_mentions(&pipeline.refused(&["init"]).await, &["are not replicated", "uninstall --drop-data"]);
    let relay = start_relay(&mut pipeline).await;
    for (cluster, shards, parts) in [
        ("", [1, 1, 1], ["are replicated", "names no cluster"]),
        ("[clickhouse]\ncluster = 'other'", [1, 1, 1], ["no cluster other", "system.clusters"]),
        ("[clickhouse]\ncluster = 'main'\nquorum = 4", [1, 1, 1], ["only 3 replicas", "`quorum`"]),
        (CLUSTER, [1, 1, 2], ["several shards", "single shard"]),
    ] {
        relay.lock().unwrap().shards = shards.into();
        pipeline.configure(&format!("{plain}{cluster}"));
        assert_check_names(&pipeline, &parts).await;
    }

    let split = ["do not all share table", "same UUID"];
    relay.lock().unwrap().shards = vec![1; 3];
    relay.lock().unwrap().odd_replica =
        Some("SELECT database, name, engine, generateUUIDv4() FROM system.tables");
    assert_mentions(&pipeline.refused(&["init"]).await, &split);
    // A replica that is still empty stops nothing but the making of tables.
    relay.lock().unwrap().odd_replica =
        Some("SELECT database, name, engine, uuid FROM system.tables WHERE 0");
    pipeline.ok(&["init"]).await;
    assert_check_names(&pipeline, &split).await;
    assert_mentions(&pipeline.refused(&["init", "--rebuild", "items"]).await, &split);
    assert!(relay.lock().unwrap().seen.iter().all(|(sql, _)| !sql.starts_with("CREATE")));

    relay.lock().unwrap().odd_replica = None;
    pipeline.ok(&["init"]).await;
    assert!(!pipeline.ok(&["check"]).await.contains("`quorum`"));
    pipeline.configure(&format!("{plain}{CLUSTER}quorum = 2"));
    assert_mentions(&pipeline.ok(&["check"]).await, &["warn  `quorum` is below the 3 replicas"]);

    // A cluster's grants cannot be put to the test here, but they can be parsed.
    let pages = include_str!("../../../docs/clusters.md");
    let statements: Vec<&str> =
        sql_blocks(pages).into_iter().flat_map(|block| block.split_terminator(";\n")).collect();
    assert!(statements.len() > 5);
    for statement in statements {
        parsed(&pipeline, statement).await;
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn a_replica_that_awaits_an_acknowledged_part_does_not_call_the_copy_whole() {
    let mut pipeline = Pipeline::new().await;
    let relay = start_relay(&mut pipeline).await;
    let queue = format!("{}.queue", pipeline.name).leak();
    relay.lock().unwrap().disguises = vec![("system.replication_queue", queue)];
    pipeline.clickhouse("CREATE DATABASE {db}").await;
    let columns =
        "database String DEFAULT '{db}', table String DEFAULT 'items__rows', type String DEFAULT 'GET_PART'";
    pipeline
        .clickhouse(&format!("CREATE TABLE {queue} ({columns}, new_part_name String) ENGINE = Memory"))
        .await;
    pipeline.sql("CREATE TABLE items (id int PRIMARY KEY, v text); INSERT INTO items VALUES (1, 'a')").await;
    pipeline.init(&format!("{FILE}{CLUSTER}")).await;
    let stage = pipeline.run();
    pipeline.wait().await;
    stage.stop().await;
    for (awaited, whole) in
        [("['all_9_9_0']", "1"), ("['all_0_0_0']", "0"), ("['all_8_8_0', 'all_9_9_0']", "0")]
    {
        pipeline
            .clickhouse(&format!("INSERT INTO {queue} (new_part_name) SELECT arrayJoin({awaited})"))
            .await;
        assert_eq!(pipeline.clickhouse("SELECT whole FROM {db}._tidemark_served").await, whole, "{awaited}");
        pipeline.clickhouse(&format!("TRUNCATE {queue}")).await;
    }
    pipeline.clickhouse("DROP DATABASE {db}").await;
}

#[tokio::test(flavor = "multi_thread")]
async fn a_server_that_cannot_hold_the_copy_is_refused_by_name_before_anything_is_installed() {
    let mut pipeline = Pipeline::new().await;
    let relay = start_relay(&mut pipeline).await;
    pipeline.sql("CREATE TABLE items (id int PRIMARY KEY, v text)").await;
    pipeline.configure(FILE);
    let several = ("hostName()", "'replica-{n}'");
    let replicated =
        ("SELECT engine FROM system.databases", "SELECT 'Replicated' AS engine FROM system.databases");
    pipeline.clickhouse("CREATE DATABASE {db}").await;
    for (disguise, parts) in [
        (("version()", "'23.8.16.40'"), ["is version 23.8.16.40", "24.8 or later"]),
        (several, ["is several servers", "set `cluster`"]),
        (replicated, ["has the Replicated engine", "set `cluster`"]),
    ] {
        relay.lock().unwrap().disguises = vec![disguise];
        assert_check_names(&pipeline, &parts).await;
        assert_mentions(&pipeline.refused(&["init"]).await, &parts);
    }
    assert_eq!(pipeline.sql("SELECT to_regnamespace('{schema}')").await, "\\N");
    assert_eq!(pipeline.topic("items").partitions(), 0);

    // ClickHouse Cloud is both of the latter, and shares its tables. Only its system tables are each replica's own.
    let every_replica = "clusterAllReplicas('default', system.processes)";
    let cloud = ("name = 'cloud_mode' AND value = '1'", "1");
    relay.lock().unwrap().disguises = vec![several, replicated, cloud, (every_replica, "system.processes")];
    relay.lock().unwrap().is_unreplicated = true;
    pipeline.ok(&["init"]).await;
    assert!(relay.lock().unwrap().seen.iter().any(|(sql, _)| sql.contains(every_replica)));
}
