//! The two settings of a database that give stored values their meaning.
//!
//! `money` is a count of the smallest unit of a currency that only `lc_monetary` names, and a `timestamp` is a moment
//! only in a time zone. A binding records the database's own, so that no role and no session can read them otherwise.

use serde::{Deserialize, Serialize};

use crate::binding::Binding;
use crate::types::Kind;

/// Each is `None` where the stream does not depend on it, or where no role has been able to see it.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Defaults {
    /// "C" stands for every locale with two decimal places, in which its amounts are exact too.
    pub lc_monetary: Option<String>,
    /// The decimal places of any other locale.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub money_scale: Option<u8>,
    pub time_zone: Option<String>,
}

pub fn is_utc(zone: &str) -> bool {
    let names = ["utc", "utc0", "uct", "gmt", "gmt0", "gmt+0", "gmt-0", "greenwich", "universal", "zulu"];
    names.contains(&zone.to_lowercase().trim_start_matches("etc/"))
}

impl Binding {
    /// A view may turn money into a column of any type.
    fn reads_money(&self) -> bool {
        !self.source.relation().is_table()
            || self.schema.columns().any(|column| self.attribute(column).traits.has_money)
    }

    /// The locale in which its money is read, or `None` for "C".
    pub fn lc_monetary(&self) -> Option<&str> {
        self.source.table.defaults.lc_monetary.as_deref().filter(|locale| *locale != "C")
    }

    /// That locale's decimal places.
    pub fn money_scale(&self) -> Option<u8> {
        self.lc_monetary().and(self.source.table.defaults.money_scale)
    }

    /// The locale for its keys, where they have money.
    pub fn key_lc_monetary(&self) -> Option<&str> {
        self.lc_monetary().filter(|_| self.table_key_columns().any(|column| column.traits.has_money))
    }

    /// Keeps only the defaults that the stream depends on, and takes those that this role cannot see from `earlier`.
    pub(crate) fn settle_defaults(&mut self, earlier: Option<&Self>) {
        let known = earlier.map(|earlier| earlier.source.table.defaults.clone()).unwrap_or_default();
        let seen = std::mem::take(&mut self.source.table.defaults);
        let expiry = self.schema.columns().find(|column| Some(&column.name) == self.spec.expiry.as_ref());
        let needs_zone =
            self.spec.expiry_zone.is_none() && expiry.is_some_and(|column| column.kind() == Kind::Timestamp);
        let lc_monetary = seen.lc_monetary.or(known.lc_monetary).filter(|it| it != "C" && self.reads_money());
        self.source.table.defaults = Defaults {
            money_scale: seen.money_scale.or(known.money_scale).filter(|_| lc_monetary.is_some()),
            lc_monetary,
            time_zone: seen.time_zone.or(known.time_zone).filter(|it| !is_utc(it) && needs_zone),
        };
        self.source.view.iter_mut().for_each(|view| view.defaults = Defaults::default());
    }

    /// Why the same stored money reads differently in `next`, if it does.
    pub(crate) fn change_of_money(&self, next: &Self) -> Option<String> {
        let [before, after] = [self, next].map(|binding| binding.lc_monetary().unwrap_or("C"));
        (next.reads_money() && before != after).then(|| {
            format!("the database's lc_monetary has money read as {after} and no longer as {before}")
        })
    }
}
