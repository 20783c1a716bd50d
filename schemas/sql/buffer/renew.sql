        IF is_buffer_due THEN
            DECLARE
                seqs bigint[];
            BEGIN
{insert}
                -- The next keys' seqs are drawn before this row's, so that currval() is above them all.
                seqs := ARRAY(SELECT nextval({sequence_name}::regclass) FROM generate_series({no_keys} + 1, {all_keys}));
                buffer := set_config(buffer_name || '_seqs', seqs::text, true);
                buffer := set_config(buffer_name, chr({no_keys}), true);
            END;
        END IF;
