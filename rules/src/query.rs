//! How a search's vector is read.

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
