-- For each table in $1: its bytes and rows as last measured, which takes no lock, and what this role may do with it.
SELECT size.bytes::int8, size.rows::int8, has_table_privilege(c.oid, 'SELECT') AND has_schema_privilege(c.relnamespace, 'USAGE'),
       pg_has_role(c.relowner, 'USAGE'), row_security_active(c.oid)
FROM unnest($1) WITH ORDINALITY wanted (oid, place) JOIN pg_class c ON c.oid = wanted.oid
CROSS JOIN LATERAL (
    WITH RECURSIVE part (oid) AS (SELECT c.oid UNION SELECT inhrelid FROM part JOIN pg_inherits ON inhparent = part.oid)
    SELECT coalesce(sum(relpages::int8) * current_setting('block_size')::int8, 0),
           coalesce(sum(CASE WHEN reltuples < 0 THEN pg_stat_get_live_tuples(m.oid) ELSE reltuples END), 0)
    FROM part JOIN pg_class m ON m.oid = part.oid WHERE relkind = 'r'
) size (bytes, rows)
ORDER BY place
