//! The allocator, which also stands in for `malloc`: librdkafka makes five allocations for a record, and frees
//! them on another thread.

use libmimalloc_sys::{mi_option_purge_delay, mi_option_set};

#[global_allocator]
static ALLOCATOR: mimalloc::MiMalloc = mimalloc::MiMalloc;

/// Long enough for the next batch to reuse what the last has freed. The default adds a sixth to a stage's peak.
const PURGE_DELAY_MS: std::ffi::c_long = 100;

/// Call it before any other thread starts.
#[allow(unsafe_code)]
pub fn tune() {
    // SAFETY: it stores a number, which no other thread can be reading yet.
    unsafe { mi_option_set(mi_option_purge_delay, PURGE_DELAY_MS) }
}
