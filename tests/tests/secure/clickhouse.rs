//! ClickHouse's users and profiles, and HTTPS through a terminator.

use tidemark_tests::{Pipeline, Server, Servers, assert_mentions};

use crate::certificates::Certificates;
use crate::clickhouse_users::*;
use crate::support::*;

const ITEMS: &str = "[[stream]]\nname = 'items'\ntable = 'items'\n";

async fn own_server() -> (Server, Pipeline) {
    let server = Server::start("clickhouse").await;
    let pipeline = Pipeline::on(Servers { clickhouse: server.address.clone(), ..Servers::shared() }).await;
    (server, pipeline)
}

#[tokio::test]
async fn https_takes_a_private_ca_a_password_and_a_client_certificate_and_each_fault_is_named() {
    let certificates = Certificates::new();
    let (server, mut pipeline) = own_server().await;
    let terminator = server.terminator(certificates.folder()).await;
    let grants = [("sink".to_owned(), documented_grants(&pipeline)["tidemark_upkeep"].clone())];
    set_users(&server, &grants.into(), "").await;
    let (plain, secure, mutual) =
        (server.port("port"), terminator.port("port"), terminator.port("mutual-port"));
    let (right, wrong) = (format!("https://127.0.0.1:{secure}"), format!("https://localhost:{secure}"));
    let connect = |pipeline: &mut Pipeline, url: &str, settings: &str| {
        pipeline.servers.clickhouse = url.to_owned();
        pipeline.environment = variables("CLICKHOUSE", settings, &certificates);
    };

    connect(&mut pipeline, &right, "CA_FILE=bundle.crt USER=sink");
    pipeline.install_items("").await;
    assert_flows(&pipeline).await;
    for (port, settings) in [
        (secure, "CA_FILE=ca.crt"),
        (mutual, "CA_FILE=ca.crt CERT_FILE=client.crt KEY_FILE=locked.key KEY_PASSWORD=right"),
    ] {
        connect(&mut pipeline, &format!("https://sink:{}@127.0.0.1:{port}", password("sink")), settings);
        pipeline.ok(&["check"]).await;
    }

    let untrusted = ["not signed by a trusted CA", "TIDEMARK_CLICKHOUSE_CA_FILE"];
    let unknown = ["Authentication failed", "TIDEMARK_CLICKHOUSE_PASSWORD"];
    for (url, settings, parts) in [
        (&right, "CA_FILE=other-ca.crt USER=sink", untrusted),
        (&wrong, "CA_FILE=ca.crt USER=sink", ["another host name", "the certificate lists"]),
        (&right, "CA_FILE=ca.crt USER=sink PASSWORD=wrong", unknown),
    ] {
        connect(&mut pipeline, url, settings);
        assert_broken(&pipeline, "sink", &parts).await;
    }
    for (url, settings, parts) in [
        (right.clone(), "USER=sink", untrusted),
        (right.clone(), "CA_FILE=ca.crt USER=nobody", unknown),
        (format!("https://127.0.0.1:{mutual}"), "CA_FILE=ca.crt USER=sink", ["ClickHouse at", "_CERT"]),
        (format!("http://127.0.0.1:{secure}"), "", ["ClickHouse at", "https://"]),
        (format!("http://127.0.0.1:{plain}"), "CA_FILE=ca.crt", ["is not encrypted", "https://"]),
        (format!("https://sink:1/{WRONG}@127.0.0.1:{secure}"), "", ["not an HTTP URL", "percent-encode"]),
    ] {
        connect(&mut pipeline, &url, settings);
        assert_check_names(&pipeline, &parts).await;
    }

    // A schema registry takes the same variables. ClickHouse stands in as far as the handshake.
    connect(&mut pipeline, &server.address, "");
    pipeline.environment =
        variables("SCHEMA_REGISTRY", &format!("URL={right} CA_FILE=other-ca.crt"), &certificates);
    assert_check_names(&pipeline, &["not signed by a trusted CA", "TIDEMARK_SCHEMA_REGISTRY_CA_FILE"]).await;
    pipeline.environment =
        variables("SCHEMA_REGISTRY", &format!("URL={right} CA_FILE=ca.crt"), &certificates);
    assert_check_names(&pipeline, &["404"]).await;
    pipeline.remove().await;
}

#[tokio::test]
async fn a_mistake_in_a_connection_that_a_stage_can_do_without_stops_it() {
    let mut pipeline = Pipeline::with_items().await;
    pipeline.servers.clickhouse = pipeline.direct.clickhouse.replace("http", "https");
    pipeline.environment = vec![("TIDEMARK_CLICKHOUSE_CA_FILE".into(), "mistyped.crt".into())];
    assert_mentions(&pipeline.refused(&["produce"]).await, &["TIDEMARK_CLICKHOUSE_CA_FILE"]);
    pipeline.servers = pipeline.direct.clone();
    pipeline.environment = vec![("TIDEMARK_KAFKA_CA_FILE".into(), "mistyped.crt".into())];
    assert_mentions(&pipeline.refused(&["reconcile"]).await, &["TIDEMARK_KAFKA_CA_FILE"]);
}

#[tokio::test]
async fn a_profile_cannot_hurry_a_migration_or_stop_a_drop_and_a_lasting_refusal_is_named() {
    let (server, mut pipeline) = own_server().await;
    let grants = documented_grants(&pipeline);
    let profile = "<alter_sync>0</alter_sync><max_table_size_to_drop>1</max_table_size_to_drop>";
    set_users(&server, &grants, profile).await;
    let login = format!("http://tidemark_init:{}@", password("tidemark_init"));
    pipeline.servers.clickhouse = server.address.replace("http://", &login);
    pipeline.sql("CREATE TABLE items (id int PRIMARY KEY, v text, n int)").await;
    pipeline.init(ITEMS).await;
    assert_flows(&pipeline).await;

    set_users(&server, &grants, "<max_ast_elements>20</max_ast_elements>").await;
    assert_mentions(&pipeline.refused(&["wait", "--timeout", "1h"]).await, &["TOO_BIG_AST", "will not help"]);
    set_users(&server, &grants, profile).await;

    pipeline.clickhouse("SYSTEM STOP MERGES {db}.items__rows").await;
    pipeline.sql("ALTER TABLE items ALTER n TYPE bigint").await;
    let mut init = pipeline.start(&["init"]);
    let waiting =
        "SELECT Settings['alter_sync'] FROM system.processes WHERE query LIKE 'ALTER%MODIFY COLUMN%'";
    tidemark_tests::eventually("init waits for the rewrite", async || {
        pipeline.clickhouse(waiting).await == "2"
    })
    .await;
    pipeline.clickhouse("SYSTEM START MERGES {db}.items__rows").await;
    assert!(init.exited().await.success());

    pipeline.ok(&["init", "--rebuild", "items"]).await;
    let run = pipeline.run();
    tidemark_tests::eventually("the old table is dropped", async || {
        pipeline.clickhouse("EXISTS {db}.items__rows").await == "0"
    })
    .await;
    run.stop().await;
    pipeline.remove().await;
}

#[tokio::test]
async fn a_missing_grant_stops_init_before_any_capture() {
    let (server, mut pipeline) = own_server().await;
    let mut grants = documented_grants(&pipeline);
    grants.values_mut().for_each(|grants| grants.retain(|grant| !grant.contains("TABLE ENGINE")));
    set_users(&server, &grants, "").await;
    let login = format!("http://tidemark_init:{}@", password("tidemark_init"));
    pipeline.servers.clickhouse = server.address.replace("http://", &login);
    pipeline.sql("CREATE TABLE items (id int PRIMARY KEY)").await;
    pipeline.configure(ITEMS);
    assert_mentions(&pipeline.refused(&["init"]).await, &["TABLE ENGINE ON", "docs/security.md"]);
    assert_eq!(pipeline.sql("SELECT to_regnamespace('{schema}')").await, "\\N");
    pipeline.remove().await;
}

#[tokio::test]
async fn an_older_view_gets_its_makers_rights_only_where_no_row_policy_would_stop_applying() {
    let (server, mut pipeline) = own_server().await;
    pipeline.install_items("").await;
    let definers =
        "SELECT count() FROM system.tables WHERE database = '{db}' AND create_table_query LIKE '%DEFINER%'";
    for view in ["items", "_tidemark_served"] {
        pipeline.clickhouse(&format!("ALTER TABLE {{db}}.{view} MODIFY SQL SECURITY INVOKER")).await;
    }
    let login = format!("http://tidemark_init:{}@", password("tidemark_init"));
    pipeline.servers.clickhouse = server.address.replace("http://", &login);
    let mut grants = documented_grants(&pipeline);
    grants.insert("analyst".to_owned(), vec![format!("GRANT SELECT ON {}.items", pipeline.name)]);
    let mut blind = grants.clone();
    blind.values_mut().for_each(|grants| grants.retain(|grant| !grant.contains("row_policies")));
    let policy = server.folder().join("users.d/policy.xml");
    let filter = format!(
        "<clickhouse><users><analyst><databases><{0}><items__rows><filter>id = 1</filter></items__rows></{0}>\
         </databases></analyst></users></clickhouse>",
        pipeline.name
    );
    for (grants, warning, column) in
        [(&blind, "GRANT SELECT ON system.row_policies", "a"), (&grants, "row policy analyst", "b")]
    {
        set_users(&server, grants, "").await;
        // A migration makes the view anew.
        pipeline.sql(&format!("ALTER TABLE items ADD {column} int")).await;
        pipeline.ok(&["init"]).await;
        assert_eq!(pipeline.clickhouse(definers).await, "0");
        assert_mentions(&pipeline.ok(&["check"]).await, &["warn ", warning]);
        std::fs::write(&policy, &filter).unwrap();
    }
    std::fs::remove_file(policy).unwrap();
    set_users(&server, &grants, "").await;
    pipeline.ok(&["init"]).await;
    assert_eq!(pipeline.clickhouse(definers).await, "3");
    assert_eq!(query_as(&pipeline, "analyst", "SELECT count() FROM {db}.items").await, Ok("0".to_owned()));
    pipeline.remove().await;
}
