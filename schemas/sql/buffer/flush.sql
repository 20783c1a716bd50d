        IF is_buffer_due THEN
            DECLARE
                marked text[];
                seqs bigint[];
                may_flush boolean;
            BEGIN
                BEGIN
                    marked := current_setting(buffer_name || '_marked');
                    target := marked[1]::oid;
                    may_flush := {may_write};
                EXCEPTION WHEN OTHERS THEN
                    NULL;
                END;
                IF may_flush THEN
{insert}
                    EXECUTE {set_key} USING marked[3:], marked[2]::bigint;
                    buffer := set_config(buffer_name, '', true);
                END IF;
            END;
        END IF;
