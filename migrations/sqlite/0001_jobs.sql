-- Times are microseconds since 1970, UTC. docs/architecture.md describes the columns.

-- A new row's lock columns are as wide as a locked row's, so a claim overwrites it in place.
CREATE TABLE {jobs} (
    seq          INTEGER PRIMARY KEY AUTOINCREMENT,
    id           BLOB    NOT NULL UNIQUE,
    state        INTEGER NOT NULL,
    queue        TEXT    NOT NULL,
    job_type     TEXT    NOT NULL,
    priority     INTEGER NOT NULL,
    due_at       INTEGER NOT NULL,
    version      INTEGER NOT NULL DEFAULT 0,
    owner        BLOB    NOT NULL DEFAULT x'00000000000000000000000000000000',
    locked_until INTEGER NOT NULL DEFAULT -9000000000000000000,
    attempts     INTEGER NOT NULL DEFAULT 0,
    crashes      INTEGER NOT NULL DEFAULT 0,
    retry        TEXT,
    payload      TEXT    NOT NULL,
    errors       TEXT
) STRICT;

CREATE INDEX {jobs_lane} ON {jobs} (state, queue, job_type, priority, due_at);

CREATE TABLE {instances} (
    id         BLOB    PRIMARY KEY,
    name       TEXT    NOT NULL,
    job_types  TEXT    NOT NULL,
    started_at INTEGER NOT NULL,
    seen_at    INTEGER NOT NULL,
    expires_at INTEGER NOT NULL
) STRICT;
