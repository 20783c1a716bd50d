//! A batch job, whose statements are large enough for capture to buffer their keys.

use fastrand::Rng;

pub const TABLE: &str = "CREATE TABLE jobs (id bigserial PRIMARY KEY, value bigint NOT NULL)";

/// For an open transaction. No row is written a third time, and a third of them only once, so that later writes cover
/// for few losses. Two jobs at once could deadlock.
pub fn statements(random: &mut Rng) -> String {
    let insert = |rows| format!("INSERT INTO jobs (value) SELECT 0 FROM generate_series(1, {rows})");
    let mut statements = [
        insert(random.u32(1200..1800)),
        "UPDATE jobs SET value = 1 WHERE id % 3 = 1 AND value = 0".to_owned(),
        "DELETE FROM jobs WHERE id % 3 = 2".to_owned(),
        format!("SAVEPOINT job; {}; ROLLBACK TO job", insert(random.u32(200..400))),
    ];
    random.shuffle(&mut statements);
    statements.join("; ")
}
