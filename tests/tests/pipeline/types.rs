//! Values arrive exact, by first load and by stream alike, or their row is parked.

use apache_avro::types::Value;
use tidemark_tests::{ClickHouseVersion, Pipeline, assert_mentions};

use crate::writers::decode;

/// A PostgreSQL type, how the column `c` is read in ClickHouse, and each value with what that must give.
type Case = (&'static str, &'static str, &'static [(&'static str, &'static str)]);

const HUNDRED_DIGITS: &str =
    "12345678901234567890123456789012345678901234567890.12345678901234567890123456789012345678901234567890";
const WIDEST: &str = "-99999999999999999999999999999999999999.99999999999999999999999999999999999999";
const MICROS: &str = "toUnixTimestamp64Micro(c)";
const ARRAY: &str = "toString((c, c__shape))";

const CASES: &[Case] = &[
    ("bool", "c", &[("t", "true"), ("f", "false")]),
    ("int2", "c", &[("-32768", "-32768")]),
    ("int4", "c", &[("2147483647", "2147483647")]),
    ("int8", "c", &[("-9223372036854775808", "-9223372036854775808")]),
    (
        "float4",
        "hex(reinterpretAsUInt32(c))",
        &[("-0", "80000000"), ("NaN", "7FC00000"), ("1e-45", "01"), ("0.1", "3DCCCCCD")],
    ),
    (
        "float8",
        "hex(reinterpretAsUInt64(c))",
        &[("0.1", "3FB999999999999A"), ("-Infinity", "FFF0000000000000")],
    ),
    (
        "numeric(9,2)",
        "toDecimalString(c, 2)",
        &[("1.10", "1.10"), ("-9999999.99", "-9999999.99"), ("10000", "10000.00"), ("0", "0.00")],
    ),
    ("numeric(18,18)", "c", &[("0.000000000000000001", "0.000000000000000001")]),
    ("numeric(38,0)", "c", &[("-1e37", "-10000000000000000000000000000000000000")]),
    ("numeric(76,38)", "c", &[(WIDEST, WIDEST)]),
    ("numeric(100,50)", "c", &[(HUNDRED_DIGITS, HUNDRED_DIGITS)]),
    (
        "numeric",
        "c",
        &[("1.10", "1.10"), ("NaN", "NaN"), ("-Infinity", "-Infinity"), (HUNDRED_DIGITS, HUNDRED_DIGITS)],
    ),
    ("text", "c", &[("", ""), ("né 日本 \\ ' 🌊", "né 日本 \\ ' 🌊")]),
    ("varchar(5)", "c", &[("a ", "a ")]),
    ("char(3)", "c", &[("a", "a  ")]),
    ("bytea", "hex(c)", &[("\\x00ff0a0a", "00FF0A0A"), ("", "")]),
    ("uuid", "c", &[("01234567-89ab-cdef-0123-456789abcdee", "01234567-89ab-cdef-0123-456789abcdee")]),
    (
        "date",
        "toInt32(c)",
        &[
            ("0001-01-01", "-719162"),
            ("9999-12-31", "2932896"),
            ("infinity", "2147483647"),
            ("-infinity", "-2147483648"),
        ],
    ),
    (
        "date",
        "c",
        &[("0001-01-01", "0001-01-01"), ("1960-02-29", "1960-02-29"), ("9999-12-31", "9999-12-31")],
    ),
    ("time", "c", &[("24:00", "24:00:00.000000"), ("0:0:0.000001", "00:00:00.000001")]),
    (
        "timestamp",
        "c",
        &[
            ("0001-01-01", "0001-01-01 00:00:00.000000"),
            ("9999-12-31 23:59:59.999999", "9999-12-31 23:59:59.999999"),
        ],
    ),
    (
        "timestamp",
        MICROS,
        &[
            ("1960-01-01 00:00:00.000001", "-315619199999999"),
            ("infinity", "9223372036854775807"),
            ("-infinity", "-9223372036854775808"),
        ],
    ),
    (
        "timestamptz",
        MICROS,
        &[
            ("2024-11-03 01:30-04", "1730611800000000"),
            ("2024-11-03 01:30-05", "1730615400000000"),
            ("infinity", "9223372036854775807"),
        ],
    ),
    (
        "timestamptz",
        "c",
        &[
            ("0001-01-01 00:00+00", "0001-01-01 00:00:00.000000"),
            ("1960-06-01 12:00+02", "1960-06-01 10:00:00.000000"),
        ],
    ),
    ("interval", "c", &[("14 months -3 days 0.000001 seconds", "1 year 2 mons -3 days +00:00:00.000001")]),
    ("json", "c", &[("{ \"a\":1, \"a\":2 }", "{ \"a\":1, \"a\":2 }")]),
    ("jsonb", "c", &[("null", "null"), ("{\"n\":9007199254740993}", "{\"n\": 9007199254740993}")]),
    ("mood", "c", &[("glad", "glad")]),
    ("price", "toString((c, toTypeName(c)))", &[("1.25", "(1.25,'Nullable(Decimal(5, 2))')")]),
    ("inet", "c", &[("192.0.2.1", "192.0.2.1"), ("2001:db8::/32", "2001:db8::/32")]),
    ("vector(3)", "c", &[("[0.1,-2,3e30]", "[0.1,-2,3e30]")]),
    (
        "int4[]",
        ARRAY,
        &[
            ("{}", "([],'')"),
            ("{NULL}", "([NULL],'')"),
            ("{{1,2},{3,4}}", "([1,2,3,4],'[1:2][1:2]')"),
            ("[0:0]={7}", "([7],'[0:0]')"),
        ],
    ),
    ("text[]", ARRAY, &[("{\"\",NULL,\"NULL\"}", "(['',NULL,'NULL'],'')")]),
    ("price[]", ARRAY, &[("{1.25}", "([1.25],'')")]),
    ("mood[]", ARRAY, &[("{sad,NULL}", "(['sad',NULL],'')")]),
    ("pair[]", ARRAY, &[("{\"(1,)\",\"(,)\",NULL}", "(['(1,)','(,)',NULL],'')")]),
    ("pair", "c", &[("(,)", "(,)")]),
    ("tstzrange", "c", &[("[2024-01-01 01:00+01,)", "[\"2024-01-01 00:00:00+00\",)")]),
    ("point", "c", &[("(0.1,2)", "(0.1,2)")]),
    ("bit(3)", "c", &[("101", "101")]),
];

/// A value, or what it must give, brought within what the server can show.
fn within(version: ClickHouseVersion, kind: &str, text: &str) -> String {
    let ends = [
        ("0001-01-01", "1900-01-01"),
        ("9999-12-31", "2299-12-31"),
        ("-719162", "-25567"),
        ("2932896", "120529"),
    ];
    match (kind, text) {
        ("time", "24:00:00.000000") if !version.has_time => "1970-01-02 00:00:00.000000".to_owned(),
        ("time", "00:00:00.000001") if !version.has_time => format!("1970-01-01 {text}"),
        _ if version.has_all_years => text.to_owned(),
        ("date", "-infinity") => "1970-01-01".to_owned(),
        ("date", "-2147483648") => "0".to_owned(),
        _ => ends.iter().fold(text.to_owned(), |text, (far, near)| text.replace(far, near)),
    }
}

#[tokio::test]
async fn every_type_arrives_exact_by_first_load_and_by_stream() {
    let pipeline = Pipeline::new().await;
    let version = pipeline.clickhouse_version().await;
    let columns: Vec<String> =
        CASES.iter().enumerate().map(|(n, (kind, ..))| format!("c{n} {kind}")).collect();
    pipeline.sql("CREATE EXTENSION vector; CREATE TYPE mood AS ENUM ('sad', 'glad'); CREATE DOMAIN price AS numeric(5,2); CREATE TYPE pair AS (a int, b int)").await;
    pipeline.sql(&format!("CREATE TABLE items (id int PRIMARY KEY, {}); ALTER DATABASE {} SET TimeZone = 'America/New_York'", columns.join(", "), pipeline.name)).await;
    let insert = async |base: usize| {
        for row in 0..4 {
            let value = |(kind, _, values): &Case| {
                values
                    .get(row)
                    .map_or("NULL".to_owned(), |(value, _)| format!("$${}$$", within(version, kind, value)))
            };
            pipeline
                .sql(&format!(
                    "INSERT INTO items VALUES ({}, {})",
                    base + row,
                    CASES.iter().map(value).collect::<Vec<_>>().join(", ")
                ))
                .await;
        }
    };
    insert(0).await;
    pipeline.init("[[stream]]\nname = 'items'\ntable = 'items'").await;
    let _stage = pipeline.run();
    pipeline.wait().await;
    insert(10).await;
    pipeline.wait().await;

    let read = |(n, (_, how, _)): (usize, &Case)| {
        how.replace("c__", &format!("c{n}__"))
            .replace("(c,", &format!("(c{n},"))
            .replace("(c)", &format!("(c{n})"))
    };
    let reads: Vec<String> = CASES
        .iter()
        .enumerate()
        .map(|case| if case.1.1 == "c" { format!("c{}", case.0) } else { read(case) })
        .collect();
    let rows = pipeline
        .clickhouse(&format!(
            "SELECT {} FROM {{db}}.items__exact ORDER BY id SETTINGS session_timezone = 'Asia/Tokyo'",
            reads.join(", ")
        ))
        .await;
    assert_eq!(rows.lines().count(), 8);
    for (row, line) in rows.lines().enumerate() {
        for ((kind, how, values), got) in CASES.iter().zip(line.split('\t')) {
            let null = match (*kind, *how) {
                (_, ARRAY) => "([],NULL)",
                ("vector(3)", _) => "[]",
                ("price", _) => "(NULL,'Nullable(Decimal(5, 2))')",
                _ => "\\N",
            };
            let expected = values.get(row % 4).map_or(null, |(_, expected)| expected);
            assert_eq!(got, within(version, kind, expected), "{kind}, row {row}");
        }
    }

    // A foreign reader gets through every event, and an update to NULL leaves nothing of the older value.
    let schemas = pipeline.topic("_schemas").records();
    let first = pipeline
        .topic("items")
        .records()
        .iter()
        .map(|event| decode(&schemas, event))
        .find(|event| event["id"] == Value::Long(0))
        .unwrap();
    assert_eq!(
        (&first["c6"], &first["c17"]),
        (
            &Value::Decimal(apache_avro::Decimal::new([110_u8]).unwrap()),
            &Value::Date(within(version, "date", "-719162").parse().unwrap())
        )
    );
    pipeline.sql("UPDATE items SET c12 = NULL, c31 = NULL").await;
    pipeline.wait().await;
    assert_eq!(
        pipeline.clickhouse("SELECT count(c12), count(c31__shape), sum(length(c31)) FROM {db}.items").await,
        "0\t0\t0"
    );
}

#[tokio::test]
async fn a_value_that_clickhouse_cannot_hold_parks_its_row_and_hides_the_older_one() {
    let pipeline = Pipeline::new().await;
    pipeline
        .sql("CREATE TABLE items (id int PRIMARY KEY, amount numeric(5,2), at timestamptz, days date[])")
        .await;
    pipeline.sql("INSERT INTO items SELECT generate_series(1, 5)").await;
    pipeline.init("[[stream]]\nname = 'items'\ntable = 'items'").await;
    let _stage = pipeline.run();
    pipeline.wait().await;
    pipeline
        .sql(
            "UPDATE items SET amount = 'NaN' WHERE id = 1; UPDATE items SET at = '10000-01-01 00:00+00' WHERE id = 2;
             UPDATE items SET days = '{0001-12-31 BC}' WHERE id = 3; UPDATE items SET amount = 1 WHERE id = 4",
        )
        .await;
    assert_mentions(&pipeline.refused(&["wait", "--timeout", "2m"]).await, &["is parked"]);
    assert_mentions(
        &pipeline.ok(&["parked", "list"]).await,
        &["column amount: NaN", "column at: a year outside", "column days: a year outside"],
    );
    assert_eq!(pipeline.clickhouse("SELECT id FROM {db}.items ORDER BY id").await, "4\n5");
    pipeline.sql("UPDATE items SET amount = 0, at = NULL, days = NULL").await;
    pipeline.wait().await;
    pipeline.assert_equal("items", "id").await;
}

#[tokio::test]
async fn any_legal_identifier_works() {
    let names = [
        "select",
        "a b",
        "q\"uote",
        "back`tick",
        "back\\slash",
        "it's",
        "a.b",
        "a",
        "A",
        "what?",
        "{schema}",
        "$capture$",
        "%I %s",
        "línea\nbreak",
        "1st",
        "_seq",
        "_deleted",
        "_parked",
        "_part",
        "_x_a_20b",
        "tags__shape",
        "日本語",
        "--",
        "r",
        "k0",
        "size",
        "place",
        "live",
    ];
    let quoted = |name: &str| format!("\"{}\"", name.replace('"', "\"\""));
    let pipeline = Pipeline::new().await;
    let session = pipeline.session().await;
    let columns: Vec<String> = names.iter().map(|name| format!("{} text", quoted(name))).collect();
    let key: Vec<String> = names[..14].iter().map(|name| quoted(name)).collect();
    let table = "\"Odd.Schema\".\"My \"\"Table\"\" {schema}\"";
    session
        .sql(&format!(
            "CREATE SCHEMA \"Odd.Schema\"; CREATE TABLE {table} ({}, PRIMARY KEY ({}), tags int[])",
            columns.join(", "),
            key.join(", ")
        ))
        .await;
    let insert = |prefix: &str| {
        format!(
            "INSERT INTO {table} VALUES ({})",
            (0..names.len()).map(|n| format!("'{prefix}{n}'")).collect::<Vec<_>>().join(", ")
        )
    };
    session.sql(&insert("loaded")).await;
    pipeline.init(&format!("[[stream]]\nname = 'Odd-One'\ntable = '{table}'")).await;
    let _stage = pipeline.run();
    session.sql(&insert("streamed")).await;
    pipeline.wait().await;
    let copied = pipeline.clickhouse("SELECT * FROM {db}.`Odd-One` ORDER BY 1 FORMAT JSONEachRow").await;
    assert_eq!(copied.lines().count(), 2);
    for (line, prefix) in copied.lines().zip(["loaded", "streamed"]) {
        let row: serde_json::Value = serde_json::from_str(line).unwrap();
        names
            .iter()
            .enumerate()
            .for_each(|(n, name)| assert_eq!(row[name], format!("{prefix}{n}"), "{name:?} in {line}"));
    }
    pipeline.ok(&["reconcile", "--once"]).await;
}
