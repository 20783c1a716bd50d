//! Text that reads the same on a terminal and in a pipe. Only a terminal gets bold type and spinners.

use std::fmt::Display;
use std::io::{IsTerminal, Write, stdout};
use std::time::Duration;

use indicatif::{HumanCount, ProgressBar, ProgressFinish, ProgressStyle};

/// A reader that has left is no reason to skip the cleaning up, so a failed write is ignored.
pub fn line(text: impl Display) {
    _ = writeln!(stdout(), "{text}");
}

pub fn heading(text: impl Display) {
    if stdout().is_terminal() && std::env::var_os("NO_COLOR").is_none() {
        line(format_args!("\n\x1b[1m{text}\x1b[0m"));
    } else {
        line(format_args!("\n{text}"));
    }
}

pub fn indented(text: impl Display) {
    for part in text.to_string().lines() {
        line(format_args!("   {part}"));
    }
}

pub fn count(count: u64) -> String {
    HumanCount(count).to_string()
}

pub fn rate(rows: u64, took: Duration) -> u64 {
    (rows as f64 / took.as_secs_f64()) as u64
}

/// Aligns the first column to the left and the others to the right.
pub fn table<Row: AsRef<[String]>>(header: &[&str], rows: impl IntoIterator<Item = Row>) {
    let header = header.iter().map(|name| name.to_string()).collect();
    let rows: Vec<Vec<_>> =
        [header].into_iter().chain(rows.into_iter().map(|row| row.as_ref().to_vec())).collect();
    let width = |column: usize| rows.iter().map(|row| row[column].chars().count()).max().unwrap_or(0);
    for row in &rows {
        let cells = row.iter().enumerate().map(|(column, cell)| match column {
            0 => format!("{cell:<0$}", width(column)),
            _ => format!("  {cell:>0$}", width(column)),
        });
        indented(cells.collect::<String>());
    }
}

/// Shows `what` until it is dropped.
pub fn spinner(what: impl Into<String>) -> ProgressBar {
    let style =
        ProgressStyle::with_template("   {spinner} {msg} ({elapsed})").expect("the template is valid");
    let spinner = ProgressBar::new_spinner().with_style(style).with_message(what.into());
    spinner.enable_steady_tick(Duration::from_millis(120));
    spinner.with_finish(ProgressFinish::AndClear)
}

pub async fn during<T>(what: impl Into<String>, work: impl Future<Output = T>) -> T {
    let _spinner = spinner(what);
    work.await
}
