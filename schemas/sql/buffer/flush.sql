DECLARE
    target regclass := TG_RELID;
    buffer_name text;
    buffer text;
    seqs bigint[];
BEGIN
    {fail_if_restricted}
    buffer_name := {buffer_name};
    buffer := current_setting(buffer_name, true);
    IF ascii(buffer) >= {no_keys} THEN
{insert}
        EXECUTE format('UPDATE ONLY %s SET key = $1 WHERE seq = $2', target) USING OLD.key, OLD.seq;
        buffer := set_config(buffer_name, chr({closed}), true);
    END IF;
    RETURN NULL;
EXCEPTION WHEN OTHERS THEN
    -- The commit must not fail. The row keeps its empty key, as it does if the buffer is gone.
    RETURN NULL;
END
