CREATE TABLE {schema}.pipeline (
    only_row boolean PRIMARY KEY DEFAULT true CHECK (only_row),
    format integer NOT NULL,
    installation uuid NOT NULL DEFAULT gen_random_uuid(),
    -- The mapping of an adopted outbox.
    outbox jsonb,
    epoch bigint NOT NULL DEFAULT 0,
    leader text,
    lease_until timestamptz NOT NULL DEFAULT '-infinity',
    intent_epoch bigint NOT NULL DEFAULT 0,
    intent bigint NOT NULL DEFAULT 0,
    -- The highest intent of any earlier term. Kafka may hold events up to it that no manifest covers.
    unmet bigint NOT NULL DEFAULT 0,
    -- Follows the last manifest in Kafka, which is the authority.
    published bigint NOT NULL DEFAULT 0,
    -- The outbox was emptied up to here, so a row that turns up below it has a seq that was drawn twice.
    trimmed bigint NOT NULL DEFAULT 0,
    reconciler_until timestamptz NOT NULL DEFAULT '-infinity',
    problem jsonb,
    incident text,
    incident_at timestamptz
);

CREATE TABLE {schema}.streams (
    name text PRIMARY KEY,
    revision bigint NOT NULL DEFAULT 1,
    binding jsonb NOT NULL,
    -- The highest seq that a finished load drew.
    loaded_through bigint NOT NULL DEFAULT 0,
    -- Where unfinished passes of the reconciler stand, and what the last one left unmended.
    passes jsonb NOT NULL DEFAULT '{}',
    finding text,
    verified bigint,
    verified_at timestamptz
);

CREATE TABLE {schema}.loads (
    id bigint GENERATED ALWAYS AS IDENTITY PRIMARY KEY,
    stream text NOT NULL REFERENCES {schema}.streams ON DELETE CASCADE,
    reason text NOT NULL,
    is_first boolean NOT NULL DEFAULT false,
    partition text,
    predicate text,
    after_key text[],
    scanned bigint NOT NULL DEFAULT 0,
    error text
);

CREATE TABLE {schema}.resyncs (
    id bigint GENERATED ALWAYS AS IDENTITY PRIMARY KEY,
    stream text NOT NULL REFERENCES {schema}.streams ON DELETE CASCADE,
    reason text NOT NULL,
    explained boolean NOT NULL
);

-- Every schema that was ever published, in case its topic is lost.
CREATE TABLE {schema}.schemas (
    key text PRIMARY KEY,
    record json NOT NULL
);

-- Crash recovery empties an unlogged table, which is how a client behind a pooler learns of it.
CREATE UNLOGGED TABLE {schema}.incarnation (
    only_row boolean PRIMARY KEY DEFAULT true CHECK (only_row),
    token uuid NOT NULL DEFAULT gen_random_uuid()
);
