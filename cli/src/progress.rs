//! Progress bars on a terminal, and a log line every few seconds elsewhere.

use std::collections::HashMap;
use std::sync::{LazyLock, Mutex, PoisonError};
use std::time::{Duration, Instant};

use indicatif::{MultiProgress, ProgressBar, ProgressFinish, ProgressStyle};
use tidemark_connect::Result;
use tidemark_control::loads::Load;
use tidemark_control::{Store, StreamState};

pub static BARS: LazyLock<MultiProgress> = LazyLock::new(MultiProgress::new);

/// More loads than this share one bar.
const MAX_BARS: usize = 10;
const LOG_INTERVAL: Duration = Duration::from_secs(3);

/// Bars by label. They are cleared when this is dropped.
#[derive(Default)]
pub struct Progress(Mutex<HashMap<String, (ProgressBar, Instant)>>);

impl Progress {
    /// `total` may be an estimate that is too low.
    pub fn show(&self, label: &str, done: u64, total: u64) {
        let mut bars = self.0.lock().unwrap_or_else(PoisonError::into_inner);
        let (bar, logged) = bars.entry(label.to_owned()).or_insert_with(|| {
            let style = ProgressStyle::with_template("{msg} [{bar:30}] {human_pos}/{human_len} ({eta} left)");
            let bar = ProgressBar::new(total)
                .with_style(style.expect("the template is valid").progress_chars("=> "));
            (
                BARS.add(bar.with_message(label.to_owned()).with_finish(ProgressFinish::AndClear)),
                Instant::now() - LOG_INTERVAL / 2,
            )
        });
        let total = total.max(done);
        bar.set_length(total);
        bar.set_position(done);
        if BARS.is_hidden() && logged.elapsed() >= LOG_INTERVAL {
            *logged = Instant::now();
            tracing::info!(done, total, "{label}: {}%", done * 100 / total.max(1));
        }
    }

    pub fn show_only(&self, label: &str, done: u64, total: u64) {
        self.keep_only(&[label.to_owned()]);
        self.show(label, done, total);
    }

    pub fn keep_only(&self, labels: &[String]) {
        self.0.lock().unwrap_or_else(PoisonError::into_inner).retain(|label, _| labels.contains(label));
    }
}

/// One bar for each load that the producer is working on.
#[derive(Default)]
pub struct LoadBars {
    progress: Progress,
    estimates: HashMap<i64, u64>,
    /// The most loads that there were at once.
    most: usize,
}

impl LoadBars {
    pub async fn show(
        &mut self,
        store: &Store,
        streams: impl Iterator<Item = &StreamState> + Clone,
        loads: &[Load],
    ) -> Result<()> {
        if loads.len() > MAX_BARS {
            self.most = self.most.max(loads.len());
            self.progress.show_only("loading tables", (self.most - loads.len()) as u64, self.most as u64);
            return Ok(());
        }
        let mut labels = Vec::new();
        self.estimates.retain(|id, _| loads.iter().any(|load| load.id == *id));
        for load in loads.iter().filter(|load| !load.has_failed()) {
            let Some(stream) = streams.clone().find(|stream| stream.binding.name() == load.stream) else {
                continue;
            };
            let estimate = match self.estimates.get(&load.id) {
                Some(estimate) => *estimate,
                None => store
                    .estimate_rows(&stream.binding, load.partition(&stream.binding).flatten().as_deref())
                    .await
                    .unwrap_or(0),
            };
            self.estimates.insert(load.id, estimate);
            let label = format!("{} ({})", load.stream, load.reason);
            self.progress.show(&label, load.scanned as u64, estimate);
            labels.push(label);
        }
        self.progress.keep_only(&labels);
        Ok(())
    }
}
