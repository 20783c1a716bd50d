//! `[[tables]]`: a whole database from a name and a pattern.

use tidemark_tests::{Pipeline, assert_mentions, eventually};

use crate::support::*;

#[tokio::test]
async fn any_table_name_gets_a_stream_and_a_partition_goes_with_its_parent() {
    let pipeline = Pipeline::new().await;
    let long = "l".repeat(62);
    let odd = [
        "Größe",
        "_PostToTag",
        "a__b",
        "seen_at",
        "seen",
        "it's \"odd\".x",
        &format!("{long}1"),
        &format!("{long}2"),
    ];
    for (n, name) in odd.iter().enumerate() {
        let name = format!("\"{}\"", name.replace('"', "\"\""));
        pipeline
            .sql(&format!("CREATE TABLE {name} (id int PRIMARY KEY); INSERT INTO {name} VALUES ({n})"))
            .await;
    }
    pipeline
        .sql(
            "CREATE TABLE parted (id int PRIMARY KEY) PARTITION BY RANGE (id); CREATE TABLE part PARTITION OF parted DEFAULT;
             CREATE TABLE schema_migrations (v text); CREATE VIEW a_view AS SELECT 1;
             CREATE TABLE large AS SELECT generate_series(1, 110000) id; ALTER TABLE large ADD PRIMARY KEY (id); ANALYZE large",
        )
        .await;
    pipeline.init("[[tables]]\ninclude = ['*']\nexcept = ['*.schema_migrations']").await;
    // Its own tables match `*` too, by now.
    pipeline.ok(&["init"]).await;
    let _run = pipeline.run();
    pipeline.wait().await;
    let names = stream_names(&pipeline).await;
    assert_eq!(names.len(), odd.len() + 2, "{names:?}");
    assert!(
        ["seen", "parted", &format!("{long}1")].iter().all(|name| names.iter().any(|it| it == name)),
        "{names:?}"
    );
    let mut ids = Vec::new();
    for name in names.iter().filter(|name| !["parted", "large"].contains(&name.as_str())) {
        ids.push(pipeline.clickhouse(&format!("SELECT id FROM {{db}}.`{name}`")).await);
    }
    ids.sort();
    assert_eq!(ids, ["0", "1", "2", "3", "4", "5", "6", "7"]);
    assert_eq!(["seen", "parted", "large"].map(|name| pipeline.topic(name).partitions()), [1, 4, 4]);
    assert_clean(&pipeline).await;
    pipeline.ok(&["uninstall", "--drop-data"]).await;
    assert_eq!(pipeline.sql("SELECT count(*) FROM pg_trigger WHERE NOT tgisinternal").await, "0");
}

#[tokio::test]
async fn a_later_table_is_reported_everywhere_until_init_and_a_dropped_one_is_retired() {
    let pipeline = Pipeline::new().await;
    pipeline
        .sql("CREATE TABLE items (id int PRIMARY KEY, v text); CREATE TABLE old (id int PRIMARY KEY)")
        .await;
    pipeline.init(EVERY_TABLE).await;
    let run = pipeline.start(&["run"]);
    pipeline.wait().await;
    assert_mentions(&pipeline.ok(&["init", "--scheduled"]).await, &["nothing to do"]);

    pipeline.sql("CREATE TABLE later (id int PRIMARY KEY); INSERT INTO later VALUES (1)").await;
    assert_mentions(&pipeline.refused(&["wait"]).await, &["public.later", "tidemark init"]);
    assert_eq!(pipeline.status().await["whole"], false);
    pipeline.wait_for("items").await;
    let unwhole = "SELECT stream, reasons FROM {db}._tidemark_served WHERE NOT whole";
    eventually("readers see it", async || pipeline.clickhouse(unwhole).await == "later\t['uncaptured']")
        .await;
    let metrics = run.get("/metrics").await.1;
    assert!(
        metrics
            .lines()
            .any(|it| it.contains("\"later\"") && it.contains("\"not_whole\"") && it.ends_with(" 1")),
        "{metrics}"
    );

    // A job with another file, as during an upgrade, leaves everything alone.
    pipeline.configure("[[tables]]\ninclude = ['public.later']");
    assert_mentions(&pipeline.ok(&["init", "--scheduled"]).await, &["not the one that is installed"]);
    pipeline.configure(EVERY_TABLE);
    pipeline.sql("DROP TABLE old; ALTER TABLE items DROP CONSTRAINT items_pkey, ADD PRIMARY KEY (v); INSERT INTO items VALUES (1, 'a')").await;
    pipeline.problem("retires the stream").await;
    assert_mentions(&pipeline.ok(&["init", "--scheduled"]).await, &["stream old: retired", "stream later"]);
    pipeline.assert_items_arrive().await;
    pipeline.assert_equal("later", "id").await;
    eventually("only the retired one is listed", async || {
        pipeline.clickhouse(unwhole).await.starts_with("old\t['not_fed'")
    })
    .await;
    assert_clean(&pipeline).await;
}

#[tokio::test]
async fn what_would_be_ambiguous_is_refused_before_anything_is_captured() {
    let pipeline = Pipeline::new().await;
    pipeline
        .sql("CREATE SCHEMA b; CREATE TABLE users (id int PRIMARY KEY, password text); CREATE TABLE b.users (id int PRIMARY KEY)")
        .await;
    for (file, words) in [
        ("include = ['*.users']", &["\"b\".\"users\" and \"public\".\"users\"", "prefix"][..]),
        ("include = ['public.*']\n[[tables]]\ninclude = ['users']", &["two [[tables]] match public.users"]),
        ("include = ['public.*']\nexclude = ['pasword']", &["pasword", "spelling"]),
        ("include = ['pubic.*']", &["no table", "discover"]),
        ("include = ['public.\"x']", &["line 3", "not a pattern"]),
        ("include = ['public.*']\ntopic = 'one'", &["{stream}"]),
    ] {
        pipeline.configure(&format!("[[tables]]\n{file}"));
        assert_mentions(&pipeline.refused(&["init"]).await, words);
    }
    assert_eq!(pipeline.sql("SELECT count(*) FROM pg_trigger").await, "0");
    pipeline.init("[[tables]]\ninclude = ['public.*']\n[[tables]]\ninclude = ['b.*']\nprefix = 'b_'").await;
    assert_eq!(stream_names(&pipeline).await, ["b_users", "users"]);
}

#[tokio::test]
async fn a_patterns_keys_hold_for_later_columns_and_under_a_stream_of_ones_own() {
    let pipeline = Pipeline::new().await;
    pipeline
        .sql(
            "CREATE TABLE users (id int PRIMARY KEY, name text, password text, gone bool); CREATE TABLE items (id int PRIMARY KEY, v text);
             INSERT INTO users VALUES (1, 'ann', 'SECRET', false), (2, 'bob', 'SECRET', true); INSERT INTO items VALUES (1, 'a')",
        )
        .await;
    let pattern = format!("{EVERY_TABLE}exclude = ['users.password', '*_token']\nsoft_delete = 'gone'\n");
    pipeline
        .init(&format!("{pattern}[[stream]]\ntable = 'public.users'\ncodecs = {{ name = 'ZSTD' }}"))
        .await;
    let _run = pipeline.run();
    pipeline.wait().await;
    pipeline.sql("ALTER TABLE items ADD api_token text DEFAULT 'SECRET'; UPDATE items SET v = 'b'").await;
    pipeline.assert_items_arrive().await;
    assert_eq!(pipeline.clickhouse("SELECT * FROM {db}.users").await, "1\tann\tfalse");
    assert!(!(all_published(&pipeline, "users") + &all_published(&pipeline, "items")).contains("SECRET"));
    assert_clean(&pipeline).await;
    // Were the marker dropped in silence, deleted rows would come back.
    pipeline.sql("ALTER TABLE users RENAME gone TO removed").await;
    assert_mentions(&pipeline.refused(&["init"]).await, &["`soft_delete` names column \"gone\""]);
}

#[tokio::test]
async fn a_table_that_is_refused_or_locked_holds_up_no_other_and_a_killed_init_goes_on() {
    let pipeline = Pipeline::new().await;
    pipeline
        .sql(
            "DO $$ BEGIN FOR n IN 10..39 LOOP EXECUTE format('CREATE TABLE t%s AS SELECT %1$s id; ALTER TABLE t%1$s ADD PRIMARY KEY (id)', n); END LOOP; END $$;
             CREATE TABLE parent (id int PRIMARY KEY); CREATE TABLE z_child (PRIMARY KEY (id)) INHERITS (parent)",
        )
        .await;
    pipeline.configure(EVERY_TABLE);
    pipeline.start_failing(&["init"], "after_init_step=14*off->return(SIGKILL)").exited().await;
    assert_eq!(stream_names(&pipeline).await.len(), 11);
    let writer = pipeline.session().await;
    writer.sql("BEGIN; INSERT INTO t30 VALUES (0)").await;
    let printed = pipeline.refused(&["init", "--timeout", "1s"]).await;
    assert_mentions(&printed, &["t10: up to date", "inheritance children", "\"t30\" is locked", "`except`"]);
    writer.sql("COMMIT").await;
    let _run = pipeline.run();
    pipeline.wait_for("t39").await;

    pipeline.ok(&["pause", "t38"]).await;
    eventually("the others are loaded", async || {
        pipeline.status().await["reasons"]
            .as_array()
            .unwrap()
            .iter()
            .all(|it| it["reason"] != "load" || it["stream"] == "t38")
    })
    .await;
    let screen = pipeline.ok(&["status"]).await;
    let first = screen.lines().skip_while(|line| !line.starts_with("STREAM")).nth(1).unwrap();
    assert!(screen.lines().count() < 24 && first.starts_with("t38"), "{screen}");
    assert_mentions(&screen, &["more:", "1 more problem"]);
    assert_mentions(
        &pipeline.ok(&["status", "--all"]).await,
        &["z_child", "public.parent", "public.t30", "it is paused"],
    );
    pipeline.ok(&["resume", "t38"]).await;
    pipeline.init(&format!("{EVERY_TABLE}except = ['parent']")).await;
    pipeline.wait().await;
    pipeline.assert_equal("t30", "id").await;
}
