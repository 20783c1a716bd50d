//! The allocator, which also stands in for `malloc`: librdkafka makes five allocations for a record, and frees
//! them on another thread.

use std::ffi::c_long;

use libmimalloc_sys::{mi_option_arena_purge_immediate_size, mi_option_purge_delay, mi_option_set};

#[global_allocator]
static ALLOCATOR: mimalloc::MiMalloc = mimalloc::MiMalloc;

/// Long enough for the next batch to reuse what the last has freed. The default adds a sixth to a stage's peak.
const PURGE_DELAY_MS: c_long = 100;

/// Anything larger than a page of small blocks goes back to the system at once. Large blocks, such as Kafka's
/// answers, seldom land where the last ones were, so keeping those would add up to 40 MB by chance.
const PURGE_AT_ONCE_KIB: c_long = 576;

/// Call it before any other thread starts.
#[allow(unsafe_code)]
pub fn tune() {
    // SAFETY: they store numbers, which no other thread can be reading yet.
    unsafe {
        mi_option_set(mi_option_purge_delay, PURGE_DELAY_MS);
        mi_option_set(mi_option_arena_purge_immediate_size, PURGE_AT_ONCE_KIB);
    }
}
