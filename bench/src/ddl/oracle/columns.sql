-- A relation's columns, each with its type peeled of domains and of one array.
WITH RECURSIVE peeled AS (
    SELECT attnum, attname, atttypid AS type, atttypmod AS modifier, false AS is_array, 0 AS depth
      FROM pg_attribute
     WHERE attrelid = $1 AND attnum > 0 AND NOT attisdropped
    UNION ALL
    SELECT attnum, attname,
           CASE typtype WHEN 'd' THEN typbasetype ELSE typelem END,
           CASE typtype WHEN 'd' THEN typtypmod ELSE modifier END,
           is_array OR typtype <> 'd', depth + 1
      FROM peeled JOIN pg_type ON oid = type
     WHERE typtype = 'd' OR (typsubscript = 'array_subscript_handler'::regproc AND NOT is_array)
)
SELECT DISTINCT ON (attnum) attnum, attname::text, modifier, is_array,
       CASE WHEN typnamespace = 'pg_catalog'::regnamespace OR EXISTS (
                SELECT FROM pg_depend JOIN pg_extension ON pg_extension.oid = refobjid
                 WHERE classid = 'pg_type'::regclass AND objid = type AND deptype = 'e' AND extname = 'vector')
            THEN typname::text ELSE '' END AS known_type,
       EXISTS (SELECT FROM pg_index WHERE indrelid = $1 AND indisprimary AND attnum = ANY (indkey)) AS is_key
  FROM peeled JOIN pg_type ON oid = type
 ORDER BY attnum, depth DESC
