//! A reader that takes one pin and reads at it again and again, as `search/src/searcher.rs` does.

use tidemark_rules::Seq;
use tidemark_rules::pins::check;

use super::Variant;
use super::log::{Content, MAX_KEYS};
use super::store::Store;

pub type Answer = [Content; MAX_KEYS];

#[derive(Clone, Copy, Debug, Hash, PartialEq, Eq)]
enum Stage {
    Before,
    Read,
    After(Answer),
}

#[derive(Clone, Copy, Debug, Hash, PartialEq, Eq)]
pub struct Reader {
    pub pin: Seq,
    stage: Stage,
    /// The first answer that passed the checks.
    pub answer: Option<Answer>,
    pub has_flipped: bool,
}

impl Reader {
    pub fn new(store: &Store) -> Self {
        Self { pin: store.served, stage: Stage::Before, answer: None, has_flipped: false }
    }

    /// A hole that has closed since the request began counts as open, so the gaps are as good as read first. The
    /// floor is read last.
    pub fn advance(&mut self, store: &Store, variant: Option<Variant>) {
        let (is_in_gap, is_late) =
            (store.is_in_gap(self.pin), variant == Some(Variant::GapsCheckedOnlyAfterRead));
        self.stage = match self.stage {
            Stage::Before if check(self.pin, store.served, Some(0), is_in_gap && !is_late).is_err() => {
                Stage::Before
            }
            Stage::Before => Stage::Read,
            Stage::Read => Stage::After(std::array::from_fn(|key| store.history.read(key as u8, self.pin))),
            Stage::After(answer) => {
                if check(self.pin, store.served, Some(store.floor), is_in_gap && is_late).is_ok() {
                    self.has_flipped |= *self.answer.get_or_insert(answer) != answer;
                }
                Stage::Before
            }
        };
    }
}
