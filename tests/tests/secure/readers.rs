//! What `init --print readers` gives, on a server that takes its users from files.

use tidemark_tests::{Pipeline, Server, Servers, assert_mentions};

use crate::clickhouse_users::{documented_grants, query_as, set_users};
use crate::support::password;

#[tokio::test]
async fn the_printed_role_reads_only_the_views_and_gets_postgresqls_nulls() {
    let server = Server::start("clickhouse").await;
    let mut pipeline =
        Pipeline::on(Servers { clickhouse: server.address.clone(), ..Servers::shared() }).await;
    pipeline
        .sql("CREATE TABLE items (id numeric PRIMARY KEY, n int NOT NULL); COMMENT ON COLUMN items.n IS 'Count'; INSERT INTO items VALUES (1.5, 7)")
        .await;
    let file = "[[stream]]\nname = 'items'\ntable = 'items'\npin_retention = '1h'\ncodecs = { n = 'ZSTD' }";
    pipeline.configure(file);
    let printed = pipeline.ok(&["init", "--print", "readers"]).await;
    let (mut grants, mut profile) = (documented_grants(&pipeline), String::new());
    for statement in printed.lines().filter_map(|line| line.strip_suffix(';')) {
        pipeline.clickhouse(&format!("EXPLAIN AST {statement}")).await;
        if let Some((grant, _)) = statement.split_once(" TO ") {
            grants.entry("bi".to_owned()).or_default().push(grant.to_owned());
        }
        for setting in
            statement.split_once(" SETTINGS ").into_iter().flat_map(|(_, settings)| settings.split(", "))
        {
            let (name, value) = setting.split_once(" = ").unwrap();
            profile += &format!("<{name}>{}</{name}>", value.trim_matches('\''));
        }
    }
    // Tidemark's own user has that profile too, and must not mind.
    set_users(&server, &grants, &profile).await;
    pipeline.servers.clickhouse =
        server.address.replace("http://", &format!("http://tidemark_sink:{}@", password("tidemark_sink")));
    pipeline.init(file).await;
    let run = pipeline.run();
    let pin = pipeline.wait().await;
    assert!(!run.log().contains("skip index"), "{}", run.log());
    run.stop().await;

    let read = async |sql: &str| query_as(&pipeline, "bi", sql).await;
    let unmatched = "SELECT b.n FROM {db}.items AS a LEFT JOIN {db}.items__exact AS b ON a.n + 1 = b.n";
    assert_eq!(read(unmatched).await.as_deref(), Ok("\\N"));
    assert_eq!(read("SELECT sum(n), count() FROM {db}.items WHERE id = 2").await.as_deref(), Ok("\\N\t0"));
    assert_eq!(
        read(&format!("SELECT id FROM {{db}}.items_at(watermark = {pin})")).await.as_deref(),
        Ok("1.5")
    );
    assert_eq!(read("SELECT stream FROM {db}._tidemark_served").await.as_deref(), Ok("items"));
    for table in ["items__rows", "items__history", "_tidemark_parked"] {
        assert_mentions(
            &read(&format!("SELECT * FROM {{db}}.{table}")).await.unwrap_err(),
            &["ACCESS_DENIED"],
        );
    }
    pipeline.remove().await;
}
