//! The same queries on both databases. Only what the manual lists may differ, and all that it lists does.

mod columns;
mod dialect;
mod queries;

use std::collections::BTreeSet;

use fastrand::Rng;
use tidemark_tests::Pipeline;

use self::columns::{ALL, Column, TYPES};
use self::dialect::Dialect;
use self::queries::{Query, SHAPES, Shape};

const ROWS: usize = 24;

fn insertion(table: &str, first: usize, random: &mut Rng) -> String {
    let value = |column: &Column, random: &mut Rng| {
        let mut one = || match random.u8(..7) {
            0 => "NULL".to_owned(),
            _ => format!("'{}'", random.choice(column.stored()).unwrap()),
        };
        let element = column.declared.split(" COLLATE").next().unwrap();
        if column.is_unnested { format!("ARRAY[{}, {}]::{element}[]", one(), one()) } else { one() }
    };
    let row = |id| {
        format!("({id}, {})", ALL.iter().map(|column| value(column, random)).collect::<Vec<_>>().join(", "))
    };
    format!("INSERT INTO {table} VALUES {};", (first..first + ROWS).map(row).collect::<Vec<_>>().join(", "))
}

/// Half of the rows arrive by the first load. Returns a pin that has them all.
async fn fill(pipeline: &Pipeline, random: &mut Rng) -> i64 {
    let definition = |(place, column): (usize, &Column)| match column.declared.split_once(" COLLATE") {
        _ if !column.is_unnested => format!("c{place} {}", column.declared),
        Some((element, collation)) => format!("c{place} {element}[] COLLATE{collation}"),
        None => format!("c{place} {}[]", column.declared),
    };
    let columns = ALL.iter().enumerate().map(definition).collect::<Vec<_>>().join(", ");
    pipeline
        .sql(&format!(
            "{TYPES}; CREATE TABLE a (id int PRIMARY KEY, {columns}); CREATE TABLE b (LIKE a INCLUDING ALL)"
        ))
        .await;
    pipeline
        .sql(&format!("SET TimeZone = UTC; {}{}", insertion("a", 0, random), insertion("b", 0, random)))
        .await;
    pipeline
        .init(
            "[[stream]]\nname = 'a'\ntable = 'a'\npin_retention = '1h'\n[[stream]]\nname = 'b'\ntable = 'b'",
        )
        .await;
    let stage = pipeline.run();
    pipeline.wait().await;
    pipeline.sql(&format!("SET TimeZone = UTC; {}", insertion("a", ROWS, random))).await;
    let pin = pipeline.wait().await;
    stage.stop().await;
    pin
}

/// Without the zeros that end a fraction.
fn plainly(answer: &str) -> Vec<String> {
    let cell = |cell: &str| {
        if cell.contains('.') { cell.trim_end_matches('0').trim_end_matches('.') } else { cell }.to_owned()
    };
    answer.lines().map(|row| row.split('\t').map(cell).collect::<Vec<_>>().join(" ")).collect()
}

#[tokio::test]
async fn random_queries_give_postgresqls_answers_once_written_as_the_manual_says() {
    let seed = std::env::var("TIDEMARK_TEST_SEED").map_or(16, |seed| seed.parse().unwrap());
    let (pipeline, random, rules) = (Pipeline::new().await, &mut Rng::with_seed(seed), dialect::rules());
    let (pin, session) = (fill(&pipeline, random).await, pipeline.session().await);
    session.sql("SET TimeZone = UTC").await;
    let role = pipeline.ok(&["init", "--print", "readers"]).await;
    let profile = role.split_once(" SETTINGS ").unwrap().1.split_once(';').unwrap().0;
    let ask = async |sql: &str| {
        pipeline.try_clickhouse(&format!("{sql} SETTINGS {profile}")).await.map(|it| plainly(&it))
    };

    let (mut needed, mut differences, mut compared) = (BTreeSet::new(), Vec::new(), 0);
    for (column, shape) in (0..ALL.len()).flat_map(|column| SHAPES.iter().map(move |shape| (column, *shape)))
    {
        // These are the same for every type.
        if matches!(shape, Shape::Rollup | Shape::OverNoRow | Shape::Join("FULL JOIN")) && random.u8(..4) > 0
        {
            continue;
        }
        let view =
            if random.u8(..8) == 0 { format!("{{db}}.a_at(watermark = {pin})") } else { "{db}.a".to_owned() };
        let (seed, sources, views) =
            (random.u64(..), ["a", "b"].map(str::to_owned), [view, "{db}.b".to_owned()]);
        let sql = |tables: &[String; 2], dialect: &Dialect<'_>| {
            Query { column, shape, seed, tables, dialect }.sql()
        };
        let Some(source) = sql(&sources, &Dialect::new(&[], None)) else { continue };
        let (expected, dialect) = (plainly(&session.sql(&source).await), Dialect::new(&rules, None));
        if let Some(copy) = sql(&views, &dialect) {
            compared += 1;
            let answer = ask(&copy).await;
            let is_refused_by_design = matches!(shape, Shape::Correlated) && answer.is_err();
            if answer.as_ref() != Ok(&expected) && !is_refused_by_design {
                differences.push(format!(
                    "{}: {source}\n  {expected:?}\n{copy}\n  {answer:?}",
                    ALL[column].declared
                ));
            }
        }
        for rule in dialect.used.take().into_iter().filter(|rule| !needed.contains(rule)).collect::<Vec<_>>()
        {
            if let Some(naive) = sql(&views, &Dialect::new(&rules, Some(rule))) {
                needed.extend(ask(&naive).await.is_ok_and(|answer| answer != expected).then_some(rule));
            }
        }
    }
    assert!(
        differences.is_empty(),
        "seed {seed}: {} of {compared} differ:\n{}",
        differences.len(),
        differences.join("\n\n")
    );
    let idle: Vec<_> =
        (0..rules.len()).filter(|rule| !needed.contains(rule)).map(|rule| &rules[rule]).collect();
    assert!(idle.is_empty(), "seed {seed}: these make no difference: {idle:#?}");
}
