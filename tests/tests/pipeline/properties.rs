//! Random values of every mapped type go from PostgreSQL to ClickHouse. On the way, each event must be the very
//! bytes that `apache-avro` writes for them.

use std::collections::HashMap;

use apache_avro::Schema;
use apache_avro::types::Value;
use apache_avro::writer::datum::GenericDatumWriter;
use fastrand::Rng;
use tidemark_tests::Pipeline;

use crate::random_values::{DEFINITIONS, Sample, Type, scalars, vector};

const ROWS: usize = 120;
const FRAME_BYTES: usize = 10;

#[derive(Clone, Copy, Debug, PartialEq)]
enum Form {
    Required,
    Nullable,
    Array,
    Vector,
}

struct Column<'a> {
    name: String,
    of: &'a Type,
    form: Form,
}

/// A column's value in one row. An array has two Avro fields.
struct Cell {
    postgres: String,
    avro: Vec<(String, Value)>,
    clickhouse: String,
}

fn optional(value: Option<Value>) -> Value {
    Value::Union(value.is_some().into(), Box::new(value.unwrap_or(Value::Null)))
}

impl Column<'_> {
    fn definition(&self) -> String {
        let suffix = match self.form {
            Form::Required => " NOT NULL",
            Form::Array => "[]",
            Form::Nullable | Form::Vector => "",
        };
        format!("{} {}{suffix}", self.name, self.of.name)
    }

    fn read(&self) -> String {
        let name = &self.name;
        let print = |value: &str| {
            format!(
                "if(isNull({value}), 'NULL', {})",
                self.of.read.replace('$', &format!("assumeNotNull({value})"))
            )
        };
        match self.form {
            Form::Required | Form::Vector => self.of.read.replace('$', name),
            Form::Nullable => print(name),
            Form::Array => format!(
                "concat(ifNull({name}__shape, 'NULL'), '=', arrayStringConcat(arrayMap(x -> {}, {name}), ','))",
                print("x")
            ),
        }
    }

    /// Also gives NULL, if it may.
    fn element(&self, random: &mut Rng) -> Sample {
        let (sample, kind) = ((self.of.draw)(random), &self.of.name);
        if self.form == Form::Required || random.u8(..6) > 0 {
            let postgres = format!("({})::{kind}", sample.postgres);
            return Sample { postgres, avro: optional(Some(sample.avro)), ..sample };
        }
        let clickhouse = if self.form == Form::Vector { "" } else { "NULL" }.to_owned();
        Sample { postgres: format!("NULL::{kind}"), avro: optional(None), clickhouse }
    }

    fn draw(&self, random: &mut Rng) -> Cell {
        if self.form != Form::Array {
            let Sample { postgres, avro, clickhouse } = self.element(random);
            return Cell { postgres, avro: vec![(self.name.clone(), avro)], clickhouse };
        }
        // The longest has a count of two bytes, in Avro and in RowBinary.
        let (length, shape) = match random.u8(..100) {
            0 => (130, Some("")),
            1..15 => (0, None),
            15..30 => (2 * random.usize(1..3), Some("[1:2]")),
            _ => (random.usize(..4), Some("")),
        };
        let elements: Vec<Sample> = (0..length).map(|_| self.element(random)).collect();
        let array = |elements: &[Sample]| {
            let elements: Vec<_> = elements.iter().map(|element| element.postgres.as_str()).collect();
            format!("ARRAY[{}]::{}[]", elements.join(", "), self.of.name)
        };
        let (first, second) = elements.split_at(length / 2);
        let (postgres, shape) = match shape {
            None => ("NULL".to_owned(), None),
            Some("") => (array(&elements), Some(String::new())),
            Some(rows) => (
                format!("ARRAY[{}, {}]", array(first), array(second)),
                Some(format!("{rows}[1:{}]", length / 2)),
            ),
        };
        let (avro, printed): (Vec<_>, Vec<_>) =
            elements.into_iter().map(|one| (one.avro, one.clickhouse)).unzip();
        Cell {
            postgres,
            clickhouse: format!("{}={}", shape.as_deref().unwrap_or("NULL"), printed.join(",")),
            avro: vec![
                (self.name.clone(), optional(shape.is_some().then_some(Value::Array(avro)))),
                (format!("{}__shape", self.name), optional(shape.map(Value::String))),
            ],
        }
    }
}

fn seeded() -> Rng {
    Rng::with_seed(
        std::env::var("TIDEMARK_TEST_SEED").map_or(1, |seed| seed.parse().expect("a seed is a number")),
    )
}

fn assert_events_are_the_oracles(pipeline: &Pipeline, rows: &[Vec<Cell>]) {
    let records = pipeline.topic("_schemas").records().into_iter().map(|record| record.json());
    let avro = records.map(|record| record["avro"].clone()).find(|avro| avro["name"] == "items_event");
    let avro = avro.expect("the schema is published");
    let marker = format!("_schema_{}", avro["tidemark.digest"].as_str().unwrap());
    let schema = Schema::parse(avro).unwrap();
    let oracle = GenericDatumWriter::builder(&schema).build().unwrap();
    let reader = apache_avro::reader::datum::GenericDatumReader::builder(&schema).build().unwrap();
    let events: HashMap<_, _> =
        pipeline.topic("items").records().into_iter().map(|event| (event.key.clone(), event)).collect();
    for (id, row) in rows.iter().enumerate() {
        let event = &events[&format!("[\"{id}\"]")];
        let ours = &event.value.as_ref().unwrap()[FRAME_BYTES..];
        let Value::Record(decoded) = reader.read_value(&mut &ours[..]).unwrap() else { panic!("no record") };
        let as_sent = |name: &str| decoded.iter().find(|(field, _)| field == name).unwrap().1.clone();
        let marks = [
            ("id", Value::Long(id as i64)),
            ("_seq", event.seq().into()),
            ("_deleted", false.into()),
            ("_parked", optional(None)),
            ("_queued_at", as_sent("_queued_at")),
            ("_origin", as_sent("_origin")),
            (&marker, Value::Null),
        ];
        let marks = marks.map(|(name, value)| (name.to_owned(), value));
        let mut expected = Vec::new();
        let record = Value::Record(row.iter().flat_map(|cell| cell.avro.clone()).chain(marks).collect());
        oracle.write_value(&mut expected, record).unwrap();
        let alike = ours.iter().zip(&expected).take_while(|(ours, expected)| ours == expected).count();
        assert!(ours == expected, "row {id} differs from byte {alike}: {:02x?}", &ours[alike..]);
    }
}

#[tokio::test]
async fn random_values_of_every_type_arrive_exact_as_columns_and_as_keys() {
    let (mut random, scalars, vector) = (seeded(), scalars(), vector());
    let forms =
        scalars.iter().flat_map(|of| [Form::Required, Form::Nullable, Form::Array].map(|form| (of, form)));
    let column = |(n, (of, form))| Column { name: format!("c{n}"), of, form };
    let columns: Vec<Column> = forms.chain([(&vector, Form::Vector)]).enumerate().map(column).collect();
    let mut draw_row = |_| columns.iter().map(|column| column.draw(&mut random)).collect();
    let rows: Vec<Vec<Cell>> = (0..ROWS).map(&mut draw_row).collect();
    let each = |columns: &[&Column], show: fn(&Column) -> String| {
        columns.iter().map(|column| show(column)).collect::<Vec<_>>().join(", ")
    };
    let all: Vec<&Column> = columns.iter().collect();
    // A key travels through the outbox as text, and `json` has no equality.
    let keys: Vec<&Column> =
        columns.iter().filter(|column| column.form == Form::Required && column.of.name != "json").collect();
    let key = each(&keys, |column| column.name.clone());

    let pipeline = Pipeline::new().await;
    pipeline.sql(DEFINITIONS).await;
    pipeline
        .sql(&format!(
            "CREATE TABLE items (id int PRIMARY KEY, {})",
            each(&all, |column| column.definition())
        ))
        .await;
    pipeline
        .sql(&format!(
            "CREATE TABLE keyed (id int, {}, PRIMARY KEY ({key}))",
            each(&keys, |column| column.definition())
        ))
        .await;
    let insert = async |ids: std::ops::Range<usize>| {
        let session = pipeline.session().await;
        for id in ids {
            let values: Vec<_> = rows[id].iter().map(|cell| cell.postgres.as_str()).collect();
            let row = format!("INSERT INTO items VALUES ({id}, {}) RETURNING id, {key}", values.join(", "));
            session.sql(&format!("WITH row AS ({row}) INSERT INTO keyed SELECT * FROM row")).await;
        }
    };
    insert(0..ROWS / 2).await;
    pipeline
        .init("[[stream]]\nname = 'items'\ntable = 'items'\n[[stream]]\nname = 'keyed'\ntable = 'keyed'")
        .await;
    let _stage = pipeline.run();
    pipeline.wait().await;
    insert(ROWS / 2..ROWS).await;
    pipeline.sql("DELETE FROM keyed WHERE id % 3 = 0").await;
    pipeline.wait().await;

    assert_events_are_the_oracles(&pipeline, &rows);
    let kept = (0..ROWS).filter(|id| id % 3 > 0).collect();
    for (table, read, ids) in [("items", all, (0..ROWS).collect::<Vec<_>>()), ("keyed", keys, kept)] {
        let sql =
            format!("SELECT {} FROM {{db}}.{table}__exact ORDER BY id", each(&read, |column| column.read()));
        let copied = pipeline.clickhouse(&sql).await;
        assert_eq!(copied.lines().count(), ids.len(), "rows of {table}");
        for (id, line) in ids.into_iter().zip(copied.lines()) {
            let cells = columns.iter().zip(&rows[id]);
            let cells = cells.filter(|(column, _)| read.iter().any(|read| read.name == column.name));
            for ((column, cell), got) in cells.zip(line.split('\t')) {
                assert_eq!(got, cell.clickhouse, "{table}, {}: {}", column.definition(), cell.postgres);
            }
        }
    }
    // The reconciler reads RowBinary back, and turns keys into text again.
    pipeline.ok(&["reconcile", "--once"]).await;
}
