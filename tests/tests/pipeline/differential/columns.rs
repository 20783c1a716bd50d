//! A column of each type, with values on which a wrong order or a wrong sum would show.

#[derive(Clone, Copy, PartialEq)]
pub enum Ability {
    /// PostgreSQL has `min` and `max` for it.
    Extremes,
    Sum,
    /// Its values are small enough for PostgreSQL to multiply them, and to divide them to a few places.
    Arithmetic,
    Time,
}

use Ability::*;

#[derive(Clone, Copy)]
pub struct Column {
    pub declared: &'static str,
    /// What the manual's table may call it.
    pub names: &'static [&'static str],
    /// With `|` between them. `A=>B` is written B in ClickHouse, and `!A` is never a constant.
    pub values: &'static str,
    pub abilities: &'static [Ability],
    /// Its constants have no quotes.
    pub is_bare: bool,
    /// The column is an array of that type, and queries are about its elements.
    pub is_unnested: bool,
}

const fn of(
    declared: &'static str,
    names: &'static [&'static str],
    values: &'static str,
    abilities: &'static [Ability],
) -> Column {
    Column { declared, names, values, abilities, is_bare: false, is_unnested: false }
}

impl Column {
    const fn bare(self) -> Self {
        Self { is_bare: true, ..self }
    }

    const fn unnested(self) -> Self {
        Self { is_unnested: true, ..self }
    }

    pub fn stored(&self) -> Vec<&'static str> {
        self.values
            .split('|')
            .map(|value| value.trim_start_matches('!').split("=>").next().unwrap())
            .collect()
    }

    /// For PostgreSQL and for ClickHouse.
    pub fn constants(&self) -> Vec<[String; 2]> {
        let constant = |value: &str| match value.split_once("=>") {
            Some((postgres, clickhouse)) => [format!("'{postgres}'"), clickhouse.to_owned()],
            None => [(); 2].map(|()| if self.is_bare { value.to_owned() } else { format!("'{value}'") }),
        };
        self.values.split('|').filter(|value| !value.starts_with('!')).map(constant).collect()
    }
}

pub const TYPES: &str = "CREATE EXTENSION citext; CREATE TYPE mood AS ENUM ('sad', 'ok', 'glad', '1', 'Ecstatic');
     CREATE DOMAIN amount AS numeric; CREATE DOMAIN code AS char(3); CREATE DOMAIN feeling AS mood; CREATE TYPE pair AS (a int, b int)";

const NUMBERS: &[Ability] = &[Extremes, Sum, Arithmetic];
const OTHER: &[&str] = &["`jsonb`", "any type that is shown as text"];
const AMOUNTS: &str = "999.96|1499.15|-2.5|1.1|1.10|0|12|0.125|100";
const CODES: &str = "DE|DEU|D|de|FR |";
const MOODS: &str = "sad|ok|glad|1|Ecstatic";
const SPANS: &str = "1 day=>86400|24 hours=>86400|9 days=>777600|10 days=>864000|1 mon=>2592000|30 days=>2592000|\
     1 year=>31104000|361 days=>31190400|-1 day +01:02:03.5=>-82676.5|-00:00:00.000001=>-0.000001|100 hours=>360000|\
     -1 year -2 mons +3 days -04:05:06=>-36043506";
const PRICES: &str = "999.96=>999.96|1499.15=>1499.15|-5=>-5|0=>0|1000000.01=>1000000.01|-1234.5=>-1234.5";
const ADDRESSES: &str = "10.0.0.9|10.0.0.10|9.255.0.1|192.0.2.1|2001:db8::9|2001:db8::10";
const DAYS: &str = "1969-12-31|2024-02-29|2024-03-01|2024-12-31|1950-06-01|!infinity|!-infinity";
const MOMENTS: &str = "1969-12-31 23:59:59.5|2024-02-29 00:00:00|2024-02-29 00:00:00.000001|2024-11-03 01:30:00|!infinity|!-infinity";

pub const ALL: &[Column] = &[
    of("boolean", &[], "true|false", &[]).bare(),
    of("smallint", &["`smallint`"], "-100|0|7|100|9", NUMBERS).bare(),
    of("integer", &["`integer`"], "-40000|0|7|10|9", NUMBERS).bare(),
    of("bigint", &["`bigint`"], "-3000000000|0|7|10", NUMBERS).bare(),
    of("bigint", &["`bigint`"], "9223372036854775807|9223372036854775806|-1|9007199254740993", &[Extremes, Sum]).bare(),
    of("real", &[], "0.5|-2.25|10|9|0", &[Extremes, Sum]).bare(),
    of("double precision", &[], "0.1|-2.25|1e300|0|!Infinity|!-Infinity", &[Extremes]).bare(),
    of("double precision", &["a float with NaN"], "0.1|-2.25|0|!NaN", &[Extremes]).bare(),
    of("double precision", &["a float with -0"], "1|0|!-0", &[Extremes]).bare(),
    of("numeric(12, 2)", &["`numeric`"], "999.96|1499.15|-2.5|0|12", NUMBERS).bare(),
    of("numeric(38, 18)", &["`numeric`", "`numeric(38, 18)`"], "12.5|99.25|-0.000000000000000001|3", NUMBERS).bare(),
    of("numeric", &["`numeric`"], AMOUNTS, NUMBERS).bare(),
    of("amount", &["`numeric`"], AMOUNTS, NUMBERS).bare(),
    of("numeric", &["`numeric`"], AMOUNTS, NUMBERS).bare().unnested(),
    of(
        "numeric",
        &["`numeric`"],
        "0.33333333333333333333|0.33333333333333333334|123456789012345678901234567890|123456789012345678901234567891|-7",
        &[Extremes, Sum],
    )
    .bare(),
    of("numeric(90, 40)", &["`numeric`"], AMOUNTS, NUMBERS).bare(),
    of("oid", &[], "9|10|4294967295", &[Extremes]).bare(),
    of("money", &[], PRICES, &[Extremes, Sum]),
    of("money", &[], PRICES, &[Extremes, Sum]).unnested(),
    of("text COLLATE \"C\"", &[], "a|B|b|a |é||10|9", &[Extremes]),
    of("varchar(5) COLLATE \"C\"", &[], "a|B|a |", &[Extremes]),
    of("text COLLATE \"en-x-icu\"", &["text with a linguistic collation"], "a|B|b|Z|é|f", &[Extremes]),
    of("citext COLLATE \"C\"", &["`citext`"], "bob|Bob|BOB|al|Cy", &[Extremes]),
    of("char(3) COLLATE \"C\"", &["`char(n)`"], CODES, &[Extremes]),
    of("code COLLATE \"C\"", &["`char(n)`"], CODES, &[Extremes]).unnested(),
    of("bytea", &[], "\\x00=>unhex('00')|\\xff=>unhex('ff')|\\x00ff=>unhex('00ff')|=>''", &[]),
    of(
        "uuid",
        &["`uuid`"],
        "00000000-0000-0000-ffff-000000000000|ffffffff-0000-0000-0000-000000000000|01234567-89ab-cdef-0123-456789abcdee",
        &[],
    ),
    of("date", &[], DAYS, &[Extremes, Time]),
    of("date", &[], DAYS, &[Extremes, Time]).unnested(),
    of("time", &[], "00:00:00|09:00:00.000001|10:00:00|23:59:59.5", &[Extremes]),
    of("timestamp", &["`timestamp`"], MOMENTS, &[Extremes, Time]),
    of("timestamptz", &[], MOMENTS, &[Extremes, Time]),
    of("interval", &[], SPANS, &[Extremes, Sum]),
    of("interval", &[], SPANS, &[Extremes, Sum]).unnested(),
    of("mood", &["enum"], MOODS, &[Extremes]),
    of("feeling", &["enum"], MOODS, &[Extremes]),
    of("mood", &["enum"], MOODS, &[Extremes]).unnested(),
    of("inet", &[], ADDRESSES, &[Extremes]),
    of("inet", &[], ADDRESSES, &[Extremes]).unnested(),
    of("inet", &["`inet` with `::1`"], "::1|10.0.0.9|2001:db8::9", &[Extremes]),
    of("inet", &["`inet` with `::ffff:1.2.3.4`"], "::ffff:1.2.3.4|1.2.3.4|10.0.0.9", &[Extremes]),
    of("integer[]", &["an array"], "{}=>[]|{1}=>[1]|{1,2}=>[1,2]|!{{1},{2}}|{10}=>[10]", &[Extremes]),
    of("jsonb", OTHER, "1.0|1|10|9|null", &[]),
    of("int4range", OTHER, "[9,20)|[10,20)|empty", &[]),
    of("pair", OTHER, "!(9,1)|!(10,1)", &[]),
];
