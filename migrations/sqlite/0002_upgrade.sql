-- Values that all instances must agree on.
CREATE TABLE {settings} (
    name   TEXT PRIMARY KEY,
    number INTEGER NOT NULL
) STRICT, WITHOUT ROWID;

-- The jobs that were cancelled or deleted as dead letters, for 30 days. A join on a job that is not here and has no
-- row takes it for finished.
CREATE TABLE {losses} (
    job_id  BLOB PRIMARY KEY,
    lost_at INTEGER NOT NULL
) STRICT, WITHOUT ROWID;
CREATE INDEX {losses_lost_at} ON {losses} (lost_at);

-- For each job that waits for its exclusive key and is not due yet, when to recheck that key.
CREATE TABLE {due_keys} (
    job_id BLOB NOT NULL,
    due_at INTEGER NOT NULL,
    name   TEXT NOT NULL,
    PRIMARY KEY (job_id, due_at)
) STRICT, WITHOUT ROWID;
CREATE INDEX {due_keys_due_at} ON {due_keys} (due_at);
