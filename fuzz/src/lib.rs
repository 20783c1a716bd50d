//! What each fuzz target does with its input. They are plain functions, so that `cargo test` drives them too.

mod codecs;
mod columns;
mod kafka;
mod search;

use std::path::Path;

pub use codecs::{AVRO, KEY_TEXT, POSTGRES, ROWBINARY, TRANSCODE};
pub use kafka::{RECORDS, SCHEMA_JSON};
pub use search::{CURSOR, TERMS, VECTOR, WORDS};

pub const TARGETS: [Target; 11] =
    [AVRO, CURSOR, KEY_TEXT, POSTGRES, RECORDS, ROWBINARY, SCHEMA_JSON, TERMS, TRANSCODE, VECTOR, WORDS];

/// The most that a target may hold at once. It follows the input's size, and never a length that the input states.
pub fn allocation_limit(input: &[u8]) -> u64 {
    (16 << 10) + 512 * input.len() as u64
}

pub struct Target {
    pub name: &'static str,
    /// Valid inputs to start from.
    pub seeds: fn() -> Vec<Vec<u8>>,
    /// `None` if the decoder refused the input. It panics if a decoder does, or breaks a round trip.
    pub decode: fn(&[u8]) -> Option<()>,
}

impl Target {
    /// Says whether the input was accepted.
    pub fn run(&self, input: &[u8]) -> bool {
        columns::prepare();
        let mut is_accepted = false;
        let peak = allocation_counter::measure(|| is_accepted = (self.decode)(input).is_some()).bytes_max;
        assert!(peak <= allocation_limit(input), "{} allocated {peak} bytes for {input:02x?}", self.name);
        is_accepted
    }

    pub fn write_seeds(&self, corpus: &Path) {
        for (number, seed) in (self.seeds)().iter().enumerate() {
            std::fs::write(corpus.join(format!("seed-{number}")), seed).expect("the corpus is writable");
        }
    }
}

/// Makes a libFuzzer program of a target.
#[macro_export]
macro_rules! program {
    ($target:ident) => {
        libfuzzer_sys::fuzz_target!(
            init: if let Some(corpus) = std::env::var_os("TIDEMARK_FUZZ_CORPUS") {
                $crate::$target.write_seeds(corpus.as_ref());
            },
            |input: &[u8]| {
                $crate::$target.run(input);
            }
        );
    };
}
