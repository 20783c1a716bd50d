//! What a user who makes a mistake is told, and what a running stage tells about itself.

use tidemark_tests::{Pipeline, Proxy, assert_mentions, eventually};

const SECRET: &str = "hunter2";

#[tokio::test]
async fn a_mistake_in_the_file_is_named_with_its_mend_and_changes_nothing() {
    let pipeline = Pipeline::new().await;
    pipeline.sql("CREATE TABLE orders (id int PRIMARY KEY, card text, note text); CREATE VIEW seen AS TABLE orders").await;
    assert_mentions(&pipeline.refused(&["init"]).await, &["tidemark.toml", "--config"]);
    let mistakes: [(&str, &[&str]); 8] = [
        ("tabel = 'orders'", &["line 4", "`tabel`", "`table`"]),
        ("table = 'public.order'", &["\"public.order\"", "did you mean public.orders?"]),
        ("table = 'not a \"name'", &["no table or view"]),
        ("table = 'seen'", &["not a table", "`view`"]),
        ("table = 'orders'\nkey = ['idd']", &["\"idd\"", "id, card, note"]),
        ("table = 'orders'\nkey = ['id', 'note']", &["allows NULL", "SET NOT NULL"]),
        ("table = 'orders'\nexclude = ['crad']", &["\"crad\"", "id, card, note"]),
        ("table = 'orders'\nexclude = ['id']", &["both excluded and part of the key"]),
    ];
    for (lines, expected) in mistakes {
        pipeline.configure(&format!("[[stream]]\nname = 'orders'\n{lines}"));
        assert_mentions(&pipeline.refused(&["init"]).await, expected);
    }
    assert_eq!(
        (
            pipeline.sql("SELECT to_regnamespace('{schema}')").await.as_str(),
            pipeline.topic("orders").partitions()
        ),
        ("\\N", 0)
    );
    pipeline.configure("[[stream]]\nname = 'orders'\ntable = 'orders'");
    for command in ["run", "wait", "status"] {
        assert_mentions(&pipeline.refused(&[command]).await, &["is not set up", "tidemark init"]);
    }
}

#[tokio::test]
async fn a_bad_connection_is_named_with_its_mend_and_without_its_secret() {
    let mut pipeline = Pipeline::new().await;
    pipeline.sql("CREATE TABLE items (id int PRIMARY KEY)").await;
    pipeline.configure("[[stream]]\nname = 'items'\ntable = 'items'");
    let dead = Proxy::to(&pipeline.direct.clickhouse).await;
    dead.set_up(false);
    let dead = dead.url.trim_start_matches("http://").trim_end_matches('/');
    let with_secret = |url: &str, user: &str| {
        let mut url = reqwest::Url::parse(url).unwrap();
        url.set_username(user).and(url.set_password(Some(SECRET))).unwrap();
        url.to_string()
    };
    let (postgres, kafka, clickhouse) =
        ("TIDEMARK_POSTGRES_URL", "TIDEMARK_KAFKA_BROKERS", "TIDEMARK_CLICKHOUSE_URL");
    let mistakes = [
        (postgres, String::new(), "is not set"),
        (kafka, String::new(), "is not set"),
        (clickhouse, String::new(), "is not set"),
        (postgres, format!("postgress://me:{SECRET}@{dead}/db"), "not a PostgreSQL URL"),
        (postgres, format!("postgres://me:a@{SECRET}@{dead}/db"), "percent-encode"),
        (postgres, format!("postgres://me:{SECRET}@{dead}/db"), "cannot connect"),
        (postgres, with_secret(&pipeline.direct.postgres, "nobody_here"), "nobody_here"),
        (kafka, format!("kafka://me:{SECRET}@{dead}"), "not a list of brokers"),
        (kafka, dead.to_owned(), dead),
        (clickhouse, format!("clickhouse://me:{SECRET}@{dead}"), "http://"),
        (clickhouse, format!("http://me:{SECRET}@{dead}"), dead),
        (clickhouse, with_secret(&pipeline.direct.clickhouse, "nobody_here"), "TIDEMARK_CLICKHOUSE_PASSWORD"),
    ];
    for (variable, value, expected) in mistakes {
        pipeline.environment =
            vec![(variable.to_owned(), value), ("TIDEMARK_LOG".to_owned(), "trace".to_owned())];
        let message = pipeline.refused(&["init"]).await;
        assert_mentions(&message, &[expected, "hint: ", &variable[..14]]);
        assert!(!message.contains(SECRET), "{message}");
    }

    let file = pipeline.folder().join("url");
    std::fs::write(&file, format!("{}\r\n", pipeline.direct.postgres)).unwrap();
    pipeline.environment = vec![
        (postgres.to_owned(), String::new()),
        (format!("{postgres}_FILE"), file.to_string_lossy().into()),
    ];
    pipeline.ok(&["check"]).await;
}

#[tokio::test]
async fn a_stage_reports_its_health_and_outlasts_a_server_that_is_away() {
    let mut pipeline = Pipeline::with_items().await;
    let postgres = Proxy::to(&pipeline.direct.postgres).await;
    pipeline.servers.postgres = postgres.url.clone();
    let stage = pipeline.run();
    pipeline.sql("INSERT INTO items VALUES (1, 'a')").await;
    let watermark = pipeline.wait().await;
    stage.ready().await;
    let status = pipeline.status().await;
    assert_eq!(
        [&status["head"], &status["published"], &status["served"], &status["lag"]],
        [watermark, watermark, watermark, 0]
    );
    assert_eq!(status["clean"], true);
    for series in ["tidemark_published_watermark", "tidemark_served_watermark"] {
        eventually(series, async || stage.metric(series).await == watermark as f64).await;
    }

    postgres.set_up(false);
    pipeline.sql("INSERT INTO items VALUES (2, 'b')").await;
    eventually("it is not ready", async || stage.get("/readyz").await.1.starts_with("producer: ")).await;
    assert_eq!((stage.get("/healthz").await.0, stage.get("/readyz").await.0), (200, 503));
    postgres.set_up(true);
    pipeline.assert_items_arrive().await;
    let log = stage.stop().await;
    assert!(
        log.lines().all(|line| serde_json::from_str::<serde_json::Value>(line)
            .is_ok_and(|line| line["level"].is_string())),
        "{log}"
    );

    pipeline.sql("INSERT INTO items VALUES (3, 'c')").await;
    let status = pipeline.status().await;
    assert!(
        status["lag"] == 1 && status["lag_seconds"].as_f64() > Some(0.0) && status["clean"] == false,
        "{status}"
    );
}
