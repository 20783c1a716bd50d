        -- Counting every row would cost small transactions more.
        IF next_seq % 128 = 0 AND TG_NARGS = 0 THEN
            IF buffer_name IS NULL THEN
                buffer := set_config('tidemark.samples', right('+' || coalesce(current_setting('tidemark.samples', true), ''), length({large})), true);
            ELSIF buffer IS NULL AND {command} IS NOT NULL THEN
                BEGIN
                    {fail_if_restricted}
                    buffer := set_config(buffer_name || '_command', {command}, true);
                    -- Finding the row again would add serialization failures, and a replica fires no `flush`.
                    IF coalesce(current_setting(buffer_name, true), '') = ''
                        AND current_setting('transaction_isolation') <> 'serializable'
                        AND current_setting('session_replication_role') <> 'replica'
                        AND EXISTS (SELECT FROM pg_trigger WHERE tgrelid = target AND tgname = 'flush' AND tgenabled IN ('O', 'A'))
                    THEN
                        -- It counts as full, so the next row draws its seqs.
                        buffer := set_config(buffer_name, chr({all_keys}), true);
                        EXECUTE format('UPDATE ONLY %s SET key = $1, queued_at = queued_at WHERE seq = $2', target)
                          USING '{}'::text[], next_seq;
                    END IF;
                EXCEPTION WHEN OTHERS THEN
                    NULL;
                END;
            END IF;
        END IF;
