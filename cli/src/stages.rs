//! Runs stages until a signal, and then lets them drain.

use std::convert::Infallible;
use std::process::ExitCode;
use std::time::Duration;

use tidemark_connect::clickhouse::Books;
use tidemark_connect::health::Health;
use tidemark_connect::{Result, metrics};
use tidemark_control::assess::until_reached;
use tidemark_control::loads::Load;
use tidemark_control::{Context, Resync, StreamCache, StreamState};
use tidemark_producer::Producer;
use tidemark_reconciler::Reconciler;
use tidemark_search::Server;
use tidemark_sink::Sink;
use tokio::signal::unix::SignalKind;
use tokio_util::sync::CancellationToken;

use crate::http;
use crate::progress::LoadBars;
use crate::signals::listen;

/// Below Kubernetes' default grace period. Leaving sooner loses nothing; the work is only done again.
const DRAIN_TIMEOUT: Duration = Duration::from_secs(20);
/// How long a sink stays for the last batch of the producer beside it.
const HANDOVER_TIMEOUT: Duration = Duration::from_secs(3);
const OWNER_RETRY: Duration = Duration::from_secs(5);

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Stage {
    Producer,
    Sink,
    Reconciler,
    Search,
}

/// What `run` runs. `tidemark search` needs no server, so the want of a token does not stop the pipeline.
pub fn configured(context: &Context, reconciles: bool) -> Result<Vec<Stage>> {
    let mut stages = vec![Stage::Producer, Stage::Sink];
    stages.extend(reconciles.then_some(Stage::Reconciler));
    if context.config.streams.iter().any(|stream| stream.search.is_some()) {
        if Server::has_token()? {
            stages.push(Stage::Search);
        } else {
            tracing::warn!("the search server is left out, because TIDEMARK_SEARCH_TOKEN is not set");
        }
    }
    Ok(stages)
}

pub async fn run(context: &Context, stages: &[Stage]) -> Result<ExitCode> {
    let (mut terminate, mut interrupt) = (listen(SignalKind::terminate())?, listen(SignalKind::interrupt())?);
    let (config, health) = (&context.config, Health::default());
    let (shutdown, sink_shutdown) = (CancellationToken::new(), CancellationToken::new());
    let has = |stage| stages.contains(&stage);
    let producer = has(Stage::Producer)
        .then(|| Producer::new(config, health.stage("producer"), shutdown.clone()))
        .transpose()?;
    let sink = has(Stage::Sink)
        .then(|| Sink::new(config, health.stage("sink"), sink_shutdown.clone()))
        .transpose()?;
    let reconciler = has(Stage::Reconciler)
        .then(|| Reconciler::new(config).map(|made| (made, health.stage("reconciler"))))
        .transpose()?;
    let server = has(Stage::Search)
        .then(|| Server::new(config).map(|made| (made, health.stage("search"))))
        .transpose()?;
    http::start(config, health, has(Stage::Sink).then(|| context.clickhouse()).transpose()?).await?;

    // Each stage is boxed: its future is hundreds of kilobytes, and a debug build copies that on the stack.
    let producing = Box::pin(async {
        match producer {
            Some(producer) => tokio::select! {
                outcome = producer.run() => outcome?,
                never = watch_loads(context) => match never {},
            },
            None => shutdown.cancelled().await,
        }
        if has(Stage::Producer) && has(Stage::Sink) {
            _ = tokio::time::timeout(HANDOVER_TIMEOUT, until_published_is_served(context)).await;
        }
        sink_shutdown.cancel();
        Ok(())
    });
    let sinking = Box::pin(async {
        let may_sink = !(has(Stage::Producer) && has(Stage::Sink))
            || sink_shutdown.run_until_cancelled(until_copy_is_ours(context)).await.is_some();
        spawned(sink.filter(|_| may_sink).map(|sink| Box::pin(sink.run()))).await
    });
    let reconciling =
        spawned(reconciler.map(|(reconciler, health)| Box::pin(reconciler.serve(health, shutdown.clone()))));
    let serving = spawned(server.map(|(server, health)| Box::pin(server.run(health, shutdown.clone()))));
    let mut signalled = async || tokio::select! { _ = terminate.recv() => {}, _ = interrupt.recv() => {} };
    let impatience = async {
        signalled().await;
        tracing::info!("draining");
        shutdown.cancel();
        _ = tokio::time::timeout(DRAIN_TIMEOUT, signalled()).await;
    };
    tokio::select! {
        outcome = async { tokio::try_join!(producing, sinking, reconciling, serving) } => outcome.map(drop)?,
        () = impatience => tracing::warn!("leaving before the drain has finished; the next start takes up what is left"),
    }
    tracing::info!("stopped");
    Ok(ExitCode::SUCCESS)
}

async fn until_published_is_served(context: &Context) -> Result<()> {
    let store = context.store().await?;
    let survey = store.survey().await?;
    let (suspended, mut flowing) = (store.suspensions().await?.recorded, survey.schemas());
    flowing.retain(|schema| !suspended.contains_key(&schema.stream));
    until_reached(&context.clickhouse()?, &flowing, Books::served, survey.pipeline.published).await
}

/// Keeps a clone's sink out of the original's consumer group.
async fn until_copy_is_ours(context: &Context) {
    while let Some(error) = context.foreign_copy(false).await {
        tracing::error!("the sink does not start: {error}");
        tokio::time::sleep(OWNER_RETRY).await;
    }
}

async fn spawned(stage: Option<impl Future<Output = Result<()>> + Send + 'static>) -> Result<()> {
    let Some(stage) = stage else { return Ok(()) };
    tokio::spawn(stage).await.unwrap_or_else(|error| std::panic::resume_unwind(error.into_panic()))
}

/// Counts the work without which the copy is not whole, however little it lags.
fn export_owed(streams: &[StreamState], loads: &[Load], resyncs: &[Resync]) {
    let running = |stream: &str| metrics::LOADS.with_label_values(&[stream, "running"]);
    let failed = |stream: &str| metrics::LOADS.with_label_values(&[stream, "failed"]);
    let owed = |stream: &str| metrics::RESYNCS.with_label_values(&[stream]);
    // Scrapes are served on this thread, so none sees the counts half made.
    metrics::LOADS.reset();
    metrics::RESYNCS.reset();
    for stream in streams.iter().map(|stream| stream.binding.name()) {
        _ = (running(stream), failed(stream), owed(stream));
    }
    for load in loads {
        if load.has_failed() { failed(&load.stream) } else { running(&load.stream) }.inc();
    }
    resyncs.iter().for_each(|resync| owed(&resync.stream).inc());
}

/// Shows the progress of loads. The producer reports any trouble with PostgreSQL, so none is reported here.
async fn watch_loads(context: &Context) -> Infallible {
    let watch = async || -> Result<Infallible> {
        let (store, mut bars) = (context.store().await?, LoadBars::default());
        let survey = store.survey().await?;
        if let Some(problem) = context.unapplied_edit(&survey) {
            tracing::warn!("{problem}");
        }
        let (outbox, mut cache) = ({ survey }.outbox, StreamCache::default());
        loop {
            let (loads, streams) = (store.loads().await?, cache.read(&store).await?);
            export_owed(streams, &loads, &store.resyncs().await?);
            store.outbox_size(&outbox).await?.export();
            bars.show(&store, streams.iter(), &loads).await?;
            tokio::time::sleep(Duration::from_millis(if loads.is_empty() { 3000 } else { 250 })).await;
        }
    };
    loop {
        _ = watch().await;
        // Another producer may still be able to tell, and these would contradict it.
        metrics::LOADS.reset();
        metrics::RESYNCS.reset();
        tokio::time::sleep(Duration::from_secs(5)).await;
    }
}
