//! One script of application behaviour gives the same results with capture and without, under each isolation level.

use std::collections::HashMap;
use std::sync::{Arc, Mutex};

use tidemark_tests::{Pipeline, eventually};
use tokio::task::JoinHandle;
use tokio_postgres::{AsyncMessage, Client, NoTls, SimpleQueryMessage};

use crate::{ISOLATION_LEVELS, streams};

const SCRIPT: &str = include_str!("invisible.txt");

/// A plain role owns the tables, and has no right to anything of Tidemark's.
const SCHEMA: &str = "CREATE ROLE {tag}_app; GRANT CREATE ON SCHEMA public TO {tag}_app; SET ROLE {tag}_app;
     CREATE TABLE orders (id serial PRIMARY KEY, note text);
     CREATE TABLE lines (id uuid PRIMARY KEY, order_id int REFERENCES orders ON DELETE CASCADE, amount int);
     CREATE TABLE events (id int, day date, PRIMARY KEY (id, day)) PARTITION BY RANGE (day);
     CREATE TABLE events_early PARTITION OF events FOR VALUES FROM ('2026-01-01') TO ('2026-06-01');
     CREATE TABLE events_late PARTITION OF events FOR VALUES FROM ('2026-06-01') TO ('2027-01-01')";

struct Application {
    client: Client,
    pid: String,
    notices: Arc<Mutex<Vec<String>>>,
}

impl Application {
    /// The session with the shorter `deadlock_timeout` is the one that finds a deadlock.
    async fn connect(database: &Pipeline, deadlock_timeout: &str) -> Arc<Self> {
        let (client, mut connection) =
            tokio_postgres::connect(&database.direct.postgres, NoTls).await.unwrap();
        let notices = Arc::new(Mutex::new(Vec::new()));
        let heard = notices.clone();
        tokio::spawn(async move {
            while let Some(Ok(message)) =
                std::future::poll_fn(|context| connection.poll_message(context)).await
            {
                if let AsyncMessage::Notice(notice) = message {
                    heard.lock().unwrap().push(notice.to_string());
                }
            }
        });
        let settings = format!("SET deadlock_timeout = '{deadlock_timeout}'; SET ROLE {}_app", database.name);
        client.batch_execute(&settings).await.unwrap();
        let pid = client.query_one("SELECT pg_backend_pid()::text", &[]).await.unwrap().get(0);
        Arc::new(Self { client, pid, notices })
    }

    async fn run(self: Arc<Self>, sql: String) -> String {
        let shown = |message: &SimpleQueryMessage| match message {
            SimpleQueryMessage::Row(row) => {
                format!("{:?}", (0..row.len()).map(|n| row.get(n)).collect::<Vec<_>>())
            }
            SimpleQueryMessage::CommandComplete(rows) => format!("{rows} rows"),
            _ => String::new(),
        };
        let outcome = match self.client.simple_query(&sql).await {
            Ok(messages) => messages.iter().map(shown).collect::<Vec<_>>().join(" "),
            Err(error) => {
                error.as_db_error().map(|it| format!("{} {}", it.code().code(), it.message())).unwrap()
            }
        };
        format!("{sql}\n  {outcome} {:?}", std::mem::take(&mut *self.notices.lock().unwrap()))
    }
}

async fn transcript(database: &Pipeline, is_captured: bool) -> Vec<String> {
    let sessions = [
        ("a", Application::connect(database, "1s").await),
        ("b", Application::connect(database, "1h").await),
    ];
    let (sessions, mut waiting) = (HashMap::from(sessions), HashMap::<&str, JoinHandle<String>>::new());
    let mut seen = Vec::new();
    for line in SCRIPT.lines().filter(|line| !line.is_empty() && !line.starts_with('#')) {
        let Some((name, sql)) = line.split_once(' ') else {
            if is_captured {
                database.wait().await;
            }
            continue;
        };
        if let Some(earlier) = waiting.remove(name) {
            seen.push(earlier.await.unwrap());
        }
        let running = sessions[name].clone().run(sql.trim_end_matches('&').replace("{tag}", &database.name));
        if sql.ends_with('&') {
            waiting.insert(name, tokio::spawn(running));
            let is_blocked = format!("SELECT pg_blocking_pids({}) <> '{{}}'", sessions[name].pid);
            eventually("it waits", async || database.sql(&is_blocked).await == "t").await;
        } else {
            seen.push(running.await);
        }
    }
    seen.iter().map(|result| result.replace(&database.name, "{tag}")).collect()
}

async fn is_invisible_under(isolation: &str) {
    let (captured, twin) = tokio::join!(Pipeline::new(), Pipeline::new());
    for database in [&captured, &twin] {
        let setting = format!("ALTER DATABASE {{tag}} SET default_transaction_isolation = '{isolation}'");
        database.sql(&format!("{setting}; {SCHEMA}").replace("{tag}", &database.name)).await;
    }
    captured
        .init(&(streams(&["orders", "lines", "events"]) + "[reconciler]\nsummary_interval = '300ms'"))
        .await;
    let _run = captured.start(&["run"]);
    captured.wait().await;
    let (with, without) = tokio::join!(transcript(&captured, true), transcript(&twin, false));
    with.iter().zip(&without).for_each(|(with, without)| assert_eq!(with, without, "under {isolation}"));
    let failures = |code: &str| with.iter().filter(|result| result.contains(&format!("\n  {code} "))).count();
    let level = ISOLATION_LEVELS.iter().position(|level| *level == isolation).unwrap();
    assert_eq!((failures("40001"), failures("40P01"), failures("42601")), (level, 1, 0), "{with:#?}");
    captured.wait().await;
    for (table, columns) in [("orders", "id, note"), ("lines", "id, amount"), ("events", "id, day")] {
        captured.assert_equal(table, columns).await;
    }
}

#[tokio::test]
async fn under_each_isolation_level() {
    futures_util::future::join_all(ISOLATION_LEVELS.map(is_invisible_under)).await;
}
