//! Gives the binary credentials, and looks at what it says when they are wrong.

use tidemark_tests::{Pipeline, assert_mentions, eventually};

use crate::certificates::Certificates;

pub const USERS: [&str; 6] = ["init", "produce", "sink", "upkeep", "certified", "everything"];
/// Part of every password, right or wrong.
const SECRET: &str = "s3cret";
pub const WRONG: &str = "not-the-s3cret";
pub const KEY_PASSWORD: &str = "s3cret of the key";

pub fn password(user: &str) -> String {
    format!("{SECRET}-of-{user}")
}

/// Turns `CA_FILE=ca.crt USER=sink` into the variables of a server, such as `KAFKA`. A user gets its right
/// password unless another is given, and a file is one of the certificates.
pub fn variables(server: &str, settings: &str, certificates: &Certificates) -> Vec<(String, String)> {
    let mut variables = vec![("TIDEMARK_LOG".to_owned(), "debug".to_owned())];
    let mut set = |name: &str, value: String| variables.push((format!("TIDEMARK_{server}_{name}"), value));
    for (name, value) in settings.split_whitespace().map(|setting| setting.split_once('=').unwrap()) {
        match (name, value) {
            ("USER", user) => {
                set("USER", user.to_owned());
                set("PASSWORD", password(user));
            }
            (_, "wrong") => set(name, WRONG.to_owned()),
            ("KEY_PASSWORD", _) => set(name, KEY_PASSWORD.to_owned()),
            _ if name.ends_with("_FILE") => set(name, certificates.path(value)),
            _ => set(name, value.to_owned()),
        }
    }
    variables
}

#[track_caller]
pub fn assert_no_secret(text: &str) {
    assert!(!text.contains(SECRET) && !text.contains("PRIVATE KEY"), "a secret is in:\n{text}");
}

/// `check` fails, with a cause and a mend that mention `parts`.
pub async fn assert_check_names(pipeline: &Pipeline, parts: &[&str]) {
    let output = pipeline.tidemark(&["check"]).await;
    assert_eq!(output.code, 1, "{parts:?}: {}", output.text());
    let failures: Vec<&str> = output.stdout.lines().filter(|line| !line.starts_with("ok")).collect();
    assert_mentions(&failures.join("\n"), parts);
    assert_no_secret(&output.text());
}

/// So does `check`, and the stage stays alive and unready, and says the same.
pub async fn assert_broken(pipeline: &Pipeline, stage: &str, parts: &[&str]) {
    let stage = pipeline.start(&[stage]);
    assert_check_names(pipeline, parts).await;
    eventually(&format!("/readyz mentions {parts:?}"), async || {
        let (status, body) = stage.get("/readyz").await;
        assert_eq!(status, 503, "{parts:?}");
        assert_no_secret(&body);
        parts.iter().all(|part| body.contains(part))
    })
    .await;
    assert_eq!(stage.get("/healthz").await.0, 200);
    assert_no_secret(&stage.get("/metrics").await.1);
    assert_mentions(&stage.log(), parts);
    assert_no_secret(&stage.log());
}

/// A new row gets through a producer and a sink that are started for it.
pub async fn assert_flows(pipeline: &Pipeline) {
    let stage = pipeline.run();
    pipeline.sql("INSERT INTO items SELECT count(*), 'new' FROM items").await;
    pipeline.assert_items_arrive().await;
    stage.ready().await;
    assert_no_secret(&stage.stop().await);
}

/// The text of docs/security.md from a heading to the next, for a pipeline named `name`.
pub fn documented(heading: &str, name: &str) -> String {
    let page = include_str!("../../../docs/security.md");
    let (_, section) = page.split_once(&format!("\n### {heading}\n")).expect("the page has that heading");
    section.split("\n#").next().unwrap().replace("shop", name)
}

/// The SQL examples in a part of the docs.
pub fn sql_blocks(text: &str) -> Vec<&str> {
    text.split("```sql\n").skip(1).map(|block| block.split("```").next().unwrap()).collect()
}
