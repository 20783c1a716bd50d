        -- Counting every row would cost small transactions more.
        IF next_seq % 128 = 0 AND TG_NARGS = 0 THEN
            IF buffer_name IS NULL THEN
                buffer := set_config('tidemark.samples', right('+' || coalesce(current_setting('tidemark.samples', true), ''), length({large})), true);
            ELSIF coalesce(buffer, '') = '' THEN
                DECLARE
                    may_open boolean;
                BEGIN
                    BEGIN
                        -- Finding the row again would add serialization failures. Neither a replica's write nor one
                        -- through a parent table fires the statement trigger.
                        may_open := current_setting('transaction_isolation') <> 'serializable'
                            AND current_setting('session_replication_role') <> 'replica'
                            AND NOT EXISTS (SELECT FROM pg_inherits WHERE inhrelid = TG_RELID)
                            AND EXISTS (SELECT FROM pg_trigger WHERE tgrelid = TG_RELID AND tgname = {flush_trigger} AND tgenabled IN ('O', 'A'))
                            AND {may_write};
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
        END IF;
