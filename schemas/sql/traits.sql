-- The columns of the relations in $1 whose type has one of the `Traits`, anywhere inside it.
WITH RECURSIVE part (relation, number, type, is_whole) AS (
    SELECT attrelid, attnum, atttypid, true FROM pg_attribute WHERE attrelid = ANY ($1) AND attnum > 0 AND NOT attisdropped
    UNION
    SELECT relation, number, inside.type, is_whole AND inside.is_base
    FROM part CROSS JOIN LATERAL (
        SELECT typbasetype, true FROM pg_type WHERE oid = part.type
        UNION ALL SELECT typelem, false FROM pg_type WHERE oid = part.type
        UNION ALL SELECT atttypid, false FROM pg_type t JOIN pg_attribute ON attrelid = typrelid AND attnum > 0 WHERE t.oid = part.type
        UNION ALL SELECT rngsubtype, false FROM pg_range WHERE part.type IN (rngtypid, rngmultitypid)
    ) inside (type, is_base)
    WHERE inside.type <> 0
), ordered (type, schema) AS MATERIALIZED (
    -- ORDER BY and a primary key compare with the type's default operator class.
    SELECT opcintype, nspname::text
    FROM pg_opclass
    JOIN pg_am am ON am.oid = opcmethod AND amname = 'btree'
    JOIN pg_amop ON (amopfamily, amoplefttype, amoprighttype, amopstrategy) = (opcfamily, opcintype, opcintype, 3)
    JOIN pg_operator o ON o.oid = amopopr
    JOIN pg_namespace n ON n.oid = oprnamespace AND nspname <> 'pg_catalog'
    WHERE opcdefault
)
SELECT * FROM (
    SELECT relation, number, max(schema) FILTER (WHERE is_whole), bool_or(type = 'money'::regtype),
           bool_or(type = ANY ('{regclass,regcollation,regconfig,regdictionary,regoper,regoperator,regproc,regprocedure,regtype}'::regtype[]))
    FROM part LEFT JOIN ordered USING (type) GROUP BY relation, number
) traits (relation, number, operator_schema, has_money, has_object_names)
WHERE operator_schema IS NOT NULL OR has_money OR has_object_names
