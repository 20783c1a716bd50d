seqs := nullif(current_setting(buffer_name || '_seqs', true), '');
IF target = {outbox_name}::regclass THEN
    INSERT INTO {outbox} (seq, stream, key) {buffered};
ELSE
    INSERT INTO {spare} (seq, stream, key) {buffered};
END IF;
