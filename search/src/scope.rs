//! The fence: whose rows a request may see.

use std::sync::Arc;

use serde_json::Value as Json;
use tidemark_schemas::clickhouse::ident;
use tidemark_schemas::serving::ScopeField;
use tidemark_schemas::stream::Column;
use tidemark_schemas::value::{Value, value_of};

use crate::error::quoted;
use crate::parameters::Parameters;
use crate::{Code, Failure, Object, Result, Stream};

const MAX_VALUE_BYTES: usize = 2048;

/// A value for every scope column of one stream. Only [`Scope::new`] can make one:
///
/// ```
/// # use {std::sync::Arc, tidemark_search::{Object, Scope, Stream}};
/// fn checked(stream: Arc<Stream>) -> Option<Scope> {
///     Scope::new(stream, &Object::new()).ok()
/// }
/// ```
///
/// Building one by hand does not compile:
///
/// ```compile_fail,E0451
/// # use {std::sync::Arc, tidemark_search::{Object, Scope, Stream}};
/// fn forged(stream: Arc<Stream>) -> Scope {
///     Scope { stream, values: Vec::new() }
/// }
/// ```
#[derive(Clone, Debug)]
pub struct Scope {
    stream: Arc<Stream>,
    values: Vec<(Column, Value<'static>)>,
}

impl Scope {
    /// An absent value takes its default. After that, one that is missing, empty or a wildcard is refused.
    pub fn new(stream: Arc<Stream>, given: &Object) -> Result<Self> {
        let columns = stream.search.scope.iter().map(|scope| Ok((stream.field(&scope.field)?.1, scope)));
        let columns: Vec<(&Column, &ScopeField)> = columns.collect::<Result<_>>()?;
        let names: Vec<_> = columns.iter().map(|(column, _)| column.name.as_str()).collect();
        let refusal = |name: &str, flaw: &str| {
            let mend = format!("give one value for each of [{}]", names.join(", "));
            Failure::new(Code::InvalidScope, format!("scope column {} {flaw}", quoted(name)), mend)
        };
        if let Some(unknown) = given.keys().find(|name| !names.contains(&name.as_str())) {
            return Err(refusal(unknown, "is not part of the scope"));
        }
        let mut values = Vec::new();
        for (column, scope) in columns {
            let (name, kind) = (&column.name, column.kind());
            let json = given.get(name).filter(|json| !json.is_null()).cloned();
            let json =
                json.or(scope.default.clone().map(Json::from)).ok_or_else(|| refusal(name, "is missing"))?;
            match json.as_str() {
                Some("") => return Err(refusal(name, "is empty")),
                Some(text) if text.len() > MAX_VALUE_BYTES => return Err(refusal(name, "is too long")),
                _ => {}
            }
            let value =
                value_of(&json, kind).ok_or_else(|| refusal(name, "has a value that is not of its type"))?;
            // By value, so that another spelling of a number or a UUID does not get past.
            let mut wildcards =
                stream.search.wildcards.iter().filter_map(|text| Value::from_text(text, kind));
            if wildcards.any(|wildcard| wildcard == value) {
                return Err(refusal(name, "is a wildcard, which stands for no single owner"));
            }
            values.push((column.clone(), value));
        }
        Ok(Self { stream, values })
    }

    pub(crate) fn stream(&self) -> &Arc<Stream> {
        &self.stream
    }

    pub(crate) fn values(&self) -> &[(Column, Value<'static>)] {
        &self.values
    }

    pub(crate) fn value(&self, field: &str) -> Option<&Value<'static>> {
        self.values.iter().find(|(column, _)| column.field == field).map(|(_, value)| value)
    }

    pub(crate) fn predicate(&self, parameters: &mut Parameters) -> String {
        let equality = |(column, value): &(Column, Value<'_>)| {
            format!("{} = {}", ident(&column.field), parameters.value(value, column.kind()))
        };
        self.values
            .iter()
            .map(equality)
            .reduce(|all, next| format!("{all} AND {next}"))
            .unwrap_or("1".to_owned())
    }
}
