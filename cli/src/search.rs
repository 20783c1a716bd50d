//! `search`: one request, without a server.

use serde_json::Value as Json;
use tidemark_connect::{Error, Result};
use tidemark_control::Context;
use tidemark_search::{Answer, Highlight, Hit, NewestFirst, Object, Operation, Request, Searcher};

use crate::arguments::Search;
use crate::output::{self, or_dash};

const SHOWN_CHARACTERS: usize = 100;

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
        for (name, bound, value) in &self.range {
            let range = filters.entry(name).or_insert_with(|| Object::new().into()).as_object_mut();
            if range.is_none_or(|range| range.insert((*bound).to_owned(), value.as_str().into()).is_some()) {
                let cause = format!("column {name:?} has a bound twice, or both --filter and --range");
                return Err(Error::refused(cause, "give one of them"));
            }
        }
        Ok(Request {
            any: self.any,
            exact: self.exact,
            newest_first: self
                .newest_first
                .clone()
                .map(|by| by.map_or(NewestFirst::Changed(true), NewestFirst::By)),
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

/// A snippet is longer than a line, and may have its match at the end.
fn from_before_its_match(Highlight { text, matches, .. }: &Highlight) -> String {
    text.chars()
        .skip(matches.first().map_or(0, |[start, _]| start.saturating_sub(SHOWN_CHARACTERS / 2)))
        .collect()
}

fn show(answer: &Answer, text_columns: &[String]) {
    // As JSON, which keeps a row's control characters from steering the terminal.
    let row = |hit: &Hit| {
        let values: Json = match (&hit.highlight, text_columns) {
            (Some(highlight), _) => from_before_its_match(highlight).into(),
            (None, []) => hit.row.values().cloned().collect(),
            (None, names) => names.iter().filter_map(|name| hit.row.get(name).cloned()).collect(),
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
    if answer.approximate {
        output::line("approximate: a nearer row may be missing; --exact compares every vector");
    }
    if !answer.whole {
        output::line("! the copy is behind or not whole; `tidemark status` says why");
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
