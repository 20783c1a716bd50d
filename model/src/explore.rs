//! Runs a [`System`] through Stateright, and adds the check that it converges.

use std::collections::{BTreeSet, HashSet};
use std::fmt::Debug;
use std::hash::{DefaultHasher, Hash, Hasher};
use std::sync::{Mutex, PoisonError};

use stateright::{Checker, Expectation, HasDiscoveries, Model, Property};

use crate::promises::CONVERGES;

/// Far more steps than any model needs to come to rest. A run that is longer has met a cycle.
const MAX_STEPS_TO_REST: usize = 1000;

pub trait System: Sized + Send + Sync + 'static {
    type State: Clone + Debug + Hash + PartialEq + Send + Sync + 'static;
    type Step: Clone + Debug + PartialEq;

    /// How many of each thing it has at most, for people.
    fn bounds(&self) -> Vec<(&'static str, usize)>;

    fn start(&self) -> Self::State;

    /// The steps that healthy stages take by themselves.
    fn duties(&self, state: &Self::State, steps: &mut Vec<Self::Step>);

    /// What may happen but never has to: new writes, faults, merges and reads.
    fn accidents(&self, state: &Self::State, steps: &mut Vec<Self::Step>);

    fn take(&self, state: &mut Self::State, step: Self::Step);

    /// Asked of a state that has no duty left.
    fn has_converged(&self, state: &Self::State) -> bool;

    fn properties(&self) -> Vec<Property<Checked<Self>>>;
}

pub struct Checked<S> {
    pub system: S,
    /// Hashes of the states that are known to converge, so that no stretch is run twice.
    converging: Mutex<HashSet<u64>>,
}

impl<S: System> Checked<S> {
    fn new(system: S) -> Self {
        Self { system, converging: Mutex::default() }
    }

    /// Does the first duty until none is left. Stateright's `eventually` would miss a failure on a cycle, and
    /// every retry is one; as an `always` property, this is asked of every reachable state.
    fn converges(&self, state: &S::State) -> bool {
        let known = || self.converging.lock().unwrap_or_else(PoisonError::into_inner);
        let (mut state, mut passed, mut duties) = (state.clone(), Vec::new(), Vec::new());
        while passed.len() < MAX_STEPS_TO_REST {
            let mut hasher = DefaultHasher::new();
            state.hash(&mut hasher);
            let hash = hasher.finish();
            if !known().contains(&hash) {
                passed.push(hash);
                self.system.duties(&state, &mut duties);
                if let Some(duty) = duties.drain(..).next() {
                    self.system.take(&mut state, duty);
                    continue;
                }
                if !self.system.has_converged(&state) {
                    return false;
                }
            }
            known().extend(passed);
            return true;
        }
        false
    }
}

impl<S: System> Model for Checked<S> {
    type State = S::State;
    type Action = S::Step;

    fn init_states(&self) -> Vec<S::State> {
        vec![self.system.start()]
    }

    fn actions(&self, state: &S::State, steps: &mut Vec<S::Step>) {
        self.system.duties(state, steps);
        self.system.accidents(state, steps);
    }

    fn next_state(&self, state: &S::State, step: S::Step) -> Option<S::State> {
        let mut next = state.clone();
        self.system.take(&mut next, step);
        Some(next)
    }

    fn properties(&self) -> Vec<Property<Self>> {
        let mut properties = self.system.properties();
        properties.push(Property::always(CONVERGES, Self::converges));
        properties
    }
}

#[derive(Debug)]
pub struct Exploration {
    pub states: usize,
    /// Each broken promise with the steps that break it, and each interesting state that was never reached.
    pub failures: Vec<String>,
}

/// Visits every reachable state, unless a promise breaks first.
pub fn explore<S: System>(system: S, threads: usize) -> Exploration {
    let checker = Checked::new(system).checker().threads(threads).finish_when(HasDiscoveries::AnyFailures);
    let checker = checker.spawn_dfs().join();
    let (mut discoveries, mut broken, mut unreached) = (checker.discoveries(), Vec::new(), Vec::new());
    for Property { expectation, name, .. } in checker.model().properties() {
        match (expectation, discoveries.remove(name)) {
            (Expectation::Sometimes, None) => unreached.push(format!("never reached: {name}")),
            (Expectation::Always, Some(path)) => {
                broken.push(format!("broken: {name}, by {:?}", path.into_actions()))
            }
            _ => {}
        }
    }
    Exploration {
        states: checker.unique_state_count(),
        failures: if broken.is_empty() { unreached } else { broken },
    }
}

/// A short run that breaks `promise`, if there is any.
pub fn counterexample<S: System>(system: S, promise: &'static str) -> Option<Vec<S::Step>> {
    let found = HasDiscoveries::AnyOf(BTreeSet::from([promise]));
    let checker = Checked::new(system).checker().finish_when(found).spawn_bfs().join();
    checker.discovery(promise).map(stateright::Path::into_actions)
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Rests at 0. An accident takes it to 1, from where its duties go round for ever.
    struct Livelock;

    impl System for Livelock {
        type State = u8;
        type Step = u8;

        fn bounds(&self) -> Vec<(&'static str, usize)> {
            Vec::new()
        }

        fn start(&self) -> u8 {
            0
        }

        fn duties(&self, state: &u8, steps: &mut Vec<u8>) {
            steps.extend((*state > 0).then(|| 3 - state));
        }

        fn accidents(&self, state: &u8, steps: &mut Vec<u8>) {
            steps.extend((*state == 0).then_some(1));
        }

        fn take(&self, state: &mut u8, step: u8) {
            *state = step;
        }

        fn has_converged(&self, _: &u8) -> bool {
            true
        }

        fn properties(&self) -> Vec<Property<Checked<Self>>> {
            Vec::new()
        }
    }

    #[test]
    fn a_cycle_does_not_pass_for_convergence() {
        assert!(explore(Livelock, 1).failures[0].contains(CONVERGES));
    }
}
