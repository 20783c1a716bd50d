//! Finds what a message says to run. It reads commands, and none of the prose around them.

use serde_json::Value as Json;

#[derive(Clone, Debug, PartialEq)]
pub enum Mend {
    /// The arguments of `tidemark`.
    Command(String),
    Sql(String),
}

impl Mend {
    pub fn init() -> Self {
        Self::Command("init".to_owned())
    }

    /// The brake asks for consent after any change that takes many rows away.
    pub fn releases_the_brake(&self) -> bool {
        matches!(self, Self::Command(arguments) if arguments.contains("--allow-deletes"))
    }

    /// A key's type may need it, and each role finds that out when it first reads the table.
    pub fn is_documented_grant(&self) -> bool {
        matches!(self, Self::Sql(sql) if sql.starts_with("GRANT USAGE ON SCHEMA "))
    }

    /// The running reconciler should do the same by itself.
    pub fn is_a_pass(&self) -> bool {
        matches!(self, Self::Command(it) if it.starts_with("reconcile")) && !self.releases_the_brake()
    }

    fn parse(text: &str) -> Option<Self> {
        if text.starts_with("GRANT ") || text.starts_with("ALTER ") {
            return Some(Self::Sql(text.to_owned()));
        }
        let arguments = text.strip_prefix("tidemark ")?;
        // Not those that only look, start a stage, or give up a part of the copy.
        let mends = match arguments.split(' ').collect::<Vec<_>>()[..] {
            ["init", ..] => !arguments.contains("--print"),
            ["reconcile", ..] => arguments.contains("--repair"),
            ["backfill" | "replay", _, ..] | ["parked", "retry", ..] => true,
            // The archived rows are still compared with what they should be.
            ["archive", "accept", _] => true,
            _ => false,
        };
        mends.then(|| Self::Command(arguments.to_owned()))
    }
}

/// Those in backticks, and SQL that is a whole mend.
pub fn in_text(text: &str) -> Vec<Mend> {
    let quoted = text.split('`').skip(1).step_by(2);
    let bare = text.lines().map(|line| line.split_once(": ").map_or(line, |(_, mend)| mend));
    quoted.chain(bare).filter_map(Mend::parse).collect()
}

/// Every `mend` field, at any depth.
pub fn in_status(status: &Json) -> Vec<Mend> {
    match status {
        Json::Array(items) => items.iter().flat_map(in_status).collect(),
        Json::Object(fields) => {
            let own = fields.get("mend").and_then(Json::as_str).map(in_text).unwrap_or_default();
            own.into_iter().chain(fields.values().flat_map(in_status)).collect()
        }
        _ => Vec::new(),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_what_changes_something_is_a_mend() {
        let text = "error: `key` is wrong\n  hint: see `tidemark status`, then `tidemark init --rebuild a`";
        assert_eq!(in_text(text), [Mend::Command("init --rebuild a".to_owned())]);
        assert_eq!(in_text("have a DBA run what `tidemark init --print` shows"), []);
        let status = serde_json::json!({"problems": [{"cause": "`tidemark init`", "mend": "ALTER TABLE t"}]});
        assert_eq!(in_status(&status), [Mend::Sql("ALTER TABLE t".to_owned())]);
    }
}
