//! From the file's patterns to streams. Only `init` expands them, since the producer may make no trigger.

use std::collections::{BTreeMap, BTreeSet};

use tidemark_connect::config::Config;
use tidemark_connect::postgres::Postgres;
use tidemark_connect::{Error, Result};
use tidemark_schemas::binding::{Binding, Problem};
use tidemark_schemas::patterns::{Candidate, TablesSpec, matching};
use tidemark_schemas::spec::StreamSpec;

use crate::store::Store;
use crate::streams::StreamState;
use crate::survey::Survey;

pub async fn candidates(postgres: &Postgres, with_columns: bool) -> Result<Vec<Candidate>> {
    let candidate = |row: tokio_postgres::Row| Candidate {
        oid: row.get(0),
        schema: row.get(1),
        name: row.get(2),
        is_partitioned: row.get(3),
        columns: row.get(4),
    };
    Ok(postgres
        .query(include_str!("../sql/candidates.sql"), &[&with_columns])
        .await?
        .into_iter()
        .map(candidate)
        .collect())
}

/// A table that an installed pattern matches, and that has no stream.
#[derive(Clone, Debug)]
pub struct Uncaptured {
    /// The name that it will get.
    pub stream: String,
    pub problem: Problem,
}

/// All the streams that the file asks for.
pub struct Expansion {
    pub specs: Vec<StreamSpec>,
    pub warnings: Vec<Problem>,
}

/// The table as a pattern saw it. A marker that was renamed counts under its old name, so that it is not passed over in silence.
fn candidate_of(binding: &Binding) -> Candidate {
    let table = &binding.source.table;
    let markers = binding.spec.soft_delete.iter().chain(&binding.spec.expiry);
    Candidate {
        oid: table.oid,
        schema: table.schema.clone(),
        name: table.name.clone(),
        is_partitioned: table.kind == 'p',
        columns: table.own_columns().map(|column| &column.name).chain(markers).cloned().collect(),
    }
}

/// Whether `init` would give an installed stream the specification that it has.
pub(crate) fn is_as_asked(config: &Config, binding: &Binding) -> bool {
    let (named, table) =
        (config.streams.iter().find(|spec| spec.name == binding.name()), candidate_of(binding));
    match matching(&config.tables, &table).ok().flatten().filter(|_| binding.spec.matched.is_some()) {
        Some(tables) => tables.stream(&table, named) == binding.spec,
        None => named == Some(&binding.spec),
    }
}

impl Store {
    pub async fn uncaptured(&self, patterns: &[TablesSpec], survey: &Survey) -> Result<Vec<Uncaptured>> {
        if patterns.is_empty() {
            return Ok(Vec::new());
        }
        let tables = survey.streams.iter().map(|stream| &stream.binding().source.table);
        let captured: BTreeSet<_> = tables.map(|table| (&table.schema, &table.name)).collect();
        let uncaptured = |table: Candidate| {
            let pattern = patterns
                .iter()
                .find(|it| !captured.contains(&(&table.schema, &table.name)) && it.matches(&table))?;
            let cause = format!("table {table} matches a pattern, and is not captured yet");
            Some(Uncaptured {
                stream: pattern.name_of(&table),
                problem: Problem::new(cause, "run `tidemark init`, or add it to `except`"),
            })
        };
        Ok(candidates(self, false).await?.into_iter().filter_map(uncaptured).collect())
    }

    pub async fn expand(&self, config: &Config, installed: &[StreamState]) -> Result<Expansion> {
        let mut expansion = Expansion { specs: config.streams.clone(), warnings: Vec::new() };
        if !config.tables.is_empty() {
            let mut tables = candidates(self, true).await?;
            self.keep_renamed_markers(&mut tables, installed).await?;
            let mut named = Vec::new();
            for spec in &config.streams {
                named.push(
                    self.find_relation(&spec.table).await.map_err(|error| error.of_stream(&spec.name))?,
                );
            }
            for table in &tables {
                let Some(pattern) = matching(&config.tables, table)? else { continue };
                for (spec, _) in expansion.specs.iter_mut().zip(&named).filter(|(_, oid)| **oid == table.oid)
                {
                    *spec = pattern.stream(table, Some(spec));
                }
                expansion.specs.extend((!named.contains(&table.oid)).then(|| pattern.stream(table, None)));
            }
            expansion.warnings =
                check_patterns(config, &tables, self.installed().await?.map(|state| state.patterns))?;
        }
        if expansion.specs.is_empty() {
            let database: String = self.one("SELECT current_database()::text", &[]).await?.get(0);
            return Err(Error::refused(
                format!("no table of database {database:?} matches `include`"),
                "`tidemark discover` lists its tables; also check the database in TIDEMARK_POSTGRES_URL",
            ));
        }
        self.check_distinct(&expansion.specs)?;
        Ok(expansion)
    }

    async fn keep_renamed_markers(&self, tables: &mut [Candidate], installed: &[StreamState]) -> Result<()> {
        const EXISTS: &str =
            "SELECT FROM pg_attribute WHERE (attrelid, attnum) = ($1, $2) AND NOT attisdropped";
        for Binding { spec, schema, source, .. } in installed.iter().map(|state| &state.binding) {
            for marker in spec.soft_delete.iter().chain(&spec.expiry).filter(|_| source.view.is_none()) {
                let table =
                    tables.iter_mut().find(|it| it.oid == source.table.oid && !it.columns.contains(marker));
                let Some((table, column)) = table.zip(schema.columns().find(|it| it.name == *marker)) else {
                    continue;
                };
                if self.optional(EXISTS, &[&table.oid, &i64::from(column.attribute)]).await?.is_some() {
                    table.columns.push(marker.clone());
                }
            }
        }
        Ok(())
    }

    fn check_distinct(&self, specs: &[StreamSpec]) -> Result<()> {
        let mut names = BTreeMap::new();
        // Kafka takes `.` and `_` for the same character.
        let mut topics = BTreeMap::from(
            [self.names.progress_topic(), self.names.schemas_topic()]
                .map(|it| (it.replace('.', "_"), "Tidemark itself")),
        );
        for spec in specs {
            let topic = self.names.topic(&spec.name, spec.topic.as_deref());
            let (other, what, mend) = match (
                names.insert(&spec.name, &*spec.table),
                topics.insert(topic.replace('.', "_"), &spec.table),
            ) {
                (Some(other), _) => (
                    other,
                    format!("stream {}", spec.name),
                    "give one a [[stream]] with another `name`, or its own [[tables]] with a `prefix`",
                ),
                (_, Some(other)) => (other, format!("topic {topic}"), "give one another `topic`"),
                _ => continue,
            };
            return Err(Error::refused(format!("{other} and {} would both get {what}", spec.table), mend));
        }
        match specs.iter().find(|spec| {
            spec.name.strip_suffix("_at").is_some_and(|stem| specs.iter().any(|it| it.name == stem))
        }) {
            Some(spec) => Err(Error::refused(
                format!("the name {} is kept for another stream's pinned view", spec.name),
                "choose another",
            )),
            None => Ok(()),
        }
    }
}

/// A name that is mistyped would export what it was to keep out. One that is installed may just have lost its column.
fn check_patterns(
    config: &Config,
    tables: &[Candidate],
    installed: Option<Vec<TablesSpec>>,
) -> Result<Vec<Problem>> {
    let (installed, mut warnings) = (installed.unwrap_or_default(), Vec::new());
    for spec in &config.tables {
        let matched = || tables.iter().filter(|table| spec.matches(table));
        for pattern in
            spec.exclude.iter().filter(|it| !installed.iter().any(|known| known.exclude.contains(it)))
        {
            let has_it = |table: &Candidate| {
                pattern.of_columns(table).is_some_and(|it| table.columns.iter().any(|name| it.matches(name)))
            };
            if !pattern.last().text.contains(['*', '?']) && !matched().any(has_it) {
                return Err(Error::refused(
                    format!("`exclude` has {pattern}, which is no column of a table that matches"),
                    "check its spelling; for a column that has yet to come, end it with `*`",
                ));
            }
        }
        for (key, patterns) in [("include", &spec.include), ("except", &spec.except)] {
            let idle = patterns.iter().filter(|pattern| !tables.iter().any(|table| pattern.matches(table)));
            warnings.extend(idle.map(|pattern| {
                Problem::new(
                    format!("`{key}` has {pattern}, which matches no table"),
                    "check its spelling; a partition goes with its parent",
                )
            }));
        }
        for (key, marker) in [("soft_delete", &spec.soft_delete), ("expiry", &spec.expiry)] {
            let idle = marker.iter().filter(|name| !matched().any(|table| table.columns.contains(name)));
            warnings.extend(idle.map(|name| {
                Problem::new(
                    format!("`{key}` is {name:?}, which no table that matches has"),
                    "check its spelling",
                )
            }));
        }
    }
    Ok(warnings)
}
