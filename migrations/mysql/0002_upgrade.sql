-- Each statement commits by itself, so each must be safe to repeat. MySQL has no IF NOT EXISTS for a column or an index, so
-- those statements are prepared only if they are needed.

-- An instance of 0.1.0 that is still running knows nothing of workflows and tenants, and would damage them. It can change no
-- job or port without these columns, and it can take neither rechecks nor the inbox without these rows.
SET @fusee_statement = IF(EXISTS (
    SELECT 1 FROM information_schema.columns
    WHERE table_schema = DATABASE() AND table_name = '{jobs}' AND column_name = 'lock_version'
), 'DO 0', 'ALTER TABLE {jobs} RENAME COLUMN version TO lock_version');
PREPARE fusee_statement FROM @fusee_statement;
EXECUTE fusee_statement;
SET @fusee_statement = IF(EXISTS (
    SELECT 1 FROM information_schema.columns
    WHERE table_schema = DATABASE() AND table_name = '{ports}' AND column_name = 'throttle_state'
), 'DO 0', 'ALTER TABLE {ports} RENAME COLUMN throttle TO throttle_state');
PREPARE fusee_statement FROM @fusee_statement;
EXECUTE fusee_statement;
INSERT IGNORE INTO {locks} VALUES (4, 0), (5, 0), (6, 0);
DELETE FROM {locks} WHERE id IN (1, 3);

-- The same instance registers again, and its log then shows the name of this constraint. MySQL needs that to
-- be unique in the database.
SET @fusee_statement = IF(EXISTS (
    SELECT 1 FROM information_schema.columns
    WHERE table_schema = DATABASE() AND table_name = '{instances}' AND column_name = 'schema_version'
), 'DO 0', CONCAT('ALTER TABLE {instances} ADD COLUMN schema_version BIGINT NOT NULL DEFAULT 2,
    ADD CONSTRAINT `tables need fusee 0.2.0 or later, stop this instance ', HEX(CRC32('{instances}')), '` CHECK (schema_version >= 2)'));
PREPARE fusee_statement FROM @fusee_statement;
EXECUTE fusee_statement;
ALTER TABLE {instances} ALTER COLUMN schema_version SET DEFAULT 1;
DELETE FROM {instances} WHERE id > '' LIMIT 1000000;

-- JSON_VALID refuses more than 31 levels on MariaDB and 100 on MySQL, and a payload may have 128. So a payload with
-- more than 31 opening brackets is left for the engine to check. MariaDB reads the first comment, and MySQL the second.
ALTER TABLE {inbox}
/*M! MODIFY payload MEDIUMTEXT NOT NULL CHECK (LENGTH(payload) <= 8388608 AND IF(
    LENGTH(payload) - LENGTH(REPLACE(REPLACE(payload, '[', ''), x'7b', '')) > 31, TRUE, JSON_VALID(payload)
)) */
/*!80016 DROP CHECK {inbox_chk_2}, ADD CONSTRAINT {inbox_chk_2} CHECK (LENGTH(payload) <= 8388608 AND IF(
    LENGTH(payload) - LENGTH(REPLACE(REPLACE(payload, '[', ''), x'7b', '')) > 31, TRUE, JSON_VALID(payload)
)) */;

-- Values that all instances must agree on.
CREATE TABLE IF NOT EXISTS {settings} (
    name   VARBINARY(200) PRIMARY KEY,
    number BIGINT NOT NULL
) ENGINE = InnoDB CHARACTER SET utf8mb4 COLLATE utf8mb4_bin;

-- The stretch of a lane that large claims have gone through. src/store/rules/trails.rs has the rules.
CREATE TABLE IF NOT EXISTS {trails} (
    slot         BIGINT PRIMARY KEY,
    lane         BIGINT NOT NULL,
    start_due_at BIGINT NOT NULL,
    start_seq    BIGINT NOT NULL,
    end_due_at   BIGINT NOT NULL,
    end_seq      BIGINT NOT NULL
) ENGINE = InnoDB;

-- The jobs that were cancelled or deleted as dead letters, for 30 days. A join on a job that is not here and has no
-- row takes it for finished.
CREATE TABLE IF NOT EXISTS {losses} (
    job_id  BINARY(16) PRIMARY KEY,
    lost_at BIGINT NOT NULL,
    INDEX (lost_at)
) ENGINE = InnoDB CHARACTER SET utf8mb4 COLLATE utf8mb4_bin;

-- On Galera, a change to `touches` makes a row's lock count on the other nodes.
SET @fusee_statement = IF(EXISTS (
    SELECT 1 FROM information_schema.columns
    WHERE table_schema = DATABASE() AND table_name = '{jobs}' AND column_name = 'tenant'
), 'DO 0', 'ALTER TABLE {jobs} ADD COLUMN progress TEXT, ADD COLUMN tenant VARBINARY(200),
    ADD COLUMN touches TINYINT NOT NULL DEFAULT 0');
PREPARE fusee_statement FROM @fusee_statement;
EXECUTE fusee_statement;
SET @fusee_statement = IF(EXISTS (
    SELECT 1 FROM information_schema.statistics
    WHERE table_schema = DATABASE() AND table_name = '{jobs}' AND index_name = 'tenant'
), 'DO 0', 'ALTER TABLE {jobs} ADD INDEX tenant (state, queue, job_type, priority, tenant, due_at, seq),
    ADD INDEX due (state, due_at)');
PREPARE fusee_statement FROM @fusee_statement;
EXECUTE fusee_statement;
SET @fusee_statement = IF(EXISTS (
    SELECT 1 FROM information_schema.columns
    WHERE table_schema = DATABASE() AND table_name = '{sessions}' AND column_name = 'touches'
), 'DO 0', 'ALTER TABLE {sessions} ADD COLUMN touches TINYINT NOT NULL DEFAULT 0');
PREPARE fusee_statement FROM @fusee_statement;
EXECUTE fusee_statement;
SET @fusee_statement = IF(EXISTS (
    SELECT 1 FROM information_schema.columns
    WHERE table_schema = DATABASE() AND table_name = '{ports}' AND column_name = 'touches'
), 'DO 0', 'ALTER TABLE {ports} ADD COLUMN touches TINYINT NOT NULL DEFAULT 0');
PREPARE fusee_statement FROM @fusee_statement;
EXECUTE fusee_statement;
SET @fusee_statement = IF(EXISTS (
    SELECT 1 FROM information_schema.columns
    WHERE table_schema = DATABASE() AND table_name = '{inbox}' AND column_name = 'tenant'
), 'DO 0', 'ALTER TABLE {inbox} ADD COLUMN tenant TEXT');
PREPARE fusee_statement FROM @fusee_statement;
EXECUTE fusee_statement;
DEALLOCATE PREPARE fusee_statement;

UPDATE {jobs} {by_lane} SET state = {State::KeyTimer} WHERE state = {State::Waiting} AND due_at > {now};

-- What operators have set for tenants. A tenant with the defaults has no row.
CREATE TABLE IF NOT EXISTS {tenants} (
    name       VARBINARY(200) PRIMARY KEY,
    weight     BIGINT NOT NULL,
    is_stopped BIGINT NOT NULL,
    limits     MEDIUMTEXT NOT NULL
) ENGINE = InnoDB CHARACTER SET utf8mb4 COLLATE utf8mb4_bin;

-- The workers that have fetched over HTTP in the last hour.
CREATE TABLE IF NOT EXISTS {workers} (
    id        BINARY(16) PRIMARY KEY,
    name      TEXT NOT NULL,
    job_types MEDIUMTEXT NOT NULL,
    seen_at   BIGINT NOT NULL
) ENGINE = InnoDB CHARACTER SET utf8mb4 COLLATE utf8mb4_bin;

-- When ports have admitted the tenants that have a rate. Only a tenant's latest row counts, and only until it expires.
CREATE TABLE IF NOT EXISTS {admissions} (
    queue       VARBINARY(200) NOT NULL,
    tenant      VARBINARY(200) NOT NULL,
    admitted_at BIGINT NOT NULL,
    expires_at  BIGINT NOT NULL,
    unindexed   TINYINT NOT NULL DEFAULT 0,
    PRIMARY KEY (queue, tenant, admitted_at),
    INDEX expiry (queue, expires_at)
) ENGINE = InnoDB CHARACTER SET utf8mb4 COLLATE utf8mb4_bin;

-- Each workflow's history: one row for each step. src/model/workflow.rs explains the columns.
CREATE TABLE IF NOT EXISTS {steps} (
    job_id      BINARY(16) NOT NULL,
    ordinal     BIGINT NOT NULL,
    recorded_at BIGINT NOT NULL,
    occurrence  INT NOT NULL,
    kind        INT NOT NULL,
    stage       INT NOT NULL,
    name        VARBINARY(200) NOT NULL,
    detail      MEDIUMTEXT,
    body        MEDIUMTEXT,
    PRIMARY KEY (job_id, ordinal)
) ENGINE = InnoDB CHARACTER SET utf8mb4 COLLATE utf8mb4_bin;

-- The signals that a workflow has not received, and the ends of its children, whose name is empty.
CREATE TABLE IF NOT EXISTS {messages} (
    seq     BIGINT AUTO_INCREMENT PRIMARY KEY,
    job_id  BINARY(16) NOT NULL,
    child   BINARY(16) NOT NULL,
    sent_at BIGINT NOT NULL,
    state   INT NOT NULL,
    name    VARBINARY(200) NOT NULL,
    body    MEDIUMTEXT NOT NULL,
    INDEX job_id (job_id, name, seq)
) ENGINE = InnoDB CHARACTER SET utf8mb4 COLLATE utf8mb4_bin;

-- The keys that drop repeated signals. `token` tells a sender whether the row is its own.
CREATE TABLE IF NOT EXISTS {signal_keys} (
    job_id BINARY(16) NOT NULL,
    name   VARBINARY(200) NOT NULL,
    token  BINARY(16) NOT NULL,
    PRIMARY KEY (job_id, name)
) ENGINE = InnoDB CHARACTER SET utf8mb4 COLLATE utf8mb4_bin;

-- How the jobs that keep their results have ended: finished with a value, dead with an error, or cancelled.
CREATE TABLE IF NOT EXISTS {results} (
    job_id     BINARY(16) PRIMARY KEY,
    expires_at BIGINT NOT NULL,
    state      INT NOT NULL,
    body       MEDIUMTEXT NOT NULL,
    INDEX (expires_at)
) ENGINE = InnoDB CHARACTER SET utf8mb4 COLLATE utf8mb4_bin;
