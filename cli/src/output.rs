//! Results go to standard output. Logs, progress and errors go to standard error.

use std::borrow::Cow;
use std::fmt::Display;
use std::io::{IsTerminal, Write};
use std::sync::OnceLock;

use serde::Serialize;
use tidemark_connect::Error;
use tracing_subscriber::EnvFilter;

use crate::arguments::LogFormat;
use crate::progress;

/// The exit code for an answer of "no", such as differences found. Errors exit with 2.
pub const NO: u8 = 1;

static FORMAT: OnceLock<LogFormat> = OnceLock::new();

/// Names and keys are users' text, and must not steer a terminal. The escapes are JSON's, so that stays valid.
pub fn printable(text: &str) -> Cow<'_, str> {
    let steers = |c: char| {
        (c.is_control() && !matches!(c, '\n' | '\t'))
            || matches!(c, '\u{202a}'..='\u{202e}' | '\u{2066}'..='\u{2069}')
    };
    if !text.contains(steers) {
        return text.into();
    }
    let mut escaped = String::with_capacity(text.len());
    for c in text.chars() {
        if steers(c) { escaped += &format!("\\u{:04x}", c as u32) } else { escaped.push(c) }
    }
    escaped.into()
}

/// Writes a log line without tearing a progress bar.
struct AboveBars;

impl Write for AboveBars {
    fn write(&mut self, line: &[u8]) -> std::io::Result<usize> {
        // A closed standard error is no reason to stop a stage.
        _ = progress::BARS
            .suspend(|| std::io::stderr().write_all(printable(&String::from_utf8_lossy(line)).as_bytes()));
        Ok(line.len())
    }

    fn flush(&mut self) -> std::io::Result<()> {
        Ok(())
    }
}

pub fn start_logging(format: Option<LogFormat>, is_service: bool) {
    let is_terminal = std::io::stderr().is_terminal();
    let format = format.unwrap_or(if is_service && !is_terminal { LogFormat::Json } else { LogFormat::Text });
    // The libraries are silenced for good: at their finer levels they log queries, values and URLs.
    let level = std::env::var("TIDEMARK_LOG")
        .ok()
        .and_then(|level| level.parse().ok())
        .unwrap_or(tracing::Level::INFO);
    let logs = tracing_subscriber::fmt()
        .with_env_filter(EnvFilter::new(format!("tidemark={level}")))
        .with_writer(|| AboveBars)
        .with_ansi(false)
        .with_target(false);
    match FORMAT.get_or_init(|| format) {
        LogFormat::Json => logs.json().flatten_event(true).init(),
        LogFormat::Text if is_service => logs.init(),
        LogFormat::Text => logs.without_time().init(),
    }
}

/// A reader that has gone, such as `head`, is not an error.
pub fn line(text: impl Display) {
    _ = progress::BARS.suspend(|| writeln!(std::io::stdout(), "{}", printable(&text.to_string())));
}

/// SQL that is to be run, so it keeps every character unless it goes to a terminal.
pub fn script(text: impl Display) {
    if std::io::stdout().is_terminal() { line(text) } else { _ = writeln!(std::io::stdout(), "{text}") }
}

pub fn json(value: &impl Serialize) {
    line(format!("{:#}", serde_json::json!(value)));
}

pub fn note(text: impl Display) {
    _ = writeln!(AboveBars, "{text}");
}

pub fn error(error: &Error) {
    if FORMAT.get() == Some(&LogFormat::Json) {
        tracing::error!("{error}");
        return;
    }
    note(format_args!("error: {}\n  hint: {}", error.problem.cause, error.problem.mend));
    if let Some(cleanup) = &error.cleanup {
        note(format_args!("  cleaning up also failed: {cleanup}"));
    }
}

/// Prints rows under a header, in aligned columns.
pub fn table<const N: usize>(header: [&str; N], rows: impl IntoIterator<Item = [String; N]>) {
    aligned(header, rows).into_iter().for_each(line);
}

pub fn aligned<const N: usize>(
    header: [&str; N],
    rows: impl IntoIterator<Item = [String; N]>,
) -> Vec<String> {
    let rows: Vec<[String; N]> = std::iter::once(header.map(str::to_owned)).chain(rows).collect();
    let widths: [usize; N] = std::array::from_fn(|column| {
        rows.iter().map(|row| row[column].chars().count()).max().unwrap_or(0).min(60)
    });
    let align = |row: &[String; N]| {
        let cells: Vec<String> = row
            .iter()
            .zip(widths)
            .map(|(cell, width)| format!("{:width$}", cell.replace(['\n', '\t'], " ")))
            .collect();
        cells.join("  ").trim_end().to_owned()
    };
    rows.iter().map(align).collect()
}

pub fn counted(count: u64, noun: &str) -> String {
    format!("{count} {noun}{}", if count == 1 { "" } else { "s" })
}

/// A dash for what is not known.
pub fn or_dash(value: Option<impl Display>) -> String {
    value.map_or_else(|| "-".to_owned(), |value| value.to_string())
}
