    DECLARE
        key text;
    BEGIN
        IF current_setting('tidemark.samples', true) = {large} AND TG_NARGS = 0 THEN
            buffer_name := {buffer_name};
            buffer := current_setting(buffer_name, true);
            IF ascii(buffer) BETWEEN {no_keys} AND {all_keys} - 1 AND octet_length(buffer) <= {max_bytes} AND TG_LEVEL = 'ROW' THEN
                key := CASE WHEN TG_OP = 'DELETE' THEN {old_joined} ELSE {new_joined} END;
                -- In one expression, because each costs about as much as its work.
                IF (CASE WHEN {is_plain} AND (TG_OP <> 'UPDATE' OR key = {old_joined})
                    THEN set_config(buffer_name, concat(chr(ascii(buffer) + 1), key, {between_keys}, buffer), true) END) IS NOT NULL
                THEN
                    RETURN NULL;
                END IF;
            ELSE
                is_buffer_due := ascii(buffer) >= {no_keys};
            END IF;
        END IF;
    EXCEPTION WHEN OTHERS THEN
        NULL;
    END;
