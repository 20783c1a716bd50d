//! The types of PostgreSQL and of its extensions, each with ordinary and awkward values.

pub struct Builtin {
    pub name: &'static str,
    /// With `|` between them.
    pub values: &'static str,
    /// Those to which docs/schema-changes.md says that a change is followed.
    pub wider: &'static [&'static str],
    /// One that docs/types.md says is parked.
    pub unholdable: Option<&'static str>,
    pub extension: Option<&'static str>,
    pub can_be_key: bool,
}

const fn of(name: &'static str, values: &'static str, wider: &'static [&'static str]) -> Builtin {
    Builtin { name, values, wider, unholdable: None, extension: None, can_be_key: true }
}

impl Builtin {
    pub fn named(name: &str) -> &'static Self {
        ALL.iter().find(|builtin| builtin.name == name).expect("the grammar names only listed types")
    }

    const fn but_not(self, value: &'static str) -> Self {
        Self { unholdable: Some(value), ..self }
    }

    const fn in_extension(self) -> Self {
        Self { extension: Some(self.name), ..self }
    }

    const fn never_a_key(self) -> Self {
        Self { can_be_key: false, ..self }
    }
}

pub const USUAL_KEYS: &[&str] = &["integer", "bigint", "smallint", "uuid", "text", "date", "citext"];

const TEXTS: &str = "a|Bob|bob|BOB||x |it's|a\\b|\"q\"|{a,b}|NULL|Größe|日本🌊|two\nlines\t";
const FLOATS: &str = "0|-0|1.5|0.1|-3.1415927|1e-40|3.4e38|0.30000000000000004|NaN|Infinity|-Infinity";
const DOCUMENTS: &str = r#"null|{}|{"b": 1,  "a": [1.10, null]}|"é\n"|[1e2]|true"#;

pub static ALL: &[Builtin] = &[
    of("boolean", "true|false", &[]),
    of("smallint", "0|1|2|3|-1|77|32767|-32768", &["integer", "bigint", "numeric", "text"]),
    of("integer", "0|1|2|3|4|-1|70000|2147483647|-2147483648", &["bigint", "numeric(40,10)", "numeric", "text"]),
    of("bigint", "0|1|2|3|-1|5000000000|9223372036854775807|-9223372036854775808", &["numeric", "text"]),
    of("real", FLOATS, &["double precision"]),
    of("double precision", FLOATS, &[]),
    of("numeric(7,2)", "0|1.1|-0.05|12.34|99999.99|-7", &["numeric(40,10)", "numeric", "text"]).but_not("NaN"),
    of("numeric(40,10)", "0|1.1|-0.0000000001|1234567890123456789012345678.5", &["numeric"]).but_not("NaN"),
    of("numeric", "0|1.0|1.00|1.10|-2.5|1e30|NaN|Infinity", &["text"]),
    of("numeric(80,2)", "0|1.1|-3|1e70|NaN", &["numeric", "text"]),
    of("money", "0|12|1234|-5|1000000", &["text"]),
    of("text", TEXTS, &["varchar(60)", "citext", "char(12)"]),
    of("varchar(60)", TEXTS, &["text", "citext", "char(12)"]),
    of("char(12)", TEXTS, &["text", "varchar(60)"]),
    of("bytea", "|\\x00|\\xff00fe|abc|\\x5c27|\\xc3", &[]),
    of(
        "uuid",
        "00000000-0000-0000-0000-000000000000|00000000-0000-0001-0000-000000000000|\
         00000000-0000-0000-0000-000000000002|a0eebc99-9c0b-4ef8-bb6d-6bb9bd380a11|\
         0190b1c2-7d3e-7f40-8a51-b62c73d84e95|ffffffff-ffff-ffff-ffff-ffffffffffff",
        &[],
    ),
    of("date", "1970-01-01|2024-02-03|2024-03-02|1850-05-05|0001-01-01|9999-12-31|infinity|-infinity", &[])
        .but_not("20244-03-01"),
    of("time", "00:00|12:34:56.789012|01:02:03|23:59:59.999999|24:00", &[]),
    of("timetz", "00:00+00|12:34:56.5-08|01:02+05:45", &["text"]),
    of(
        "timestamp",
        "1970-01-01|2024-02-03 04:05:06.789012|2024-03-10 02:30|1850-05-05 12:00|9999-06-01|infinity|-infinity",
        &["timestamptz"],
    )
    .but_not("20244-03-01"),
    of(
        "timestamptz",
        "1970-01-01 00:00+00|2024-02-03 04:05:06.789012+09|1850-05-05 12:00+00|2999-01-01 00:00-08|infinity|-infinity",
        &[],
    )
    .but_not("0044-03-15 12:00+00 BC"),
    of("interval", "0|1 day|24 hours|1 year 2 mons -3 days +00:00:00.000001|-1 days -02:00|30 days", &["text"]),
    of("json", DOCUMENTS, &["jsonb", "text"]).never_a_key(),
    of("jsonb", DOCUMENTS, &["json", "text"]),
    of("inet", "10.0.0.1|10.0.0.1/8|192.168.1.0/24|::1|2001:db8::/32", &["cidr", "text"]),
    of("cidr", "10.0.0.1/32|10.0.0.0/8|192.168.1.7/32|::1/128|2001:db8::/32", &["inet", "text"]),
    of("macaddr", "08:00:2b:01:02:03|00:00:00:00:00:00|ff:ff:ff:ff:ff:ff", &["text"]),
    of("bit(3)", "000|101|111|010", &["varbit", "text"]),
    of("varbit", "|0|1|0010", &["text"]),
    of("point", "(0,0)|(0.1,0.30000000000000004)|(-1e20,2)", &["text"]).never_a_key(),
    of("int4range", "empty|[1,5)|(,3]|[2,)", &["text"]),
    of("tstzrange", "empty|[2024-02-03 04:05+09,)|(,2024-03-02 00:00+00]|(,)", &["text"]),
    of("tsvector", "|a b|'it''s':1 fat:2A", &["text"]),
    of("citext", TEXTS, &["text", "varchar(60)"]).in_extension(),
    of("hstore", "|a=>1|a=>NULL,b=>\"x y\"", &["text"]).in_extension(),
    of("ltree", "a|a.b|Top.Science|a.b.c|z", &["text"]).in_extension(),
    of("vector", "[1,2,3]|[0]|[0.1,-1e-20]", &[]).in_extension().never_a_key(),
];
