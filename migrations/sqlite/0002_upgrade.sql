-- An instance of 0.1.0 that is still running knows nothing of workflows and tenants, and would damage them. It can change no
-- job or port without these columns, and it can take neither rechecks nor the inbox without these rows.
ALTER TABLE {jobs} RENAME COLUMN version TO lock_version;
ALTER TABLE {ports} RENAME COLUMN throttle TO throttle_state;
UPDATE {locks} SET id = id + 3 WHERE id IN (1, 3);

-- The same instance registers again, and its log then shows the name of this constraint.
DELETE FROM {instances};
ALTER TABLE {instances} ADD COLUMN schema_version INTEGER NOT NULL DEFAULT 1
    CONSTRAINT "tables need fusee 0.2.0 or later, stop this instance" CHECK (schema_version >= 2);

-- Values that all instances must agree on.
CREATE TABLE {settings} (
    name   TEXT PRIMARY KEY,
    number INTEGER NOT NULL
) STRICT, WITHOUT ROWID;

-- The stretch of a lane that large claims have gone through. src/store/rules/trails.rs has the rules.
CREATE TABLE {trails} (
    slot         INTEGER PRIMARY KEY,
    lane         INTEGER NOT NULL,
    start_due_at INTEGER NOT NULL,
    start_seq    INTEGER NOT NULL,
    end_due_at   INTEGER NOT NULL,
    end_seq      INTEGER NOT NULL
) STRICT;

-- The jobs that were cancelled or deleted as dead letters, for 30 days. A join on a job that is not here and has no
-- row takes it for finished.
CREATE TABLE {losses} (
    job_id  BLOB PRIMARY KEY,
    lost_at INTEGER NOT NULL
) STRICT, WITHOUT ROWID;
CREATE INDEX {losses_lost_at} ON {losses} (lost_at);

ALTER TABLE {jobs} ADD COLUMN progress TEXT;
ALTER TABLE {jobs} ADD COLUMN tenant TEXT;
ALTER TABLE {inbox} ADD COLUMN tenant TEXT;

UPDATE {jobs} SET state = {State::KeyTimer} WHERE state = {State::Waiting} AND due_at > unixepoch() * 1000000;

-- A job that has no tenant and is due at once is in neither of these.
CREATE INDEX {jobs_tenant} ON {jobs} (state, queue, job_type, priority, tenant, due_at)
    WHERE tenant IS NOT NULL;
CREATE INDEX {jobs_due} ON {jobs} (state, due_at)
    WHERE state = {State::Timer} OR state = {State::TenantTimer} OR state = {State::KeyTimer};

-- What operators have set for tenants. A tenant with the defaults has no row.
CREATE TABLE {tenants} (
    name       TEXT PRIMARY KEY,
    weight     INTEGER NOT NULL,
    is_stopped INTEGER NOT NULL,
    limits     TEXT NOT NULL
) STRICT, WITHOUT ROWID;

-- The workers that have fetched over HTTP in the last hour.
CREATE TABLE {workers} (
    id        BLOB PRIMARY KEY,
    name      TEXT NOT NULL,
    job_types TEXT NOT NULL,
    seen_at   INTEGER NOT NULL
) STRICT, WITHOUT ROWID;

-- When ports have admitted the tenants that have a rate. Only a tenant's latest row counts, and only until it expires.
CREATE TABLE {admissions} (
    queue       TEXT NOT NULL,
    tenant      TEXT NOT NULL,
    admitted_at INTEGER NOT NULL,
    expires_at  INTEGER NOT NULL,
    PRIMARY KEY (queue, tenant, admitted_at)
) STRICT, WITHOUT ROWID;
CREATE INDEX {admissions_expires_at} ON {admissions} (queue, expires_at);

-- Each workflow's history: one row for each step. src/model/workflow.rs explains the columns.
CREATE TABLE {steps} (
    job_id      BLOB NOT NULL,
    ordinal     INTEGER NOT NULL,
    recorded_at INTEGER NOT NULL,
    occurrence  INTEGER NOT NULL,
    kind        INTEGER NOT NULL,
    stage       INTEGER NOT NULL,
    name        TEXT NOT NULL,
    detail      TEXT,
    body        TEXT,
    PRIMARY KEY (job_id, ordinal)
) STRICT, WITHOUT ROWID;

-- The signals that a workflow has not received, and the ends of its children, whose name is empty.
CREATE TABLE {messages} (
    seq     INTEGER PRIMARY KEY AUTOINCREMENT,
    job_id  BLOB NOT NULL,
    child   BLOB NOT NULL,
    sent_at INTEGER NOT NULL,
    state   INTEGER NOT NULL,
    name    TEXT NOT NULL,
    body    TEXT NOT NULL
) STRICT;
CREATE INDEX {messages_job_id} ON {messages} (job_id, name, seq);

-- The keys that drop repeated signals. `token` tells a sender whether the row is its own.
CREATE TABLE {signal_keys} (
    job_id BLOB NOT NULL,
    name   TEXT NOT NULL,
    token  BLOB NOT NULL,
    PRIMARY KEY (job_id, name)
) STRICT, WITHOUT ROWID;

-- How the jobs that keep their results have ended: finished with a value, dead with an error, or cancelled.
CREATE TABLE {results} (
    job_id     BLOB PRIMARY KEY,
    expires_at INTEGER NOT NULL,
    state      INTEGER NOT NULL,
    body       TEXT NOT NULL
) STRICT, WITHOUT ROWID;
CREATE INDEX {results_expires_at} ON {results} (expires_at);
