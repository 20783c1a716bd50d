//! The manual's table of where ClickHouse's SQL differs, as rules for writing a query.

use std::cell::RefCell;
use std::collections::BTreeSet;

use super::columns::Column;

const PAGE: &str = include_str!("../../../../docs/queries.md");

#[derive(Debug)]
pub struct Rule {
    types: &'static str,
    /// "equality", "order", "constant" and "subquery" are about an operand. Any other is SQL about the column `c`.
    operations: Vec<&'static str>,
    /// `None` if there is no way to write it.
    instead: Option<&'static str>,
}

pub fn rules() -> Vec<Rule> {
    let section =
        PAGE.split("\n## ").find(|section| section.starts_with("Where ClickHouse's SQL differs")).unwrap();
    let rule = |line: &'static str| {
        let [_, types, operations, _, instead, _] = line.split('|').map(str::trim).collect::<Vec<_>>()[..]
        else {
            panic!("{line}")
        };
        let operations = operations.split("; ").map(|operation| operation.trim_matches('`')).collect();
        Rule { types, operations, instead: instead.strip_prefix('`').and_then(|code| code.split('`').next()) }
    };
    section.lines().filter(|line| line.starts_with('|')).skip(2).map(rule).collect()
}

/// Writes the parts of one query.
pub struct Dialect<'a> {
    /// PostgreSQL has none.
    pub rules: &'a [Rule],
    pub ignored: Option<usize>,
    pub used: RefCell<BTreeSet<usize>>,
}

impl<'a> Dialect<'a> {
    pub fn new(rules: &'a [Rule], ignored: Option<usize>) -> Self {
        Self { rules, ignored, used: RefCell::default() }
    }

    pub fn is_clickhouse(&self) -> bool {
        !self.rules.is_empty()
    }

    pub fn rule(&self, column: &Column, operation: &str) -> Option<usize> {
        let applies = |rule: &Rule| {
            rule.operations.contains(&operation)
                && rule.types.split("; ").any(|name| name == "any" || column.names.contains(&name))
        };
        (0..self.rules.len()).find(|place| Some(*place) != self.ignored && applies(&self.rules[*place]))
    }

    /// `None` if the manual says that it cannot be written.
    pub fn write(&self, column: &Column, operation: &str, value: &str) -> Option<String> {
        let rule = self.rule(column, operation);
        self.used.borrow_mut().extend(rule);
        // To show what a rule is for, no other may stand in the way.
        let form = match rule.filter(|place| self.ignored.is_none() || self.rules[*place].instead.is_some()) {
            Some(place) => self.rules[place].instead?,
            None if matches!(operation, "equality" | "order" | "constant" | "subquery") => "c",
            None => operation,
        };
        let words = form.split_inclusive(|c: char| !c.is_alphanumeric());
        let filled =
            |word: &str| match word.strip_prefix('c').filter(|rest| !rest.starts_with(char::is_alphanumeric))
            {
                Some(rest) => format!("{value}{rest}"),
                None => word.to_owned(),
            };
        Some(words.map(filled).collect())
    }
}
