//! What a column that travels as text is in PostgreSQL, so that a view can give it a type that compares, sorts and adds alike.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

use crate::binding::Binding;
use crate::source::Attribute;
use crate::stream::Column;
use crate::types::Kind;

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Cast {
    /// A decimal whose scale [fits](crate::fit) its values.
    Number {
        /// The schema version after which the column became one. What it held before has to be measured.
        after: u32,
    },
    Money {
        /// `None` for the form `$1,234.56`.
        scale: Option<u8>,
    },
    Enum(Labels),
    /// `char(n)`.
    Padded,
    Interval,
    Address,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Labels {
    /// In PostgreSQL's order, each with its oid.
    pub current: Vec<(u32, String)>,
    /// What some were called before. Stored rows have those names until they are resynced, and for good at a pin.
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    pub former: BTreeMap<String, u32>,
}

impl Labels {
    /// `None` for a type with no label, or with more than ClickHouse's `Enum16` takes.
    fn of(attribute: &Attribute, earlier: Option<&Cast>) -> Option<Self> {
        let labels = attribute.enum_labels.as_ref().filter(|labels| i16::try_from(labels.len()).is_ok())?;
        let current: Vec<_> = attribute.enum_oids.iter().copied().zip(labels.iter().cloned()).collect();
        let mut former = BTreeMap::new();
        if let Some(Cast::Enum(earlier)) = earlier {
            former.clone_from(&earlier.former);
            former.extend(earlier.current.iter().map(|(oid, label)| (label.clone(), *oid)));
        }
        former.retain(|label, oid| attribute.enum_oids.contains(oid) && !labels.contains(label));
        (!current.is_empty()).then_some(Self { current, former })
    }

    /// Each former name, with today's.
    pub fn renamed(&self) -> impl Iterator<Item = (&str, &str)> {
        self.former.iter().filter_map(|(former, oid)| {
            Some((former.as_str(), self.current.iter().find(|(its, _)| its == oid)?.1.as_str()))
        })
    }
}

impl Binding {
    /// By field. The schema must have today's layout, and still its earlier casts.
    pub(crate) fn casts(&self) -> BTreeMap<String, Cast> {
        self.schema.columns().filter_map(|column| Some((column.field.clone(), self.cast(column)?))).collect()
    }

    fn cast(&self, column: &Column) -> Option<Cast> {
        let (attribute, layout) = (self.attribute(column), &self.schema.layout);
        // In a key, an array is one text.
        if column.kind() != Kind::Text || attribute.is_array && column.is_scalar() {
            return None;
        }
        let earlier = self.schema.serving.casts.get(&column.field);
        let cast = match (attribute.type_schema.as_str(), attribute.type_name.as_str(), earlier) {
            ("pg_catalog", "numeric" | "oid", Some(Cast::Number { after })) => Cast::Number { after: *after },
            ("pg_catalog", "numeric" | "oid", _) => Cast::Number { after: self.schema.version },
            ("pg_catalog", "money", _) => Cast::Money { scale: self.money_scale() },
            ("pg_catalog", "bpchar", _) => Cast::Padded,
            ("pg_catalog", "interval", _) => Cast::Interval,
            ("pg_catalog", "inet", _) => Cast::Address,
            _ => Cast::Enum(Labels::of(attribute, earlier)?),
        };
        let is_replaced = if layout.dictionaries.contains(&column.field) {
            cast != Cast::Padded
        } else if layout.types.contains_key(&column.field) {
            // The others lead to the value that is converted.
            matches!(cast, Cast::Enum(_) | Cast::Address)
        } else {
            self.spec.types.contains_key(&column.name)
        };
        (!is_replaced).then_some(cast)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_label_is_known_by_every_name_that_it_has_had_and_no_other_has_now() {
        let follow = |earlier: Option<Labels>, labels: [&str; 2]| {
            let attribute = Attribute {
                enum_labels: Some(labels.map(str::to_owned).into()),
                enum_oids: vec![1, 2],
                ..Attribute::default()
            };
            Labels::of(&attribute, earlier.map(Cast::Enum).as_ref())
        };
        let twice = follow(follow(follow(None, ["a", "b"]), ["c", "b"]), ["d", "b"]);
        assert_eq!(twice.as_ref().unwrap().renamed().collect::<Vec<_>>(), [("a", "d"), ("c", "d")]);
        assert_eq!(
            follow(twice, ["d", "a"]).unwrap().renamed().collect::<Vec<_>>(),
            [("b", "a"), ("c", "d")]
        );
    }
}
