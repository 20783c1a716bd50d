//! `reconcile --once`.

use std::process::ExitCode;

use tidemark_connect::Result;
use tidemark_control::Context;
use tidemark_reconciler::{Depth, Options, Outcome, Reconciler, Report, StreamReport};
use tidemark_rules::comparison::Difference;

use crate::arguments::Reconcile;
use crate::output::{self, counted, or_dash};
use crate::progress::Progress;

pub async fn once(context: &Context, arguments: &Reconcile) -> Result<ExitCode> {
    let options = Options {
        depth: if arguments.summary { Depth::Summary } else { Depth::Full },
        repair: arguments.repair,
        allow_deletes: arguments.allow_deletes,
        resume: arguments.resume,
        rows_per_second: context.config.reconciler.rows_per_second.map(usize::from),
        runner: "once",
    };
    let progress = Progress::default();
    let show = |stream: &str, done, total| progress.show(&format!("comparing {stream}"), done, total);
    let report = Reconciler::new(&context.config)?.once(arguments.stream.as_deref(), options, &show).await?;
    drop(progress);
    if arguments.json {
        output::json(&report);
    } else {
        print(&report, options);
    }
    Ok(ExitCode::from(match report.outcome {
        Outcome::Equal => 0,
        Outcome::Differs => 1,
        Outcome::CouldNotTell => 2,
    }))
}

fn print(report: &Report, options: Options) {
    let row = |stream: &StreamReport| {
        let [missing, stale, changed, extra, alive] =
            Difference::ALL.map(|kind| stream.differences[&kind].to_string());
        let [compared, repaired, unchecked, parked] =
            [stream.compared, stream.repaired, stream.unchecked, stream.parked]
                .map(|count| count.to_string());
        [
            stream.stream.clone(),
            compared,
            missing,
            stale,
            changed,
            extra,
            alive,
            repaired,
            unchecked,
            parked,
            or_dash(stream.watermark),
        ]
    };
    let header = [
        "STREAM",
        "COMPARED",
        "MISSING",
        "STALE",
        "CHANGED",
        "EXTRA",
        "WRONGLY ALIVE",
        "REPAIRED",
        "UNCHECKED",
        "PARKED",
        "WATERMARK",
    ];
    output::table(header, report.streams.iter().map(row));
    for stream in &report.streams {
        for (kind, keys) in &stream.samples {
            let keys: Vec<String> = keys.iter().map(ToString::to_string).collect();
            output::line(format_args!("{} {}: {}", stream.stream, kind.replace('_', " "), keys.join(" ")));
        }
        if stream.dropped > 0 {
            let (name, rows) = (&stream.stream, counted(stream.dropped, "row"));
            output::line(format_args!(
                "{name}: {rows} left out by `parked drop`; `tidemark backfill {name}` tries them again"
            ));
        }
        for trouble in stream.braked.iter().chain(&stream.error) {
            output::line(format_args!("! {}: {trouble}", stream.stream));
        }
    }
    let total = |count: fn(&StreamReport) -> u64| report.streams.iter().map(count).sum::<u64>();
    let (found, left, parked) =
        (total(StreamReport::found), total(StreamReport::unmended), total(|stream| stream.parked));
    let scope = if options.depth == Depth::Summary { "the sample is " } else { "" };
    output::line(match report.outcome {
        Outcome::Equal => format!("{scope}equal at watermark {}", or_dash(report.watermark)),
        Outcome::CouldNotTell if report.streams.iter().any(|stream| stream.error.is_some()) => {
            "could not tell: a pass did not finish".to_owned()
        }
        Outcome::CouldNotTell => {
            format!(
                "could not tell: no difference, but {} unchecked",
                counted(total(|stream| stream.unchecked), "key")
            )
        }
        Outcome::Differs if found == 0 => {
            format!("{} parked; see `tidemark parked list`", counted(parked, "row"))
        }
        Outcome::Differs if options.repair => {
            format!("{} differed, and {left} still do", counted(found, "row"))
        }
        Outcome::Differs => format!("{} differed; add --repair to repair the copy", counted(found, "row")),
    });
}
