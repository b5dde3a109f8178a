-- Each statement commits by itself, so each must be safe to repeat.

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

-- The jobs that were cancelled or deleted as dead letters, for 30 days. A join on a job that is not here and has no
-- row takes it for finished.
CREATE TABLE IF NOT EXISTS {losses} (
    job_id  BINARY(16) PRIMARY KEY,
    lost_at BIGINT NOT NULL,
    INDEX (lost_at)
) ENGINE = InnoDB CHARACTER SET utf8mb4 COLLATE utf8mb4_bin;

-- For each job that waits for its exclusive key and is not due yet, when to recheck that key.
CREATE TABLE IF NOT EXISTS {due_keys} (
    job_id BINARY(16) NOT NULL,
    due_at BIGINT NOT NULL,
    name   VARBINARY(200) NOT NULL,
    unindexed TINYINT NOT NULL DEFAULT 0,
    PRIMARY KEY (job_id, due_at),
    INDEX (due_at)
) ENGINE = InnoDB CHARACTER SET utf8mb4 COLLATE utf8mb4_bin;
