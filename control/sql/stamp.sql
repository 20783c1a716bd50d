-- Changes whenever DDL touches the columns of the relations in $1, the members in $2, the types in $3 or the functions
-- in $4, or the relations named in $5, or a stream is edited ($6, or any).
-- It is far cheaper than describing them, and says nothing of what changed. It must
-- cover all that describe.sql reads, or a change is seen by `wait` and never by the producer.
SELECT concat(count(*), '/', sum(version::text::int8))
FROM (
    SELECT xmin FROM pg_class WHERE oid = ANY ($2)
    UNION ALL SELECT xmin FROM pg_class WHERE oid = ANY (ARRAY(SELECT to_regclass(name) FROM unnest($5) name))
    UNION ALL SELECT xmin FROM pg_attribute WHERE attnum > 0
        AND attrelid = ANY ($1 || ARRAY(SELECT typrelid FROM pg_type WHERE oid = ANY ($3)))
    UNION ALL SELECT xmin FROM pg_attrdef WHERE adrelid = ANY ($1)
    UNION ALL SELECT xmin FROM pg_constraint WHERE conrelid = ANY ($1) AND contype = 'n' AND NOT convalidated
    UNION ALL SELECT xmin FROM pg_description WHERE objoid = ANY ($1) AND classoid = 'pg_class'::regclass
    UNION ALL SELECT xmin FROM pg_index WHERE indrelid = ANY ($1)
    UNION ALL SELECT xmin FROM pg_trigger WHERE tgrelid = ANY ($2)
    UNION ALL SELECT xmin FROM pg_db_role_setting WHERE setrole = 0
        AND setdatabase IN (0, (SELECT oid FROM pg_database WHERE datname = current_database()))
    UNION ALL SELECT xmin FROM pg_inherits WHERE inhparent = ANY ($2)
    UNION ALL SELECT xmin FROM pg_rewrite WHERE ev_class = ANY ($2)
    UNION ALL SELECT xmin FROM pg_type WHERE oid = ANY ($3)
    UNION ALL SELECT xmin FROM pg_enum WHERE enumtypid = ANY ($3)
    UNION ALL SELECT xmin FROM pg_proc WHERE oid = ANY ($4)
    UNION ALL SELECT (hashtext(concat(name, revision)) & 2147483647)::text::xid FROM {schema}.streams WHERE name = coalesce($6, name)
    UNION ALL SELECT xmin FROM pg_namespace WHERE oid IN (
        SELECT relnamespace FROM pg_class WHERE oid = ANY ($2) UNION ALL SELECT typnamespace FROM pg_type WHERE oid = ANY ($3))
) catalog (version)
