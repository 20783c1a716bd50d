//! Drives every fuzz target without libFuzzer, on the same inputs each time.

use fastrand::Rng;
use tidemark_fuzz::{TARGETS, Target};

const ROUNDS: usize = 3000;

/// About 16 million and far more, as each format spells a length.
const LENGTHS: [&[u8]; 7] = [
    &[0, 0xff, 0xff, 0xff],
    &[0x7f, 0xff, 0xff, 0xff],
    &[0xff, 0xff],
    &[0xfe, 0xff, 0xff, 0x0f],
    &[0xff, 0xff, 0xff, 0x0f],
    &[0xfe, 0xff, 0xff, 0xff, 0xff, 0xff, 0xff, 0xff, 0xff, 0x01],
    b"16777215",
];

fn mutate(random: &mut Rng, input: &mut Vec<u8>) {
    let place = random.usize(..=input.len());
    let replaced = place..input.len().min(place + random.usize(..3));
    let edge = |random: &mut Rng| random.choice(*b"\x00\x01\x02\x7f\x80\xff09\"- ").unwrap_or(0);
    let bytes = (0..random.usize(..3)).map(|_| if random.bool() { random.u8(..) } else { edge(random) });
    input.splice(replaced, bytes.collect::<Vec<_>>());
}

#[test]
fn no_decoder_panics_on_damaged_input() {
    for target in TARGETS {
        let (seeds, mut random, mut accepted) = ((target.seeds)(), Rng::with_seed(1), 0);
        seeds.iter().for_each(|seed| assert!(target.run(seed), "{} refuses {seed:02x?}", target.name));
        for seed in seeds.iter().cycle().take(ROUNDS) {
            let mut input = seed.clone();
            (0..random.u8(1..4)).for_each(|_| mutate(&mut random, &mut input));
            accepted += usize::from(target.run(&input));
        }
        assert!((1..ROUNDS).contains(&accepted), "{} accepted {accepted} of {ROUNDS}", target.name);
    }
}

fn state_huge_lengths(target: &Target) {
    // Schemas are long, slow to use, and all alike.
    for seed in (target.seeds)().iter().take(if target.name == "schema_json" { 1 } else { usize::MAX }) {
        for (place, length) in (0..seed.len()).flat_map(|place| LENGTHS.map(|length| (place, length))) {
            for replaced in [1, length.len()] {
                target.run(
                    &[&seed[..place], length, seed.get(place + replaced..).unwrap_or_default()].concat(),
                );
            }
        }
    }
}

#[test]
fn no_length_field_makes_a_decoder_allocate_beyond_the_limit() {
    TARGETS.iter().for_each(state_huge_lengths);
}

#[test]
#[should_panic(expected = "trusting allocated")]
fn a_decoder_that_trusts_a_length_is_caught() {
    state_huge_lengths(&Target {
        name: "trusting",
        seeds: || vec![vec![0; 4]],
        decode: |input| {
            std::hint::black_box(
                Vec::<u8>::with_capacity(u32::from_be_bytes(*input.first_chunk()?) as usize),
            );
            Some(())
        },
    });
}

#[test]
fn every_target_has_a_program() {
    let manifest = include_str!("../Cargo.toml");
    assert_eq!(manifest.matches("[[bin]]").count(), TARGETS.len());
    TARGETS.iter().for_each(|target| assert!(manifest.contains(&format!("fuzz_targets/{}.rs", target.name))));
}
