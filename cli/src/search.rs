//! `search`: one request, without a server.

use std::time::Duration;

use clap::Args;
use serde_json::Value as Json;
use tidemark_connect::{Error, Result};
use tidemark_rules::Seq;
use tidemark_search::{Answer, Hit, Object, Operation, Request, Searcher};

use crate::context::Context;
use crate::output::{self, or_dash};

const SHOWN_CHARACTERS: usize = 100;

#[derive(Debug, Args)]
pub struct Search {
    pub stream: String,
    /// Whose rows: one for each scope column that has no default
    #[arg(long, value_name = "COLUMN=VALUE", value_parser = assignment, num_args = 1..)]
    scope: Vec<(String, String)>,
    /// Words, and phrases in double quotes; all must occur
    #[arg(long, value_name = "QUERY", allow_hyphen_values = true)]
    text: Option<String>,
    /// Numbers with commas between them, in brackets or not
    #[arg(long, value_name = "NUMBERS", allow_hyphen_values = true)]
    vector: Option<String>,
    /// The embedding space of the vector, which must be the stream's
    #[arg(long, requires = "vector")]
    space: Option<String>,
    /// Only rows with this value; repeat a column to allow several
    #[arg(long, value_name = "COLUMN=VALUE", value_parser = assignment)]
    filter: Vec<(String, String)>,
    /// Get the row with this key, a JSON object as a hit has it
    #[arg(long, value_name = "JSON", value_parser = object, conflicts_with_all = ["text", "vector", "cursor"])]
    key: Vec<Object>,
    /// Continue a listing
    #[arg(long, conflicts_with_all = ["text", "vector"])]
    cursor: Option<String>,
    /// Hits for each arm, or rows for a page, up to 200 [default: 50]
    #[arg(long)]
    limit: Option<usize>,
    /// Read at this pin
    #[arg(long, value_name = "WATERMARK")]
    at: Option<Seq>,
    /// First wait until this watermark is served
    #[arg(long, value_name = "WATERMARK")]
    at_least: Option<Seq>,
    /// How long to wait for --at-least
    #[arg(long, default_value = "30s", value_parser = crate::arguments::duration)]
    timeout: Duration,
    /// Print one JSON object
    #[arg(long)]
    json: bool,
}

fn assignment(text: &str) -> Result<(String, String), &'static str> {
    text.split_once('=')
        .map(|(name, value)| (name.to_owned(), value.to_owned()))
        .ok_or("write it as COLUMN=VALUE")
}

fn object(text: &str) -> Result<Object, &'static str> {
    serde_json::from_str(text).map_err(|_| r#"write it like {"id": 7}"#)
}

fn numbers(text: &str) -> Result<Vec<f32>> {
    let numbers = text.trim().trim_start_matches('[').trim_end_matches(']').split(',');
    (numbers.map(|number| number.trim().parse()).collect::<Result<_, _>>())
        .map_err(|_| Error::refused("--vector is not a list of numbers", "write it like [0.1,-0.2,0.3]"))
}

impl Search {
    fn request(&self) -> Result<Request> {
        let (mut scope, mut filters) = (Object::new(), Object::new());
        for (name, value) in &self.scope {
            if scope.insert(name.clone(), value.as_str().into()).is_some() {
                return Err(Error::refused(format!("--scope gives {name:?} twice"), "give it once"));
            }
        }
        for (name, _) in &self.filter {
            let values = self.filter.iter().filter(|(other, _)| other == name);
            filters.insert(name.clone(), values.map(|(_, value)| value.as_str()).collect());
        }
        Ok(Request {
            scope,
            filters,
            text: self.text.clone(),
            vector: self.vector.as_deref().map(numbers).transpose()?,
            space: self.space.clone(),
            keys: Some(self.key.clone()).filter(|keys| !keys.is_empty()),
            cursor: self.cursor.clone(),
            limit: self.limit,
            at: self.at,
            at_least: self.at_least,
            wait_ms: Some(self.timeout.as_millis() as u64),
        })
    }
}

pub async fn run(context: &Context, arguments: &Search) -> Result<()> {
    let request = arguments.request()?;
    let operation = match &request {
        Request { keys: Some(_), .. } => Operation::Get,
        Request { text: None, vector: None, .. } => Operation::List,
        _ => Operation::Search,
    };
    let answer = Searcher::new(&context.config)?.answer(&arguments.stream, operation, &request).await?;
    if arguments.json {
        output::json(&answer);
    } else {
        let spec = context.config.streams.iter().find(|spec| spec.name == arguments.stream);
        show(&answer, spec.and_then(|spec| spec.search.as_ref()).map_or(&[], |search| &search.text));
    }
    Ok(())
}

fn show(answer: &Answer, text_columns: &[String]) {
    // As JSON, which keeps a row's control characters from steering the terminal.
    let row = |hit: &Hit| {
        let values: Json = match text_columns {
            [] => hit.row.values().cloned().collect(),
            names => names.iter().filter_map(|name| hit.row.get(name).cloned()).collect(),
        };
        [
            or_dash(hit.score.map(|score| format!("{score:.4}"))),
            hit.seq.to_string(),
            hit.key.values().cloned().collect::<Json>().to_string(),
            values.to_string().chars().take(SHOWN_CHARACTERS).collect(),
        ]
    };
    output::table(["SCORE", "SEQ", "KEY", "ROW"], answer.hits.iter().map(row));
    let standing = if answer.pinned { "pinned at" } else { "complete through" };
    output::line(format_args!("{} hits, {standing} watermark {}", answer.hits.len(), answer.watermark));
    if !answer.whole {
        output::line("! the copy has a hole or a parked row, which `tidemark status` shows");
    }
    for (reason, count) in &answer.dropped {
        output::line(format_args!("withheld {count} as {}", reason.name()));
    }
    for degradation in &answer.degraded {
        output::line(format_args!("! no {}: {}", degradation.missing, degradation.reason));
    }
    if let Some(cursor) = &answer.cursor {
        output::line(format_args!("there is more: --cursor {cursor}"));
    }
}
