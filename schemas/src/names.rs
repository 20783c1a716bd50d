//! What a pipeline's objects are called in each server.

use serde::{Deserialize, Serialize};
use wildmatch::WildMatch;

use crate::clickhouse::cluster::Cluster;
use crate::stream::StreamSchema;

/// Leaves room for the prefixes below within PostgreSQL's 63 bytes.
pub const MAX_PIPELINE_LENGTH: usize = 40;
/// That of a table's name.
pub const MAX_STREAM_LENGTH: usize = 63;
const MAX_TOPIC_LENGTH: usize = 249;

/// The names that the file can choose for a whole pipeline. Each is `None` where it has the default.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Places {
    pub database: Option<String>,
    pub topic_template: Option<String>,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Names {
    pipeline: String,
    places: Places,
    /// The templates of the streams that have a `topic`.
    own_topics: Vec<String>,
    cluster: Option<Cluster>,
    /// The ClickHouse views read with their maker's rights, so that a reader needs none on the tables behind them.
    pub definer_views: bool,
}

fn is_allowed(c: char) -> bool {
    c.is_ascii_alphanumeric() || c == '_' || c == '-'
}

/// Says why `name` cannot name a pipeline, a stream or a database. Names become topics, tables and metric labels, so
/// they keep to what all of those accept.
pub fn check_name(name: &str, max_length: usize) -> Result<(), String> {
    if !name.starts_with(|c: char| c.is_ascii_alphabetic()) || !name.chars().all(is_allowed) {
        Err("start it with a letter, and use only ASCII letters, digits, `_` and `-`".to_owned())
    } else if name.len() > max_length {
        Err(format!("use at most {max_length} characters"))
    } else if name.contains("__") {
        Err("leave out `__`, which marks Tidemark's own tables".to_owned())
    } else {
        Ok(())
    }
}

/// The name of a table's stream: its own where that will do, and otherwise its words in ASCII and a digest of it. The
/// digest keeps it from depending on which other tables there are. `orders_at` is kept for the pinned view of `orders`.
pub fn stream_name(table: &str) -> String {
    if check_name(table, MAX_STREAM_LENGTH).is_ok() && !table.ends_with("_at") {
        return table.to_owned();
    }
    let ascii = deunicode::deunicode(table);
    let words: Vec<_> =
        ascii.split(|c: char| !c.is_ascii_alphanumeric()).filter(|it| !it.is_empty()).collect();
    let mut stem = words.join("_");
    if !stem.starts_with(|c: char| c.is_ascii_alphabetic()) {
        stem.insert_str(0, "t_");
    }
    let digest = format!("_{:06x}", xxhash_rust::xxh3::xxh3_64(table.as_bytes()) >> 40);
    stem.truncate(MAX_STREAM_LENGTH - digest.len());
    format!("{}{digest}", stem.trim_end_matches('_'))
}

fn fill(template: &str, pipeline: &str, stream: &str) -> String {
    template.replace("{pipeline}", pipeline).replace("{stream}", stream)
}

/// Says why a topic's name, in which `{pipeline}` and `{stream}` are filled in, will not do.
pub fn check_template(template: &str, pipeline: &str, is_shared: bool) -> Result<(), String> {
    let longest = fill(template, pipeline, &"s".repeat(MAX_STREAM_LENGTH));
    if !longest.chars().all(|c| is_allowed(c) || c == '.') || longest.len() > MAX_TOPIC_LENGTH {
        Err(format!(
            "use only ASCII letters, digits, `.`, `_`, `-`, {{pipeline}} and {{stream}}, to at most {MAX_TOPIC_LENGTH} characters"
        ))
    } else if !template.starts_with(|c: char| c.is_ascii_alphanumeric())
        && !template.starts_with("{pipeline}")
    {
        // A control topic would be `_schemas`, which is a schema registry's.
        Err("start it with a letter, a digit or {pipeline}".to_owned())
    } else if is_shared && !template.contains("{stream}") {
        Err("put {stream} in it, so that each stream has a topic of its own".to_owned())
    } else {
        Ok(())
    }
}

const DEFAULT_TEMPLATE: &str = "{pipeline}.{stream}";

impl Names {
    /// `pipeline` must have passed [`check_name`].
    pub fn new(pipeline: &str) -> Self {
        let (places, own_topics) = Default::default();
        Self { pipeline: pipeline.to_owned(), places, own_topics, cluster: None, definer_views: true }
    }

    pub fn on(self, cluster: Option<Cluster>) -> Self {
        Self { cluster, ..self }
    }

    pub fn at(self, mut places: Places, own_topics: Vec<String>) -> Self {
        let filled = |template: &str| fill(template, &self.pipeline, "{stream}");
        places.database.take_if(|database| *database == self.pipeline);
        places.topic_template =
            places.topic_template.map(|it| filled(&it)).filter(|it| *it != filled(DEFAULT_TEMPLATE));
        Self { places, own_topics, ..self }
    }

    pub fn places(&self) -> &Places {
        &self.places
    }

    /// Where the ClickHouse database is, if not on a single server.
    pub fn cluster(&self) -> Option<&Cluster> {
        self.cluster.as_ref()
    }

    pub fn pipeline(&self) -> &str {
        &self.pipeline
    }

    /// In ClickHouse.
    pub fn database(&self) -> &str {
        self.places.database.as_deref().unwrap_or(&self.pipeline)
    }

    pub fn postgres_schema(&self) -> String {
        format!("tidemark_{}", self.pipeline)
    }

    /// `own` is the stream's `topic`.
    pub fn topic(&self, stream: &str, own: Option<&str>) -> String {
        fill(
            own.or(self.places.topic_template.as_deref()).unwrap_or(DEFAULT_TEMPLATE),
            &self.pipeline,
            stream,
        )
    }

    pub fn topic_of(&self, schema: &StreamSchema) -> String {
        self.topic(&schema.stream, schema.topic.as_deref())
    }

    /// Whether the file could give a topic this name.
    pub fn may_own(&self, topic: &str) -> bool {
        let mut templates = self.own_topics.iter().map(|own| Some(own.as_str())).chain([None]);
        templates.any(|own| WildMatch::new(&self.topic("*", own)).matches(topic))
    }

    pub fn progress_topic(&self) -> String {
        self.topic("_progress", None)
    }

    pub fn schemas_topic(&self) -> String {
        self.topic("_schemas", None)
    }

    pub fn sink_group(&self) -> String {
        format!("{}.sink", self.pipeline)
    }

    pub fn transactional_id(&self) -> String {
        format!("{}.producer", self.pipeline)
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::{Config, RngSeed};

    use super::*;

    #[test]
    fn derived_names_stay_as_they_are() {
        let names =
            ["Orders", "_PostToTag", "Größe", "注文", "2024", "$", "seen_at", "a__b"].map(stream_name);
        assert_eq!(
            names.join(" "),
            "Orders PostToTag_bbfd4f Grosse_3cf001 Zhu_Wen_3a0116 t_2024_6ba96e t_7fe0f4 seen_at_5e0fb0 a_b_5cf6a9"
        );
    }

    proptest! {
        #![proptest_config(Config { rng_seed: RngSeed::Fixed(1), ..Config::default() })]

        #[test]
        fn any_table_gives_a_valid_name(table in ".{1,63}") {
            prop_assert_eq!(check_name(&stream_name(&table), MAX_STREAM_LENGTH), Ok(()));
        }
    }
}
