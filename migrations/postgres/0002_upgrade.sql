-- Values that all instances must agree on.
CREATE TABLE {settings} (
    name   text PRIMARY KEY,
    number bigint NOT NULL
);

-- The jobs that were cancelled or deleted as dead letters, for 30 days. A join on a job that is not here and has no
-- row takes it for finished.
CREATE TABLE {losses} (
    job_id  uuid PRIMARY KEY,
    lost_at bigint NOT NULL
);
CREATE INDEX {losses_lost_at} ON {losses} (lost_at);

-- For each job that waits for its exclusive key and is not due yet, when to recheck that key.
CREATE TABLE {due_keys} (
    job_id uuid NOT NULL,
    due_at bigint NOT NULL,
    name   text NOT NULL,
    PRIMARY KEY (job_id, due_at)
);
CREATE INDEX {due_keys_due_at} ON {due_keys} (due_at);

ALTER TABLE {jobs} ADD COLUMN progress text;

-- Each workflow's history: one row for each step. src/model/workflow.rs explains the columns.
CREATE TABLE {steps} (
    job_id      uuid NOT NULL,
    ordinal     bigint NOT NULL,
    recorded_at bigint NOT NULL,
    occurrence  integer NOT NULL,
    kind        integer NOT NULL,
    stage       integer NOT NULL,
    name        text COLLATE "C" NOT NULL,
    detail      text,
    body        text,
    PRIMARY KEY (job_id, ordinal)
);

-- The signals that a workflow has not received, and the ends of its children, whose name is empty.
CREATE TABLE {messages} (
    seq     bigint GENERATED ALWAYS AS IDENTITY PRIMARY KEY,
    job_id  uuid NOT NULL,
    child   uuid NOT NULL,
    sent_at bigint NOT NULL,
    state   integer NOT NULL,
    name    text COLLATE "C" NOT NULL,
    body    text NOT NULL
);
CREATE INDEX {messages_job_id} ON {messages} (job_id, name, seq);

-- The keys that drop repeated signals. `token` tells a sender whether the row is its own.
CREATE TABLE {signal_keys} (
    job_id uuid NOT NULL,
    name   text COLLATE "C" NOT NULL,
    token  uuid NOT NULL,
    PRIMARY KEY (job_id, name)
);

-- How the jobs that keep their results have ended: finished with a value, dead with an error, or cancelled.
CREATE TABLE {results} (
    job_id     uuid PRIMARY KEY,
    expires_at bigint NOT NULL,
    state      integer NOT NULL,
    body       text NOT NULL
);
CREATE INDEX {results_expires_at} ON {results} (expires_at);

-- Passes on keys whose holders this transaction has finished. Up to `most` of the next jobs are locked at once, and
-- come back as from a claim, with their lanes. The other keys get a recheck, which a row with the place -1 reports.
CREATE OR REPLACE FUNCTION {pass_on}(
    keys text[], claimant uuid, most bigint, lock_time bigint, inline_bytes bigint, job_types text[], queues text[]
) RETURNS TABLE (
    place bigint, id uuid, seq bigint, version bigint, due_at bigint, attempts integer, crashes smallint,
    retry text, payload text, series text, flags smallint, is_keyed boolean, metadata text, address tid,
    queue text, job_type text, priority integer
)
LANGUAGE plpgsql
SET plan_cache_mode = force_generic_plan SET jit = off
SET enable_seqscan = off SET enable_bitmapscan = off SET enable_sort = off
SET enable_indexscan = on SET enable_nestloop = on
AS $$
DECLARE
    clock bigint := {now};
    picked tid[];
    locked bigint;
BEGIN
    picked := ARRAY(
        SELECT (
            SELECT w.ctid FROM {jobs} w WHERE w.exclusive_key = k.key AND w.state = {State::Waiting} AND w.due_at <= clock
            ORDER BY w.priority DESC, w.seq LIMIT 1
        )
        FROM (SELECT unnest(keys[1:most]) AS key) k
    );
    RETURN QUERY
    UPDATE {jobs} j SET state = {State::Async}, owner = claimant, locked_until = clock + lock_time, version = j.version + 1
    -- The first tests are repeated for a row that changed while this waited for it, in a form that no index fits.
    WHERE j.ctid = ANY (picked) AND j.state + 0 = {State::Waiting} AND j.due_at + 0 <= clock
      AND j.job_type = ANY (job_types) AND (j.queue = ANY (queues) OR cardinality(queues) = 0)
      AND (SELECT true FROM {ports} p WHERE p.queue = j.queue) IS NULL
    RETURNING NULL::bigint, j.id, j.seq, j.version - 1, j.due_at, nullif(j.attempts, 0), nullif(j.crashes, 0),
        j.retry, CASE WHEN octet_length(j.payload) <= inline_bytes THEN j.payload END, j.series,
        nullif(j.flags, 0::smallint), true, j.metadata, j.ctid, j.queue, j.job_type, j.priority;
    GET DIAGNOSTICS locked = ROW_COUNT;
    IF locked < cardinality(keys) THEN
        -- If every job that was picked is locked, only the keys without one need a look.
        IF locked < cardinality(array_remove(picked, NULL)) THEN
            picked := NULL;
        END IF;
        INSERT INTO {nudges} (kind, names, due_at)
        SELECT {RecheckKind::Key}, string_agg(k.key, E'\n'), clock
        FROM (SELECT unnest(keys) AS key, unnest(picked) AS next, generate_subscripts(keys, 1) / {NAMES_PER_RECHECK} AS part) k
        WHERE k.next IS NULL GROUP BY k.part;
        place := -1;
        RETURN NEXT;
    END IF;
END $$;

-- Deletes finished jobs by their row addresses and passes on their keys, unless they have flags or history is kept.
-- The jobs that it leaves come back as their places, counted from 1.
CREATE OR REPLACE FUNCTION {finish}(
    claimant uuid, addresses tid[], ids uuid[], versions bigint[], seem_plain boolean,
    most bigint, lock_time bigint, inline_bytes bigint, job_types text[], queues text[]
) RETURNS TABLE (
    place bigint, id uuid, seq bigint, version bigint, due_at bigint, attempts integer, crashes smallint,
    retry text, payload text, series text, flags smallint, is_keyed boolean, metadata text, address tid,
    queue text, job_type text, priority integer
)
LANGUAGE plpgsql
SET plan_cache_mode = force_generic_plan SET jit = off SET lock_timeout = '50ms'
SET enable_seqscan = off SET enable_bitmapscan = off SET enable_indexscan = off
SET enable_nestloop = off SET enable_mergejoin = off
AS $$
DECLARE
    gone_count bigint;
    deleted bigint[];
    keys text[];
BEGIN
    IF {history_time} > 0 THEN
        FOR place IN SELECT generate_series(1::bigint, cardinality(ids)) LOOP
            RETURN NEXT;
        END LOOP;
        RETURN;
    END IF;
    -- Learning which rows were deleted costs half as much again. Where it is likely to be all, a count will do.
    IF seem_plain AND cardinality(ids) >= {LARGE_CLAIM} THEN
        BEGIN
            DELETE FROM {jobs} j USING (SELECT unnest(ids) AS id, unnest(versions) AS version) t
            WHERE j.ctid = ANY (addresses) AND j.id = t.id AND j.version = t.version AND j.owner = claimant
              AND j.flags = 0 AND j.exclusive_key IS NULL;
            GET DIAGNOSTICS gone_count = ROW_COUNT;
            IF gone_count = cardinality(ids) THEN
                RETURN;
            END IF;
            RAISE no_data_found;
        EXCEPTION WHEN no_data_found THEN
        END;
    END IF;
    WITH gone AS (
        DELETE FROM {jobs} j
        USING (SELECT unnest(ids) AS id, unnest(versions) AS version, generate_series(1, cardinality(ids)) AS n) t
        WHERE j.ctid = ANY (addresses) AND j.id = t.id AND j.version = t.version AND j.owner = claimant AND j.flags = 0
        RETURNING t.n, j.exclusive_key
    )
    SELECT array_agg(n), array_agg(exclusive_key) FILTER (WHERE exclusive_key IS NOT NULL) INTO deleted, keys FROM gone;
    IF keys IS NOT NULL THEN
        RETURN QUERY SELECT * FROM {pass_on}(keys, claimant, most, lock_time, inline_bytes, job_types, queues);
    END IF;
    IF cardinality(deleted) IS DISTINCT FROM cardinality(ids) THEN
        FOR place IN SELECT generate_series(1::bigint, cardinality(ids)) EXCEPT SELECT unnest(deleted) LOOP
            RETURN NEXT;
        END LOOP;
    END IF;
END $$;

-- Ends a handler's transaction with its job, if that has no key or flag and nobody holds its row. It shortens the idle
-- limit, because from here on a frozen process would hold the row.
CREATE OR REPLACE FUNCTION {finish_one}(claimant uuid, job_id uuid, job_version bigint, idle_millis bigint) RETURNS boolean
LANGUAGE plpgsql SET plan_cache_mode = force_generic_plan SET enable_seqscan = off
AS $$
DECLARE
    idle_limit text := set_config('idle_in_transaction_session_timeout', idle_millis::text, true);
BEGIN
    DELETE FROM {jobs} WHERE ctid = (
        SELECT ctid FROM {jobs}
        WHERE id = job_id AND version = job_version AND owner = claimant AND flags = 0 AND exclusive_key IS NULL
          AND coalesce({history_time}, 0) = 0
        FOR UPDATE SKIP LOCKED
    );
    RETURN FOUND;
END $$;

-- Makes the writes of running workflows, for the jobs that are not cancelled and whose rows nobody holds. The jobs that
-- it leaves come back as their places, counted from 1.
--
-- A job without a value gets the entries whose `owners` are its place. A job with a value is finished, unless it has a
-- key, a flag that calls for more, or history is kept. In a handler's transaction it also shortens the idle limit.
CREATE FUNCTION {checkpoint}(
    claimant uuid, idle_millis bigint, results_time bigint, ids uuid[], versions bigint[], job_values text[],
    owners bigint[], ordinals bigint[], occurrences bigint[], kinds bigint[], stages bigint[],
    names text[], details text[], bodies text[]
) RETURNS SETOF bigint
LANGUAGE plpgsql
SET plan_cache_mode = force_generic_plan SET jit = off SET enable_seqscan = off SET enable_bitmapscan = off
AS $$
DECLARE
    clock bigint := {now};
    missed bigint[];
    unmarked tid[];
    finished tid[];
    kept uuid[];
    kept_values text[];
    forgotten uuid[];
    idle_limit text;
BEGIN
    IF idle_millis > 0 THEN
        idle_limit := set_config('idle_in_transaction_session_timeout', idle_millis::text, true);
    END IF;
    SELECT array_agg(t.n) FILTER (WHERE j.flags IS NULL),
        array_agg(j.ctid) FILTER (WHERE t.value IS NULL AND j.flags & {Flags::HAS_HISTORY} = 0),
        array_agg(j.ctid) FILTER (WHERE t.value IS NOT NULL AND j.flags IS NOT NULL),
        array_agg(t.id) FILTER (WHERE t.value IS NOT NULL AND j.flags & {Flags::KEEPS_RESULT} <> 0),
        array_agg(t.value) FILTER (WHERE t.value IS NOT NULL AND j.flags & {Flags::KEEPS_RESULT} <> 0),
        array_agg(t.id) FILTER (WHERE t.value IS NOT NULL AND j.flags = {Flags::HAS_HISTORY})
    INTO missed, unmarked, finished, kept, kept_values, forgotten
    FROM (SELECT unnest(ids) AS id, unnest(versions) AS version, unnest(job_values) AS value,
            generate_series(1, cardinality(ids)) AS n) t
    LEFT JOIN LATERAL (
        SELECT flags, ctid FROM {jobs}
        WHERE id = t.id AND version = t.version AND owner = claimant AND flags & {Flags::CANCELLED} = 0
          AND (t.value IS NULL OR flags & ~({Flags::HAS_HISTORY} | {Flags::KEEPS_RESULT}) = 0 AND exclusive_key IS NULL
                AND coalesce({history_time}, 0) = 0)
        FOR UPDATE SKIP LOCKED
    ) j ON true;
    IF unmarked IS NOT NULL THEN
        UPDATE {jobs} SET flags = flags | {Flags::HAS_HISTORY} WHERE ctid = ANY (unmarked);
    END IF;
    IF cardinality(owners) > 0 THEN
        INSERT INTO {steps} (job_id, ordinal, recorded_at, occurrence, kind, stage, name, detail, body)
        SELECT ids[e.owner], e.ordinal, clock, e.occurrence, e.kind, e.stage, e.name, e.detail, e.body
        FROM (SELECT unnest(owners) AS owner, unnest(ordinals) AS ordinal, unnest(occurrences) AS occurrence,
                unnest(kinds) AS kind, unnest(stages) AS stage, unnest(names) AS name, unnest(details) AS detail,
                unnest(bodies) AS body) e
        WHERE missed IS NULL OR e.owner <> ALL (missed);
    END IF;
    IF finished IS NOT NULL THEN
        DELETE FROM {jobs} WHERE ctid = ANY (finished);
    END IF;
    IF kept IS NOT NULL THEN
        INSERT INTO {results} (job_id, expires_at, state, body)
        SELECT unnest(kept), clock + results_time, {State::Finished}, unnest(kept_values);
    END IF;
    IF forgotten IS NOT NULL THEN
        DELETE FROM {steps} WHERE job_id = ANY (forgotten);
    END IF;
    IF missed IS NOT NULL THEN
        RETURN QUERY SELECT unnest(missed);
    END IF;
END $$;
