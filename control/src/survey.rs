//! Compares what the pipeline has stored about its tables with what the catalog says now.

use std::collections::BTreeSet;

use tidemark_connect::{Error, Result};
use tidemark_schemas::binding::{Binding, Problem};
use tidemark_schemas::evolve::{Evolution, rebuild_mend};
use tidemark_schemas::postgres::outbox::Outbox;
use tidemark_schemas::postgres::{ddl, render};
use tidemark_schemas::source::{Relation, Source};
use tidemark_schemas::stream::StreamSchema;

use crate::migrations::check_format;
use crate::pipeline::PipelineState;
use crate::store::Store;
use crate::streams::StreamState;

const STAMP: &str = include_str!("../sql/stamp.sql");

#[derive(Clone, Debug)]
pub struct Surveyed {
    pub state: StreamState,
    /// A change that has yet to be stored, or the reason why the stream cannot follow its table.
    pub change: Result<Option<Evolution>, Problem>,
    /// Its change then waits, so that its view stays as it is.
    pub is_paused: bool,
}

impl Surveyed {
    /// As it is stored.
    pub fn binding(&self) -> &Binding {
        &self.state.binding
    }

    /// As it will be once any change is stored.
    pub fn current(&self) -> &Binding {
        self.change
            .as_ref()
            .ok()
            .and_then(Option::as_ref)
            .map_or(self.binding(), |evolution| &evolution.binding)
    }

    pub fn change_to_store(&self) -> Option<&Evolution> {
        self.change.as_ref().ok()?.as_ref().filter(|_| !self.is_paused)
    }

    pub fn blocked(&self) -> Option<&Problem> {
        self.change.as_ref().err()
    }
}

#[derive(Clone, Debug)]
pub struct Survey {
    pub pipeline: PipelineState,
    pub outbox: Outbox,
    pub streams: Vec<Surveyed>,
    watched: Watched,
    stamp: String,
}

#[derive(Clone, Debug, Default, PartialEq)]
struct Watched {
    /// Those whose columns are read.
    relations: Vec<u32>,
    members: Vec<u32>,
    types: Vec<u32>,
    functions: Vec<u32>,
    /// The names of the streams that lack a table or a view, which has no catalog rows to stamp.
    absent: Vec<String>,
    /// The one stream that is surveyed, if not all.
    only: Option<String>,
}

impl Watched {
    fn of(&self, states: &[StreamState], sources: &[Result<Source, Problem>], outbox: &Outbox) -> Self {
        let relations = sources.iter().flatten().flat_map(|source| source.view.iter().chain([&source.table]));
        let adopted = outbox.mapping.is_some().then_some(&outbox.relation);
        let mut found = Self::over(&relations.chain(adopted).collect::<Vec<_>>());
        // Of Tidemark's own outbox only the columns, so that giving its space back is no change.
        found.relations.push(outbox.relation.oid);
        let absent = states.iter().zip(sources).filter(|(_, source)| source.is_err());
        found.absent = absent.flat_map(|(state, _)| names_of(&state.binding.source)).collect();
        Self { only: self.only.clone(), ..found }
    }

    fn over(relations: &[&Relation]) -> Self {
        let all = |of: fn(&Relation) -> Vec<u32>| {
            relations.iter().flat_map(|relation| of(relation)).collect::<BTreeSet<_>>().into_iter().collect()
        };
        Self {
            relations: all(|it| {
                it.members.values().flat_map(|member| member.outline.reads()).chain([it.oid]).collect()
            }),
            members: all(|it| it.members.keys().copied().collect()),
            types: all(|it| it.types.clone()),
            functions: all(|it| it.functions.clone()),
            ..Self::default()
        }
    }
}

fn names_of(source: &Source) -> [String; 2] {
    [source.table.sql_name(), source.relation().sql_name()]
}

/// Gives all the streams that need a rebuild the one command that makes it.
fn share_rebuild(streams: &mut [Surveyed]) {
    let needs_it = |stream: &&mut Surveyed| {
        stream.blocked().is_some_and(|problem| problem.needs_rebuild) && !stream.binding().spec.is_implied()
    };
    let blocked: Vec<_> = streams.iter_mut().filter(needs_it).collect();
    let mend = rebuild_mend(&blocked.iter().map(|stream| stream.binding().name()).collect::<Vec<_>>());
    for problem in blocked.into_iter().filter_map(|stream| stream.change.as_mut().err()) {
        problem.mend.clone_from(&mend);
    }
}

/// Offers the names that are most alike.
pub fn no_such_stream(name: &str, mut known: Vec<&str>) -> Error {
    const OFFERED: usize = 10;
    let more = if known.len() > OFFERED { ", and those that `tidemark status --all` lists" } else { "" };
    if known.len() > OFFERED {
        known.sort_by_cached_key(|known| strsim::damerau_levenshtein(known, name));
        known.truncate(OFFERED);
    }
    Error::refused(
        format!("there is no stream {name:?}"),
        format!("choose among: {}{more}", known.join(", ")),
    )
}

impl Survey {
    pub fn stream(&self, name: &str) -> Result<&Surveyed> {
        self.streams.iter().find(|stream| stream.binding().name() == name).ok_or_else(|| {
            no_such_stream(name, self.streams.iter().map(|stream| stream.binding().name()).collect())
        })
    }

    /// As they are stored.
    pub fn schemas(&self) -> Vec<&StreamSchema> {
        self.streams.iter().map(|stream| &stream.binding().schema).collect()
    }

    /// The stream of that name, or all of them.
    pub fn select(&self, name: Option<&str>) -> Result<Vec<&Surveyed>> {
        name.map_or_else(|| Ok(self.streams.iter().collect()), |name| Ok(vec![self.stream(name)?]))
    }
}

impl Store {
    /// Changes nothing.
    pub async fn survey(&self) -> Result<Survey> {
        self.survey_of(None).await
    }

    /// With `only`, it has no other stream, and costs the same however many there are.
    async fn survey_of(&self, only: Option<&str>) -> Result<Survey> {
        self.require_installed().await?;
        self.survey_from(Watched { only: only.map(str::to_owned), ..Watched::default() }).await
    }

    /// The stamp is taken first, and over the very relations that are then found. A later change therefore
    /// either shows in this survey or makes the stamp stale.
    async fn survey_from(&self, mut watched: Watched) -> Result<Survey> {
        // What was stored is usually what is found, which saves describing it all twice.
        let (stored, outbox) =
            (self.streams_named(watched.only.as_deref()).await?, self.pipeline().await?.outbox);
        let sources: Vec<_> = stored.iter().map(|state| Ok(state.binding.source.clone())).collect();
        watched = watched.of(&stored, &sources, &self.outbox(outbox.as_ref()).await?);
        drop((stored, sources));
        loop {
            let stamp = self.stamp(&watched).await?;
            let pipeline = self.pipeline().await?;
            check_format(&pipeline)?;
            let outbox = self.outbox(pipeline.outbox.as_ref()).await?;
            let (states, paused) =
                (self.streams_named(watched.only.as_deref()).await?, self.suspensions().await?.paused);
            let sources = self.sources(&states, &outbox).await?;

            let found = watched.of(&states, &sources, &outbox);
            if found != watched {
                watched = found;
                continue;
            }
            let survey = |(state, source): (StreamState, Result<Source, Problem>)| {
                let changed = |evolution: &Evolution| evolution.binding != state.binding;
                let change = source
                    .and_then(|source| state.binding.follow(source))
                    .map(|next| Some(next).filter(changed));
                Surveyed { is_paused: paused.contains_key(state.binding.name()), state, change }
            };
            let mut streams: Vec<_> = states.into_iter().zip(sources).map(survey).collect();
            share_rebuild(&mut streams);
            return Ok(Survey { pipeline, outbox, streams, watched, stamp });
        }
    }

    async fn sources(&self, states: &[StreamState], outbox: &Outbox) -> Result<Vec<Result<Source, Problem>>> {
        let sources = || states.iter().map(|state| &state.binding.source);
        let functions =
            states.iter().map(|state| ddl::capture_function(&self.names, state.binding.name())).collect();
        let functions = self.oids("to_regproc", functions).await?;
        let names = sources().flat_map(names_of).collect();
        let relations = self.oids("to_regclass", names).await?;
        let wanted =
            sources().zip(relations.chunks(2)).zip(functions).flat_map(|((source, oids), function)| {
                [(oids[0], function), (if source.view.is_some() { oids[1] } else { 0 }, function)]
            });
        let wanted: Vec<_> = wanted.collect();
        let mut described = self.describe(&wanted).await?.into_iter();
        let source = |state: &StreamState| {
            let before = &state.binding.source;
            let [mut table, mut view] = [(); 2].map(|()| described.next().flatten());
            // Roles may differ in whether they see the system identifier, and must not differ on what has changed.
            for now in table.iter_mut().chain(&mut view) {
                if now.cluster.is_empty() || before.table.cluster.is_empty() {
                    now.cluster.clone_from(&before.table.cluster);
                }
            }
            let gone = |relation| {
                let mend = match state.binding.spec.is_implied() {
                    true => "run `tidemark init`, which retires the stream",
                    false => {
                        "correct or remove the stream in the configuration file, then run `tidemark init`"
                    }
                };
                Problem::new(format!("{relation} was dropped or renamed"), mend)
            };
            let view = before.view.as_ref().map(|before| view.ok_or_else(|| gone(before))).transpose()?;
            Ok(Source { table: table.ok_or_else(|| gone(&before.table))?, view, outbox_file: outbox.file() })
        };
        Ok(states.iter().map(source).collect())
    }

    async fn stamp(&self, watched: &Watched) -> Result<String> {
        let sql = render(STAMP, &[("schema", &self.schema)]);
        let Watched { relations, members, types, functions, absent, only } = watched;
        Ok(self.one(&sql, &[relations, members, types, functions, absent, &only.as_deref()]).await?.get(0))
    }

    /// Whether nothing that the survey saw has changed since.
    pub async fn is_current(&self, survey: &Survey) -> Result<bool> {
        Ok(self.stamp(&survey.watched).await? == survey.stamp)
    }

    /// Stores every change that can be followed, of one stream or of all, with the work that it owes.
    pub async fn follow(&self, only: Option<&str>) -> Result<Survey> {
        let mut survey = self.survey_of(only).await?;
        while survey.streams.iter().any(|stream| stream.change_to_store().is_some()) {
            for stream in &survey.streams {
                if let Some(evolution) = stream.change_to_store() {
                    let transaction = self.begin().await?;
                    transaction.save(stream.state.revision, evolution, &survey.outbox).await?;
                    transaction.commit().await?;
                }
            }
            survey = self.survey_from(survey.watched).await?;
        }
        Ok(survey)
    }
}
