//! A searchable stream, and a client of the search server.

use serde_json::{Value as Json, json};
use tidemark_tests::{Pipeline, Stage};

pub const TOKEN: &str = "a-token-for-tests";

pub const WORDS: &str = "match = 'words'\nlanguage = 'english'\n";

pub const NOTES: &str = "CREATE TABLE notes (owner text, id int, title text NOT NULL DEFAULT '', body text, \
     tags text[], embedding real[], gone boolean NOT NULL DEFAULT false, expires_at timestamptz, \
     draft boolean, PRIMARY KEY (owner, id))";

/// `stream` and `search` are further keys of those two tables.
pub fn notes_file(stream: &str, search: &str) -> String {
    format!(
        "[[stream]]\nname = 'notes'\ntable = 'notes'\n{stream}\n[stream.search]\nscope = ['owner']\n\
         text = ['title', 'body', 'tags']\nvector = 'embedding'\n{search}\n"
    )
}

pub async fn with_token() -> Pipeline {
    let mut pipeline = Pipeline::new().await;
    pipeline.environment.push(("TIDEMARK_SEARCH_TOKEN".into(), TOKEN.into()));
    pipeline
}

pub async fn notes(stream: &str, search: &str) -> Pipeline {
    let pipeline = with_token().await;
    pipeline.sql(NOTES).await;
    pipeline.init(&notes_file(stream, search)).await;
    pipeline
}

/// `examples/chat`, with vectors of three dimensions.
pub async fn chat(search: &str) -> Pipeline {
    let pipeline = with_token().await;
    pipeline.sql(include_str!("../../../examples/chat/schema.sql")).await;
    let file = include_str!("../../../examples/chat/tidemark.toml");
    pipeline.init(&(file.replace("name = \"chat\"", "").replace("= 384", "= 3") + search)).await;
    pipeline
}

pub struct Client {
    pub origin: String,
    stream: &'static str,
    http: reqwest::Client,
}

impl Client {
    pub async fn of(stage: &Stage, stream: &'static str) -> Self {
        let origin = format!("http://{}", stage.logged("search_address").await);
        Self { origin, stream, http: reqwest::Client::new() }
    }

    pub fn post(&self, operation: &str) -> reqwest::RequestBuilder {
        self.http.post(format!("{}/v1/streams/{}/{operation}", self.origin, self.stream))
    }

    /// A request without a scope is made as `ann`.
    pub async fn send(&self, operation: &str, mut request: Json) -> (u16, Json) {
        if request.get("scope").is_none() {
            request["scope"] = json!({"owner": "ann"});
        }
        let response =
            self.post(operation).bearer_auth(TOKEN).json(&request).send().await.expect("it listens");
        (response.status().as_u16(), response.json().await.expect("the answer is JSON"))
    }

    pub async fn ask(&self, operation: &str, request: Json) -> Json {
        let (status, answer) = self.send(operation, request.clone()).await;
        assert_eq!(status, 200, "{operation} {request}: {answer}");
        answer
    }

    /// Returns the error as text.
    pub async fn refused(&self, operation: &str, request: Json, status: u16) -> String {
        let answer = self.send(operation, request).await;
        assert_eq!(answer.0, status, "{}", answer.1);
        format!("{} {} {}", answer.1["error"]["code"], answer.1["error"]["cause"], answer.1["error"]["mend"])
    }

    /// The ids that a search finds, in order.
    pub async fn find(&self, request: Json) -> Vec<i64> {
        ids(&self.ask("search", request).await)
    }

    /// The hits of all pages from `request` on.
    pub async fn walk(&self, mut request: Json) -> Vec<Json> {
        let mut all = Vec::new();
        loop {
            let page = self.ask("list", request.clone()).await;
            all.extend_from_slice(hits(&page));
            if page["cursor"].is_null() {
                return all;
            }
            request["cursor"] = page["cursor"].clone();
        }
    }
}

pub fn hits(answer: &Json) -> &[Json] {
    answer["hits"].as_array().expect("an answer has hits")
}

pub fn ids(answer: &Json) -> Vec<i64> {
    hits(answer).iter().map(|hit| hit["key"]["id"].as_i64().expect("a key has an id")).collect()
}

pub const NONE: [i64; 0] = [];
