-- Times are microseconds since 1970, UTC. docs/architecture.md describes the columns.
-- Each statement commits by itself, so each must be safe to repeat.

-- Names are binary so that they compare exactly: text collations ignore letter case or trailing spaces.
CREATE TABLE IF NOT EXISTS {jobs} (
    seq          BIGINT         NOT NULL AUTO_INCREMENT PRIMARY KEY,
    id           BINARY(16)     NOT NULL UNIQUE,
    state        TINYINT        NOT NULL,
    queue        VARBINARY(200) NOT NULL,
    job_type     VARBINARY(200) NOT NULL,
    priority     INT            NOT NULL,
    due_at       BIGINT         NOT NULL,
    version      BIGINT         NOT NULL DEFAULT 0,
    owner        BINARY(16)     NOT NULL DEFAULT 0x00000000000000000000000000000000,
    locked_until BIGINT         NOT NULL DEFAULT 0,
    attempts     INT            NOT NULL DEFAULT 0,
    crashes      SMALLINT       NOT NULL DEFAULT 0,
    retry        TEXT,
    series       MEDIUMTEXT,
    payload      MEDIUMTEXT     NOT NULL,
    errors       MEDIUMTEXT,
    INDEX lane (state, queue, job_type, priority, due_at, seq)
) ENGINE = InnoDB ROW_FORMAT = DYNAMIC CHARACTER SET utf8mb4 COLLATE utf8mb4_bin;

CREATE TABLE IF NOT EXISTS {instances} (
    id         BINARY(16)   NOT NULL PRIMARY KEY,
    name       VARCHAR(200) NOT NULL,
    job_types  MEDIUMTEXT   NOT NULL,
    tasks      MEDIUMTEXT   NOT NULL,
    adopts     BIGINT       NOT NULL,
    mail       BIGINT       NOT NULL DEFAULT 0,
    started_at BIGINT       NOT NULL,
    seen_at    BIGINT       NOT NULL,
    expires_at BIGINT       NOT NULL
) ENGINE = InnoDB CHARACTER SET utf8mb4 COLLATE utf8mb4_bin;

CREATE TABLE IF NOT EXISTS {sessions} (
    id     VARBINARY(200) PRIMARY KEY,
    owner  BINARY(16)     NOT NULL,
    backup BINARY(16)     NOT NULL,
    epoch  BIGINT         NOT NULL,
    INDEX (owner),
    INDEX (backup)
) ENGINE = InnoDB CHARACTER SET utf8mb4 COLLATE utf8mb4_bin;

CREATE TABLE IF NOT EXISTS {replicas} (
    id         BINARY(16)     PRIMARY KEY,
    session_id VARBINARY(200) NOT NULL,
    job_type   VARBINARY(200) NOT NULL,
    payload    MEDIUMTEXT     NOT NULL,
    series     MEDIUMTEXT     NOT NULL,
    INDEX (session_id)
) ENGINE = InnoDB CHARACTER SET utf8mb4 COLLATE utf8mb4_bin;
