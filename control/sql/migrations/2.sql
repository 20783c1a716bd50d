ALTER TABLE {schema}.pipeline
    -- The database that the pipeline lives in.
    ADD COLUMN IF NOT EXISTS home jsonb,
    -- When a leader that had begun to publish last renewed its lease.
    ADD COLUMN led_at timestamptz,
    -- Set when a producer has found this server to be a physical clone: the run of the original that it heard.
    ADD COLUMN rival bigint,
    -- The last mark of changes that capture did not queue for which resyncs were recorded.
    ADD COLUMN missed bigint[],
    -- The leader passes open writers, and it looks for their rows. After a change to strict order it does only the second.
    ADD COLUMN in_snapshot_order boolean NOT NULL DEFAULT false,
    ADD COLUMN has_late_rows boolean NOT NULL DEFAULT false,
    -- The file's [[tables]], and the names that it chose for the topics and the ClickHouse database.
    ADD COLUMN patterns jsonb NOT NULL DEFAULT '[]',
    ADD COLUMN places jsonb NOT NULL DEFAULT '{}';

-- Producers of format 1 lose the lease, and cannot take it again.
UPDATE {schema}.pipeline SET epoch = epoch + 1, lease_until = '-infinity';

ALTER TABLE {schema}.streams
    ADD COLUMN reclaimed_at timestamptz NOT NULL DEFAULT now(),
    ADD COLUMN paused_at timestamptz,
    -- Set from when the leader passes over a change of the stream until that is published.
    ADD COLUMN suspension jsonb,
    -- It is a new generation, which no full pass has yet found equal.
    ADD COLUMN is_unverified boolean NOT NULL DEFAULT false,
    -- What its archive may lack, as JSON, until an operator accepts that.
    ADD COLUMN archive_loss text,
    ADD COLUMN finding_mend text,
    ADD COLUMN is_braked boolean NOT NULL DEFAULT false;
UPDATE {schema}.streams
   SET finding = split_part(finding, '; ', 1),
       finding_mend = nullif(substr(finding, length(split_part(finding, '; ', 1)) + 3), ''),
       is_braked = finding LIKE '%--allow-deletes%'
 WHERE finding IS NOT NULL;

-- Format 1 knew its own outbox by its file. One that has changed since must still owe a resync.
UPDATE {schema}.streams
   SET binding = jsonb_set(binding, '{source,outbox_file}',
           to_jsonb(CASE c.relfilenode::text WHEN binding #>> '{source,outbox_file}' THEN c.oid::int8 ELSE 0 END))
  FROM pg_class c, {schema}.pipeline WHERE c.oid = to_regclass('{schema}.outbox') AND pipeline.outbox IS NULL;

-- A partition whose name is no longer known may have been renamed, so the whole table is loaded in its place.
ALTER TABLE {schema}.loads ADD COLUMN partition_oid oid;
UPDATE {schema}.loads l SET partition_oid = (
    SELECT member.key::oid FROM {schema}.streams s, jsonb_each(s.binding #> '{source,table,members}') member
     WHERE s.name = l.stream AND member.value ->> 'name' = l.partition);
UPDATE {schema}.loads SET after_key = NULL, scanned = 0 WHERE partition IS NOT NULL AND partition_oid IS NULL;
ALTER TABLE {schema}.loads DROP COLUMN partition;

-- A row with keys is a part of a list that has yet to be queued. It stands here so that the stages need no further grant.
ALTER TABLE {schema}.loads
    -- Without it the copy is not whole. Format 1 did not record whether a backfill had replaced such a load.
    ADD COLUMN is_needed boolean NOT NULL DEFAULT true,
    -- All the keys that meet its predicate are listed.
    ADD COLUMN is_listed boolean NOT NULL DEFAULT false,
    ADD COLUMN keys text[],
    -- The load that listed them, or 0 if they were kept while their stream was suspended.
    ADD COLUMN list bigint;
UPDATE {schema}.loads SET is_needed = false WHERE predicate IS NOT NULL;
CREATE INDEX ON {schema}.loads (id) WHERE list IS NULL;
CREATE INDEX ON {schema}.loads (list, stream, id) WHERE list IS NOT NULL;

ALTER TABLE {schema}.resyncs
    -- The only keys that have to be compared, if they are one partition's.
    ADD COLUMN slice jsonb,
    -- For changes that were queued without a key: the first one's seq, and whether a pass has begun since the last.
    ADD COLUMN seq bigint,
    ADD COLUMN is_begun boolean NOT NULL DEFAULT false;

-- Format 1 took any value of a marker that is not a boolean for deleted, and wrote names without their schema.
INSERT INTO {schema}.resyncs (stream, reason, explained)
SELECT name, 'this release reads its `soft_delete`, or a name from the catalog, differently', false
  FROM {schema}.streams s
 WHERE EXISTS (
    SELECT FROM jsonb_array_elements(coalesce(binding #> '{source,view,columns}', binding #> '{source,table,columns}')) c
     WHERE c ->> 'name' = binding #>> '{spec,soft_delete}' AND c ->> 'type_name' <> 'bool'
        OR c ->> 'type_schema' = 'pg_catalog' AND c ->> 'type_name' LIKE 'reg%');
