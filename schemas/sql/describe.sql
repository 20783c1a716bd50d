-- One `Relation`, as JSON, for each oid in $1. $2 has the oid of the capture function that goes with it,
-- and $3 the system identifier.
SELECT wanted.place, jsonb_build_object(
    'cluster', $3,
    'oid', c.oid::int8,
    'schema', n.nspname,
    'name', c.relname,
    'kind', c.relkind,
    'has_children', EXISTS (SELECT FROM pg_inherits WHERE inhparent = c.oid) AND c.relkind = 'r',
    'columns', coalesce((
        SELECT jsonb_agg(jsonb_build_object(
            'number', a.attnum,
            'name', a.attname,
            'not_null', a.attnotnull,
            'has_default', a.atthasdef OR a.attidentity <> '',
            'has_missing', a.atthasmissing OR (c.relkind = 'p' AND EXISTS (
                SELECT FROM pg_partition_tree(c.oid) p
                JOIN pg_attribute pa ON pa.attrelid = p.relid AND pa.attname = a.attname AND pa.atthasmissing)),
            'declared', format_type(a.atttypid, a.atttypmod),
            'is_array', base.is_array,
            'type_schema', (SELECT nspname FROM pg_namespace WHERE oid = t.typnamespace),
            'type_name', t.typname,
            'type_modifier', base.modifier,
            'enum_labels', (SELECT jsonb_agg(enumlabel ORDER BY enumsortorder) FROM pg_enum WHERE enumtypid = t.oid),
            'composite', CASE WHEN t.typrelid <> 0 THEN jsonb_build_object('oid', t.typrelid::int8, 'fields', (
                SELECT coalesce(jsonb_agg(attnum ORDER BY attnum), '[]') FROM pg_attribute
                WHERE attrelid = t.typrelid AND attnum > 0 AND NOT attisdropped)) END,
            'sorts_by_bytes', a.attcollation = 0 OR (current_setting('server_encoding') = 'UTF8' AND (
                SELECT CASE WHEN collname = 'default' THEN (
                    SELECT datcollate IN ('C', 'POSIX') AND coalesce(to_jsonb(d) ->> 'datlocprovider', 'c') = 'c'
                    FROM pg_database d WHERE datname = current_database())
                ELSE collname IN ('C', 'POSIX', 'ucs_basic') END
                FROM pg_collation WHERE oid = a.attcollation))
        ) ORDER BY a.attnum)
        FROM pg_attribute a
        CROSS JOIN LATERAL (
            -- Goes down through domains and at most one array.
            WITH RECURSIVE chain (type, modifier, is_array, depth) AS (
                SELECT a.atttypid, a.atttypmod, false, 0
                UNION ALL
                SELECT CASE WHEN t.typtype = 'd' THEN t.typbasetype ELSE t.typelem END,
                       CASE WHEN t.typtype = 'd' THEN t.typtypmod ELSE chain.modifier END,
                       chain.is_array OR t.typtype <> 'd',
                       chain.depth + 1
                FROM chain JOIN pg_type t ON t.oid = chain.type
                WHERE t.typtype = 'd'
                   OR (NOT chain.is_array AND t.oid = (SELECT typarray FROM pg_type WHERE oid = t.typelem))
            )
            SELECT * FROM chain ORDER BY depth DESC LIMIT 1
        ) base
        JOIN pg_type t ON t.oid = base.type
        WHERE a.attrelid = c.oid AND a.attnum > 0 AND NOT a.attisdropped
    ), '[]'),
    'unique_indexes', coalesce((
        SELECT jsonb_agg(jsonb_build_object('primary', i.indisprimary, 'columns', (i.indkey::int2[])[0:i.indnkeyatts - 1])
                         ORDER BY i.indisprimary DESC, i.indkey::text)
        FROM pg_index i
        WHERE i.indrelid = c.oid AND i.indisunique AND i.indisvalid AND i.indpred IS NULL AND i.indexprs IS NULL
    ), '[]'),
    'members', (
        WITH RECURSIVE member (oid) AS (
            SELECT c.oid
            UNION
            SELECT part.oid FROM member CROSS JOIN LATERAL (
                SELECT inhrelid FROM pg_inherits WHERE inhparent = member.oid AND NOT inhdetachpending
                UNION ALL
                SELECT d.refobjid FROM pg_rewrite r
                JOIN pg_depend d ON d.classid = 'pg_rewrite'::regclass AND d.objid = r.oid
                WHERE r.ev_class = member.oid AND r.ev_type = '1' AND d.refclassid = 'pg_class'::regclass
            ) part (oid)
        )
        SELECT jsonb_object_agg(m.oid::text, jsonb_build_object(
            'name', (SELECT format('%I.%I', nspname, m.relname) FROM pg_namespace WHERE oid = m.relnamespace),
            'file', m.relfilenode::int8,
            'is_partition', m.relispartition,
            'definition', (SELECT hashtextextended(ev_action::text, 0)::text FROM pg_rewrite WHERE ev_class = m.oid AND ev_type = '1'),
            'trigger', (
                SELECT jsonb_build_object('enabled', tgenabled, 'revision', xmin::text)
                FROM pg_trigger WHERE tgrelid = m.oid AND tgfoid = wanted.function LIMIT 1)
        ))
        FROM member JOIN pg_class m ON m.oid = member.oid
    )
)
FROM unnest($1::oid[], $2::oid[]) WITH ORDINALITY AS wanted (oid, function, place)
JOIN pg_class c ON c.oid = wanted.oid
JOIN pg_namespace n ON n.oid = c.relnamespace
