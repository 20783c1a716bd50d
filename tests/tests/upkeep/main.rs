//! The copy proves and mends itself: reconciler, replay, schema change, upkeep.
