CREATE TABLE {outbox} (
    seq bigserial PRIMARY KEY,
    stream text NOT NULL,
    key text[] NOT NULL,
    queued_at timestamptz NOT NULL DEFAULT clock_timestamp()
) WITH ({storage});
