//! Gathers each round's figures, holds their medians against the targets, and prints them.

use std::fmt;

use super::meter::Measurement;
use crate::output::{count, heading, indented, table};

#[derive(Clone, Copy, PartialEq)]
pub struct Table {
    pub title: &'static str,
    pub shows_spread: bool,
}

pub const THROUGHPUT: Table = Table { title: "Throughput", shows_spread: true };
pub const CPU: Table = Table { title: "CPU microseconds for each row", shows_spread: false };
pub const MEMORY: Table = Table { title: "Peak resident memory in MB", shows_spread: false };
pub const RATE: &str = "Rows/s";

/// Columns that go last, in this order, whichever row had them first.
const TRAILING: [&str; 5] = ["PostgreSQL", "Kafka", "ClickHouse", "Other", "All"];

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Spread {
    pub low: f64,
    pub median: f64,
    pub high: f64,
}

impl Spread {
    fn of(samples: &[f64]) -> Self {
        let mut sorted = samples.to_vec();
        sorted.sort_by(f64::total_cmp);
        let last = sorted.len() - 1;
        Self {
            low: sorted[0],
            median: sorted[last / 2].midpoint(sorted[last.div_ceil(2)]),
            high: sorted[last],
        }
    }
}

/// To three significant digits, or to the unit.
pub fn number(value: f64) -> String {
    match value {
        10_000.0.. => count((value / 100.0).round() as u64 * 100),
        100.0.. => count(value.round() as u64),
        10.0.. => format!("{value:.1}"),
        _ if value.fract() == 0.0 => format!("{value:.0}"),
        _ => format!("{value:.2}"),
    }
}

#[derive(Clone, Copy)]
pub enum Bound {
    AtLeast(f64),
    AtMost(f64),
}

impl Bound {
    fn holds(self, value: f64) -> bool {
        match self {
            Self::AtLeast(least) => value >= least,
            Self::AtMost(most) => value <= most,
        }
    }
}

impl fmt::Display for Bound {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::AtLeast(least) => write!(f, "at least {}", number(*least)),
            Self::AtMost(most) => write!(f, "at most {}", number(*most)),
        }
    }
}

struct Cell {
    table: Table,
    row: String,
    column: &'static str,
    samples: Vec<f64>,
}

#[derive(Default)]
pub struct Figures {
    cells: Vec<Cell>,
    targets: Vec<String>,
}

fn distinct<T: PartialEq>(items: impl Iterator<Item = T>) -> Vec<T> {
    items.fold(Vec::new(), |mut seen, item| {
        if !seen.contains(&item) {
            seen.push(item);
        }
        seen
    })
}

impl Figures {
    fn place(&self, table: Table, row: &str, column: &str) -> Option<usize> {
        self.cells.iter().position(|cell| cell.table == table && cell.row == row && cell.column == column)
    }

    pub fn record(&mut self, table: Table, row: &str, column: &'static str, value: f64) {
        match self.place(table, row, column) {
            Some(place) => self.cells[place].samples.push(value),
            None => self.cells.push(Cell { table, row: row.to_owned(), column, samples: vec![value] }),
        }
    }

    /// Call it only once the copy has been seen to be equal.
    pub fn record_work(&mut self, row: &str, rows: u64, measured: &Measurement) {
        let rate = rows as f64 / measured.took.as_secs_f64();
        let cpu: Vec<_> =
            measured.cpu_seconds.iter().map(|(name, seconds)| format!("{name} {seconds:.1}")).collect();
        indented(format_args!("{row}: {} rows/s; CPU seconds: {}", number(rate), cpu.join(", ")));
        self.record(THROUGHPUT, row, RATE, rate);
        let all = measured.cpu_seconds.iter().map(|(_, seconds)| seconds).sum();
        for (process, seconds) in measured.cpu_seconds.iter().chain(&[("All", all)]) {
            self.record(CPU, row, process, seconds * 1e6 / rows as f64);
        }
        for (process, bytes) in &measured.peak_bytes {
            self.record(MEMORY, row, process, *bytes as f64 / 1e6);
        }
    }

    pub fn spread(&self, table: Table, row: &str, column: &str) -> Option<Spread> {
        self.place(table, row, column).map(|place| Spread::of(&self.cells[place].samples))
    }

    /// Not a number if it was never recorded, which meets no target.
    pub fn median(&self, table: Table, row: &str, column: &str) -> f64 {
        self.spread(table, row, column).map_or(f64::NAN, |spread| spread.median)
    }

    pub fn rate(&self, row: &str) -> f64 {
        self.median(THROUGHPUT, row, RATE)
    }

    /// The most that the producer or the sink held in any round of these rows.
    pub fn largest_stage<S: AsRef<str>>(&self, rows: &[S]) -> f64 {
        let cells = rows.iter().flat_map(|row| ["Producer", "Sink"].map(|stage| (row.as_ref(), stage)));
        let peaks = cells.filter_map(|(row, stage)| self.spread(MEMORY, row, stage));
        peaks.map(|peak| peak.high).fold(f64::NAN, f64::max)
    }

    pub fn target(&mut self, what: impl fmt::Display, value: f64, bound: Bound) {
        let verdict = if bound.holds(value) { "met" } else { "MISSED" };
        self.targets.push(format!("{verdict:<6}  {what}: {} ({bound})", number(value)));
    }

    fn text(&self, table: Table, row: &str, column: &str) -> String {
        match self.spread(table, row, column) {
            Some(Spread { low, median, high }) if table.shows_spread && number(low) != number(high) => {
                format!("{} ({}–{})", number(median), number(low), number(high))
            }
            Some(spread) => number(spread.median),
            None => String::new(),
        }
    }

    fn print(&self, shown: Table) {
        let cells = || self.cells.iter().filter(|cell| cell.table == shown);
        let mut columns = distinct(cells().map(|cell| cell.column));
        columns.sort_by_key(|column| TRAILING.iter().position(|trailing| trailing == column));
        let line = |row: &String| -> Vec<_> {
            [row.clone()]
                .into_iter()
                .chain(columns.iter().map(|column| self.text(shown, row, column)))
                .collect()
        };
        heading(format_args!("{}: median{}", shown.title, if shown.shows_spread { " (range)" } else { "" }));
        table(&[&[""], &columns[..]].concat(), distinct(cells().map(|cell| &cell.row)).into_iter().map(line));
    }
}

/// A run that fails or is interrupted still shows the figures that it had checked.
impl Drop for Figures {
    fn drop(&mut self) {
        distinct(self.cells.iter().map(|cell| cell.table)).into_iter().for_each(|shown| self.print(shown));
        if !self.targets.is_empty() {
            heading("Targets");
            indented(self.targets.join("\n"));
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_median_of_an_even_count_lies_between_the_middle_two() {
        assert_eq!(Spread::of(&[9.0, 1.0, 2.0]), Spread { low: 1.0, median: 2.0, high: 9.0 });
        assert_eq!(Spread::of(&[9.0, 1.0, 2.0, 4.0]).median, 3.0);
    }

    #[test]
    fn a_figure_that_was_not_measured_meets_no_target() {
        let figures = Figures::default();
        for value in [figures.rate("absent"), figures.largest_stage(&["absent"])] {
            assert!(!Bound::AtLeast(0.0).holds(value) && !Bound::AtMost(f64::MAX).holds(value));
        }
    }
}
