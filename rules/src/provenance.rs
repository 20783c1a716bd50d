//! Who queued a key, and why.

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Provenance {
    /// The trigger, in the application's transaction.
    Change,
    /// A change that is queued again, so that its seq no longer says when it was made.
    Requeued,
    Load,
    Repair,
    /// The row is known to have to go: it has expired, is to be erased, or was confirmed to be deleted.
    Removal,
}

impl Provenance {
    pub const ALL: [Self; 5] = [Self::Change, Self::Requeued, Self::Load, Self::Repair, Self::Removal];

    /// What events say.
    pub fn origin(self) -> &'static str {
        match self {
            Self::Change | Self::Requeued => "change",
            Self::Load => "load",
            Self::Repair | Self::Removal => "repair",
        }
    }

    /// What follows the stream's name in Tidemark's own outbox. A column for it would cost the application's writes.
    pub fn suffix(self) -> &'static str {
        match self {
            Self::Change => "",
            Self::Requeued => "/requeued",
            Self::Load => "/load",
            Self::Repair => "/repair",
            Self::Removal => "/removal",
        }
    }
}
