-- Changes whenever DDL touches the relations in $1 or their members in $2, or a stream is edited. It is far
-- cheaper than describing them, and says nothing of what changed.
SELECT concat(count(*), '/', sum(version::text::int8))
FROM (
    SELECT xmin FROM pg_class WHERE oid = ANY ($2)
    UNION ALL SELECT xmin FROM pg_attribute WHERE attrelid = ANY ($1) AND attnum > 0
    UNION ALL SELECT xmin FROM pg_index WHERE indrelid = ANY ($1)
    UNION ALL SELECT xmin FROM pg_trigger WHERE tgrelid = ANY ($2)
    UNION ALL SELECT xmin FROM pg_inherits WHERE inhparent = ANY ($2)
    UNION ALL SELECT xmin FROM pg_rewrite WHERE ev_class = ANY ($2)
    UNION ALL SELECT xmin FROM pg_enum
    UNION ALL SELECT (hashtext(concat(name, revision)) & 2147483647)::text::xid FROM {schema}.streams
    UNION ALL SELECT xmin FROM pg_namespace WHERE oid IN (SELECT relnamespace FROM pg_class WHERE oid = ANY ($1))
) catalog (version)
