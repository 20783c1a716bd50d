        -- Counting every row would cost small transactions more.
        IF next_seq % 128 = 0 AND TG_NARGS = 0 AND coalesce(buffer, '') = '' THEN
            DECLARE
                may_open boolean;
            BEGIN
                BEGIN
                    IF buffer_name IS NULL THEN
                        buffer := set_config('tidemark.samples', right('+' || coalesce(current_setting('tidemark.samples', true), ''), length({large})), true);
                    ELSE
                        -- At a higher isolation level the catalog may have changed since the snapshot. Neither a
                        -- subscription's write nor one through a parent table fires the statement trigger.
                        may_open := current_setting('transaction_isolation') IN ('read committed', 'read uncommitted')
                            AND current_setting('session_replication_role') <> 'replica'
                            AND NOT EXISTS (SELECT FROM pg_inherits WHERE inhrelid = TG_RELID)
                            AND EXISTS (SELECT FROM pg_trigger WHERE tgrelid = TG_RELID AND tgname = {flush_trigger} AND tgenabled = 'A')
                            AND NOT EXISTS (SELECT FROM unnest(ARRAY[{functions}]) needed WHERE NOT has_function_privilege(needed, 'EXECUTE'))
                            AND {may_write};
                    END IF;
                EXCEPTION WHEN OTHERS THEN
                    NULL;
                END;
                IF may_open THEN
                    EXECUTE {set_key} USING '{}'::text[], next_seq;
                    buffer := set_config(buffer_name || '_marked', (ARRAY[target::oid::text, next_seq::text] || new_key)::text, true);
                    buffer := set_config(buffer_name || '_seqs', '', true);
                    -- It counts as full, so the next row draws its seqs.
                    buffer := set_config(buffer_name, chr({all_keys}), true);
                END IF;
            END;
        END IF;
