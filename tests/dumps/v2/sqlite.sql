-- Schema version 2 with a job in every state. Never edit it: every later release must open it.
PRAGMA foreign_keys=OFF;
BEGIN TRANSACTION;
CREATE TABLE v2_migrations (version BIGINT PRIMARY KEY, oldest_release VARCHAR(40) NOT NULL);
INSERT INTO v2_migrations VALUES(1,'0.1.0');
INSERT INTO v2_migrations VALUES(2,'0.2.0');
CREATE TABLE v2_jobs (
    seq           INTEGER PRIMARY KEY AUTOINCREMENT,
    id            BLOB    NOT NULL UNIQUE,
    state         INTEGER NOT NULL,
    queue         TEXT    NOT NULL,
    job_type      TEXT    NOT NULL,
    priority      INTEGER NOT NULL,
    due_at        INTEGER NOT NULL,
    lock_version       INTEGER NOT NULL DEFAULT 0,
    owner         BLOB    NOT NULL DEFAULT x'00000000000000000000000000000000',
    locked_until  INTEGER NOT NULL DEFAULT -9000000000000000000,
    attempts      INTEGER NOT NULL DEFAULT 0,
    crashes       INTEGER NOT NULL DEFAULT 0,
    flags         INTEGER NOT NULL DEFAULT 0,
    retry         TEXT,
    metadata      TEXT,
    series        TEXT,
    exclusive_key TEXT,
    links         TEXT,
    payload       TEXT    NOT NULL,
    cause         TEXT,
    errors        TEXT
, progress TEXT, tenant TEXT) STRICT;
INSERT INTO v2_jobs VALUES(1,X'0b67c961390e5bf7aa0b1762fae38c78',6,'scheduler:internal','step',1,0,2,X'00000000000000000000000000000000',0,0,0,0,NULL,NULL,'{"schedule":{"expression":"PT0S","zone":"Europe/Paris"},"missed":"last","origin":1798894223076719,"next":null,"is_retrying":false,"dropped":0,"edition":0,"task":{"name":"spent","declared_schedule":{"expression":"PT0S","zone":"Europe/Paris"},"declared_enabled":true,"is_rescheduled":false,"enabled":null,"run_now":null,"last_run":{"at":"2027-01-02T12:50:23.100102Z","error":null}}}',NULL,NULL,'"spent"',NULL,NULL,NULL,NULL);
INSERT INTO v2_jobs VALUES(2,X'9782235a363457128323a6f5d8d8d456',5,'scheduler:internal','step',1,1798941600000000,0,X'00000000000000000000000000000000',-9000000000000000000,0,0,0,NULL,NULL,'{"schedule":{"expression":"0 0 3 * * ?","zone":"Europe/Paris"},"missed":"last","origin":1798894223084719,"next":1798941600000000,"is_retrying":false,"dropped":0,"edition":0,"task":{"name":"task","declared_schedule":{"expression":"0 0 3 * * ?","zone":"Europe/Paris"},"declared_enabled":true,"is_rescheduled":false,"enabled":null,"run_now":null,"last_run":null}}',NULL,NULL,'"task"',NULL,NULL,NULL,NULL);
INSERT INTO v2_jobs VALUES(3,X'01a2d6737ef6743a83eb3098f2f33b52',8,'default','step',0,1798894223117037,2,X'00000000000000000000000000000000',0,0,0,0,NULL,NULL,NULL,NULL,'{"business":"finished"}','"finished"',NULL,NULL,NULL,NULL);
INSERT INTO v2_jobs VALUES(4,X'01a2d6737ef6743a83eb3099adf888fb',4,'default','step',0,1798894223116841,2,X'00000000000000000000000000000000',0,1,0,4,NULL,NULL,NULL,NULL,'{"business":"dead","follow_up":{"id":"00000000-0000-0000-0000-000000000000","job_type":"step","queue":"default","priority":0,"due":"Now","retry":null,"payload":"\"follow-up\"","metadata":null,"series":null,"links":{"business":"follow-up"}}}','"dead"','order # is gone','1 2027-01-02T12:50:23.105Z order 7 is gone',NULL,NULL);
INSERT INTO v2_jobs VALUES(5,X'01a2d6737ef6743a83eb309a38be8f14',1,'default','step',0,4952494223122341,2,X'00000000000000000000000000000000',0,1,0,4,'PT876000H',NULL,NULL,NULL,'{"business":"retrying"}','"retrying"','timed out','1 2027-01-02T12:50:23.114Z timed out',NULL,NULL);
INSERT INTO v2_jobs VALUES(6,X'01a2d6737ef6743a83eb309b2a29e215',0,'default','step',0,1798894223094807,2,X'01a2d6737eb27431a14cccf47ac6eaf8',1798894283110391,0,0,4,NULL,NULL,NULL,'order','{"exclusive":"order","business":"running"}','"running"',NULL,NULL,NULL,NULL);
INSERT INTO v2_jobs VALUES(7,X'01a2d6737ef6743a83eb309c8bc0a2c3',2,'default','step',0,1798894223094810,0,X'00000000000000000000000000000000',-9000000000000000000,0,0,6,NULL,NULL,NULL,'order','{"exclusive":"order","business":"waiting"}','"waiting"',NULL,NULL,NULL,NULL);
INSERT INTO v2_jobs VALUES(8,X'01a2d6737ef6743a83eb309d413e9dee',0,'mail','step',3,1798894223094813,0,X'00000000000000000000000000000000',-9000000000000000000,0,0,4,NULL,'{"trace":"é"}',NULL,NULL,'{"unique":"once","business":"ready"}','"ready"',NULL,NULL,NULL,NULL);
INSERT INTO v2_jobs VALUES(9,X'01a2d6737ef6743a83eb309e8ec84801',1,'default','step',0,5364662400000000,0,X'00000000000000000000000000000000',-9000000000000000000,0,0,6,NULL,NULL,NULL,NULL,'{"business":"scheduled"}','"scheduled"',NULL,NULL,NULL,NULL);
INSERT INTO v2_jobs VALUES(10,X'01a2d6737ef6743a83eb309f2fb2b9d4',3,'default','step',0,5364662400000000,1,X'00000000000000000000000000000000',0,0,0,4,NULL,NULL,NULL,NULL,'{"business":"suspended"}','"suspended"',NULL,NULL,NULL,NULL);
INSERT INTO v2_jobs VALUES(11,X'01a2d6737ef6743a83eb30a0e26ed489',9,'default','step',0,1798894223114771,1,X'00000000000000000000000000000000',0,0,0,0,NULL,NULL,NULL,NULL,'{"business":"cancelled"}','"cancelled"',NULL,NULL,NULL,NULL);
INSERT INTO v2_jobs VALUES(12,X'01a2d6737ef9762b851d921b22bd2637',7,'default','step',0,1798894223099997,0,X'00000000000000000000000000000000',-9000000000000000000,0,0,4,NULL,NULL,NULL,NULL,'{"business":"join","is_join":true}','"join"',NULL,NULL,NULL,NULL);
INSERT INTO v2_jobs VALUES(13,X'01a2d6737f0d71faa5b6a24ac217b0ef',8,'default','step',0,1798894223125898,2,X'00000000000000000000000000000000',0,0,0,0,NULL,NULL,NULL,NULL,'{"business":"follow-up"}','"follow-up"',NULL,NULL,NULL,NULL);
INSERT INTO v2_jobs VALUES(14,X'01a2d6737f0d71faa5b6a24bfceeaee3',5,'scheduler:internal','step',0,5364662400000000,0,X'00000000000000000000000000000000',-9000000000000000000,0,0,4,NULL,NULL,'{"schedule":{"expression":"2140-01-01T00:00:00Z","zone":"UTC"},"missed":"last","origin":1798894223117459,"next":5364662400000000,"is_retrying":false,"dropped":0,"edition":0,"task":null}',NULL,'{"business":"timer"}','"timer"',NULL,NULL,NULL,NULL);
INSERT INTO v2_jobs VALUES(15,X'01a2f8eec46670989c38a0f2451f3859',0,'default','step',0,1799472727142582,0,X'00000000000000000000000000000000',-9000000000000000000,0,0,4,NULL,NULL,NULL,NULL,'{"business":"inbox"}','"inbox"',NULL,NULL,NULL,NULL);
INSERT INTO v2_jobs VALUES(16,X'01a2f8eec470740a86587a18340b989b',11,'default','sum',0,9000000000000000000,4,X'00000000000000000000000000000000',0,0,0,2884,NULL,NULL,NULL,NULL,'{"business":"parked"}','true',NULL,NULL,NULL,'acme');
INSERT INTO v2_jobs VALUES(17,X'01a2f8eec473718c89db101572adbecf',8,'default','sum',0,1799472727189624,2,X'00000000000000000000000000000000',0,0,0,320,NULL,NULL,NULL,NULL,'{"business":"summed"}','false',NULL,NULL,NULL,NULL);
INSERT INTO v2_jobs VALUES(18,X'01a2f8eec47475c08ff037c74ab87fff',10,'default','step',0,1799472727160606,0,X'00000000000000000000000000000000',-9000000000000000000,0,0,4,NULL,NULL,NULL,NULL,'{"business":"tenant"}','"tenant"',NULL,NULL,NULL,'acme');
INSERT INTO v2_jobs VALUES(19,X'01a2f8eec47a73bf99f025e3823de0a1',12,'default','step',0,4953072727168036,0,X'00000000000000000000000000000000',-9000000000000000000,0,0,4,NULL,NULL,NULL,'later','{"exclusive":"later","business":"key-timer"}','"key-timer"',NULL,NULL,NULL,NULL);
INSERT INTO v2_jobs VALUES(20,X'01a2f8eec47c768db46d939a635c0fa2',10,'default','step',0,1799472727170647,0,X'00000000000000000000000000000000',-9000000000000000000,0,0,128,NULL,NULL,NULL,NULL,'{"workflow":"01a2f8ee-c470-740a-8658-7a18340b989b"}','"child"',NULL,NULL,NULL,'acme');
CREATE TABLE v2_instances (
    id         BLOB    PRIMARY KEY,
    name       TEXT    NOT NULL,
    job_types  TEXT    NOT NULL,
    tasks      TEXT    NOT NULL,
    queues     TEXT    NOT NULL,
    schedulers TEXT    NOT NULL,
    workload   TEXT    NOT NULL,
    adopts     INTEGER NOT NULL,
    mail       INTEGER NOT NULL DEFAULT 0,
    started_at INTEGER NOT NULL,
    seen_at    INTEGER NOT NULL,
    expires_at INTEGER NOT NULL
, schema_version INTEGER NOT NULL DEFAULT 1
    CONSTRAINT "tables need fusee 0.2.0 or later, stop this instance" CHECK (schema_version >= 2)) STRICT;
CREATE TABLE v2_sessions (
    id     TEXT    PRIMARY KEY,
    owner  BLOB    NOT NULL,
    backup BLOB    NOT NULL,
    epoch  INTEGER NOT NULL
) STRICT;
CREATE TABLE v2_replicas (
    id         BLOB    PRIMARY KEY,
    session_id TEXT    NOT NULL,
    job_type   TEXT    NOT NULL,
    payload    TEXT    NOT NULL,
    series     TEXT    NOT NULL
) STRICT;
CREATE TABLE v2_keys (
    kind   INTEGER NOT NULL,
    name   TEXT NOT NULL,
    slot   BLOB NOT NULL,
    job_id BLOB NOT NULL,
    PRIMARY KEY (name, kind, slot)
) STRICT;
INSERT INTO v2_keys VALUES(0,'once',X'00000000000000000000000000000000',X'01a2d6737ef6743a83eb309d413e9dee');
INSERT INTO v2_keys VALUES(1,'finished',X'01a2d6737ef6743a83eb3098f2f33b52',X'01a2d6737ef6743a83eb3098f2f33b52');
INSERT INTO v2_keys VALUES(1,'dead',X'01a2d6737ef6743a83eb3099adf888fb',X'01a2d6737ef6743a83eb3099adf888fb');
INSERT INTO v2_keys VALUES(1,'retrying',X'01a2d6737ef6743a83eb309a38be8f14',X'01a2d6737ef6743a83eb309a38be8f14');
INSERT INTO v2_keys VALUES(1,'running',X'01a2d6737ef6743a83eb309b2a29e215',X'01a2d6737ef6743a83eb309b2a29e215');
INSERT INTO v2_keys VALUES(1,'waiting',X'01a2d6737ef6743a83eb309c8bc0a2c3',X'01a2d6737ef6743a83eb309c8bc0a2c3');
INSERT INTO v2_keys VALUES(1,'ready',X'01a2d6737ef6743a83eb309d413e9dee',X'01a2d6737ef6743a83eb309d413e9dee');
INSERT INTO v2_keys VALUES(1,'scheduled',X'01a2d6737ef6743a83eb309e8ec84801',X'01a2d6737ef6743a83eb309e8ec84801');
INSERT INTO v2_keys VALUES(1,'suspended',X'01a2d6737ef6743a83eb309f2fb2b9d4',X'01a2d6737ef6743a83eb309f2fb2b9d4');
INSERT INTO v2_keys VALUES(1,'cancelled',X'01a2d6737ef6743a83eb30a0e26ed489',X'01a2d6737ef6743a83eb30a0e26ed489');
INSERT INTO v2_keys VALUES(1,'join',X'01a2d6737ef9762b851d921b22bd2637',X'01a2d6737ef9762b851d921b22bd2637');
INSERT INTO v2_keys VALUES(2,'01a2d673-7ef9-762b-851d-921b22bd2637',X'01a2d6737ef6743a83eb309c8bc0a2c3',X'01a2d6737ef6743a83eb309c8bc0a2c3');
INSERT INTO v2_keys VALUES(2,'01a2d673-7ef9-762b-851d-921b22bd2637',X'01a2d6737ef6743a83eb309e8ec84801',X'01a2d6737ef6743a83eb309e8ec84801');
INSERT INTO v2_keys VALUES(1,'follow-up',X'01a2d6737f0d71faa5b6a24ac217b0ef',X'01a2d6737f0d71faa5b6a24ac217b0ef');
INSERT INTO v2_keys VALUES(1,'timer',X'01a2d6737f0d71faa5b6a24bfceeaee3',X'01a2d6737f0d71faa5b6a24bfceeaee3');
INSERT INTO v2_keys VALUES(1,'inbox',X'01a2f8eec46670989c38a0f2451f3859',X'01a2f8eec46670989c38a0f2451f3859');
INSERT INTO v2_keys VALUES(1,'parked',X'01a2f8eec470740a86587a18340b989b',X'01a2f8eec470740a86587a18340b989b');
INSERT INTO v2_keys VALUES(1,'summed',X'01a2f8eec473718c89db101572adbecf',X'01a2f8eec473718c89db101572adbecf');
INSERT INTO v2_keys VALUES(1,'tenant',X'01a2f8eec47475c08ff037c74ab87fff',X'01a2f8eec47475c08ff037c74ab87fff');
INSERT INTO v2_keys VALUES(1,'key-timer',X'01a2f8eec47a73bf99f025e3823de0a1',X'01a2f8eec47a73bf99f025e3823de0a1');
CREATE TABLE v2_nudges (
    seq    INTEGER PRIMARY KEY,
    kind   INTEGER NOT NULL,
    names  TEXT    NOT NULL,
    due_at INTEGER NOT NULL,
    note   TEXT
) STRICT;
CREATE TABLE v2_locks (
    id         INTEGER PRIMARY KEY,
    touched_at INTEGER NOT NULL
) STRICT;
INSERT INTO v2_locks VALUES(2,0);
INSERT INTO v2_locks VALUES(4,0);
INSERT INTO v2_locks VALUES(6,0);
CREATE TABLE v2_ports (
    queue      TEXT PRIMARY KEY,
    name       TEXT NOT NULL,
    is_stopped INTEGER NOT NULL,
    limits     TEXT NOT NULL,
    throttle_state   TEXT NOT NULL
) STRICT;
INSERT INTO v2_ports VALUES('mail','mail',1,'{"max_sessions":8,"low_threshold":null,"rate_limit":"100/PT1S","stop_after_failures":null,"trial_interval":"PT30S"}','{"is_blocked":false,"failures_in_a_row":0,"total":0,"errors":0,"times_blocked":0,"reset_at":1798894223061033,"next_by_rate":0,"next_trial":0}');
CREATE TABLE v2_slots (
    queue  TEXT NOT NULL,
    job_id BLOB NOT NULL,
    PRIMARY KEY (queue, job_id)
) STRICT;
CREATE TABLE v2_subscriptions (
    name     TEXT PRIMARY KEY,
    topic    TEXT NOT NULL,
    queue    TEXT NOT NULL,
    job_type TEXT NOT NULL
) STRICT;
INSERT INTO v2_subscriptions VALUES('news','orders','default','step');
CREATE TABLE v2_activity (
    started_at  INTEGER NOT NULL,
    reporter    BLOB    NOT NULL,
    finished    INTEGER NOT NULL,
    failed      INTEGER NOT NULL,
    backlog_age INTEGER NOT NULL,
    PRIMARY KEY (started_at, reporter)
) STRICT;
INSERT INTO v2_activity VALUES(1799472720000000,X'01a2f8eec463760ab9b56129edda341e',1,0,4267);
CREATE TABLE v2_inbox (
    seq           INTEGER PRIMARY KEY,
    job_type      TEXT    NOT NULL CHECK (length(job_type) BETWEEN 1 AND 200),
    payload       TEXT    NOT NULL CHECK (json_valid(payload) AND length(CAST(payload AS BLOB)) <= 8388608),
    queue         TEXT    NOT NULL DEFAULT 'default' CHECK (length(queue) BETWEEN 1 AND 200),
    priority      INTEGER NOT NULL DEFAULT 0 CHECK (priority BETWEEN -2147483648 AND 2147483647),
    due_at        REAL    CHECK (due_at BETWEEN 0 AND 32503680000),
    retry         TEXT,
    exclusive_key TEXT,
    unique_key    TEXT,
    business_key  TEXT,
    metadata      TEXT    CHECK (json_type(metadata) = 'object')
, tenant TEXT) STRICT;
CREATE TABLE v2_settings (
    name   TEXT PRIMARY KEY,
    number INTEGER NOT NULL
) STRICT, WITHOUT ROWID;
INSERT INTO v2_settings VALUES('history.keep',3153600000000000);
CREATE TABLE v2_trails (
    slot         INTEGER PRIMARY KEY,
    lane         INTEGER NOT NULL,
    start_due_at INTEGER NOT NULL,
    start_seq    INTEGER NOT NULL,
    end_due_at   INTEGER NOT NULL,
    end_seq      INTEGER NOT NULL
) STRICT;
CREATE TABLE v2_losses (
    job_id  BLOB PRIMARY KEY,
    lost_at INTEGER NOT NULL
) STRICT, WITHOUT ROWID;
CREATE TABLE v2_tenants (
    name       TEXT PRIMARY KEY,
    weight     INTEGER NOT NULL,
    is_stopped INTEGER NOT NULL,
    limits     TEXT NOT NULL
) STRICT, WITHOUT ROWID;
INSERT INTO v2_tenants VALUES('acme',3,0,'{}');
CREATE TABLE v2_workers (
    id        BLOB PRIMARY KEY,
    name      TEXT NOT NULL,
    job_types TEXT NOT NULL,
    seen_at   INTEGER NOT NULL
) STRICT, WITHOUT ROWID;
CREATE TABLE v2_admissions (
    queue       TEXT NOT NULL,
    tenant      TEXT NOT NULL,
    admitted_at INTEGER NOT NULL,
    expires_at  INTEGER NOT NULL,
    PRIMARY KEY (queue, tenant, admitted_at)
) STRICT, WITHOUT ROWID;
CREATE TABLE v2_steps (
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
INSERT INTO v2_steps VALUES(X'01a2f8eec470740a86587a18340b989b',4294967297,1799472727162341,1,0,1,'first',NULL,'41');
INSERT INTO v2_steps VALUES(X'01a2f8eec470740a86587a18340b989b',4294967298,1799472727169240,1,3,0,'child','{"child":"01a2f8ee-c47c-768d-b46d-939a635c0fa2"}',NULL);
INSERT INTO v2_steps VALUES(X'01a2f8eec473718c89db101572adbecf',4294967297,1799472727173994,1,0,1,'first',NULL,'41');
INSERT INTO v2_steps VALUES(X'01a2f8eec473718c89db101572adbecf',4294967299,1799472727186252,1,2,1,'number',NULL,'2');
CREATE TABLE v2_messages (
    seq     INTEGER PRIMARY KEY AUTOINCREMENT,
    job_id  BLOB NOT NULL,
    child   BLOB NOT NULL,
    sent_at INTEGER NOT NULL,
    state   INTEGER NOT NULL,
    name    TEXT NOT NULL,
    body    TEXT NOT NULL
) STRICT;
INSERT INTO v2_messages VALUES(1,X'01a2f8eec470740a86587a18340b989b',X'00000000000000000000000000000000',1799472727172775,8,'number','1');
CREATE TABLE v2_signal_keys (
    job_id BLOB NOT NULL,
    name   TEXT NOT NULL,
    token  BLOB NOT NULL,
    PRIMARY KEY (job_id, name)
) STRICT, WITHOUT ROWID;
INSERT INTO v2_signal_keys VALUES(X'01a2f8eec470740a86587a18340b989b','first',X'01a2f8eec48476fba52054f14758fec1');
CREATE TABLE v2_results (
    job_id     BLOB PRIMARY KEY,
    expires_at INTEGER NOT NULL,
    state      INTEGER NOT NULL,
    body       TEXT NOT NULL
) STRICT, WITHOUT ROWID;
INSERT INTO v2_results VALUES(X'01a2f8eec473718c89db101572adbecf',4953072727189624,8,'43');
DELETE FROM sqlite_sequence;
INSERT INTO sqlite_sequence VALUES('v2_jobs',20);
INSERT INTO sqlite_sequence VALUES('v2_messages',2);
CREATE INDEX v2_jobs_lane ON v2_jobs (state, queue, job_type, priority, due_at);
CREATE INDEX v2_jobs_turn ON v2_jobs (exclusive_key, state, priority DESC) WHERE exclusive_key IS NOT NULL;
CREATE INDEX v2_sessions_owner ON v2_sessions (owner);
CREATE INDEX v2_sessions_backup ON v2_sessions (backup);
CREATE INDEX v2_replicas_session_id ON v2_replicas (session_id);
CREATE INDEX v2_keys_job_id ON v2_keys (job_id);
CREATE INDEX v2_nudges_due_at ON v2_nudges (due_at);
CREATE INDEX v2_losses_lost_at ON v2_losses (lost_at);
CREATE INDEX v2_jobs_tenant ON v2_jobs (state, queue, job_type, priority, tenant, due_at)
    WHERE tenant IS NOT NULL;
CREATE INDEX v2_jobs_due ON v2_jobs (state, due_at)
    WHERE state = 1 OR state = 11 OR state = 12;
CREATE INDEX v2_admissions_expires_at ON v2_admissions (queue, expires_at);
CREATE INDEX v2_messages_job_id ON v2_messages (job_id, name, seq);
CREATE INDEX v2_results_expires_at ON v2_results (expires_at);
COMMIT;
