//! Conditions on further columns. They are joined to the scope with AND, so they can only narrow it.

use serde_json::Value as Json;
use tidemark_schemas::casts::Cast;
use tidemark_schemas::clickhouse::casts::any;
use tidemark_schemas::clickhouse::dialect::Dialect;
use tidemark_schemas::clickhouse::ident;
use tidemark_schemas::stream::Column;
use tidemark_schemas::types::Kind;
use tidemark_schemas::value::{Value, value_of};

use crate::error::quoted;
use crate::parameters::Parameters;
use crate::{Code, Failure, Object, Result, Stream};

const MAX_VALUES: usize = 200;
const MAX_VALUE_BYTES: usize = 8 << 10;

const BOUNDS: [(&str, &str); 4] = [("gt", ">"), ("gte", ">="), ("lt", "<"), ("lte", "<=")];

/// The column has one of the values or lies within the bounds. Of an array, one element does.
#[derive(Clone, Debug)]
pub struct Filter {
    pub column: Column,
    /// `None` is NULL.
    values: Vec<Option<Value<'static>>>,
    /// Each with its operator. A filter has these or values.
    bounds: Vec<(&'static str, Value<'static>)>,
    /// The field that is NULL when the column is. For an array, that is its shape.
    nullable: String,
    cast: Option<Cast>,
}

impl Filter {
    pub fn parse_all(stream: &Stream, given: &Object) -> Result<Vec<Self>> {
        let filters: Vec<_> =
            given.iter().map(|(name, json)| Self::parse(stream, name, json)).collect::<Result<_>>()?;
        if filters.iter().map(|filter| filter.values.len() + filter.bounds.len()).sum::<usize>() > MAX_VALUES
        {
            let mend = format!("give at most {MAX_VALUES}");
            return Err(Failure::new(Code::TooLarge, "the filters have too many values", mend));
        }
        Ok(filters)
    }

    fn parse(stream: &Stream, name: &str, json: &Json) -> Result<Self> {
        let is_offered =
            |column: &&Column| !column.is_shape && stream.search.vector.as_ref() != Some(&column.field);
        let offered = || stream.schema().columns().filter(is_offered);
        let column = offered().find(|column| column.name == name).ok_or_else(|| {
            let names: Vec<_> = offered().map(|column| column.name.as_str()).collect();
            let cause = format!("there is no column {} to filter on", quoted(name));
            Failure::invalid(cause, format!("choose among: {}", names.join(", ")))
        })?;
        let shape =
            stream.schema().columns().find(|other| other.is_shape && other.attribute == column.attribute);
        let labels = stream.search.labels.get(&column.field);
        let value = |json: &Json| match (json.as_str(), labels) {
            _ if json.is_null() && (column.is_scalar() || shape.is_some()) => Ok(None),
            (Some(text), _) if text.len() > MAX_VALUE_BYTES => {
                let mend = format!("keep it within {MAX_VALUE_BYTES} bytes");
                Err(Failure::new(
                    Code::TooLarge,
                    format!("a value of the filter on {name:?} is too long"),
                    mend,
                ))
            }
            (text, Some(labels)) if !labels.iter().any(|label| Some(label.as_str()) == text) => {
                Err(Failure::invalid(
                    format!("the filter on {name:?} has a value that its enum does not"),
                    format!("choose among: {}", labels.join(", ")),
                ))
            }
            _ => value_of(json, column.kind()).map(Some).ok_or_else(|| {
                let mend = format!("give a {}, or a list of them", Dialect::NEWEST.name_of(column.kind()));
                Failure::invalid(format!("the filter on {name:?} has a value that is not of its type"), mend)
            }),
        };
        let cast = stream.schema().serving.casts.get(&column.field).cloned();
        let (values, bounds) = match json {
            Json::Object(range) => (Vec::new(), parse_range(column, cast.as_ref(), range, value)?),
            Json::Array(values) => (values.iter().map(value).collect::<Result<_>>()?, Vec::new()),
            one => (vec![value(one)?], Vec::new()),
        };
        Ok(Self {
            column: column.clone(),
            values,
            bounds,
            cast,
            nullable: shape.unwrap_or(column).field.clone(),
        })
    }

    /// An empty list of values matches nothing.
    pub fn predicate(&self, parameters: &mut Parameters) -> String {
        let (field, kind) = (ident(&self.column.field), self.column.kind());
        if !self.bounds.is_empty() {
            let bounds: Vec<_> = self
                .bounds
                .iter()
                .map(|(operator, bound)| (operator, parameters.value(bound, kind)))
                .collect();
            return any(self.column.column_type, &field, |stored| {
                let meets = |(operator, bound): &(&&str, String)| match &self.cast {
                    Some(cast) => cast.compares(stored, operator, bound),
                    None => format!("{stored} {operator} {bound}"),
                };
                bounds.iter().map(meets).collect::<Vec<_>>().join(" AND ")
            });
        }
        let matches = |value: &Option<Value<'_>>| {
            let Some(value) = value else { return format!(" OR isNull({})", ident(&self.nullable)) };
            let given = parameters.value(value, kind);
            match &self.cast {
                Some(cast) => {
                    format!(" OR {}", any(self.column.column_type, &field, |text| cast.equals(text, &given)))
                }
                None if self.column.is_scalar() => format!(" OR {field} = {given}"),
                None => format!(" OR has({field}, {given})"),
            }
        };
        format!("(0{})", self.values.iter().map(matches).collect::<String>())
    }
}

fn parse_range(
    column: &Column,
    cast: Option<&Cast>,
    range: &Object,
    value: impl Fn(&Json) -> Result<Option<Value<'static>>>,
) -> Result<Vec<(&'static str, Value<'static>)>> {
    let refusal =
        |flaw: &str, mend: &str| Failure::invalid(format!("the range on {:?} {flaw}", column.name), mend);
    let misshapen = || {
        refusal("is not understood", r#"give one or more of gt, gte, lt and lte, as in {"gte": 1, "lt": 5}"#)
    };
    if !cast.map_or(
        !matches!(column.kind(), Kind::Bool | Kind::Text | Kind::Bytes | Kind::Uuid),
        Cast::is_numeric,
    ) {
        return Err(refusal("needs a column of numbers or times", "give a value, or a list of them"));
    }
    let bound = |(name, json): (&String, &Json)| {
        let (_, operator) = BOUNDS.iter().find(|(known, _)| known == name).ok_or_else(misshapen)?;
        let bound =
            value(json)?.ok_or_else(|| refusal("has a bound that is null", "leave that bound out"))?;
        if cast.is_some() && bound.to_text(Kind::Text).parse::<f64>().is_err() {
            return Err(refusal("has a bound that is no number", "give an amount, or an interval's seconds"));
        }
        Ok((*operator, bound))
    };
    if range.is_empty() { Err(misshapen()) } else { range.iter().map(bound).collect() }
}
