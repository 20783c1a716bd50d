//! A writer's transaction, as the models that have open writers play it.

use tidemark_rules::frontier::Holder;

#[derive(Clone, Copy, Debug, Default, Hash, PartialEq, Eq)]
pub enum Stage {
    #[default]
    Idle,
    Open,
    Prepared,
    /// Prepared before a crash, and so renamed.
    Recovered,
    /// Its rows are visible, and it has yet to let go of its locks.
    Committed,
}

impl Stage {
    /// Its name in `pg_locks`, on a backend that has ended this many `transactions`.
    pub fn holder(self, backend: usize, transactions: u8) -> Holder {
        Holder(match self {
            Self::Recovered => format!("-1/{backend}"),
            _ => format!("{backend}/{transactions}"),
        })
    }
}
