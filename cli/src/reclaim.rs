//! `reclaim`.

use std::time::Instant;

use bytesize::ByteSize;
use serde::Serialize;
use tidemark_connect::Result;
use tidemark_control::Context;
use tidemark_control::assess::{Assessment, Assessor};
use tidemark_reconciler::reclaim::{Reclaimed, Reclaimer};
use tidemark_rules::verdict::Reason;

use crate::arguments::Reclaim;
use crate::output::{self, or_dash};

#[derive(Serialize)]
struct Done {
    #[serde(flatten)]
    reclaimed: Reclaimed,
    /// Nothing is left of what had been deleted or overwritten when the command began.
    verified: bool,
    /// Why the copy may have lacked some of those changes.
    reasons: Vec<Reason>,
}

/// Gives running stages the time to bring what has committed.
async fn assess(context: &Context, assessor: &mut Assessor) -> Result<Assessment> {
    let (began, mut seen) = (Instant::now(), assessor.assess(None).await?);
    while seen.is_in_passing() && began.elapsed() < context.config.reconciler.patience {
        assessor.pause(&seen).await;
        seen = assessor.assess(None).await?;
    }
    Ok(seen)
}

pub async fn run(context: &Context, arguments: &Reclaim) -> Result<()> {
    let (clickhouse, kafka) = (context.clickhouse()?, context.kafka()?);
    let mut assessor = Assessor::new(context).await?;
    assessor.store().check_may_write(&assessor.survey().pipeline, &clickhouse, &context.config).await?;
    let seen = assess(context, &mut assessor).await?;
    let (source, dry_run) = ((assessor.store(), assessor.survey()), arguments.dry_run);
    let mut reclaimer =
        Reclaimer::new(source, &clickhouse, Some(kafka), dry_run, context.config.reconciler.patience);
    let mut all = Vec::new();
    for stream in assessor.survey().select(arguments.stream.as_deref())? {
        all.extend(reclaimer.stream(stream.binding().name()).await?);
    }
    if arguments.stream.is_none() {
        all.extend(reclaimer.leftovers().await?);
    }
    let judged = |reclaimed: Reclaimed| {
        let stream = seen.streams.iter().find(|stream| stream.name == reclaimed.stream);
        let mut reasons =
            stream.map_or(vec![Reason::NotFed], |stream| stream.verdict.reasons.iter().copied().collect());
        // A parked row's older versions are covered like any other's.
        reasons.retain(|reason| *reason != Reason::Parked);
        Done { verified: !dry_run && reasons.is_empty(), reasons, reclaimed }
    };
    let streams: Vec<_> = all.into_iter().map(judged).collect();
    if arguments.json {
        output::json(&serde_json::json!({"dry_run": dry_run, "streams": streams}));
    } else {
        show(&streams, dry_run);
    }
    Ok(())
}

fn show(streams: &[Done], dry_run: bool) {
    let row = |Done { reclaimed: done, .. }: &Done| {
        [
            done.stream.clone(),
            done.versions_removed.to_string(),
            done.tombstones_removed.to_string(),
            done.tombstones_kept.to_string(),
            or_dash((!dry_run).then(|| ByteSize(done.bytes_before.saturating_sub(done.bytes_after)))),
        ]
    };
    output::table(
        ["STREAM", "VERSIONS REMOVED", "TOMBSTONES REMOVED", "TOMBSTONES KEPT", "FREED"],
        streams.iter().map(row),
    );
    let has_keys = streams.iter().any(|done| done.reclaimed.tombstones_kept > 0);
    if dry_run {
        output::line("nothing was changed");
    } else if streams.iter().all(|done| done.verified) {
        let has_pins = streams.iter().any(|done| done.reclaimed.pin_floor.is_some());
        let but = if has_pins { "outside the history that pins need, " } else { "" };
        let keys = if has_keys { ", except in tombstones' keys" } else { "" };
        output::line(format_args!(
            "verified: {but}no deleted or overwritten value is left in an active part{keys}"
        ));
    }
    for Done { reclaimed: done, reasons, .. } in streams {
        let say = |what: String| output::line(format_args!("stream {}: {what}", done.stream));
        if reasons == &[Reason::NotFed] {
            say("it was removed, and its last rows stay until `tidemark init --drop-data`".to_owned());
        } else if !reasons.is_empty() {
            let reasons: Vec<_> = reasons.iter().map(|reason| reason.name()).collect();
            say(format!(
                "the copy lacks some changes ({}), and keeps what those erased; run this again once `tidemark wait` returns",
                reasons.join(", ")
            ));
        }
        if done.expired > 0 {
            say(format!("{} rows had expired", done.expired));
        }
        if let Some(floor) = done.pin_floor {
            say(format!(
                "removed {} old versions from its history; the oldest pin is now {floor}",
                done.history_removed
            ));
        }
    }
    if has_keys {
        output::line(
            "a tombstone is kept while Kafka could replay an older version. It holds only the row's key, or one column \
             of a table without a key",
        );
    }
}
