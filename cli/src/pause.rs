//! `pause` and `resume`.

use std::time::Duration;

use tidemark_connect::Result;
use tidemark_control::Context;
use tidemark_rules::suspension::Cause;

use crate::output;

const LEADER_TIMEOUT: Duration = Duration::from_secs(15);

/// Returns once the leader, if there is one, has stopped reading the stream's table.
pub async fn pause(context: &Context, stream: &str) -> Result<()> {
    let store = context.store().await?;
    store.survey().await?.stream(stream)?;
    let was_flowing = store.set_paused(stream, true).await?;
    let heeded = async {
        while store.pipeline().await?.leader.is_some() {
            let recorded = store.suspensions().await?.recorded.remove(stream);
            if recorded.and_then(|suspension| suspension.trouble).is_some_and(|it| it.cause == Cause::Paused)
            {
                break;
            }
            tokio::time::sleep(Duration::from_millis(100)).await;
        }
        Result::<()>::Ok(())
    };
    if tokio::time::timeout(LEADER_TIMEOUT, heeded).await.ok().transpose()?.is_none() {
        output::note("the producer has yet to take note of it; see `tidemark status`");
    }
    let state = if was_flowing { "is paused" } else { "was already paused" };
    output::line(format_args!(
        "stream {stream} {state}; its changes are kept until `tidemark resume {stream}`"
    ));
    Ok(())
}

pub async fn resume(context: &Context, stream: &str) -> Result<()> {
    let store = context.store().await?;
    store.survey().await?.stream(stream)?;
    let state = if store.set_paused(stream, false).await? { "resumes" } else { "was not paused" };
    output::line(format_args!(
        "stream {stream} {state}; `tidemark wait {stream}` returns when it has caught up"
    ));
    Ok(())
}
