//! The names of the properties that must always hold.

pub const NOTHING_SKIPPED: &str = "nothing committed is skipped";
pub const ONE_CONTENT: &str = "one seq has one content";
pub const AT_MOST_ONCE: &str = "a seq is published at most once";
pub const WATERMARKS_RISE: &str = "watermarks only rise";
pub const DEPOSED_MOVES_NOTHING: &str = "a deposed producer moves nothing";
pub const SERVED_IS_COVERED: &str = "the served watermark is covered";
pub const PIN_IS_STABLE: &str = "a pin is stable";
pub const PIN_IS_WHOLE: &str = "a pin is answered in full";
pub const HIGHEST_SEQ_WINS: &str = "a key resolves to its highest first-published seq";
pub const NOTHING_COMES_BACK: &str = "nothing superseded or deleted comes back";
pub const CONVERGES: &str = "with faults stopped, the copy converges";
pub const NO_DEADLOCK: &str = "no migration deadlocks with a batch";
pub const NOBODY_IS_HELD: &str = "an open writer delays no other committed change";
pub const CONSISTENT_IS_A_SNAPSHOT: &str = "at a consistent watermark the copy equals one snapshot";
pub const WAITING_IS_ENOUGH: &str = "no wait returns over a late row";
pub const NO_FALSE_ALARM: &str = "a late row does not pass for a sequence that was set back";
