//! Nothing above an open gap is published, and no gap holds for longer than its transaction.

use tidemark_tests::{Pipeline, Server, Servers, Session, Stage, assert_mentions, eventually};

/// The application's own outbox lets a test draw a seq and use it in separate steps.
async fn with_outbox(pipeline: Pipeline) -> Pipeline {
    pipeline.sql("CREATE TABLE items (id int PRIMARY KEY, v text); CREATE TABLE outbox (seq bigserial PRIMARY KEY, id int NOT NULL)").await;
    pipeline.init("[[stream]]\nname = 'items'\ntable = 'items'\n[outbox]\ntable = 'outbox'").await;
    pipeline
}

fn write(id: i32) -> String {
    format!("INSERT INTO outbox (id) VALUES ({id}); INSERT INTO items VALUES ({id}, 'row {id}');")
}

/// Waits until the producer has met the gap at `seq` and stayed behind it.
pub async fn assert_held_below(pipeline: &Pipeline, producer: &Stage, seq: i64) {
    let watermark = || {
        pipeline
            .topic("_progress")
            .records()
            .last()
            .map(|manifest| manifest.json()["watermark"].as_i64().unwrap())
    };
    eventually("the producer reports the gap", async || {
        assert!(watermark() < Some(seq), "a watermark covers seq {seq}, which has not committed");
        producer.metric("tidemark_gap_blocker_pid").await != 0.0
    })
    .await;
    assert_eq!(watermark(), Some(seq - 1));
}

async fn run_interleavings(pipeline: &Pipeline, between: impl AsyncFn()) {
    let stage = pipeline.run();
    pipeline.wait().await;
    let (a, b) = (pipeline.session().await, pipeline.session().await);
    let (draw, drawn) = ("SELECT nextval('outbox_seq_seq');", "currval('outbox_seq_seq')");
    let late = |id: i32| {
        format!("INSERT INTO outbox VALUES ({drawn}, {id}); INSERT INTO items VALUES ({id}, 'late'); COMMIT")
    };
    // B's first step, A's first step, and how A ends. B writes and commits in between.
    let interleavings = [
        ("BEGIN", format!("BEGIN; {}", write(1)), "COMMIT".to_owned()),
        ("BEGIN; SELECT pg_current_xact_id()", format!("BEGIN; {}", write(2)), "COMMIT".to_owned()),
        ("BEGIN", format!("BEGIN; {draw}"), late(3)),
        ("BEGIN", format!("BEGIN; SAVEPOINT s; {draw} ROLLBACK TO s"), late(4)),
        (
            "BEGIN",
            format!("BEGIN; {} PREPARE TRANSACTION '{}'", write(5), pipeline.name),
            format!("COMMIT PREPARED '{}'", pipeline.name),
        ),
    ];
    for (id, (b_begins, a_begins, a_ends)) in (101..).zip(interleavings) {
        b.sql(b_begins).await;
        a.sql(&a_begins).await;
        between().await;
        b.sql(&format!("{} COMMIT", write(id))).await;
        assert_held_below(pipeline, &stage, a.sql(&format!("SELECT {drawn}")).await.parse().unwrap()).await;
        a.sql(&a_ends).await;
        pipeline.assert_items_arrive().await;
    }
    assert_eq!(pipeline.clickhouse("SELECT count() FROM {db}.items").await, "10");
}

#[tokio::test]
async fn no_interleaving_of_drawing_and_committing_loses_a_row() {
    run_interleavings(&with_outbox(Pipeline::new().await).await, async || {}).await;
}

#[tokio::test]
async fn the_barrier_holds_across_a_transaction_id_wraparound() {
    let server = Server::start("postgres").await;
    let admin = Session::open(&server.address).await;
    admin.sql("ALTER DATABASE template0 ALLOW_CONNECTIONS true").await;
    server
        .control(
            "tool",
            &["vacuumdb", "--all", "--freeze", "--quiet", &format!("--maintenance-db={}", server.address)],
        )
        .await;
    admin.sql("ALTER SYSTEM SET autovacuum = off").await;
    server.control("stop", &[]).await;
    // The start of a page of the commit log, which the server then makes by itself.
    let start = (u64::from(u32::MAX) + 1 - 32_768).to_string();
    server
        .control(
            "tool",
            &["pg_resetwal", "-x", &start, "-u", &start, &server.folder().join("data").to_string_lossy()],
        )
        .await;
    server.control("start", &[]).await;

    let pipeline =
        with_outbox(Pipeline::on(Servers { postgres: server.address.clone(), ..Servers::shared() }).await)
            .await;
    let epoch = async || pipeline.sql("SELECT pg_current_xact_id()::text::int8 >> 32").await;
    assert_eq!(epoch().await, "0");
    let burn =
        "DO $$ BEGIN WHILE pg_current_xact_id()::text::int8 < 4294967400 LOOP ROLLBACK; END LOOP; END $$";
    run_interleavings(&pipeline, async || _ = pipeline.sql(burn).await).await;
    assert_eq!(epoch().await, "1");
}

#[tokio::test]
async fn an_open_writer_is_waited_for_through_restarts_and_is_named() {
    let pipeline = Pipeline::with_items().await;
    let stage = pipeline.run();
    pipeline.wait().await;
    let a = pipeline.session().await;
    let pid = a.sql("BEGIN; SET application_name = 'slow job'; INSERT INTO items VALUES (1, 'a'); SELECT pg_backend_pid()").await;
    pipeline.sql("INSERT INTO items VALUES (2, 'b')").await;
    assert_held_below(&pipeline, &stage, 1).await;
    drop(stage);

    // The successor has to outwait the lease, so this also outlasts that timeout.
    let stage = pipeline.run();
    assert_held_below(&pipeline, &stage, 1).await;
    stage.logs(&format!("held open by pid {pid}")).await;
    assert_eq!(stage.metric("tidemark_gap_blocker_pid").await.to_string(), pid);
    assert!(stage.metric("tidemark_gap_age_seconds").await > 0.0);
    let status = pipeline.status().await;
    assert_eq!(
        (&status["clean"], &status["gap"]["blockers"][0]["application"]),
        (&false.into(), &"slow job".into())
    );
    assert!(status["gap"]["blockers"][0]["age_seconds"].as_f64() > Some(0.0));
    assert_mentions(&pipeline.refused(&["wait", "--timeout", "0s"]).await, &[&format!("pid {pid}")]);
    stage.stop().await;

    // It commits in the middle of a poll: after the holders were read, and before the page is.
    let stage = pipeline.start_failing(&["run", "--no-reconcile"], "before_page=1*off->1*return(SIGSTOP)");
    stage.paused().await;
    a.sql("COMMIT").await;
    stage.resume();
    pipeline.assert_items_arrive().await;
}

#[tokio::test]
async fn a_rollback_is_passed_while_unrelated_transactions_stay_open() {
    let pipeline = Pipeline::with_items().await;
    let stage = pipeline.run();
    pipeline.wait().await;
    let (idle, unrelated) = (pipeline.session().await, pipeline.session().await);
    pipeline.sql("CREATE TABLE other (n int)").await;
    idle.sql("BEGIN; SELECT count(*) FROM items").await;
    unrelated.sql("BEGIN; INSERT INTO other VALUES (1)").await;
    pipeline.sql("BEGIN; INSERT INTO items VALUES (1, 'never'); ROLLBACK").await;
    stage.stop().await;
    let _stage = pipeline.run();
    pipeline.sql("INSERT INTO items VALUES (2, 'b')").await;
    assert_eq!(pipeline.wait().await, 2);
    pipeline.assert_equal("items", "id, v").await;
}

#[tokio::test]
async fn a_sequence_that_the_barrier_cannot_trust_is_refused_at_first_and_later() {
    let pipeline = with_outbox(Pipeline::new().await).await;
    for (unsound, sound) in [("CACHE 10", "CACHE 1"), ("INCREMENT 2", "INCREMENT 1"), ("CYCLE", "NO CYCLE")] {
        pipeline.sql(&format!("ALTER SEQUENCE outbox_seq_seq {unsound}")).await;
        assert_mentions(&pipeline.refused(&["init"]).await, &[unsound, &format!("outbox_seq_seq {sound}")]);
        pipeline.sql(&format!("ALTER SEQUENCE outbox_seq_seq {sound}")).await;
    }
    let stage = pipeline.run();
    pipeline.wait().await;
    pipeline.sql("ALTER SEQUENCE outbox_seq_seq CACHE 10").await;
    let caching = pipeline.session().await;
    caching.sql(&write(1)).await;
    pipeline.sql(&write(2)).await;
    stage.logs("CACHE 10").await;
    assert_mentions(&pipeline.refused(&["check"]).await, &["CACHE 10"]);
    assert_eq!(stage.get("/readyz").await.0, 503);
    caching.sql(&write(3)).await;
    pipeline.sql("ALTER SEQUENCE outbox_seq_seq CACHE 1").await;
    pipeline.assert_items_arrive().await;

    pipeline.sql("ALTER TABLE outbox SET UNLOGGED").await;
    assert_mentions(&pipeline.refused(&["check"]).await, &["unlogged", "SET LOGGED"]);
}
