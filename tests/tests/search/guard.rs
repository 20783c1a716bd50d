//! The guard, while the copy is behind PostgreSQL.

use serde_json::json;
use tidemark_tests::{Proxy, assert_mentions, eventually};

use crate::support::{Client, NONE, WORDS, ids, notes, notes_file};

const STREAM: &str = "pin_retention = '1h'\nsoft_delete = 'gone'\nexpiry = 'expires_at'";

#[tokio::test]
async fn what_postgres_no_longer_vouches_for_is_withheld_and_counted() {
    withholds("").await;
}

#[tokio::test]
async fn so_it_is_where_words_are_matched() {
    withholds(WORDS).await;
}

async fn withholds(search: &str) {
    let mut pipeline = notes(STREAM, &format!("{search}temporary = 'draft'")).await;
    pipeline
        .sql("INSERT INTO notes (owner, id, body, embedding, draft) SELECT 'ann', n, 'apple', '{1,2}', n = 9 FROM generate_series(1, 9) n")
        .await;
    let stage = pipeline.run();
    let pin = pipeline.wait().await;
    stage.stop().await;
    pipeline
        .sql(
            "DELETE FROM notes WHERE id = 1; UPDATE notes SET gone = true WHERE id = 2; \
             UPDATE notes SET expires_at = now() WHERE id = 3; UPDATE notes SET draft = true WHERE id = 4; \
             UPDATE notes SET body = 'pear' WHERE id = 5; UPDATE notes SET embedding = '{2,1}' WHERE id = 6; \
             UPDATE notes SET expires_at = 'infinity' WHERE id = 7",
        )
        .await;
    let proxy = Proxy::to(&pipeline.direct.postgres).await;
    pipeline.servers.postgres = proxy.url.clone();
    let server = pipeline.start(&["serve"]);
    let client = Client::of(&server, "notes").await;

    let now = client.ask("search", json!({"text": "apple"})).await;
    assert_eq!(ids(&now), [7, 8]);
    assert_eq!(
        now["dropped"],
        json!({"missing": 1, "deleted": 1, "expired": 1, "temporary": 1, "superseded": 2})
    );
    let then = client.ask("search", json!({"text": "apple", "at": pin})).await;
    assert_eq!(ids(&then), [5, 6, 7, 8]);
    assert_eq!(then["dropped"], json!({"missing": 1, "deleted": 1, "expired": 1, "temporary": 1}));
    assert_eq!(client.walk(json!({"limit": 2})).await.len(), 4);
    let keys = json!({"keys": [{"id": 8}, {"id": 1}, {"id": 7}]});
    assert_eq!(ids(&client.ask("get", keys.clone()).await), [8, 7]);

    // A migration's lock must not fail a search.
    let migration = pipeline.session().await;
    migration.sql("BEGIN; LOCK notes").await;
    let release = async {
        let last = "SELECT max(state_change) FROM pg_stat_activity WHERE datname = current_database() AND query = 'ROLLBACK'";
        let mut attempts = std::collections::HashSet::new();
        eventually("the guard has tried several times", async || {
            attempts.insert(pipeline.sql(last).await) && attempts.len() > 3
        })
        .await;
        migration.sql("COMMIT").await;
    };
    assert_eq!(ids(&tokio::join!(client.ask("get", keys.clone()), release).0), [8, 7]);

    proxy.set_up(false);
    // An outage is no reason to advise replacing the copy.
    let checked = pipeline.refused(&["check"]).await;
    assert!(checked.contains("Kafka answers") && !checked.contains("--take-over"), "{checked}");
    assert_mentions(
        &client.refused("get", keys.clone(), 503).await,
        &["guard_unavailable", "none is admitted"],
    );
    proxy.set_up(true);
    assert_eq!(ids(&client.ask("get", keys).await), [8, 7]);
}

#[tokio::test]
async fn row_level_security_has_the_last_word() {
    let pipeline = notes("", "").await;
    pipeline
        .sql(
            "INSERT INTO notes (owner, id, title, body) VALUES ('ann', 1, '', 'apple'), ('ann', 2, 'sealed', 'apple'), \
             ('bob', 3, '', 'apple'); ALTER TABLE notes ENABLE ROW LEVEL SECURITY; \
             CREATE POLICY own ON notes USING (owner = current_setting('app.owner') AND title <> 'sealed')",
        )
        .await;
    // A role that every server has, that may read all tables, and that policies apply to.
    let settings = "guard_role = 'pg_read_all_data'\nguard_settings = { 'app.owner' = 'owner' }";
    pipeline.init(&notes_file("", settings)).await;
    let stage = pipeline.run();
    pipeline.wait().await;
    let client = Client::of(&stage, "notes").await;
    let answer = client.ask("search", json!({"text": "apple"})).await;
    assert_eq!((ids(&answer), &answer["dropped"]), (vec![1], &json!({})));
    assert_eq!(client.find(json!({"text": "apple", "scope": {"owner": "bob"}})).await, [3]);
    assert_eq!(client.find(json!({"text": "apple", "scope": {"owner": "ann\0"}})).await, NONE);

    pipeline.ok(&["check"]).await;
    stage.stop().await;
    pipeline.sql("CREATE VIEW shown AS SELECT * FROM notes").await;
    let superuser = pipeline.sql("SELECT current_user").await;
    for (role, flaw) in
        [("nobody_here", "no role"), (&superuser, "bypasses"), ("pg_read_all_data", "security_invoker")]
    {
        pipeline.configure(&notes_file("view = 'shown'", &format!("guard_role = '{role}'")));
        pipeline.ok(&["init", "--rebuild", "notes"]).await;
        assert_mentions(&pipeline.refused(&["check"]).await, &[flaw]);
    }
}

#[tokio::test]
async fn search_is_refused_until_a_policy_is_applied_or_waived() {
    let pipeline = notes("", "").await;
    pipeline
        .sql("INSERT INTO notes (owner, id, body) VALUES ('ann', 1, 'apple'), ('ann', 2, 'sealed apple')")
        .await;
    let run = pipeline.start(&["produce"]);
    let (_sink, server) = (pipeline.start(&["sink"]), pipeline.start(&["serve"]));
    pipeline.wait().await;
    run.stop().await;
    let (client, apple) = (Client::of(&server, "notes").await, json!({"text": "apple"}));
    assert_eq!(client.find(apple.clone()).await, [1, 2]);

    // At once, with no producer to tell of it.
    pipeline.sql("ALTER TABLE notes ENABLE ROW LEVEL SECURITY; CREATE POLICY open ON notes USING (body NOT LIKE 'sealed%')").await;
    assert_mentions(
        &client.refused("search", apple.clone(), 403).await,
        &["unguarded", "guard_role", "ignore_policies"],
    );
    pipeline.sql("CREATE VIEW shown AS SELECT * FROM notes").await;
    let _run = pipeline.start(&["produce"]);
    let (owner, reader) = (
        format!("guard_role = '{}'", pipeline.sql("SELECT current_user").await),
        "guard_role = 'pg_read_all_data'",
    );
    for (stream, search, found) in [
        ("", "", None),
        ("", "guard = false", None),
        ("", &owner, None),
        ("", reader, Some(vec![1])),
        ("", "ignore_policies = true", Some(vec![1, 2])),
        ("view = 'shown'", reader, None),
    ] {
        pipeline.configure(&notes_file(stream, search));
        let said =
            pipeline.ok(if stream.is_empty() { &["init"] } else { &["init", "--rebuild", "notes"] }).await;
        assert_mentions(&said, &["public.notes has row-level security", "no policy"]);
        pipeline.wait().await;
        let output = pipeline
            .tidemark(&["search", "notes", "--scope", "owner=ann", "--text", "apple", "--json"])
            .await;
        assert_eq!((output.code == 0).then(|| ids(&output.json())), found, "{search}: {output:?}");
        assert_eq!(output.stderr.contains("ignore_policies"), found.is_none());
    }
    assert_mentions(
        &pipeline.tidemark(&["check"]).await.stdout,
        &["warn  stream notes: public.notes has row-level security"],
    );
}

#[tokio::test]
async fn a_version_that_a_policy_hid_stays_hidden_once_its_row_is_not() {
    let pipeline = notes("pin_retention = '1h'", "guard_role = 'pg_read_all_data'").await;
    pipeline
        .sql(
            "INSERT INTO notes (owner, id, body, draft) VALUES ('ann', 1, 'apple', true), ('ann', 2, 'apple', false);
             ALTER TABLE notes ENABLE ROW LEVEL SECURITY; CREATE POLICY published ON notes USING (NOT draft)",
        )
        .await;
    let run = pipeline.run();
    let pin = pipeline.wait().await;
    run.stop().await;
    pipeline.sql("UPDATE notes SET draft = false").await;
    let server = pipeline.start(&["serve"]);
    let client = Client::of(&server, "notes").await;
    assert_eq!(client.find(json!({"text": "apple"})).await, [2]);
    let _run = pipeline.run();
    pipeline.wait().await;
    assert_eq!(client.find(json!({"text": "apple"})).await, [1, 2]);
    assert_eq!(client.find(json!({"text": "apple", "at": pin})).await, [2]);
}

#[tokio::test]
async fn rows_that_a_policy_hides_take_no_place_in_an_answer_or_a_cursor() {
    let pipeline = notes("", "guard_role = 'pg_read_all_data'").await;
    pipeline
        .sql(
            "INSERT INTO notes (owner, id, body, embedding, draft) \
             SELECT 'ann', n, 'apple', ARRAY[1, n], n NOT IN (30, 31, 60) FROM generate_series(1, 90) n;
             INSERT INTO notes (owner, id, draft) SELECT 'bob', n, n < 5002 FROM generate_series(1, 5002) n;
             ALTER TABLE notes ENABLE ROW LEVEL SECURITY; CREATE POLICY published ON notes USING (NOT draft)",
        )
        .await;
    let run = pipeline.run();
    pipeline.wait().await;
    let client = Client::of(&run, "notes").await;
    assert_eq!(client.find(json!({"text": "apple", "limit": 2})).await, [30, 31]);
    assert_eq!(client.find(json!({"vector": [1, 0], "limit": 2})).await, [30, 31]);
    assert_eq!(client.find(json!({"text": "apple", "vector": [0, 1], "limit": 1})).await, [30, 60]);

    let mut request = json!({"limit": 1});
    for id in [30, 31, 60] {
        let page = client.ask("list", request.clone()).await;
        assert_eq!((ids(&page), page["cursor"].is_null()), (vec![id], id == 60));
        request["cursor"] = page["cursor"].clone();
    }
    let (status, answer) = client.send("list", json!({"scope": {"owner": "bob"}})).await;
    assert_eq!(answer["error"]["code"], "too_large", "{status} {answer}");
    let filtered = json!({"scope": {"owner": "bob"}, "filters": {"draft": false}});
    assert_eq!(ids(&client.ask("list", filtered).await), [5002]);
}
