//! Expressions that turn a stored value into the one that a view shows. None of them fails, so each can be indexed.

use super::dialect::clamped;
use super::layout::converted_field;
use super::{ident, list, literal};
use crate::casts::{Cast, Labels};
use crate::fit::{Fit, MAX_WHOLE_DIGITS};
use crate::stream::{Column, StreamSchema};
use crate::types::{ColumnType, Kind};
use crate::value::MICROS_PER_DAY;

/// What a view shows for `infinity` and `-infinity`, in days since 1970: beyond every date, and far from an overflow.
const FAR_DAYS: [i64; 2] = [-1_200_000, 3_500_000];
const ELEMENT: &str = "_x__element";

/// `of_value` of a column, or of each of its elements.
pub(super) fn each(column_type: ColumnType, stored: &str, of_value: impl Fn(&str) -> String) -> String {
    match column_type {
        ColumnType::Array(_) => format!("arrayMap({ELEMENT} -> {}, {stored})", of_value(ELEMENT)),
        _ => of_value(stored),
    }
}

/// A condition on a column, or on any of its elements. It is never NULL.
pub fn any(column_type: ColumnType, stored: &str, of_value: impl Fn(&str) -> String) -> String {
    match column_type {
        ColumnType::Array(_) => {
            format!("arrayExists({ELEMENT} -> ifNull({}, 0), {stored})", of_value(ELEMENT))
        }
        _ => format!("ifNull({}, 0)", of_value(stored)),
    }
}

/// [`each`], for an expression that would make a value of NULL.
fn each_present(column_type: ColumnType, stored: &str, of_value: impl Fn(&str) -> String) -> String {
    each(column_type, stored, |value| match column_type {
        ColumnType::Required(_) => of_value(value),
        _ => format!("if(isNull({value}), NULL, {})", of_value(&format!("assumeNotNull({value})"))),
    })
}

/// The integer under a date or a timestamp, with those that stand for the infinities in a view.
fn ticks(value: &str, kind: Kind) -> (String, [i64; 2]) {
    match kind {
        Kind::Date => (format!("toInt32({value})"), FAR_DAYS),
        _ => (format!("toUnixTimestamp64Micro({value})"), FAR_DAYS.map(|days| days * MICROS_PER_DAY)),
    }
}

pub(super) fn is_infinite(value: &str, kind: Kind) -> String {
    let (ticks, [first, last]) = ticks(value, kind);
    format!("({ticks} < {first} OR {ticks} > {last})")
}

fn nearer(value: &str, kind: Kind) -> String {
    let (ticks, [first, last]) = ticks(value, kind);
    let within = format!("greatest(least({ticks}, {last}), {first})");
    match kind {
        // A conversion would stop at the last date that the server can print.
        Kind::Date => format!("({value} + toInt32({within} - {ticks}))"),
        _ => format!("fromUnixTimestamp64Micro(toInt64({within}), 'UTC')"),
    }
}

/// A number's text without the zeros that end its fraction.
pub(super) fn digits(text: &str) -> String {
    format!(r"replaceRegexpOne({text}, '[.]0*$|([.][0-9]*[1-9])0+$', '\\1')")
}

/// A condition on the texts of two numbers. What no decimal holds, such as `Infinity`, is compared as a float.
pub fn compare_numbers(left: &str, operator: &str, right: &str) -> String {
    format!(
        "ifNull(toDecimal256OrNull({left}, 38) {operator} toDecimal256OrNull({right}, 38), \
         toFloat64OrNull({left}) {operator} toFloat64OrNull({right}))"
    )
}

/// PostgreSQL compares intervals as if a month had 30 days, and a day 24 hours.
fn seconds(text: &str) -> String {
    let part = |pattern: &str| format!("toInt128OrZero(extract({text}, '{pattern}'))");
    let [years, months, days] = ["year", "mon", "day"].map(|unit| part(&format!("(-?[0-9]+) {unit}")));
    let (hours, minutes) = (part("([0-9]+):"), part(":([0-9]+):"));
    format!(
        "(toDecimal128((({years} * 12 + {months}) * 30 + {days}) * 86400, 6) \
         + (toDecimal128({hours} * 3600 + {minutes} * 60, 6) + toDecimal128OrZero(extract({text}, ':([0-9.]+)$'), 6)) \
         * if(match({text}, '-[0-9]+:'), -1, 1))"
    )
}

impl Labels {
    fn names(&self) -> impl Iterator<Item = String> {
        self.current.iter().map(|(_, label)| literal(label))
    }

    fn todays(&self, text: &str) -> String {
        let (former, now): (Vec<_>, Vec<_>) =
            self.renamed().map(|(former, now)| (literal(former), literal(now))).unzip();
        if former.is_empty() {
            text.to_owned()
        } else {
            format!("transform({text}, [{}], [{}], {text})", list(former), list(now))
        }
    }

    /// From 0, which is what lies under a NULL, where `coalesce` looks.
    fn enum_type(&self) -> String {
        let bits = if i8::try_from(self.current.len()).is_ok() { 8 } else { 16 };
        format!(
            "Enum{bits}({})",
            list(self.names().zip(0..).map(|(label, number)| format!("{label} = {number}")))
        )
    }
}

impl Cast {
    /// `scale` is that of a [`Cast::Number`].
    pub(super) fn apply(&self, text: &str, scale: u8) -> String {
        match self {
            // Parsing into 128 bits takes half the time.
            Self::Number { .. } if MAX_WHOLE_DIGITS + scale <= 38 => {
                format!("toDecimal256(toDecimal128OrZero({text}, {scale}), {scale})")
            }
            Self::Number { .. } => format!("toDecimal256OrZero({text}, {scale})"),
            Self::Money { scale: None } => {
                format!("toDecimal128OrZero(replaceAll(replaceOne({text}, '$', ''), ',', ''), 2)")
            }
            // Every locale prints all the decimal places, and a sign or parentheses for a negative amount.
            Self::Money { scale: Some(scale) } => format!(
                "(toDecimal128OrZero(replaceRegexpAll({text}, '[^0-9]', ''), {scale}) / if(match({text}, '[-(]'), -1{0}, 1{0}))",
                "0".repeat(usize::from(*scale))
            ),
            Self::Enum(labels) => format!(
                "CAST(transform({}, [{}], [{}], 0), {})",
                labels.todays(text),
                list(labels.names()),
                list((0..labels.current.len()).map(|number| number.to_string())),
                literal(&labels.enum_type())
            ),
            Self::Padded => format!("trimRight({text})"),
            Self::Interval => seconds(text),
            Self::Address => format!("toIPv6OrDefault({text})"),
        }
    }

    /// A condition on a value for which [`Self::apply`] gives another, if there can be one. A version from before
    /// a change of type or of locale may be any text.
    pub(super) fn misfit(&self, text: &str, scale: u8) -> Option<String> {
        Some(match self {
            Self::Number { .. } => {
                format!("NOT match({text}, '^-?[0-9]{{1,{MAX_WHOLE_DIGITS}}}([.][0-9]{{0,{scale}}}0*)?$')")
            }
            Self::Enum(labels) => format!("{} NOT IN ({})", labels.todays(text), list(labels.names())),
            Self::Interval => format!(
                "(empty({text}) OR NOT match({text}, '^([-+]?[0-9]+ (year|mon|day)s? ?)*([-+]?[0-9]+:[0-9]+:[0-9.]+)?$'))"
            ),
            Self::Address => format!("(isNotNull({text}) AND isNull(toIPv6OrNull({text})))"),
            Self::Money { scale: None } => format!("position({text}, '$') = 0"),
            Self::Money { .. } | Self::Padded => return None,
        })
    }

    pub fn is_numeric(&self) -> bool {
        matches!(self, Self::Number { .. } | Self::Money { .. } | Self::Interval)
    }

    /// The text of the number that a view shows for a stored `text`, if [`Self::is_numeric`].
    pub fn number(&self, text: &str) -> String {
        match self {
            Self::Number { .. } => text.to_owned(),
            _ => format!("if(endsWith({text}, 'infinity'), {text}, toString({}))", self.apply(text, 0)),
        }
    }

    /// A condition: the stored `text` is `given`, in its exact form or as a view shows it.
    pub fn equals(&self, text: &str, given: &str) -> String {
        let as_shown = match self {
            Self::Number { .. } => format!("{} = {}", digits(text), digits(given)),
            Self::Money { .. } | Self::Interval => format!(
                "{} = {} AND NOT endsWith({text}, 'infinity')",
                digits(&format!("toString({})", self.apply(text, 0))),
                digits(given)
            ),
            Self::Enum(labels) => format!("{} = {given}", labels.todays(text)),
            Self::Padded => format!("trimRight({text}) = trimRight({given})"),
            Self::Address => format!("toIPv6OrNull({text}) = toIPv6OrNull({given})"),
        };
        format!("({text} = {given} OR ({as_shown}))")
    }
}

/// One column of a view.
pub(super) struct Shown {
    pub value: String,
    /// A condition on a row for which `value` is wrong.
    pub misfit: Option<String>,
    /// It is the stored column itself.
    pub is_stored: bool,
}

/// `row` is what goes before a column's name. Without a `fit`, the value keeps its exact form.
pub(super) fn shown(schema: &StreamSchema, column: &Column, row: &str, fit: Option<&Fit>) -> Shown {
    let (field, column_type) = (&column.field, column.column_type);
    let (stored, measured) = (format!("{row}{}", ident(field)), fit.map_or(0, |fit| fit.of(schema, column)));
    let mut misfit = None;
    let value = match schema.serving.casts.get(field).filter(|_| fit.is_some()) {
        _ if fit.is_some() && schema.layout.types.contains_key(field) => {
            let converted = format!("{row}{}", ident(&converted_field(field)));
            if let ColumnType::Required(_) = column_type {
                format!("assumeNotNull({converted})")
            } else {
                converted
            }
        }
        Some(cast) => {
            if cast.misfit(&stored, measured).is_some() {
                misfit =
                    Some(any(column_type, &stored, |text| cast.misfit(text, measured).unwrap_or_default()));
            }
            match cast {
                Cast::Enum(_) | Cast::Address => {
                    each_present(column_type, &stored, |text| cast.apply(text, measured))
                }
                _ => each(column_type, &stored, |text| cast.apply(text, measured)),
            }
        }
        None if schema.serving.clamp_dates.contains(field) => {
            each(column_type, &stored, |value| clamped(value, column.kind()))
        }
        None if measured > 0 => each_present(column_type, &stored, |value| nearer(value, column.kind())),
        None => stored.clone(),
    };
    Shown { is_stored: value == stored, value, misfit }
}
