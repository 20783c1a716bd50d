-- One `Relation`, as JSON, for each oid in $1. $2 has the oid of the capture function that goes with it,
-- and $3 the system identifier. The last column says whether TimescaleDB is there. stamp.sql must cover what this reads.
SELECT wanted.place, jsonb_build_object(
    'cluster', $3,
    'oid', c.oid::int8,
    'schema', n.nspname,
    'name', c.relname,
    'kind', c.relkind,
    'comment', comments.by_column -> '0',
    'has_children', EXISTS (SELECT FROM pg_inherits WHERE inhparent = c.oid) AND c.relkind = 'r',
    'columns', coalesce((
        SELECT jsonb_agg(jsonb_build_object(
            'number', a.attnum,
            'name', a.attname,
            -- One that is NOT VALID says nothing of the rows that were there before it.
            'not_null', a.attnotnull AND NOT EXISTS (
                SELECT FROM pg_constraint WHERE conrelid = c.oid AND contype = 'n' AND NOT convalidated AND a.attnum = ANY (conkey)),
            'has_default', a.atthasdef OR a.attidentity <> '',
            'has_missing', a.atthasmissing OR a.attgenerated = 'v' OR (c.relkind = 'p' AND EXISTS (
                SELECT FROM pg_attribute WHERE attrelid = ANY (members.oids) AND attname = a.attname AND atthasmissing)),
            'declared', format_type(a.atttypid, a.atttypmod),
            'is_array', base.is_array,
            'type_oid', t.oid::int8,
            'type_schema', (SELECT nspname FROM pg_namespace WHERE oid = t.typnamespace),
            'type_name', t.typname,
            'type_modifier', base.modifier,
            'enum_labels', (SELECT jsonb_agg(enumlabel ORDER BY enumsortorder) FROM pg_enum WHERE enumtypid = t.oid),
            'enum_oids', ARRAY(SELECT oid::int8 FROM pg_enum WHERE enumtypid = t.oid ORDER BY enumsortorder),
            'comment', comments.by_column -> a.attnum::text,
            'is_vector', t.oid >= 16384 AND EXISTS (
                SELECT FROM pg_depend d JOIN pg_extension e ON e.oid = d.refobjid JOIN pg_proc send ON send.oid = t.typsend
                WHERE d.classid = 'pg_type'::regclass AND d.objid = t.oid AND d.deptype = 'e'
                  AND e.extname = 'vector' AND send.proname = 'vector_send'),
            'inputs', coalesce(inputs.by_column -> a.attnum::text, '{}'),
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
    'indexed', ARRAY(
        SELECT DISTINCT i.indkey[0] FROM pg_index i
        JOIN pg_opclass o ON o.oid = i.indclass[0] JOIN pg_am am ON am.oid = o.opcmethod
        JOIN pg_attribute a ON (a.attrelid, a.attnum, a.attcollation) = (c.oid, i.indkey[0], i.indcollation[0])
        WHERE i.indrelid = c.oid AND i.indisvalid AND i.indpred IS NULL AND amname = 'btree'
            AND NOT EXISTS (SELECT FROM pg_index WHERE indrelid = c.oid AND indisprimary) ORDER BY 1),
    'members', (
        SELECT jsonb_object_agg(m.oid::text, jsonb_build_object(
            'name', (SELECT format('%I.%I', nspname, m.relname) FROM pg_namespace WHERE oid = m.relnamespace),
            'kind', m.relkind,
            'file', m.relfilenode::int8,
            'is_partition', m.relispartition,
            'has_row_security', m.relrowsecurity,
            'parent', parent.inhparent::int8,
            -- Only where the first column of the partition key compares as its type does anywhere.
            'bound', (
                SELECT jsonb_build_object('column', a.attname, 'is_whole_key', k.partnatts = 1, 'text', pg_get_expr(m.relpartbound, 0))
                FROM pg_partitioned_table k
                JOIN pg_attribute a ON a.attrelid = k.partrelid AND a.attnum = k.partattrs[0]
                JOIN pg_type t ON t.oid = a.atttypid
                JOIN pg_opclass o ON o.oid = k.partclass[0] AND o.opcdefault
                WHERE k.partrelid = parent.inhparent AND (o.opcintype <> 'anyenum'::regtype OR t.typtype = 'e')
                  AND NOT EXISTS (SELECT FROM pg_collation WHERE oid = k.partcollation[0] AND NOT collisdeterministic)),
            'definition', hashtextextended(query.tree, 0)::text,
            'outline', ARRAY(
                SELECT CASE
                    WHEN found[1] IS NOT NULL THEN '"open"'
                    WHEN found[2] IS NOT NULL THEN '"close"'
                    WHEN found[3] IS NOT NULL THEN jsonb_build_object('reads', found[3]::int8)
                    WHEN found[4] IS NOT NULL THEN jsonb_build_object('reads_cte', found[4])
                    WHEN found[5] IS NOT NULL THEN '"mixes"'
                    WHEN found[6] IS NOT NULL THEN jsonb_build_object('gives', ARRAY[found[6], found[7]]::int8[])
                    ELSE '"reads_clock"' END
                -- constraintDeps comes after all of a query's subqueries.
                FROM regexp_matches(query.tree, concat_ws('|',
                    '([{]QUERY )', '(:constraintDeps )', ':relid ([0-9]+) (?::inh [a-z]+ )?:relkind', ':ctename ([^:]+) :ctelevelsup',
                    '(:has(?:Aggs|WindowFuncs|DistinctOn) true|:(?:groupClause|limitOffset|limitCount) [({])',
                    ':resorigtbl ([0-9]+) :resorigcol (-?[0-9]+)',
                    'SQLVALUEFUNCTION :op [0-8] ', format(':funcid (?:%s) ', array_to_string(ARRAY[
                        'now()', 'transaction_timestamp()', 'statement_timestamp()', 'clock_timestamp()', 'timeofday()',
                        'age(timestamp)', 'age(timestamptz)']::regprocedure[]::oid[], '|'))), 'g') found
                WHERE found[3] IS NULL OR found[3]::oid NOT IN (0, m.oid)),
            'trigger', triggers.own,
            'join_trigger', triggers.joined
        ))
        FROM pg_class m
        LEFT JOIN pg_inherits parent ON parent.inhrelid = m.oid AND m.relispartition
        LEFT JOIN LATERAL (SELECT ev_action::text FROM pg_rewrite WHERE ev_class = m.oid AND ev_type = '1') query (tree) ON true
        CROSS JOIN LATERAL (
            SELECT jsonb_agg(state) FILTER (WHERE tgnargs = 0) -> 0, jsonb_agg(state) FILTER (WHERE tgnargs > 0) -> 0
            FROM pg_trigger t, jsonb_build_object('enabled', tgenabled, 'revision', t.xmin::text) state
            -- The lowest bit is that of a row trigger.
            WHERE tgrelid = m.oid AND tgfoid = wanted.function AND tgtype & 1 = 1
        ) triggers (own, joined)
        WHERE m.oid = ANY (members.oids)
    ),
    'inputs', coalesce(inputs.by_column -> '0', '{}'),
    'types', inputs.types,
    'functions', inputs.functions,
    'reading_function', inputs.reading_function
), EXISTS (
    SELECT FROM pg_class listing JOIN pg_namespace home ON home.oid = listing.relnamespace
    WHERE home.nspname = 'timescaledb_information' AND listing.relname = 'hypertables'
)
FROM unnest($1::oid[], $2::oid[]) WITH ORDINALITY AS wanted (oid, function, place)
JOIN pg_class c ON c.oid = wanted.oid
JOIN pg_namespace n ON n.oid = c.relnamespace
CROSS JOIN LATERAL (
    -- In SQL_ASCII, a byte that is not UTF-8 would fail this whole statement.
    SELECT jsonb_object_agg(objsubid, left(CASE current_setting('server_encoding')
        WHEN 'SQL_ASCII' THEN regexp_replace(description, '[^[:ascii:]]', '?', 'g') ELSE description END, 1000))
    FROM pg_description WHERE classoid = 'pg_class'::regclass AND objoid = c.oid
) comments (by_column)
CROSS JOIN LATERAL (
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
    SELECT array_agg(oid) FROM member
) members (oids)
CROSS JOIN LATERAL (
    -- What each column's values depend on, by its number. Under 0 is what a view's query depends on.
    WITH RECURSIVE rule AS (
        SELECT oid, ev_action FROM pg_rewrite WHERE ev_class = ANY (members.oids) AND ev_type = '1'
    ), used (catalog, oid, number) AS (
        SELECT refclassid, refobjid, refobjsubid FROM rule JOIN pg_depend ON classid = 'pg_rewrite'::regclass AND objid = rule.oid
        UNION
        SELECT next.* FROM used CROSS JOIN LATERAL (
            SELECT refclassid, refobjid, refobjsubid FROM pg_depend WHERE (classid, objid) = (catalog, used.oid) AND deptype = 'n'
            UNION ALL
            -- PostgreSQL records nothing of a body in quotes, so each function of a name that it calls counts.
            SELECT catalog, callee.oid, 0 FROM pg_proc caller, regexp_matches(caller.prosrc, '(?:"([^"]+)"|([[:alnum:]_]+))[[:space:]]*[(]', 'g') word, pg_proc callee
            WHERE (caller.tableoid, caller.oid) = (catalog, used.oid) AND callee.proname = coalesce(word[1], lower(word[2]))::name AND callee.oid >= 16384
        ) next
        WHERE catalog IN ('pg_proc'::regclass, 'pg_operator'::regclass)
    ), read_column (number, relation, attnum, type, generated) AS (
        SELECT attnum, attrelid, attnum, atttypid, attgenerated FROM pg_attribute WHERE attrelid = c.oid AND attnum > 0 AND NOT attisdropped
        UNION ALL
        SELECT 0, attrelid, attnum, atttypid, attgenerated FROM used JOIN pg_attribute ON (attrelid, attnum) = (used.oid, used.number)
        WHERE catalog = 'pg_class'::regclass
    ), reached (number, type) AS (
        -- PostgreSQL's own types have lower oids, and never change.
        SELECT * FROM (
            SELECT number, type FROM read_column
            UNION ALL SELECT 0, oid FROM used WHERE catalog = 'pg_type'::regclass
            -- A reference to a whole row, as in to_jsonb(users), leaves no dependency.
            UNION ALL SELECT 0, reltype FROM pg_class WHERE oid = ANY (members.oids) AND NOT relispartition
                AND EXISTS (SELECT FROM rule WHERE strpos(ev_action::text, ':varattno 0 ') > 0)
        ) direct WHERE type >= 16384
        UNION
        SELECT number, part.type FROM reached CROSS JOIN LATERAL (
            SELECT unnest(ARRAY[typbasetype, typelem]) FROM pg_type WHERE oid = reached.type
            UNION ALL SELECT atttypid FROM pg_type t JOIN pg_attribute ON attrelid = typrelid WHERE t.oid = reached.type
            UNION ALL SELECT rngsubtype FROM pg_range WHERE reached.type IN (rngtypid, rngmultitypid)
        ) part (type) WHERE part.type >= 16384
    ), input (number, name, state) AS (
        -- Not the label itself, which may have been changed and changed back.
        SELECT number, 'label ' || e.oid, e.xmin::text FROM reached JOIN pg_enum e ON enumtypid = type
        UNION ALL
        -- A value's text has no names of fields, but a view may make JSON of it.
        SELECT number, 'fields ' || typrelid, (
            SELECT concat(string_agg(concat(attnum, CASE number WHEN 0 THEN attname END), ', ' ORDER BY attnum))
            FROM pg_attribute WHERE attrelid = typrelid AND attnum > 0 AND NOT attisdropped)
        FROM reached JOIN pg_type t ON t.oid = type AND typrelid <> 0
        UNION ALL
        SELECT number, concat('expression ', relation, '.', attnum), hashtextextended(adbin::text, 0)::text
        FROM read_column JOIN pg_attrdef ON (adrelid, adnum) = (relation, attnum) WHERE generated = 'v'
        UNION ALL
        SELECT 0, 'function ' || p.oid, hashtextextended(concat(prosrc, prosqlbody::text, proconfig, proisstrict), 0)::text
        FROM used JOIN pg_proc p ON p.oid = used.oid WHERE catalog = 'pg_proc'::regclass
    )
    SELECT (SELECT jsonb_object_agg(number, states) FROM (SELECT number, jsonb_object_agg(name, state) FROM input GROUP BY 1) each (number, states)),
           ARRAY(SELECT DISTINCT type::int8 FROM reached ORDER BY 1),
           ARRAY(SELECT DISTINCT oid::int8 FROM used WHERE catalog = 'pg_proc'::regclass ORDER BY 1),
           -- One that is IMMUTABLE is taken at its word.
           (SELECT min(p.oid::regprocedure::text) FROM used JOIN pg_proc p ON (p.tableoid, p.oid) = (catalog, used.oid),
                   LATERAL (SELECT CASE WHEN prosqlbody IS NULL THEN prosrc ELSE pg_get_function_sqlbody(p.oid) END) written (body)
             WHERE provolatile <> 'i' AND prolang NOT IN (SELECT oid FROM pg_language WHERE lanname IN ('c', 'internal'))
               AND (body ~* '[[:<:]](execute[[:>:]]|(current_(date|time|timestamp)|localtime(stamp)?)[[:>:]]|(now|(clock|statement|transaction)_timestamp)[(])'
                    OR body ~* '[[:<:]](from|table)[[:>:]]' AND EXISTS (
                        SELECT FROM regexp_matches(body, '"([^"]+)"|([[:alnum:]_]+)', 'g') word
                        JOIN pg_class named ON named.relname = coalesce(word[1], lower(word[2]))::name
                        WHERE named.relkind IN ('r', 'p', 'v', 'm', 'f') AND named.oid >= 16384)))
) inputs (by_column, types, functions, reading_function)
