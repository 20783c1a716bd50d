    IF TG_NARGS = 0 THEN
        DECLARE
            old_passes boolean := false;
            new_passes boolean := false;
        BEGIN
            BEGIN
                IF TG_OP <> 'INSERT' THEN {of_old}; END IF;
                IF TG_OP <> 'DELETE' THEN {of_new}; END IF;
            EXCEPTION WHEN datatype_mismatch THEN
                -- A column was retyped since this session planned those.
                IF TG_OP <> 'INSERT' THEN EXECUTE {of_either}{into_old} USING OLD; END IF;
                IF TG_OP <> 'DELETE' THEN EXECUTE {of_either}{into_new} USING NEW; END IF;
            END;
            IF NOT old_passes THEN old_key := NULL; END IF;
            IF NOT new_passes THEN new_key := NULL; END IF;
            -- Nothing has been drawn, so lastval() is as it was.
            IF NOT (old_passes OR new_passes) THEN RETURN NULL; END IF;
        EXCEPTION WHEN OTHERS THEN
            -- The write must not fail, and the row may be one that is left out. An empty key asks for a resync.
            old_key := NULL;
            new_key := NULL;
        END;
    END IF;

