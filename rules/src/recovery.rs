//! Where a new leader resumes, given what PostgreSQL and Kafka each remember.

use crate::Seq;

/// A point in a pipeline's history. The epoch comes first: a later leader may end a batch lower than
/// one that its predecessor intended and never committed.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Mark {
    pub epoch: i64,
    pub watermark: Seq,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Resume {
    /// The usual case: carry on above the last manifest.
    Above(Seq),
    /// Kafka holds a batch whose intent PostgreSQL has forgotten. Seqs up to this one may have been
    /// drawn twice, and the copy may hold writes that no longer exist.
    PostgresWentBack(Seq),
    /// PostgreSQL saw a manifest that Kafka no longer has. The outbox may be trimmed up to this seq, so
    /// whatever the sinks have not stored below it is a hole.
    KafkaWentBack(Seq),
}

/// `intent` and `published` are PostgreSQL's; `manifest` is the last that Kafka committed.
///
/// The manifest is the authority. Resuming at PostgreSQL's copy, which follows it, would publish the
/// same seqs again with newer content.
pub fn resume(intent: Mark, published: Seq, manifest: Option<Mark>) -> Resume {
    let manifest = manifest.unwrap_or_default();
    if manifest > intent {
        Resume::PostgresWentBack(manifest.watermark.max(published))
    } else if manifest.watermark < published {
        Resume::KafkaWentBack(published)
    } else {
        Resume::Above(manifest.watermark)
    }
}

/// Whether a leader may record another intent: the lease is still its own, and PostgreSQL still
/// remembers the last intent that it wrote. The producer asks this in SQL, as part of the write.
///
/// Seqs alone would not do: a standby may remember a predecessor's unmet intent that reaches as high as ours.
pub fn may_intend(ours: Mark, lease_epoch: i64, stored_intent: Mark) -> bool {
    lease_epoch == ours.epoch && (ours.watermark == 0 || stored_intent >= ours)
}

#[cfg(test)]
mod tests {
    use super::*;

    fn mark(epoch: i64, watermark: Seq) -> Mark {
        Mark { epoch, watermark }
    }

    #[test]
    fn the_manifest_outranks_a_lagging_copy_and_an_unmet_intent() {
        assert_eq!(resume(mark(2, 30), 10, Some(mark(2, 20))), Resume::Above(20));
        assert_eq!(resume(Mark::default(), 0, None), Resume::Above(0));
    }

    #[test]
    fn a_forgotten_intent_means_postgres_went_back() {
        assert_eq!(resume(mark(2, 5), 5, Some(mark(2, 10))), Resume::PostgresWentBack(10));
        assert_eq!(resume(mark(2, 100), 5, Some(mark(3, 80))), Resume::PostgresWentBack(80));
    }

    #[test]
    fn a_forgotten_manifest_means_kafka_went_back() {
        assert_eq!(resume(mark(2, 30), 20, Some(mark(2, 10))), Resume::KafkaWentBack(20));
        assert_eq!(resume(mark(2, 30), 20, None), Resume::KafkaWentBack(20));
    }
}
