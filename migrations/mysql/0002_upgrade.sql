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
