//! A filter's bounds on a number or a time.

use serde_json::Value as Json;
use tidemark_schemas::casts::Cast;
use tidemark_schemas::clickhouse::casts::{any, compare_numbers};
use tidemark_schemas::clickhouse::ident;
use tidemark_schemas::stream::Column;
use tidemark_schemas::types::Kind;
use tidemark_schemas::value::{Value, value_of};

use crate::parameters::Parameters;
use crate::{Failure, Object, Result};

const OPERATORS: [(&str, &str); 4] = [("gt", ">"), ("gte", ">="), ("lt", "<"), ("lte", "<=")];
const MAX_NUMBER_BYTES: usize = 200;

#[derive(Clone, Debug)]
enum Bound {
    OfItsType(Value<'static>),
    /// One that the column's type cannot hold, such as 1.5 for an integer, or any for a number that is stored as text.
    Number(String),
}

/// Each bound with its operator.
#[derive(Clone, Debug)]
pub struct Range(Vec<(&'static str, Bound)>);

impl Range {
    pub fn parse(column: &Column, cast: Option<&Cast>, bounds: &Object) -> Result<Self> {
        let refusal =
            |flaw: &str, mend: &str| Failure::invalid(format!("the range on {:?} {flaw}", column.name), mend);
        let misshapen = || {
            refusal(
                "is not understood",
                r#"give one or more of gt, gte, lt and lte, as in {"gte": 1, "lt": 5}"#,
            )
        };
        let (is_number, wanted) = match (column.kind(), cast) {
            (Kind::Date, _) => (false, "write a date as 2026-03-01"),
            (Kind::Time, _) => (false, "write a time as 12:00:00"),
            (Kind::Timestamp | Kind::TimestampTz, _) => (false, "write a time as 2026-03-01T12:00:00+01:00"),
            (_, Some(Cast::Interval)) => (true, "give a number of seconds"),
            (Kind::Bool | Kind::Text | Kind::Bytes | Kind::Uuid, _)
                if !cast.is_some_and(Cast::is_numeric) =>
            {
                return Err(refusal("needs a column of numbers or times", "give a value, or a list of them"));
            }
            _ => (true, "give a number"),
        };
        let bound = |(name, json): (&String, &Json)| {
            let (_, operator) = OPERATORS.iter().find(|(known, _)| known == name).ok_or_else(misshapen)?;
            if json.is_null() {
                return Err(refusal("has a bound that is null", "leave that bound out"));
            }
            let text = json.as_str().map_or_else(|| json.to_string(), str::to_owned);
            let number = Some(text)
                .filter(|text| is_number && text.len() <= MAX_NUMBER_BYTES && text.parse::<f64>().is_ok());
            let typed =
                value_of(json, column.kind()).filter(|_| cast.is_none() && is_number == number.is_some());
            let bound = typed.map(Bound::OfItsType).or(number.map(Bound::Number));
            Ok((*operator, bound.ok_or_else(|| refusal("has a bound that cannot be read", wanted))?))
        };
        if bounds.is_empty() {
            Err(misshapen())
        } else {
            bounds.iter().map(bound).collect::<Result<_>>().map(Self)
        }
    }

    pub fn predicate(&self, column: &Column, cast: Option<&Cast>, parameters: &mut Parameters) -> String {
        let mut bind = |bound: &Bound| match bound {
            Bound::OfItsType(value) => parameters.value(value, column.kind()),
            Bound::Number(text) => parameters.bind("String", text.clone()),
        };
        let given: Vec<_> = self.0.iter().map(|(_, bound)| bind(bound)).collect();
        any(column.column_type, &ident(&column.field), |stored| {
            let number = cast.map_or_else(|| format!("toString({stored})"), |cast| cast.number(stored));
            let meets = |((operator, bound), given): (&(&str, Bound), &String)| match bound {
                Bound::OfItsType(_) => format!("{stored} {operator} {given}"),
                Bound::Number(_) => compare_numbers(&number, operator, given),
            };
            self.0.iter().zip(&given).map(meets).collect::<Vec<_>>().join(" AND ")
        })
    }
}
