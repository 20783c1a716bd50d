-- Truncation by vacuum is off because it would lock out the application's writes.
CREATE TABLE {schema}.outbox (
    seq bigserial PRIMARY KEY,
    stream text NOT NULL,
    key text[] NOT NULL,
    queued_at timestamptz NOT NULL DEFAULT clock_timestamp()
) WITH (
    autovacuum_vacuum_scale_factor = 0,
    autovacuum_vacuum_threshold = 20000,
    autovacuum_vacuum_cost_delay = 0,
    vacuum_truncate = false
);
