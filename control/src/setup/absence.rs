//! Tests a new or changed `soft_delete` or `expiry` before it is stored.

use tidemark_connect::{Error, Result};
use tidemark_rules::comparison::brakes;
use tidemark_schemas::absence::unknown_zone;
use tidemark_schemas::binding::Binding;
use tidemark_schemas::evolve::Evolution;
use tidemark_schemas::postgres::rows::RowQueries;

use crate::store::Store;

/// Enough to tell a share, and few enough to read in a moment.
const SAMPLED_ROWS: u64 = 100_000;

/// ClickHouse takes only a name from the time zone database, spelt exactly.
pub async fn check_zone(store: &Store, binding: &Binding) -> Result<()> {
    let Some(zone) = &binding.schema.serving.expiry_zone else { return Ok(()) };
    let known = store.optional("SELECT FROM pg_timezone_names WHERE name = $1", &[zone]).await?;
    known.map(drop).ok_or_else(|| unknown_zone(zone).into())
}

/// Whether the rows that a change makes absent would go before the reconciler's brake could hold them: the view applies
/// an `expiry` at once, and other work on the stream publishes its rows anew.
async fn escapes_the_reconciler(store: &Store, before: &Binding, after: &Evolution) -> Result<bool> {
    if !after.binding.has_expiry_of(before) || after.owed.len() > 1 || after.is_rebuild() {
        return Ok(true);
    }
    let sql = format!(
        "SELECT FROM {0}.loads WHERE stream = $1 UNION ALL SELECT FROM {0}.resyncs WHERE stream = $1 AND explained",
        store.schema
    );
    Ok(store.optional(&sql, &[&before.name()]).await?.is_some())
}

pub async fn brake(store: &Store, before: &Binding, evolution: &Evolution, max_share: f64) -> Result<()> {
    let after = &evolution.binding;
    if after.has_absence_of(before) || !escapes_the_reconciler(store, before, evolution).await? {
        return Ok(());
    }
    let percent =
        100.0 * SAMPLED_ROWS as f64 / store.estimate_rows(after, None).await?.max(SAMPLED_ROWS) as f64;
    let queries = RowQueries::new(after);
    let sql = queries.newly_absent(before, percent, 2 * SAMPLED_ROWS);
    let counts = store.under(&queries.needs().prelude()).one(&sql, &[]).await?;
    let [absent, rows] = [0, 1].map(|place| counts.get::<_, i64>(place) as u64);
    if !brakes(absent, rows, max_share) {
        return Ok(());
    }
    Err(Error::refused(
        format!(
            "the changed `where`, `soft_delete` or `expiry` would remove {absent} of the {rows} live rows that were looked at, \
             which is above `max_delete_share` ({max_share})"
        ),
        "check that the file says what you mean, then run `tidemark init --allow-deletes`",
    ))
}
