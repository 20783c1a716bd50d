//! The main job: capture, publishing and sinking. No reconciler runs in any of these.

mod absence;
mod adopted;
mod capture;
mod crashes;
mod damage;
mod differential;
mod draws;
mod frontier;
mod hydration;
mod lastval;
mod loading;
mod messages;
mod outbox;
mod parked;
mod properties;
mod querying;
mod random_values;
mod restarts;
mod restated;
mod settings;
mod setup;
mod sinking;
mod snapshot;
mod types;
mod versions;
mod writers;
