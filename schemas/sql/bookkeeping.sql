CREATE DATABASE IF NOT EXISTS {database}{on_cluster};

CREATE TABLE IF NOT EXISTS {database}._tidemark_ledger{on_cluster} (
    stream String,
    table_uuid String,
    -- -1 holds the stream's served watermark, and -6, -7 and -8 its covered seq, settled seq and consistent watermark.
    partition Int32,
    through Int64,
    generation UInt32,
    version UInt32
) ENGINE = {replicated}ReplacingMergeTree(through) ORDER BY (stream, table_uuid, partition)
SETTINGS {durable}, old_parts_lifetime = 30 COMMENT '{comment}';

CREATE TABLE IF NOT EXISTS {database}._tidemark_holes{on_cluster} (
    stream String,
    table_uuid String,
    partition Int32,
    after Int64,
    through Int64,
    -- The watermark from which the copy is whole again, or 0 while the hole is open.
    mended_at Int64,
    changed_at DateTime64(6, 'UTC') MATERIALIZED now64(6)
) ENGINE = {replicated}ReplacingMergeTree(changed_at) ORDER BY (stream, table_uuid, partition, after, through)
SETTINGS {durable} COMMENT '{comment}';

CREATE TABLE IF NOT EXISTS {database}._tidemark_parked{on_cluster} (
    stream String,
    table_uuid String,
    partition Int32,
    offset Int64,
    seq Int64,
    key String,
    reason String,
    payload_hex String,
    -- 0 waiting, 1 dropped, 2 superseded. It only rises, so a replay does not park a record again.
    state UInt8,
    -- The seq of the event that superseded it.
    mended_at Int64,
    parked_at DateTime('UTC') DEFAULT now()
) ENGINE = {replicated}ReplacingMergeTree(state) ORDER BY (stream, table_uuid, partition, offset, seq)
SETTINGS {durable} COMMENT '{comment}';

CREATE TABLE IF NOT EXISTS {database}._tidemark_heartbeats{on_cluster} (
    stream String,
    table_uuid String,
    -- Whether the copy has all that had committed by then. One that says the copy is not whole is stored at once.
    is_served UInt8,
    observed_at Int64 DEFAULT toUnixTimestamp64Milli(now64(3)),
    fresh_for Int64,
    server Int64,
    reasons Array(String),
    -- A clock that was ahead must not outrank the heartbeats after it.
    version Int64 MATERIALIZED least(observed_at, toUnixTimestamp64Milli(now64(3)))
) ENGINE = {replicated}ReplacingMergeTree(version) ORDER BY (table_uuid, is_served)
SETTINGS {durable}, old_parts_lifetime = 30 COMMENT '{comment}';

CREATE TABLE IF NOT EXISTS {database}._tidemark_suspensions{on_cluster} (
    stream String,
    -- Each sink notes its own. An empty cause takes the note back.
    sink String,
    cause String,
    reason String,
    problem String,
    mend String,
    blocker Nullable(String),
    since Int64,
    noted_at DateTime64(6, 'UTC') MATERIALIZED now64(6)
) ENGINE = {replicated}ReplacingMergeTree(noted_at) ORDER BY (stream, sink)
SETTINGS {durable}, old_parts_lifetime = 30 COMMENT '{comment}';

CREATE TABLE IF NOT EXISTS {database}._tidemark_fits{on_cluster} (
    table_uuid String,
    measure String,
    value UInt8
) ENGINE = {replicated}ReplacingMergeTree(value) ORDER BY (table_uuid, measure)
SETTINGS {durable} COMMENT '{comment}';

CREATE TABLE IF NOT EXISTS {database}._tidemark_digests{on_cluster} (
    pass UInt64,
    -- Keeps a key that was met twice from being merged, so that a count shows whether rows were lost.
    number UInt64 CODEC(NONE),
    key String CODEC(NONE),
    digest UInt128 CODEC(NONE),
    written_on Date DEFAULT today()
) ENGINE = {replicated}ReplacingMergeTree PARTITION BY pass ORDER BY (key, number) TTL written_on + INTERVAL 7 DAY
SETTINGS {durable}, old_parts_lifetime = 30, ttl_only_drop_parts = 1 COMMENT '{comment}';

CREATE TABLE IF NOT EXISTS {database}._tidemark_owner{on_cluster} (
    owner String,
    changed_at DateTime64(6, 'UTC') MATERIALIZED now64(6)
) ENGINE = {replicated}ReplacingMergeTree(changed_at) ORDER BY tuple()
SETTINGS {durable} COMMENT '{comment}';

CREATE OR REPLACE VIEW {database}._tidemark_served{on_cluster}{security} AS (
SELECT stream, watermark, empty(reasons) AS whole,
       multiIf(empty(reasons), 'whole', hasAll({behind}, reasons), 'behind', 'not_whole') AS verdict, reasons, as_of,
       settled_seq AS settled,
       -- It is of use only if it holds for all the streams that are fed.
       if(is_fed AND minIf(snapshot, is_fed) OVER () = maxIf(snapshot, is_fed) OVER (), nullIf(snapshot, 0), NULL) AS consistent
FROM (
    SELECT stream, watermark, settled_seq, snapshot, NOT has(newest_said, 'not_fed') AS is_fed, fromUnixTimestamp64Milli(nullIf(serving_at, 0), 'UTC') AS as_of, arrayDistinct(arrayConcat(
        newest_said,
        if(stream IN (SELECT stream FROM {suspended} AND reason = 'stalled'), ['stalled'], []),
        if(newest IN (SELECT table_uuid FROM {database}._tidemark_holes FINAL WHERE mended_at = 0), ['hole'], []),
        if(newest IN (SELECT table_uuid FROM {database}._tidemark_parked FINAL WHERE state = 0), ['parked'], []),
        if(stream IN (SELECT stream FROM {suspended} AND reason = 'schema_change'), ['schema_change'], []),
        if(awaits_swap, ['rebuild'], []),
        if(newest_is_fresh{and_caught_up}, [], ['lag'])
    )) AS reasons
    FROM (
        -- The watermark is that of the generation which the stream's view reads, and the reasons are the newest one's.
        SELECT stream, argMax(served, (made = viewed, made)) AS watermark, argMax(served_at, (made = viewed, made)) AS serving_at,
               argMax(its_settled, (made = viewed, made)) AS settled_seq, argMax(its_snapshot, (made = viewed, made)) AS snapshot,
               argMax(table_uuid, made) AS newest, argMax(said, made) AS newest_said, argMax(is_fresh, made) AS newest_is_fresh,
               max(viewed) BETWEEN 1 AND max(made) - 1 AS awaits_swap
        FROM (
            SELECT stream, table_uuid, served, its_settled, its_snapshot, made, said, served_at, is_fresh
            FROM (
                SELECT stream, table_uuid, maxIf(through, partition = -1) AS served, max(generation) AS made,
                       if(countIf(partition = -7) > 0, maxIf(through, partition = -7), served) AS its_settled,
                       maxIf(through, partition = -8) AS its_snapshot
                FROM {database}._tidemark_ledger WHERE partition IN (-1, -7, -8) AND {current} GROUP BY stream, table_uuid
            ) AS ledger
            LEFT JOIN (
                SELECT table_uuid, {said} AS said, {as_of} AS served_at, {is_fresh} AS is_fresh
                FROM {database}._tidemark_heartbeats GROUP BY table_uuid
            ) AS heartbeats USING table_uuid
        ) AS generations
        LEFT JOIN ({viewed}) AS views ON name = stream
        GROUP BY stream
    )
    -- The tables that a pattern matches and that are not captured yet. The heartbeats' row of no table lists them.
    UNION ALL SELECT arrayJoin({said}), toInt64(0), toInt64(0), toInt64(0), 0, NULL, ['uncaptured'] FROM {database}._tidemark_heartbeats WHERE table_uuid = ''
){view_settings})
COMMENT '{comment}';
