//! Delta debugging: takes steps out of a script for as long as it still fails.

use anyhow::Result;

/// Each replay sets up a pipeline, so a script that fails only now and then must not be tried for ever.
const MAX_REPLAYS: usize = 100;

struct Shrinker<T, Replay> {
    steps: Vec<T>,
    replay: Replay,
    replays: usize,
}

/// `replay` answers, if a script still fails, with those of its steps that took effect.
/// Each of `groups` picks out steps that are likely to be dispensable together, and is tried first.
pub async fn shrink<T: Clone>(
    steps: Vec<T>,
    groups: &[impl Fn(&T) -> bool],
    replay: impl AsyncFnMut(Vec<T>) -> Result<Option<Vec<T>>>,
) -> Result<Vec<T>> {
    let mut shrinker = Shrinker { steps, replay, replays: 0 };
    for group in groups {
        shrinker.try_without(|_, step| group(step)).await?;
    }
    let mut width = shrinker.steps.len();
    while width > 1 {
        width = width.min(shrinker.steps.len()).div_ceil(3);
        // From the end, so that a step is tried after those that depend on it have gone.
        let mut end = shrinker.steps.len();
        while end > 0 {
            let start = end.saturating_sub(width);
            shrinker.try_without(|place, _| (start..end).contains(&place)).await?;
            end = start.min(shrinker.steps.len());
        }
    }
    Ok(shrinker.steps)
}

impl<T: Clone, Replay: AsyncFnMut(Vec<T>) -> Result<Option<Vec<T>>>> Shrinker<T, Replay> {
    async fn try_without(&mut self, goes: impl Fn(usize, &T) -> bool) -> Result<()> {
        let kept = self.steps.iter().enumerate().filter(|(place, step)| !goes(*place, step));
        let kept: Vec<T> = kept.map(|(_, step)| step.clone()).collect();
        if kept.len() < self.steps.len() && self.replays < MAX_REPLAYS {
            self.replays += 1;
            if let Some(effective) = (self.replay)(kept).await? {
                self.steps = effective;
            }
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    async fn shrunk(group: fn(&u32) -> bool, fails: impl Fn(&[u32]) -> bool) -> (Vec<u32>, usize) {
        let mut replays = 0;
        let replay = async |steps: Vec<u32>| {
            replays += 1;
            Ok(fails(&steps).then_some(steps))
        };
        (shrink((0..150).collect(), &[group], replay).await.unwrap(), replays)
    }

    fn has_causes(steps: &[u32]) -> bool {
        [3, 71, 149].iter().all(|cause| steps.contains(cause))
    }

    #[tokio::test]
    async fn only_the_steps_that_cause_the_failure_remain() {
        assert_eq!(shrunk(|step| *step == 71, has_causes).await.0, [3, 71, 149]);
    }

    #[tokio::test]
    async fn a_dispensable_group_saves_replays() {
        let (with, without) =
            (shrunk(|step| step % 2 == 0, has_causes).await, shrunk(|_| false, has_causes).await);
        assert_eq!(with.0, without.0);
        assert!(with.1 < without.1, "{} and {}", with.1, without.1);
    }

    #[tokio::test]
    async fn a_failure_that_never_comes_again_leaves_the_script_whole() {
        let (steps, replays) = shrunk(|_| false, |_| false).await;
        assert_eq!((steps.len(), replays), (150, MAX_REPLAYS));
    }
}
