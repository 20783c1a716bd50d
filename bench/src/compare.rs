//! Compares every value of every row, as the two servers print them. It trusts nothing of the product's.

use std::collections::HashMap;
use std::pin::pin;

use anyhow::{Result, ensure};
use futures_util::TryStreamExt;

use crate::pipeline::Pipeline;

const SLICE_ROWS: usize = 250_000;

#[derive(Debug, Default)]
pub struct Comparison {
    pub source_rows: u64,
    pub copy_rows: u64,
    /// Rows that one side has and the other lacks. A row with a wrong value counts on both sides.
    pub unmatched: u64,
    example: Option<String>,
}

impl Comparison {
    /// `position` is an integer column without NULLs, by which the table is cut into slices.
    pub async fn of(pipeline: &Pipeline, table: &str, position: &str) -> Result<Self> {
        let (names, expressions) = columns(pipeline, table).await?;
        let highest = format!("SELECT coalesce(max({position}), 0)::bigint FROM {table}");
        let highest: i64 = pipeline.postgres.query_one(&highest, &[]).await?.get(0);
        let mut comparison = Self::default();
        for slice in slices(position, highest) {
            let source = format!("SELECT {expressions} FROM {table} WHERE {slice}");
            let copy = format!("SELECT {names} FROM {}.{table} WHERE {slice} FORMAT TSV", pipeline.name);
            let (source, copy) = tokio::try_join!(copy_out(pipeline, &source), pipeline.clickhouse(&copy))?;
            comparison.add(&source, &copy);
        }
        Ok(comparison)
    }

    fn add(&mut self, source: &str, copy: &str) {
        let mut balance = HashMap::<&str, i64>::new();
        for (text, rows, sign) in [(source, &mut self.source_rows, 1), (copy, &mut self.copy_rows, -1)] {
            for row in text.lines() {
                *balance.entry(row).or_default() += sign;
                *rows += 1;
            }
        }
        for (row, surplus) in balance.into_iter().filter(|(_, surplus)| *surplus != 0) {
            self.unmatched += surplus.unsigned_abs();
            let side = if surplus > 0 { "PostgreSQL" } else { "ClickHouse" };
            self.example.get_or_insert_with(|| format!("only {side} has {row:?}"));
        }
    }

    pub fn require_equal(&self, table: &str) -> Result<()> {
        ensure!(self.source_rows > 0, "{table} is empty, so there was nothing to compare");
        ensure!(
            self.unmatched == 0,
            "the copy of {table} is NOT EQUAL: {} rows have no match; {}",
            self.unmatched,
            self.example.as_deref().unwrap_or_default()
        );
        Ok(())
    }
}

/// The outer slices are open, so that they hold whatever the copy has beyond PostgreSQL's range.
fn slices(position: &str, highest: i64) -> Vec<String> {
    let cuts: Vec<i64> = (0..=highest).step_by(SLICE_ROWS).collect();
    let inner = cuts.windows(2).map(|cut| format!("{position} > {} AND {position} <= {}", cut[0], cut[1]));
    inner.chain([format!("{position} <= 0"), format!("{position} > {}", cuts.last().unwrap_or(&0))]).collect()
}

/// All of a table's columns: their names, and what makes PostgreSQL print them as ClickHouse does.
async fn columns(pipeline: &Pipeline, table: &str) -> Result<(String, String)> {
    let sql = "SELECT string_agg(quote_ident(attname), ', ' ORDER BY attnum),
                      string_agg(format(CASE atttypid
                          WHEN 'timestamptz'::regtype THEN $$to_char(%I AT TIME ZONE 'UTC', 'YYYY-MM-DD HH24:MI:SS.US')$$
                          WHEN 'timestamp'::regtype THEN $$to_char(%I, 'YYYY-MM-DD HH24:MI:SS.US')$$
                    WHEN 'bpchar'::regtype THEN '%I::text'
                          ELSE '%I' END, attname), ', ' ORDER BY attnum)
                 FROM pg_attribute WHERE attrelid = $1::text::regclass AND attnum > 0 AND NOT attisdropped";
    let row = pipeline.postgres.query_one(sql, &[&table]).await?;
    Ok((row.get(0), row.get(1)))
}

async fn copy_out(pipeline: &Pipeline, query: &str) -> Result<String> {
    let mut rows = pin!(pipeline.postgres.copy_out(&format!("COPY ({query}) TO STDOUT")).await?);
    let mut text = Vec::new();
    while let Some(row) = rows.try_next().await? {
        text.extend_from_slice(&row);
    }
    Ok(String::from_utf8(text)?)
}

#[cfg(test)]
mod tests {
    use super::*;

    fn unmatched(source: &str, copy: &str) -> u64 {
        let mut comparison = Comparison::default();
        comparison.add(source, copy);
        comparison.unmatched
    }

    #[test]
    fn only_the_order_of_rows_may_differ() {
        assert_eq!(unmatched("1\ta\n2\tb\n", "2\tb\n1\ta\n"), 0);
        assert_eq!(unmatched("1\ta\n2\tb\n", "1\ta\n"), 1);
        assert_eq!(unmatched("1\ta\n", "1\ta\n1\ta\n"), 1);
        assert_eq!(unmatched("1\t\\N\n", "1\t\n"), 2);
    }

    #[test]
    fn slices_leave_no_position_out() {
        assert_eq!(slices("n", 9), ["n <= 0", "n > 0"]);
        assert_eq!(slices("n", 250_001), ["n > 0 AND n <= 250000", "n <= 0", "n > 250000"]);
    }
}
