-- What capture needs beside the outbox. It makes only what is missing, and grants only what is lacking.
DO $support$
DECLARE
    lacking record;
    half regclass;
BEGIN
    -- Capture draws from this for each change that it does not queue.
    IF to_regclass({missed_name}) IS NULL THEN
        CREATE SEQUENCE {missed};
    END IF;
    -- Takes the writes while the outbox's own table gives its space back. A query on the outbox reads both.
    IF to_regclass({spare_name}) IS NULL THEN
        CREATE TABLE {spare} (PRIMARY KEY (seq)) INHERITS ({outbox}) WITH ({storage});
        PERFORM nextval({missed_name}) FROM {schema}.pipeline WHERE missed IS NOT NULL;
    END IF;
    -- The outbox's limit in bytes: odd while writes go to the spare, negative while it is full, and 0 while capture is
    -- off. Reading a table in its place would add serialization failures.
    IF to_regclass({room_name}) IS NULL THEN
        CREATE SEQUENCE {room} MINVALUE -9223372036854775808;
        -- The database's owner could dump it before.
        GRANT USAGE ON SCHEMA {schema} TO pg_database_owner;
        GRANT SELECT ON ALL TABLES IN SCHEMA {schema} TO pg_database_owner;
        GRANT SELECT ON SEQUENCE {sequence}, {schema}.loads_id_seq, {schema}.resyncs_id_seq TO pg_database_owner;
        -- Whoever may move the outbox's sequence may come to own a capture function.
        FOR lacking IN
            SELECT grantee::regrole::text AS role FROM pg_class, aclexplode(relacl)
             WHERE oid = to_regclass({sequence_name}) AND privilege_type = 'UPDATE' AND grantee <> 0
               AND has_table_privilege(grantee, {outbox_name}, 'INSERT')
        LOOP
            EXECUTE format('GRANT UPDATE ON SEQUENCE %s TO %3$s; GRANT SELECT, INSERT, UPDATE, DELETE ON %2$s TO %3$s',
                {room_name}, {spare_name}, lacking.role);
        END LOOP;
    END IF;
    IF coalesce(pg_sequence_last_value({room_name}), 0) = 0 THEN
        -- Logical replication brings the rows, and not the sequence.
        PERFORM setval({sequence_name}, max(seq)) FROM {outbox} HAVING max(seq) > coalesce(pg_sequence_last_value({sequence_name}), 0);
        PERFORM setval({room_name}, {limit});
    END IF;

    -- These two are for a producer that does not own the outbox. It must have the right to trim it.
    IF to_regproc({set_room_name}) IS NULL THEN
        CREATE FUNCTION {set_room}(room bigint) RETURNS void LANGUAGE sql SECURITY DEFINER SET search_path = pg_catalog, pg_temp
        AS $$ SELECT setval({room_name}, room) WHERE {caller_may_trim} $$;
    END IF;
    IF to_regproc({empty_name}) IS NULL THEN
        CREATE FUNCTION {empty}(half regclass) RETURNS void LANGUAGE plpgsql SECURITY DEFINER
        SET search_path = pg_catalog, pg_temp SET enable_seqscan = off AS $$
        DECLARE
            is_empty boolean;
        BEGIN
            IF half IN ({outbox_name}::regclass, {spare_name}::regclass) AND {caller_may_trim} THEN
                EXECUTE format('LOCK ONLY %s NOWAIT', half);
                EXECUTE format('SELECT max(seq) IS NULL FROM ONLY %s', half) INTO is_empty;
                IF is_empty THEN
                    -- The lock must not be held while a standby is waited for.
                    PERFORM set_config('synchronous_commit', 'local', true);
                    EXECUTE format('TRUNCATE ONLY %s', half);
                END IF;
            END IF;
        END $$;
    END IF;

    IF to_regproc({truncated_name}) IS NULL THEN
        CREATE FUNCTION {truncated}() RETURNS trigger LANGUAGE plpgsql SECURITY DEFINER
        SET search_path = pg_catalog, pg_temp SET enable_seqscan = off AS $$
        DECLARE
            is_empty boolean;
        BEGIN
            EXECUTE format('SELECT max(seq) IS NULL FROM ONLY %s', TG_RELID::regclass) INTO is_empty;
            PERFORM nextval({missed_name}) WHERE NOT is_empty OR current_setting('transaction_isolation') <> 'read committed';
            RETURN NULL;
        END $$;
    END IF;

    -- A large statement keeps a stream's keys in a setting, and inserts them together: see `buffer.rs`.
    IF to_regclass({secret_name}) IS NULL THEN
        CREATE SEQUENCE {secret} MINVALUE -9223372036854775808;
        GRANT SELECT ON SEQUENCE {secret} TO pg_database_owner;
    END IF;
    -- A dump of the schema alone brings it without a value.
    IF has_sequence_privilege({secret_name}, 'UPDATE') THEN
        PERFORM setval({secret_name}, hashtextextended(gen_random_uuid()::text, 0)) FROM {secret} WHERE NOT is_called;
    END IF;

    FOREACH half IN ARRAY ARRAY[{outbox_name}, {spare_name}]::regclass[] LOOP
        IF NOT EXISTS (SELECT FROM pg_trigger WHERE tgrelid = half AND tgname = 'truncated' AND tgenabled = 'A') THEN
            EXECUTE format('CREATE OR REPLACE TRIGGER truncated BEFORE TRUNCATE ON %s EXECUTE FUNCTION %s()', half, {truncated_name});
            EXECUTE format('ALTER TABLE ONLY %s ENABLE ALWAYS TRIGGER truncated', half);
        END IF;
    END LOOP;

    -- lastval() follows the sequence that was drawn from last, so capture ends with a draw from one of these.
    -- Only a session's own view of them means anything, which is why everyone may change them.
    IF to_regclass({restored_name}) IS NULL THEN
        CREATE SEQUENCE {restored} MINVALUE -9223372036854775808 CYCLE;
        IF current_setting('server_version_num')::int >= 150000 THEN
            EXECUTE 'ALTER SEQUENCE ' || {restored_name} || ' SET UNLOGGED';
        END IF;
    END IF;
    IF to_regclass({unknown_name}) IS NULL THEN
        CREATE SEQUENCE {unknown} MINVALUE {lowest} MAXVALUE {highest} CYCLE CACHE 10000;
    END IF;
    -- With no right to read it, lastval() fails as it does before a session's first draw. pg_dump must still read it:
    -- a right to its columns is enough for that, and not for lastval(). From version 18 it is enough for neither.
    IF current_setting('server_version_num')::int < 180000 THEN
        FOR lacking IN
            SELECT DISTINCT grantee::regrole::text AS reader FROM pg_class, aclexplode(coalesce(relacl, acldefault('s', relowner)))
             WHERE oid = to_regclass({unknown_name}) AND grantee <> 0
        LOOP
            EXECUTE 'REVOKE SELECT, USAGE ON SEQUENCE ' || {unknown_name} || ' FROM ' || lacking.reader || ' CASCADE';
        END LOOP;
        GRANT SELECT (last_value, is_called) ON TABLE {unknown} TO PUBLIC;
    ELSE
        GRANT SELECT ON SEQUENCE {unknown} TO pg_database_owner;
    END IF;

    FOR lacking IN
{lacking}
    LOOP
        EXECUTE format('GRANT %s ON %s %s TO %I', lacking.privilege, lacking.kind, lacking.name, lacking.role);
    END LOOP;
END
$support$;
