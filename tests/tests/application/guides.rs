//! Follows docs/tutorial.md and docs/guides.md, with the commands that they print.

use std::path::Path;

use tidemark_tests::{Pipeline, Server, Servers, Session, assert_mentions, install};

const PAGES: [&str; 2] = [include_str!("../../../docs/tutorial.md"), include_str!("../../../docs/guides.md")];
const CHECKOUT: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/..");

/// All the shell blocks under a heading.
fn blocks<const N: usize>(heading: &str) -> [&'static str; N] {
    let mut sections = PAGES.iter().flat_map(|page| page.split("\n## "));
    let section = sections.find(|section| section.starts_with(heading)).expect(heading);
    let blocks: Vec<_> = section.split("```").filter_map(|block| block.strip_prefix("sh\n")).collect();
    blocks.try_into().expect(heading)
}

/// `shop` in the script stands for the pipeline's name. Returns what it prints.
pub async fn shell(pipeline: &Pipeline, script: &str) -> String {
    let folders =
        [pipeline.binary.parent().unwrap(), &install("pgvector").await].map(|it| it.display().to_string());
    let script =
        script.replace("shop", &pipeline.name).replace("# exits with 1", "&& exit 9 || test $? = 1 #");
    let output = tokio::process::Command::new("bash")
        .args(["-euo", "pipefail", "-c", &script])
        .current_dir(pipeline.folder())
        .envs(pipeline.command(&[]).get_envs().filter_map(|(name, value)| Some((name, value?))))
        .env("PATH", format!("{}:{}", folders.join(":"), std::env::var("PATH").unwrap()))
        .output()
        .await
        .unwrap();
    let [stdout, stderr] = [&output.stdout, &output.stderr].map(|bytes| String::from_utf8_lossy(bytes));
    assert!(output.status.success(), "{script}\n{stdout}{stderr}");
    stdout.into_owned()
}

fn database_on(server: &Server, name: &str) -> String {
    format!("{}/{name}", server.address.rsplit_once('/').unwrap().0)
}

fn move_to(pipeline: &mut Pipeline, url: String) {
    (pipeline.servers.postgres, pipeline.direct.postgres) = (url.clone(), url);
}

/// The new server can also have the slot that Debezium would.
async fn pg_upgrade(pipeline: &Pipeline, old: &Server) -> Server {
    let new = Server::start("postgres").await;
    tokio::join!(old.control("stop", &[]), new.control("stop", &[]));
    let [from, to] = [old, &new].map(|server| server.folder().join("data").canonicalize().unwrap());
    let command = format!(
        "cd {to:?}; '{CHECKOUT}/scripts/server' postgres tool {:?} pg_upgrade --no-sync -b {:?} -d {from:?} -D {to:?} -p {} -P {}",
        new.folder(),
        install("pgvector").await,
        old.port("port"),
        new.port("port")
    );
    shell(pipeline, &command).await;
    shell(pipeline, &format!("echo 'wal_level = logical' >> {:?}", to.join("postgresql.auto.conf"))).await;
    new.control("start", &[]).await;
    new
}

#[tokio::test]
async fn the_tutorial_and_each_guide_work_as_they_are_written() {
    let server = Server::start("postgres").await;
    let mut pipeline = Pipeline::on(Servers { postgres: server.address.clone(), ..Servers::shared() }).await;
    for (variable, name) in [("STAGING_URL", "staging"), ("RESTORED_URL", "restored")] {
        pipeline.sql(&format!("CREATE DATABASE {name}")).await;
        pipeline.environment.push((variable.into(), database_on(&server, name)));
    }
    std::os::unix::fs::symlink(Path::new(CHECKOUT).join("examples"), pipeline.folder().join("examples"))
        .unwrap();
    let ([_, sample], [discover], [init, run]) = (blocks("1."), blocks("2."), blocks("3."));
    shell(&pipeline, &[sample, discover, init].concat()).await;
    let run: Vec<_> = run.split_whitespace().skip(1).collect();
    let stages = pipeline.start(&run);
    for (heading, printed) in [
        ("4.", "whole"),
        ("5.", "1234.56"),
        ("6.", "missing"),
        ("Query", "JP\t1670\t"),
        ("Run a migration", "refunds"),
        ("Erase", "verified"),
        ("Refresh", ""),
    ] {
        assert_mentions(&shell(&pipeline, blocks::<1>(heading)[0]).await, &[printed]);
    }
    pipeline.assert_equal("customers", "id, email, region").await;
    assert_eq!(
        pipeline.clickhouse("SELECT countIf(email LIKE 'customer7@%') FROM {db}.customers__rows").await,
        "0"
    );
    let staging = Session::open(&database_on(&server, "staging")).await;
    assert_eq!(staging.sql("SELECT count(*) FROM pg_trigger WHERE NOT tgisinternal").await, "0");

    let [back_up, restore, verify] = blocks("Back up");
    shell(&pipeline, back_up).await;
    pipeline.sql("INSERT INTO refunds VALUES (1, 5); UPDATE orders SET status = 'lost' WHERE id = 1").await;
    pipeline.wait().await;
    stages.stop().await;
    shell(&pipeline, restore).await;
    assert_eq!(pipeline.clickhouse("SELECT countIf(whole) FROM {db}._tidemark_served").await, "0");
    move_to(&mut pipeline, database_on(&server, "restored"));
    let stages = pipeline.start(&run);
    shell(&pipeline, verify).await;
    pipeline.assert_equal("orders", "id, status").await;

    let [before, take_over, after] = blocks("Upgrade");
    shell(&pipeline, before).await;
    stages.stop().await;
    let newest = "SELECT max(_seq) FROM {db}.orders__rows";
    let (stored, upgraded) = (pipeline.clickhouse(newest).await, pg_upgrade(&pipeline, &server).await);
    move_to(&mut pipeline, database_on(&upgraded, "restored"));
    shell(&pipeline, take_over).await;
    let stages = pipeline.start(&run);
    pipeline.sql("INSERT INTO refunds VALUES (2, 5)").await;
    shell(&pipeline, after).await;
    pipeline.assert_equal("refunds", "order_id").await;
    assert_eq!(pipeline.clickhouse(newest).await, stored);
    stages.stop().await;

    let ([remove], [init, verify, drop_slot]) = (blocks("7."), blocks("Come from"));
    shell(&pipeline, remove).await;
    pipeline.sql("CREATE PUBLICATION dbz_publication FOR ALL TABLES").await;
    pipeline.sql("SELECT pg_create_logical_replication_slot('debezium', 'pgoutput')").await;
    shell(&pipeline, init).await;
    let stages = pipeline.start(&run);
    shell(&pipeline, &[verify, drop_slot].concat()).await;
    stages.stop().await;
    shell(&pipeline, remove).await;
}
