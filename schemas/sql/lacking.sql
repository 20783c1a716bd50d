-- The rights that capture rests on, and that are not there. `is_granted` is NULL where the object itself is gone.
SELECT * FROM (
    WITH function AS (
        SELECT oid, pg_get_userbyid(proowner) AS owner, starts_with(proname, {capture_prefix}) AS is_capture
          FROM pg_proc WHERE pronamespace = to_regnamespace({schema_name})
    ), needed (role, privilege, kind, name) AS (
        SELECT DISTINCT owner, privilege, kind, name FROM function JOIN (VALUES
            ('USAGE', 'SCHEMA', {schema_name}, NULL),
            ('UPDATE', 'SEQUENCE', {room_name}, NULL),
            ('SELECT', 'SEQUENCE', {secret_name}, true),
            ('USAGE', 'SEQUENCE', {sequence_name}, true),
            ('INSERT', 'TABLE', {outbox_name}, true), ('INSERT', 'TABLE', {spare_name}, true),
            ('UPDATE', 'TABLE', {outbox_name}, true), ('UPDATE', 'TABLE', {spare_name}, true),
            ('SELECT', 'TABLE', {outbox_name}, NULL), ('SELECT', 'TABLE', {spare_name}, NULL),
            ('TRUNCATE', 'TABLE', {outbox_name}, false), ('TRUNCATE', 'TABLE', {spare_name}, false)
        ) rights (privilege, kind, name, of_capture) ON is_capture = coalesce(of_capture, is_capture)
        UNION ALL
        SELECT 'public', * FROM (VALUES
            ('SELECT', 'SEQUENCE', {room_name}),
            ('SELECT', 'SEQUENCE', {missed_name}), ('USAGE', 'SEQUENCE', {missed_name}),
            ('SELECT', 'SEQUENCE', {restored_name}), ('UPDATE', 'SEQUENCE', {restored_name}),
            ('UPDATE', 'SEQUENCE', {unknown_name}),
            ('EXECUTE', 'FUNCTION', {set_room_name}), ('EXECUTE', 'FUNCTION', {empty_name}), ('EXECUTE', 'FUNCTION', {truncated_name})
        ) rights
        UNION ALL
        -- Whoever adds a partition needs it.
        SELECT 'public', 'EXECUTE', 'FUNCTION', oid::regproc::text FROM function WHERE is_capture
    )
    SELECT role::text, privilege, kind, name, CASE kind
        WHEN 'SCHEMA' THEN has_schema_privilege(role, to_regnamespace(name), privilege)
        WHEN 'TABLE' THEN has_table_privilege(role, to_regclass(name), privilege)
        WHEN 'SEQUENCE' THEN has_sequence_privilege(role, to_regclass(name), privilege)
        ELSE has_function_privilege(role, to_regproc(name), privilege) END AS is_granted
      FROM needed
) rights WHERE is_granted IS NOT TRUE ORDER BY is_granted NULLS FIRST, name, privilege
