//! The copy proves itself and mends itself: the reconciler, replay, schema change and upkeep.

mod added_columns;
mod backfill;
mod brake;
mod broker;
mod brokers;
mod clones;
mod counterexamples;
mod frames;
mod hanging;
mod hooks;
mod joined_views;
mod own_types;
mod parked;
mod partitions;
mod readers;
mod reclaim;
mod reconcile;
mod registry;
mod replay;
mod resync;
mod rewind;
mod schema_change;
mod support;
mod topics;
mod unnoticed;
mod verdict;
