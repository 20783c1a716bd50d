
{options}DECLARE
    old_key text[];
    new_key text[];
    by_number text;
    room bigint;
    next_seq bigint;
    drawn bigint;
    is_ready boolean;
    ignored bigint;
    target regclass;
    missed regclass;
    restored regclass;
    unknown regclass;
    buffer_name text;
    buffer text;
    is_buffer_due boolean;
BEGIN
{buffer_append}    IF TG_LEVEL = 'STATEMENT' THEN
{buffer_flush}        RETURN NULL;
    END IF;
    -- No key is inserted in a block that catches errors, since each would use up a subtransaction id.
    BEGIN
        restored := {restored_name}::regclass;
        unknown := {unknown_name}::regclass;
        room := pg_sequence_last_value({room_name}::regclass);
        target := CASE room % 2 WHEN 0 THEN {outbox_name}::regclass ELSE {spare_name}::regclass END;
        IF row_security_active(target) OR NOT (has_table_privilege(target, 'INSERT')
            AND has_sequence_privilege({sequence_name}::regclass, 'USAGE, UPDATE')
            AND has_sequence_privilege(restored, 'UPDATE') AND has_sequence_privilege(unknown, 'UPDATE'))
        THEN
            room := NULL;
        END IF;
        -- A subscriber that is sent the outbox gets the publisher's seqs, and its own would collide with them.
        IF current_setting('session_replication_role') = 'replica' THEN
            IF room <> 0 AND EXISTS (SELECT FROM pg_subscription_rel WHERE srrelid = {outbox_name}::regclass) THEN
                room := setval({room_name}::regclass, 0);
            END IF;
        END IF;
        -- The trigger on a table that the view joins has an argument, and queues an empty key.
        IF TG_NARGS = 0 THEN
            IF TG_OP <> 'INSERT' THEN old_key := ARRAY[{old_key}]; END IF;
            IF TG_OP <> 'DELETE' THEN new_key := ARRAY[{new_key}]; END IF;
        END IF;
        -- It fails in many sessions, so it comes last. A block of its own would cost every row a subtransaction.
        is_ready := true;
        drawn := lastval();
    EXCEPTION WHEN insufficient_privilege OR undefined_table OR object_not_in_prerequisite_state THEN
        IF is_ready IS NULL THEN room := NULL; END IF;
    WHEN undefined_column OR datatype_mismatch THEN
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
    IF is_ready IS NULL THEN
        BEGIN
            drawn := lastval();
        EXCEPTION WHEN object_not_in_prerequisite_state OR insufficient_privilege THEN
            NULL;
        END;
    END IF;
{row_tests}    IF room > 0 THEN
{buffer_renew}        new_key := coalesce(new_key, old_key, '{}');
        -- Twice if the key has changed: the old one, and then the new one.
        LOOP
            old_key := coalesce(old_key, new_key);
            next_seq := nextval({sequence_name}::regclass);
            IF room % 2 = 0 THEN
                INSERT INTO {outbox} (seq, stream, key) VALUES (next_seq, {stream}, old_key);
            ELSE
                INSERT INTO {spare} (seq, stream, key) VALUES (next_seq, {stream}, old_key);
            END IF;
            -- Measuring costs more than the insert, so short keys share it.
            IF next_seq % 128 = 0 OR is_buffer_due OR pg_column_size(old_key) > 1024 THEN
                BEGIN
                    IF pg_total_relation_size(target) > room THEN
                        ignored := setval({room_name}::regclass, -room);
                    END IF;
                EXCEPTION WHEN insufficient_privilege THEN
                    NULL;
                END;
            END IF;
            EXIT WHEN old_key = new_key;
            old_key := new_key;
        END LOOP;
{buffer_open}    ELSE
        -- Through the catalog, which needs no right to the schema.
        SELECT max(oid) FILTER (WHERE relname = 'missed'), max(oid) FILTER (WHERE relname = 'lastval_restored'),
               max(oid) FILTER (WHERE relname = 'lastval_is_unknown')
          INTO missed, restored, unknown
          FROM pg_class WHERE relname IN ('missed', 'lastval_restored', 'lastval_is_unknown')
           AND relnamespace = (SELECT oid FROM pg_namespace WHERE nspname = {schema_text});
        BEGIN
            IF (has_sequence_privilege(missed, 'USAGE') AND has_sequence_privilege(restored, 'UPDATE')
                AND has_sequence_privilege(unknown, 'UPDATE')) IS NOT TRUE
            THEN
                RETURN NULL;
            END IF;
        EXCEPTION WHEN insufficient_privilege THEN
            -- The right to ask is gone, which says nothing of the sequences.
            NULL;
        END;
        ignored := nextval(missed);
    END IF;
    IF drawn NOT BETWEEN {lowest} AND {highest} THEN
        -- Assignments, because each PERFORM would start the executor.
        ignored := nextval(restored);
        ignored := setval(restored, drawn);
        -- This hides the number from pg_sequences, and leaves the session's own as it is.
        ignored := setval(restored, 0, false);
    ELSE
        ignored := nextval(unknown);
    END IF;
    RETURN NULL;
END
