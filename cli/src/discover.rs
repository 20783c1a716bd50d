//! `discover`: prints a configuration file for a database, with what is left to decide as comments.

use std::collections::{BTreeMap, BTreeSet};

use bytesize::ByteSize;
use tidemark_connect::postgres::PostgresEndpoint;
use tidemark_connect::{Error, Result};
use tidemark_control::Store;
use tidemark_control::discovery::{Discovery, Found};
use tidemark_schemas::keyless::MAX_SCANNED_BYTES;
use tidemark_schemas::names::{MAX_PIPELINE_LENGTH, Names, check_name};
use tidemark_schemas::patterns::{Candidate, Pattern, TablesSpec};
use tidemark_schemas::postgres::ident;

use crate::output::{self, counted};

const LARGEST: usize = 5;

pub async fn run(include: Vec<Pattern>) -> Result<()> {
    let store = Store::connect(&PostgresEndpoint::from_environment()?, &Names::new("discover")).await?;
    let everything = || Pattern::try_from("*".to_owned()).into_iter().collect();
    let asked = TablesSpec {
        include: if include.is_empty() { everything() } else { include.clone() },
        ..TablesSpec::default()
    };
    let found = store.discover(&asked).await?;
    if found.tables.iter().all(|table| table.binding.is_err()) {
        let refused = found.tables.iter().find_map(|it| Some((&it.table, it.binding.as_ref().err()?)));
        return Err(refused.map_or_else(
            || {
                Error::refused(
                    format!("database {:?} has no table that matches", found.database),
                    "check the patterns, and the database in TIDEMARK_POSTGRES_URL",
                )
            },
            |(table, problem)| {
                Error::from(problem.clone()).during(format!("no table can be copied, such as {table}"))
            },
        ));
    }
    output::script(file(&found, &include).join("\n"));
    Ok(())
}

/// A pattern for that name alone. Without quotes it would also match the name in another case.
fn exactly(names: &[&str], all: &[Found]) -> String {
    let has_twin = |name: &str| {
        let mut known =
            all.iter().flat_map(|it| [&it.table.schema, &it.table.name].into_iter().chain(&it.table.columns));
        known.any(|other| other != name && other.eq_ignore_ascii_case(name))
    };
    let is_plain =
        |name: &str| name.chars().all(|c| c.is_ascii_alphanumeric() || c == '_') && !has_twin(name);
    names
        .iter()
        .map(|name| if is_plain(name) { (*name).to_owned() } else { ident(name) })
        .collect::<Vec<_>>()
        .join(".")
}

/// JSON's strings are TOML's, but for one character.
fn string(text: &str) -> String {
    serde_json::Value::from(text).to_string().replace('\x7f', "\\u007f")
}

/// A name may have a line break, which would end the comment.
fn comment(text: impl std::fmt::Display) -> String {
    format!("# {}", output::printable(&text.to_string()).replace('\n', " ")).trim_end().to_owned()
}

fn file(Discovery { database, tables, others }: &Discovery, include: &[Pattern]) -> Vec<String> {
    let (bytes, rows) = tables.iter().fold((0, 0), |(bytes, rows), it| (bytes + it.bytes, rows + it.rows));
    // Rows are counted as they are written, and pages only by VACUUM and ANALYZE.
    let size = |bytes, rows| match bytes {
        0 => format!("about {}", counted(rows, "row")),
        _ => format!("about {}, {}", counted(rows, "row"), ByteSize(bytes)),
    };
    let mut lines = vec![comment(format_args!(
        "Database {database}: {}, {}.",
        counted(tables.len() as u64, "table"),
        size(bytes, rows)
    ))];
    let name = if check_name(database, MAX_PIPELINE_LENGTH).is_ok() { database } else { "copy" };
    lines.push(format!("name = {}", string(name)));
    for (include, prefix, members) in groups(tables, include) {
        lines.extend(block(&include, prefix, &members, tables));
    }
    let copied = || tables.iter().filter_map(|it| Some((it, it.binding.as_ref().ok()?)));
    let mut section = |title: &str, items: Vec<String>| {
        if !items.is_empty() {
            lines.extend(
                [String::new(), comment(title)]
                    .into_iter()
                    .chain(items.iter().map(|it| comment(format_args!("  {it}")))),
            );
        }
    };
    let limit = ByteSize(MAX_SCANNED_BYTES as u64);
    section(
        "These have no unique key. They are copied with their duplicates, and need `tidemark init` after a column is added, dropped or renamed:",
        copied()
            .filter(|(_, binding)| binding.keyless.is_some())
            .map(|(it, binding)| match binding.when_too_large() {
                Some(problem) => format!(
                    "{}: read whole for each change, and refused above {limit}; {}",
                    it.table, problem.mend
                ),
                None => it.table.to_string(),
            })
            .collect(),
    );
    section(
        "These have row-level security. The copy has every row and no policy, so limit who reads it, or add them to `except`:",
        copied()
            .filter(|(_, binding)| binding.source.secured_tables().next().is_some())
            .map(|(it, _)| it.table.to_string())
            .collect(),
    );
    section(
        "These are partitioned. A dropped partition's rows leave the copy too, unless you set `archive = true`:",
        copied().filter(|(it, _)| it.table.is_partitioned).map(|(it, _)| it.table.to_string()).collect(),
    );
    section(
        "This role does not own these, so have their owner run what `tidemark init --print` shows:",
        copied().filter(|(it, _)| !it.is_owned).map(|(it, _)| it.table.to_string()).collect(),
    );
    section(
        "These are not tables, and are not copied. A [[stream]] can read a `view` of its table:",
        others.iter().map(|(relation, kind)| format!("{relation} ({kind})")).collect(),
    );
    let mut largest: Vec<_> = copied().map(|(it, _)| it).filter(|it| it.rows > 0).collect();
    largest.sort_by_key(|it| std::cmp::Reverse((it.rows, it.bytes)));
    section(
        "The largest, by PostgreSQL's statistics. The first load reads them whole:",
        largest.iter().take(LARGEST).map(|it| format!("{}: {}", it.table, size(it.bytes, it.rows))).collect(),
    );
    lines
}

/// Each `[[tables]]`: what it includes, its schema if that is its prefix, and its tables. A schema whose names another
/// has taken gets one of its own.
fn groups<'a>(
    tables: &'a [Found],
    include: &[Pattern],
) -> Vec<(Vec<String>, Option<&'a str>, Vec<&'a Found>)> {
    let mut by_schema = BTreeMap::<_, Vec<_>>::new();
    tables.iter().for_each(|it| {
        by_schema.entry((it.table.schema != "public", &*it.table.schema)).or_default().push(it)
    });
    let (mut groups, mut taken) = (vec![(Vec::new(), None, Vec::new())], BTreeSet::new());
    for ((_, schema), members) in by_schema {
        let is_used = |pattern: &&Pattern| members.iter().any(|it| pattern.matches(&it.table));
        let mut names: Vec<_> =
            include.iter().filter(is_used).map(|pattern| pattern.last().to_string()).collect();
        names.extend(include.is_empty().then(|| "*".to_owned()));
        let patterns = names.iter().map(|name| format!("{}.{name}", exactly(&[schema], tables)));
        if members.iter().any(|it| taken.contains(&it.table.name)) {
            groups.push((patterns.collect(), Some(schema), members));
        } else {
            taken.extend(members.iter().map(|it| &it.table.name));
            groups[0].0.extend(patterns);
            groups[0].2.extend(members);
        }
    }
    groups
}

fn block(include: &[String], prefix: Option<&str>, members: &[&Found], all: &[Found]) -> Vec<String> {
    let include: Vec<_> = include.iter().map(|pattern| string(pattern)).collect();
    let mut lines =
        vec![String::new(), "[[tables]]".to_owned(), format!("include = [{}]", include.join(", "))];
    lines.extend(prefix.map(|schema| {
        format!(
            "prefix = {} {}",
            string(&format!("{schema}_")),
            comment("another schema has some of these names")
        )
    }));
    let mut list = |key: &str, title: &str, items: Vec<String>| {
        if !items.is_empty() {
            lines.extend(
                [comment(title), format!("{key} = [")].into_iter().chain(items).chain(["]".to_owned()]),
            );
        }
    };
    let named = |Candidate { schema, name, .. }: &Candidate, column: Option<&String>| {
        let names: Vec<&str> = [schema, name].into_iter().chain(column).map(String::as_str).collect();
        format!("    {},", string(&exactly(&names, all)))
    };
    let refused = members
        .iter()
        .filter_map(|it| Some(format!("{} {}", named(&it.table, None), comment(it.binding.as_ref().err()?))));
    list("except", "These cannot be copied as they are.", refused.collect());
    let copied = members.iter().filter(|it| it.binding.is_ok());
    let secrets = copied.flat_map(|it| it.secrets.iter().map(|column| named(&it.table, Some(column))));
    list(
        "exclude",
        "By their names, these hold secrets. Take out those that do not, and add any other that must stay in PostgreSQL.",
        secrets.collect(),
    );
    lines
}
