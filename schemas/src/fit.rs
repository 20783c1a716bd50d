//! What a table's views have to allow for, given all the values that it has held.
//!
//! A view cannot simply allow for everything. A wide scale overflows in silence when it is multiplied, and a cast for
//! infinite dates costs every query time and its indexes.

use crate::casts::Cast;
use crate::stream::{Column, StreamSchema};

/// At this scale, a product of three factors still has 16 digits before the point.
pub const MAX_SCALE: u8 = 20;
/// Leaves room for any sum, and for a product of two.
pub const MAX_WHOLE_DIGITS: u8 = 30;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Measure {
    /// The most digits after the point, trailing zeros aside.
    Scale { after: u32 },
    /// 1 once there has been one.
    Infinity,
}

impl Measure {
    /// What it is stored under, for one table.
    pub fn name(self, column: &Column) -> String {
        match self {
            Self::Scale { after } => format!("scale of {} after version {after}", column.field),
            Self::Infinity => format!("infinity in {}", column.field),
        }
    }
}

/// One that is too fine for any view counts for nothing.
pub fn scale_of(number: &[u8]) -> u8 {
    let fraction = number.iter().position(|byte| *byte == b'.').map_or(&[][..], |point| &number[point + 1..]);
    let digits = fraction.iter().rposition(|digit| *digit != b'0').map_or(0, |last| last + 1);
    u8::try_from(digits).ok().filter(|scale| *scale <= MAX_SCALE).unwrap_or(0)
}

impl StreamSchema {
    pub fn measure_of(&self, column: &Column) -> Option<Measure> {
        match self.serving.casts.get(&column.field) {
            _ if self.layout.types.contains_key(&column.field) => None,
            Some(Cast::Number { after }) => Some(Measure::Scale { after: *after }),
            _ => column.kind().has_year().then_some(Measure::Infinity),
        }
    }

    pub fn measures(&self) -> impl Iterator<Item = (&Column, Measure)> {
        self.columns().filter_map(|column| Some((column, self.measure_of(column)?)))
    }
}

/// A number for each of [`StreamSchema::measures`], which only ever rises. Those at the end that are 0 are left out.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Fit(Vec<u8>);

impl Fit {
    pub fn at(&self, place: usize) -> u8 {
        self.0.get(place).copied().unwrap_or(0)
    }

    pub fn of(&self, schema: &StreamSchema, column: &Column) -> u8 {
        schema.measures().position(|(its, _)| its.field == column.field).map_or(0, |place| self.at(place))
    }

    pub fn raise(&mut self, place: usize, value: u8) {
        if value > self.at(place) {
            self.0.resize(self.0.len().max(place + 1), 0);
            self.0[place] = value;
        }
    }

    pub fn covers(&self, other: &Self) -> bool {
        other.0.iter().enumerate().all(|(place, value)| *value <= self.at(place))
    }

    pub fn numbers(&self) -> &[u8] {
        &self.0
    }
}

impl FromIterator<u8> for Fit {
    fn from_iter<I: IntoIterator<Item = u8>>(numbers: I) -> Self {
        let mut fit = Self::default();
        numbers.into_iter().enumerate().for_each(|(place, value)| fit.raise(place, value.min(MAX_SCALE)));
        fit
    }
}
