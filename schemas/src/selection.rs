//! Which columns `exclude` and `columns` leave out. Either follows its columns through renames.

use std::collections::{BTreeMap, BTreeSet};

use serde::{Deserialize, Serialize};

use crate::binding::{Problem, RUN_INIT, missing_column};
use crate::source::Relation;
use crate::spec::StreamSpec;

/// For each name or pattern in a list, the columns that have borne it.
type Borne = BTreeMap<String, BTreeSet<i16>>;

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Selection {
    excluded: Borne,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    allowed: Option<Borne>,
}

impl Selection {
    /// `earlier` is the last selection, with the relation as it was then.
    pub(crate) fn of(
        spec: &StreamSpec,
        now: &Relation,
        earlier: Option<(&Self, &Relation)>,
    ) -> Result<Self, Problem> {
        let last_allowed = earlier.and_then(|(earlier, _)| earlier.allowed.as_ref());
        let is_edited = last_allowed.map(|it| BTreeSet::from_iter(it.keys()))
            != spec.columns.as_ref().map(BTreeSet::from_iter);
        let follow = |name: &str, is_exclusion: bool, matches: &dyn Fn(&str) -> bool| {
            let named = now.own_columns().filter(|column| matches(&column.name));
            let mut numbers: BTreeSet<_> = named.map(|column| column.number).collect();
            let known = earlier.and_then(|(earlier, before)| {
                let borne = if is_exclusion { Some(&earlier.excluded) } else { earlier.allowed.as_ref() };
                Some((before, borne?.get(name)?))
            });
            let Some((before, known)) = known else { return Ok((numbers, false)) };
            for column in known.iter().filter_map(|number| before.column_at(*number)) {
                let successor = now.successor(before, column);
                // A name in `columns` lets one column through. Another that takes the name stays out, until the list is edited.
                if let Some(successor) = successor.filter(|_| !is_exclusion) {
                    let is_named_anew = is_edited && !numbers.is_empty();
                    return Ok((
                        if is_named_anew { numbers } else { BTreeSet::from([successor.number]) },
                        true,
                    ));
                }
                let stranger = now.own_columns().find(|column| before.column(&column.name).is_none());
                if let (true, None, false, Some(stranger)) =
                    (is_exclusion, successor, now.is_same(before), stranger)
                {
                    return Err(Problem::new(
                        format!(
                            "{now} was made anew, and {:?} may be excluded column {name:?} renamed",
                            stranger.name
                        ),
                        format!("bring `exclude` up to date, then {RUN_INIT}"),
                    ));
                }
                numbers.extend(successor.map(|column| column.number));
            }
            Ok((numbers, true))
        };
        let listed = |setting: &str, names: &[String]| {
            let borne = |name: &String| match follow(name, setting == "exclude", &|other| other == name)? {
                (numbers, false) if numbers.is_empty() => Err(missing_column(now, setting, name)),
                (numbers, _) => Ok((name.clone(), numbers)),
            };
            names.iter().map(borne).collect::<Result<Borne, _>>()
        };
        let mut excluded = listed("exclude", &spec.exclude)?;
        for pattern in spec.matched.iter().flat_map(|matched| &matched.exclude) {
            let (numbers, _) = follow(&pattern.text, true, &|name| pattern.matches(name))?;
            excluded.entry(pattern.text.clone()).or_default().extend(numbers);
        }
        let allowed = spec.columns.as_ref().map(|names| listed("columns", names)).transpose()?;
        Ok(Self { excluded, allowed })
    }

    pub fn carries(&self, attribute: i16) -> bool {
        let has = |borne: &Borne| borne.values().any(|numbers| numbers.contains(&attribute));
        attribute < 0 || !has(&self.excluded) && self.allowed.as_ref().is_none_or(has)
    }
}
