
DECLARE
    old_key text[];
    new_key text[];
    by_number text;
    drawn bigint;
    ignored bigint;
BEGIN
    BEGIN
        drawn := lastval();
    EXCEPTION WHEN object_not_in_prerequisite_state OR insufficient_privilege THEN
        NULL;
    END;
    -- The trigger on a table that the view joins has an argument, and queues an empty key.
    IF TG_NARGS = 0 THEN
        BEGIN
            IF TG_OP <> 'INSERT' THEN old_key := ARRAY[{old_key}]; END IF;
            IF TG_OP <> 'DELETE' THEN new_key := ARRAY[{new_key}]; END IF;
        EXCEPTION WHEN undefined_column OR datatype_mismatch THEN
            -- A key column was renamed, retyped or dropped. That must not fail the write.
            SELECT 'SELECT ARRAY[' || coalesce(string_agg(format('concat(($1).%I)', a.attname), ', ' ORDER BY k.place), '')
                   || ']::text[]'
              INTO by_number
              FROM unnest(ARRAY[{numbers}]) WITH ORDINALITY AS k (attnum, place)
              JOIN pg_attribute a ON a.attnum = k.attnum AND NOT a.attisdropped
              JOIN pg_trigger t ON t.tgrelid = a.attrelid AND t.tgname = TG_NAME AND t.tgparentid = 0
             WHERE t.tgrelid IN (SELECT TG_RELID UNION ALL SELECT relid FROM pg_partition_ancestors(TG_RELID));
            IF TG_OP <> 'INSERT' THEN EXECUTE by_number INTO old_key USING OLD; END IF;
            IF TG_OP <> 'DELETE' THEN EXECUTE by_number INTO new_key USING NEW; END IF;
        END;
    END IF;
    IF old_key <> new_key THEN
        INSERT INTO {schema}.outbox (stream, key) VALUES ({stream}, old_key);
    END IF;
    INSERT INTO {schema}.outbox (stream, key) VALUES ({stream}, coalesce(new_key, old_key, '{}'));
    IF drawn NOT BETWEEN {lowest} AND {highest} THEN
        -- Assignments, because each PERFORM would start the executor.
        ignored := nextval({restored_name});
        ignored := setval({restored_name}, drawn);
        -- This hides the number from pg_sequences, and leaves the session's own as it is.
        ignored := setval({restored_name}, 0, false);
    ELSE
        ignored := nextval({unknown_name});
    END IF;
    RETURN NULL;
END
