//! Reads and validates the configuration file.

use std::collections::{BTreeMap, BTreeSet};
use std::io::Read;
use std::path::Path;
use std::time::Duration;

use bytesize::ByteSize;
use serde::{Deserialize, Deserializer};
use tidemark_rules::snapshot::Order;
use tidemark_schemas::names::{
    MAX_PIPELINE_LENGTH, MAX_STREAM_LENGTH, check_name, check_template, stream_name,
};
use tidemark_schemas::patterns::{Pattern, TablesSpec};
use tidemark_schemas::spec::StreamSpec;

use super::Config;
use crate::{Error, Result, kafka};

const MAX_FILE_BYTES: u64 = 4 << 20;

impl Config {
    pub fn load(path: &Path) -> Result<Self> {
        let mut bytes = Vec::new();
        std::fs::File::open(path)
            .and_then(|file| file.take(MAX_FILE_BYTES + 1).read_to_end(&mut bytes))
            .map_err(|error| {
                Error::refused(
                    format!("cannot read {}: {error}", path.display()),
                    "write one (docs/configuration.md), or name yours with --config",
                )
            })?;
        Self::parse(&bytes).map_err(|error| error.during(path.display()))
    }

    pub fn parse(bytes: &[u8]) -> Result<Self> {
        require(
            bytes.len() as u64 <= MAX_FILE_BYTES,
            "it is larger than 4 MiB",
            "check that it is the right file",
        )?;
        // Follows a byte order mark, so a file from Windows reads the same in UTF-8 or UTF-16.
        let (text, _, malformed) = encoding_rs::UTF_8.decode(bytes);
        require(!malformed, "it is not UTF-8 text", "save it as UTF-8")?;
        let mut config: Self = toml::from_str(&text).map_err(|error| {
            // The library's own rendering quotes the line, which might hold a misplaced password.
            let line = error
                .span()
                .map(|span| text.bytes().take(span.start).filter(|byte| *byte == b'\n').count() + 1);
            let place = line.map_or_else(String::new, |line| format!("line {line}: "));
            Error::refused(
                format!("{place}{}", error.message().trim()),
                "docs/configuration.md lists every key",
            )
        })?;
        for stream in config.streams.iter_mut().filter(|stream| stream.name.is_empty()) {
            let table = Pattern::try_from(stream.table.clone()).map(|parts| parts.last().text.clone());
            stream.name = stream_name(table.as_ref().unwrap_or(&stream.table));
        }
        config.validate()?;
        Ok(config)
    }

    fn validate(&self) -> Result<()> {
        check_name(&self.name, MAX_PIPELINE_LENGTH)
            .map_err(|mend| Error::refused(format!("{:?} cannot name a pipeline", self.name), mend))?;
        require(
            !self.streams.is_empty() || !self.tables.is_empty(),
            "there is no stream",
            "add [[tables]] with `include = [\"public.*\"]`, or a [[stream]] with a `table`",
        )?;
        self.tables
            .iter()
            .try_for_each(|tables| self.validate_tables(tables).map_err(|it| it.during("[[tables]]")))?;
        self.validate_topic("kafka.topic_template", &self.kafka.topic_template, true)?;
        if let Some(database) = &self.clickhouse.database {
            check_name(database, MAX_STREAM_LENGTH).map_err(|mend| {
                Error::refused(format!("{database:?} cannot name the ClickHouse database"), mend)
            })?;
        }
        let mut names = BTreeSet::new();
        for stream in &self.streams {
            self.validate_stream(stream)
                .map_err(|error| error.during(format!("stream {:?}", stream.name)))?;
            require(
                names.insert(&stream.name),
                format!("two streams are named {:?}", stream.name),
                "give one of them another `name`",
            )?;
        }
        if let Some(outbox) = &self.outbox {
            require(
                !outbox.upsert_ops.is_empty(),
                "`upsert_ops` is empty",
                "list the op that means a row was written",
            )?;
            let both = outbox.upsert_ops.iter().any(|op| outbox.delete_ops.contains(op));
            require(!both, "an op is in both `upsert_ops` and `delete_ops`", "keep it in one")?;
            require(
                outbox.trim || self.producer.order == Order::Strict,
                "in snapshot order, an outbox that is not trimmed cannot tell its late rows from published ones",
                "set `trim = true` under [outbox], or keep the order strict",
            )?;
        }
        let (second, hour, gib) = (Duration::from_secs(1), Duration::from_secs(3600), ByteSize::gib(1));
        let (producer, reconciler) = (&self.producer, &self.reconciler);
        within("producer.batch_rows", producer.batch_rows.get(), 1, 1_000_000)?;
        within("producer.batch_bytes", producer.batch_bytes, ByteSize::kib(1), gib)?;
        within("producer.max_row_bytes", producer.max_row_bytes, ByteSize::kib(1), ByteSize::mib(90))?;
        within("producer.max_outbox_bytes", producer.max_outbox_bytes, ByteSize::mib(1), ByteSize::pib(1))?;
        within("producer.max_kept_bytes", producer.max_kept_bytes, ByteSize::kib(1), ByteSize::pib(1))?;
        within("producer.flush_interval", producer.cadence().longest, second / 1000, hour)?;
        within("producer.lease", producer.lease, second, hour)?;
        within("sink.batch_bytes", self.sink.batch_bytes, ByteSize::kib(1), gib)?;
        within("sink.flush_interval", self.sink.cadence().longest, second / 1000, hour)?;
        within("reconciler.summary_interval", reconciler.summary_interval, second / 10, hour * 24 * 365)?;
        within("reconciler.full_interval", reconciler.full_interval, second / 10, hour * 24 * 365)?;
        within("reconciler.reclaim_interval", reconciler.reclaim_interval, second, hour * 24 * 365)?;
        within("reconciler.chunk_rows", reconciler.chunk_rows.get(), 1, 1_000_000)?;
        within("reconciler.sample_keys", reconciler.sample_keys.get(), 1, 100_000)?;
        within("reconciler.max_delete_share", reconciler.max_delete_share, 0.0, 1.0)?;
        within("kafka.partitions", self.kafka.partitions, 1, 1024)?;
        within("kafka.replication_factor", self.kafka.replication_factor.unwrap_or(1), 1, 16)?;
        if let Some(quorum) = self.clickhouse.quorum {
            require(
                self.clickhouse.cluster.is_some(),
                "`clickhouse.quorum` needs a cluster",
                "set `cluster` too",
            )?;
            // ClickHouse takes 1 for no quorum at all.
            within("clickhouse.quorum", quorum, 2, u8::MAX)?;
        }
        kafka::check_settings(&self.kafka)
    }

    fn validate_topic(&self, key: &str, template: &Option<String>, is_shared: bool) -> Result<()> {
        template.iter().try_for_each(|template| {
            check_template(template, &self.name, is_shared).map_err(|mend| {
                Error::refused(format!("`{key}` is {template:?}, which cannot name a topic"), mend)
            })
        })
    }

    fn validate_tables(&self, tables: &TablesSpec) -> Result<()> {
        require(
            !tables.include.is_empty(),
            "`include` is missing or empty",
            "list patterns such as \"public.*\"",
        )?;
        require(
            self.outbox.is_none(),
            "a pattern needs Tidemark's own triggers, and there is an [outbox]",
            "write a [[stream]] for each table that the application queues",
        )?;
        self.validate_topic("topic", &tables.topic, true)
    }

    fn validate_stream(&self, stream: &StreamSpec) -> Result<()> {
        check_name(&stream.name, MAX_STREAM_LENGTH)
            .map_err(|mend| Error::refused("that cannot name a stream", mend))?;
        let shadowed = self.streams.iter().any(|other| stream.name.strip_suffix("_at") == Some(&other.name));
        require(!shadowed, "that name is kept for another stream's pinned view", "choose another")?;
        require(
            stream.matched.is_none(),
            "unknown field `matched`",
            "docs/configuration.md lists every key",
        )?;
        require(
            stream.columns != Some(Vec::new()),
            "`columns` is empty",
            "list the columns to copy, or remove it",
        )?;
        self.validate_topic("topic", &stream.topic, false)?;
        if let Some(key) = &stream.key {
            let distinct = key.iter().collect::<BTreeSet<_>>().len() == key.len();
            require(
                !key.is_empty() && distinct,
                "`key` is empty or repeats a column",
                "list each key column once",
            )?;
        }
        require(
            self.outbox.is_some() || (stream.outbox_key.is_none() && stream.outbox_value.is_none()),
            "`outbox_key` and `outbox_value` belong to an adopted outbox",
            "remove them, or add an [outbox]",
        )
    }
}

fn require(holds: bool, cause: impl Into<String>, mend: &str) -> Result<()> {
    if holds { Ok(()) } else { Err(Error::refused(cause, mend)) }
}

fn within<T: PartialOrd + std::fmt::Debug>(key: &str, value: T, low: T, high: T) -> Result<()> {
    let mend = format!("choose between {low:?} and {high:?}");
    require(low <= value && value <= high, format!("`{key}` is {value:?}"), &mend)
}

pub(super) fn size<'de, D: Deserializer<'de>>(deserializer: D) -> Result<ByteSize, D::Error> {
    ByteSize::deserialize(deserializer)
        .map_err(|_| serde::de::Error::custom("expected a size, such as \"8 MiB\""))
}

/// Kafka's names have dots, which TOML reads as nesting unless they are quoted. Both spellings are taken.
pub(super) fn flat_settings<'de, D: Deserializer<'de>>(
    deserializer: D,
) -> Result<BTreeMap<String, String>, D::Error> {
    let mut pending: Vec<_> = toml::Table::deserialize(deserializer)?.into_iter().collect();
    let mut settings = BTreeMap::new();
    while let Some((name, value)) = pending.pop() {
        match value {
            toml::Value::Table(table) => {
                pending.extend(table.into_iter().map(|(key, value)| (format!("{name}.{key}"), value)))
            }
            toml::Value::String(text) => _ = settings.insert(name, text),
            other => _ = settings.insert(name, other.to_string()),
        }
    }
    Ok(settings)
}

#[cfg(test)]
mod tests {
    use super::*;

    const FILE: &str = "name = \"shop\"\n[[stream]]\nname = \"orders\"\ntable = \"public.bücher\"\n";

    fn refusal(extra: &str) -> String {
        Config::parse(format!("{FILE}{extra}").as_bytes()).unwrap_err().to_string()
    }

    #[test]
    fn a_file_from_windows_reads_the_same() {
        let windows = format!("\u{feff}{}", FILE.replace('\n', "\r\n"));
        let utf16: Vec<u8> = windows.encode_utf16().flat_map(u16::to_le_bytes).collect();
        for bytes in [windows.as_bytes(), &utf16] {
            assert_eq!(
                Config::parse(bytes).unwrap().streams,
                Config::parse(FILE.as_bytes()).unwrap().streams
            );
        }
    }

    #[test]
    fn a_mistyped_key_is_named_with_its_line_and_without_its_value() {
        let message = refusal("pasword = \"hunter2\"\n");
        assert!(message.contains("line 5") && message.contains("`pasword`"), "{message}");
        assert!(!message.contains("hunter2"));
    }

    #[test]
    fn settings_that_would_break_a_promise_are_refused() {
        assert!(
            refusal("[kafka.properties]\nisolation.level = \"read_uncommitted\"").contains("isolation.level")
        );
        assert!(refusal("[kafka.topic]\n\"cleanup.policy\" = \"compact\"").contains("cleanup.policy"));
        assert!(refusal("[producer]\nlease = \"0s\"").contains("producer.lease"));
    }
}
