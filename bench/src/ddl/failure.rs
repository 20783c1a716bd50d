//! The ways in which the product can fail a script.

use std::fmt;

/// A shrunk script must fail in the same way as the whole one.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Fault {
    Interference,
    Unequal,
    Disagreement,
    NeedlessCommand,
    NoWayOn,
    HeldThoughEqual,
    HoldsAnother,
    Refusal,
    StageEnded,
}

impl fmt::Display for Fault {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        out.write_str(match self {
            Self::Interference => "a statement does something else than without capture",
            Self::Unequal => "the verdict is whole, and the copy differs",
            Self::Disagreement => "`wait` says whole, and `status` or `_tidemark_served` does not",
            Self::NeedlessCommand => "a change that should be followed needs a command",
            Self::NoWayOn => "the copy differs, and the verdict names nothing that works",
            Self::HeldThoughEqual => "the copy is equal, and `wait` does not return",
            Self::HoldsAnother => "a change to one table holds another",
            Self::Refusal => "a command fails, and names nothing that works",
            Self::StageEnded => "a stage has exited",
        })
    }
}

#[derive(Debug)]
pub struct Failure {
    pub fault: Fault,
    pub detail: String,
}

impl fmt::Display for Failure {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        write!(out, "{}\n{}", self.fault, self.detail)
    }
}

impl std::error::Error for Failure {}

impl Fault {
    pub fn with(self, detail: impl Into<String>) -> Failure {
        Failure { fault: self, detail: detail.into() }
    }
}
