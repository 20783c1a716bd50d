//! A query's vector, checked against the stream's.

use tidemark_rules::query::{NoDirection, direction};
use tidemark_schemas::serving::{MAX_DIMENSIONS, Search};

use crate::error::quoted;
use crate::{Code, Failure, Result};

/// Returns it at unit length.
pub fn check(search: &Search, vector: &[f32], space: Option<&str>) -> Result<Vec<f32>> {
    if let Some(given) =
        space.filter(|given| search.vector.is_some() && search.space.as_deref() != Some(given))
    {
        let (stored, mend) = match &search.space {
            Some(stored) => (format!("are in {stored:?}"), "embed the query with that model"),
            None => ("name none".to_owned(), "set `search.space`, or leave `space` out"),
        };
        let cause = format!("the vector is in embedding space {}, and the stream's {stored}", quoted(given));
        return Err(Failure::invalid(cause, mend));
    }
    if let Some(stored) = search.dimensions.filter(|stored| *stored != vector.len()) {
        return Err(wrong_dimensions(vector.len(), stored));
    }
    if vector.len() > MAX_DIMENSIONS {
        let cause = format!("the vector has {} dimensions", vector.len());
        return Err(Failure::new(Code::TooLarge, cause, format!("give at most {MAX_DIMENSIONS}")));
    }
    direction(vector).map_err(|flaw| match flaw {
        NoDirection::NotFinite => {
            Failure::invalid("the vector holds NaN or an infinity", "give finite numbers")
        }
        NoDirection::Zero => Failure::invalid("the vector is empty or all zeros", "pass a non-zero vector"),
    })
}

pub fn wrong_dimensions(given: usize, stored: usize) -> Failure {
    Failure::invalid(
        format!("the vector has {given} dimensions, and the stream's have {stored}"),
        "embed the query with the model that embedded the rows",
    )
}
