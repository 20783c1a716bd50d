-- The tables that a pattern can match, with their columns if $1. A partition goes with its parent, and an extension's
-- or a pipeline's own tables are not the application's.
SELECT c.oid, n.nspname::text, c.relname::text, c.relkind = 'p',
       ARRAY(SELECT attname::text FROM pg_attribute WHERE $1 AND attrelid = c.oid AND attnum > 0 AND NOT attisdropped ORDER BY attnum)
FROM pg_class c JOIN pg_namespace n ON n.oid = c.relnamespace
WHERE c.relkind IN ('r', 'p') AND NOT c.relispartition AND c.relpersistence <> 't' AND c.oid >= 16384
    AND n.oid NOT IN (
        SELECT relnamespace FROM pg_class state JOIN pg_namespace own ON own.oid = relnamespace
        WHERE relname = 'incarnation' AND starts_with(own.nspname, 'tidemark_'))
    AND c.oid NOT IN (SELECT objid FROM pg_depend WHERE (classid, refclassid, deptype) = ('pg_class'::regclass, 'pg_extension'::regclass, 'e'))
ORDER BY 2, 3
