-- A multi-tenant chat product's searchable records. The application writes its own outbox.

CREATE TYPE record_kind AS ENUM ('message', 'conversation', 'shared-link');

CREATE TABLE documents (
    tenant_id text NOT NULL,
    user_id text NOT NULL,
    kind record_kind NOT NULL,
    record_id text NOT NULL,
    project text,
    title text NOT NULL DEFAULT '',
    body text NOT NULL DEFAULT '',
    tags text[] NOT NULL DEFAULT '{}',
    archived boolean NOT NULL DEFAULT false,
    temporary boolean NOT NULL DEFAULT false,
    expires_at timestamptz,
    deleted_at timestamptz,
    -- The application raises it with every change.
    projection_version bigint NOT NULL DEFAULT 1,
    embedding_input_hash text NOT NULL GENERATED ALWAYS AS (md5(md5(title) || body)) STORED,
    PRIMARY KEY (tenant_id, user_id, kind, record_id)
);

-- Filled later, by a worker that records which text it embedded, and with which model.
CREATE TABLE embeddings (
    tenant_id text NOT NULL,
    user_id text NOT NULL,
    kind record_kind NOT NULL,
    record_id text NOT NULL,
    space text NOT NULL,
    embedding_input_hash text NOT NULL,
    embedding real[] NOT NULL,
    PRIMARY KEY (tenant_id, user_id, kind, record_id, space),
    FOREIGN KEY (tenant_id, user_id, kind, record_id) REFERENCES documents ON DELETE CASCADE
);

-- One row: the space that queries are embedded in. It must be `search.space` in tidemark.toml.
CREATE TABLE embedding_space (space text NOT NULL, is_only_row boolean PRIMARY KEY DEFAULT true CHECK (is_only_row));
INSERT INTO embedding_space VALUES ('hashed-words');

-- A vector of other text, or of another space, is left out, so a stale one is never served.
CREATE VIEW searchable_documents AS
SELECT d.*, e.embedding
FROM documents d
LEFT JOIN embeddings e
    ON (e.tenant_id, e.user_id, e.kind, e.record_id) = (d.tenant_id, d.user_id, d.kind, d.record_id)
    AND e.embedding_input_hash = d.embedding_input_hash
    AND e.space = (SELECT space FROM embedding_space);

-- Written in the same transaction as every change to `documents` or `embeddings`.
CREATE TABLE outbox (
    seq bigserial PRIMARY KEY,
    tenant_id text NOT NULL,
    user_id text NOT NULL,
    kind record_kind NOT NULL,
    record_id text NOT NULL,
    projection_version bigint NOT NULL,
    op text NOT NULL CHECK (op IN ('upsert', 'tombstone'))
);
