//! How a search's text and vector are read.

/// Words, and phrases in double quotes, each once. A phrase has single spaces between its words. A quote that
/// has no partner is text.
pub fn terms(query: &str) -> Vec<String> {
    let (mut terms, mut rest) = (Vec::<String>::new(), query.trim_start());
    while !rest.is_empty() {
        let phrase = rest.strip_prefix('"').and_then(|opened| opened.split_once('"'));
        let (term, after) = phrase.or_else(|| rest.split_once(char::is_whitespace)).unwrap_or((rest, ""));
        let term = term.split_whitespace().collect::<Vec<_>>().join(" ");
        if !term.is_empty() && !terms.contains(&term) {
            terms.push(term);
        }
        rest = after.trim_start();
    }
    terms
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum NoDirection {
    NotFinite,
    Zero,
}

/// The vector at unit length.
pub fn direction(vector: &[f32]) -> Result<Vec<f32>, NoDirection> {
    if !vector.iter().all(|number| number.is_finite()) {
        return Err(NoDirection::NotFinite);
    }
    let length = vector.iter().map(|number| f64::from(*number).powi(2)).sum::<f64>().sqrt();
    if length == 0.0 {
        return Err(NoDirection::Zero);
    }
    Ok(vector.iter().map(|number| (f64::from(*number) / length) as f32).collect())
}
