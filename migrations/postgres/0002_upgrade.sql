-- An instance of 0.1.0 that is still running knows nothing of workflows and tenants, and would damage them. It can change no
-- job or port without these columns, and it can take neither rechecks nor the inbox without these rows.
ALTER TABLE {jobs} RENAME COLUMN version TO lock_version;
ALTER TABLE {ports} RENAME COLUMN throttle TO throttle_state;
UPDATE {locks} SET id = id + 3 WHERE id IN (1, 3);

-- The same instance registers again, and its log then shows the name of this constraint.
TRUNCATE {instances};
ALTER TABLE {instances} ADD COLUMN schema_version bigint NOT NULL DEFAULT 1
    CONSTRAINT "tables need fusee 0.2.0 or later, stop this instance" CHECK (schema_version >= 2);

-- While it holds locks it does not get as far as that, so its polls give the same message.
DROP FUNCTION {survey};
CREATE FUNCTION {survey}(bigint, text[], boolean, bigint)
RETURNS TABLE (due_at bigint, seq bigint, queue text, job_type text, priority integer, port bigint)
LANGUAGE plpgsql AS $$ BEGIN RAISE 'tables need fusee 0.2.0 or later, stop this instance'; END $$;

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

ALTER TABLE {jobs} ADD COLUMN progress text;
ALTER TABLE {jobs} ADD COLUMN tenant text COLLATE "C";
ALTER TABLE {inbox} ADD COLUMN tenant text;

UPDATE {jobs} SET state = {State::KeyTimer} WHERE state = {State::Waiting} AND due_at > {now};

-- A job that has no tenant and is due at once is in neither of these.
CREATE INDEX {jobs_tenant} ON {jobs} (state, {lane}(queue, job_type), priority, tenant, due_at, seq)
    WHERE tenant IS NOT NULL;
CREATE INDEX {jobs_due} ON {jobs} (state, due_at)
    WHERE state = {State::Timer} OR state = {State::TenantTimer} OR state = {State::KeyTimer};

-- What operators have set for tenants. A tenant with the defaults has no row.
CREATE TABLE {tenants} (
    name       text COLLATE "C" PRIMARY KEY,
    weight     bigint NOT NULL,
    is_stopped bigint NOT NULL,
    limits     text NOT NULL
);

-- The workers that have fetched over HTTP in the last hour.
CREATE TABLE {workers} (
    id        uuid PRIMARY KEY,
    name      text NOT NULL,
    job_types text NOT NULL,
    seen_at   bigint NOT NULL
);

-- When ports have admitted the tenants that have a rate. Only a tenant's latest row counts, and only until it expires.
CREATE TABLE {admissions} (
    queue       text COLLATE "C" NOT NULL,
    tenant      text COLLATE "C" NOT NULL,
    admitted_at bigint NOT NULL,
    expires_at  bigint NOT NULL,
    PRIMARY KEY (queue, tenant, admitted_at)
);
CREATE INDEX {admissions_expires_at} ON {admissions} (queue, expires_at);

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

DROP FUNCTION {insert_jobs};
DROP FUNCTION {claim};
DROP FUNCTION {finish};

-- Arrays may be cut short. What is missing is null, or else the same as the first.
CREATE FUNCTION {insert_jobs}(
    ids uuid[], payloads text[], states bigint[], queues text[], job_types text[], priorities bigint[],
    due_times bigint[], from_now bigint[], all_flags bigint[], retries text[], serieses text[],
    exclusive_keys text[], all_links text[], all_metadata text[], tenants text[] DEFAULT NULL
) RETURNS bigint
LANGUAGE plpgsql SET plan_cache_mode = force_generic_plan
AS $$
DECLARE
    clock bigint := {now};
BEGIN
    INSERT INTO {jobs} (
        id, payload, state, queue, job_type, priority, due_at, flags, retry, series, exclusive_key, links, metadata, tenant
    )
    SELECT id, payload, coalesce(state, states[1]), coalesce(queue, queues[1]), coalesce(job_type, job_types[1]),
           coalesce(priority, priorities[1]), coalesce(due_at, due_times[1]) + clock * coalesce(is_delay, from_now[1]),
           coalesce(flags, all_flags[1]), retry, series, exclusive_key, links, metadata, tenant
    FROM (
        SELECT unnest(ids) AS id, unnest(payloads) AS payload, unnest(states) AS state, unnest(queues) AS queue,
               unnest(job_types) AS job_type, unnest(priorities) AS priority, unnest(due_times) AS due_at,
               unnest(from_now) AS is_delay, unnest(all_flags) AS flags, unnest(retries) AS retry,
               unnest(serieses) AS series, unnest(exclusive_keys) AS exclusive_key, unnest(all_links) AS links,
               unnest(all_metadata) AS metadata, unnest(tenants) AS tenant
    ) new_jobs;
    RETURN cardinality(ids);
END $$;

-- Steps backwards from lane to lane in the index, state by state, and returns the first free job of each. It starts
-- with the given lane of the first state, if there is one. The first row carries the clock alone. If lanes are left
-- after `most_lanes`, the last row names the next, and has the port -1.
CREATE FUNCTION {poll}(
    states bigint[], job_types text[], take_expired boolean, depth bigint, most_lanes bigint,
    from_queue text, from_type text, from_priority bigint
) RETURNS TABLE (due_at bigint, seq bigint, queue text, job_type text, priority integer, port bigint, state bigint)
LANGUAGE plpgsql STABLE
SET plan_cache_mode = force_generic_plan SET jit = off
SET enable_seqscan = off SET enable_bitmapscan = off SET enable_sort = off
AS $$
DECLARE
    clock bigint := {now};
    expired_by bigint := CASE WHEN take_expired THEN clock ELSE 0 END;
    last_lane bigint := {lane}(from_queue, from_type);
    last_priority bigint := from_priority;
    found_in_type bigint;
    wanted_state bigint;
BEGIN
    due_at := clock;
    RETURN NEXT;
    FOREACH wanted_state IN ARRAY states LOOP
        state := wanted_state;
        found_in_type := 0;
        LOOP
            SELECT j.queue, j.job_type, j.priority INTO queue, job_type, priority FROM {jobs} j
            WHERE j.state = wanted_state AND ({lane}(j.queue, j.job_type), j.priority)
                <= (coalesce(last_lane, 9223372036854775807), coalesce(last_priority, 2147483647))
            ORDER BY {lane}(j.queue, j.job_type) DESC, j.priority DESC LIMIT 1;
            EXIT WHEN NOT FOUND;
            most_lanes := most_lanes - 1;
            IF most_lanes < 0 THEN
                port := -1;
                RETURN NEXT;
                RETURN;
            END IF;
            IF last_lane <> {lane}(queue, job_type) THEN
                found_in_type := 0;
            END IF;
            last_lane := {lane}(queue, job_type);
            last_priority := priority;
            IF job_type = ANY (job_types) THEN
                SELECT j.due_at, j.seq, (SELECT 1 + p.is_stopped FROM {ports} p WHERE p.queue = j.queue)
                INTO due_at, seq, port FROM {jobs} j
                WHERE j.state = wanted_state AND {lane}(j.queue, j.job_type) = last_lane
                  AND j.priority = last_priority AND j.locked_until <= expired_by
                ORDER BY j.due_at, j.seq LIMIT 1;
                IF FOUND THEN
                    RETURN NEXT;
                    found_in_type := found_in_type + (due_at <= clock)::integer;
                END IF;
            END IF;
            last_priority := CASE WHEN job_type = ANY (job_types) AND found_in_type < depth
                THEN last_priority - 1 ELSE -2147483649 END;
        END LOOP;
        last_lane := NULL;
        last_priority := NULL;
    END LOOP;
END $$;

-- Large claims take turns. One that has waited for a second waits again if others have had their turns meanwhile, because
-- claims that go ahead side by side slow each other down until none gets a turn in time. Otherwise it goes ahead, because
-- the holder of the turn may be sending its rows to a frozen process.
CREATE OR REPLACE FUNCTION {take_turn}(wanted_state bigint) RETURNS boolean
LANGUAGE plpgsql SET lock_timeout = '1s'
AS $$
DECLARE
    last_turn bigint;
BEGIN
    FOR try IN 1 .. 3 LOOP
        last_turn := (SELECT max(left_at) FROM {trails} WHERE state = wanted_state);
        BEGIN
            PERFORM pg_advisory_xact_lock('{jobs}'::regclass::oid::integer, wanted_state::integer);
            RETURN true;
        EXCEPTION WHEN lock_not_available THEN
            EXIT WHEN last_turn IS NOT DISTINCT FROM (SELECT max(left_at) FROM {trails} WHERE state = wanted_state);
        END;
    END LOOP;
    RETURN false;
END $$;

-- Reads the first free jobs of a lane's tenants, stretch by stretch, and locks nothing. `Scan` in
-- src/model/rotation/mod.rs has the rules. A tenant's name comes with its first job alone.
--
-- Here and in `claim_turns`, one tenant is named as a range, so that only the index by tenant gives the order. With `=`,
-- the planner takes the lane's index once one tenant has most of the rows, and reads all of those to find another's job.
CREATE FUNCTION {scan_tenants}(
    queue_name text, type_name text, lane_priority bigint, earliest bigint, expired_by bigint, spared_owner uuid,
    quantum bigint, most bigint, firsts text[], from_due_times bigint[], from_seqs bigint[], befores text[]
) RETURNS TABLE (due_at bigint, seq bigint, tenant text, stretch integer, version bigint, address tid)
LANGUAGE plpgsql STABLE
SET plan_cache_mode = force_generic_plan SET jit = off
SET enable_seqscan = off SET enable_bitmapscan = off SET enable_sort = off
AS $$
DECLARE
    lane_hash bigint := {lane}(queue_name, type_name);
    latest text COLLATE "C";
    of_latest bigint;
    in_page bigint;
    from_tenant text COLLATE "C";
BEGIN
    FOR s IN 1 .. cardinality(firsts) LOOP
        stretch := s - 1;
        from_tenant := firsts[s];
        due_at := from_due_times[s];
        seq := from_seqs[s];
        LOOP
            in_page := 0;
            -- As one range, the test of `earliest` would keep the index from seeking to the position.
            FOR due_at, seq, tenant, version, address IN
                (
                    SELECT j.due_at, j.seq, j.tenant, j.lock_version, j.ctid FROM {jobs} j
                    WHERE j.state = {State::TenantAsync} AND {lane}(j.queue, j.job_type) = lane_hash AND j.priority = lane_priority
                      AND (j.tenant, j.due_at, j.seq) >= (from_tenant, {scan_tenants}.due_at, {scan_tenants}.seq)
                      AND j.tenant <= from_tenant AND j.locked_until <= expired_by AND j.owner <> spared_owner
                    ORDER BY j.tenant, j.due_at, j.seq LIMIT quantum + 1
                ) UNION ALL (
                    SELECT j.due_at, j.seq, j.tenant, j.lock_version, j.ctid FROM {jobs} j
                    WHERE j.state = {State::TenantAsync} AND {lane}(j.queue, j.job_type) = lane_hash AND j.priority = lane_priority
                      AND j.tenant > from_tenant AND j.tenant < befores[s] AND j.due_at >= earliest
                      AND j.locked_until <= expired_by AND j.owner <> spared_owner
                    ORDER BY j.tenant, j.due_at, j.seq LIMIT quantum + 1
                ) LIMIT quantum + 1
            LOOP
                in_page := in_page + 1;
                IF tenant = latest THEN
                    tenant := NULL;
                    of_latest := of_latest + 1;
                ELSE
                    latest := tenant;
                    of_latest := 1;
                END IF;
                RETURN NEXT;
                EXIT WHEN of_latest > quantum;
                most := most - 1;
                IF most = 0 THEN
                    RETURN;
                END IF;
            END LOOP;
            EXIT WHEN in_page = 0 OR in_page <= quantum AND of_latest <= quantum;
            IF of_latest > quantum THEN
                from_tenant := latest || chr(1);
                due_at := earliest;
                seq := 0;
            ELSE
                from_tenant := latest;
                seq := seq + 1;
            END IF;
        END LOOP;
    END LOOP;
END $$;

-- Locks jobs of a lane's tenants: those that a scan has found, if they are as it saw them, and for each of `tenants`
-- its first free jobs from a position on. They come back as from a claim, with their tenants.
CREATE FUNCTION {claim_turns}(
    claimant uuid, lock_time bigint, expired_by bigint, spared_owner uuid, has_port boolean, inline_bytes bigint,
    queue_name text, type_name text, lane_priority bigint, addresses tid[], seqs bigint[], versions bigint[],
    tenants text[], from_due_times bigint[], from_seqs bigint[], limits bigint[]
) RETURNS TABLE (
    slice integer, id uuid, seq bigint, version bigint, due_at bigint, attempts integer, crashes smallint,
    retry text, payload text, series text, flags smallint, is_keyed boolean, metadata text, address tid, tenant text
)
LANGUAGE plpgsql
SET plan_cache_mode = force_generic_plan SET jit = off
SET enable_seqscan = off SET enable_bitmapscan = off SET enable_sort = off
AS $$
DECLARE
    clock bigint := {now};
    lane_hash bigint := {lane}(queue_name, type_name);
    picked tid[];
BEGIN
    IF NOT has_port AND EXISTS (SELECT FROM {ports} p WHERE p.queue = queue_name) THEN
        RETURN;
    END IF;
    picked := ARRAY(
        SELECT j.ctid FROM {jobs} j
        WHERE j.ctid = ANY (addresses) AND j.job_type = type_name AND j.locked_until <= expired_by
          -- Inside a test, the list is looked up by hash. Joined, it would be searched for each row.
          AND ((j.seq, j.lock_version) IN (SELECT unnest(seqs), unnest(versions))) IS TRUE
        FOR UPDATE SKIP LOCKED
    ) || ARRAY(
        SELECT free.ctid
        FROM (SELECT unnest(tenants) AS name, unnest(from_due_times) AS due_at, unnest(from_seqs) AS seq,
                unnest(limits) AS most) t,
        LATERAL (
            SELECT j.ctid FROM {jobs} j
            WHERE j.state = {State::TenantAsync} AND {lane}(j.queue, j.job_type) = lane_hash AND j.job_type = type_name
              AND j.priority = lane_priority AND (j.tenant, j.due_at, j.seq) >= (t.name, t.due_at, t.seq)
              AND j.tenant <= t.name AND j.locked_until <= expired_by AND j.owner <> spared_owner
            ORDER BY j.tenant, j.due_at, j.seq LIMIT t.most
            FOR UPDATE SKIP LOCKED
        ) free
    );
    RETURN QUERY
    UPDATE {jobs} j
    SET owner = claimant, locked_until = clock + lock_time, lock_version = j.lock_version + 1,
        crashes = CASE WHEN j.locked_until > 0 AND j.crashes < {TAKEOVERS_COUNTED} THEN j.crashes + 1 ELSE j.crashes END
    WHERE j.ctid = ANY (picked)
    RETURNING NULL::integer, j.id, j.seq, nullif(j.lock_version - 1, 0), j.due_at, nullif(j.attempts, 0), nullif(j.crashes, 0),
        j.retry, CASE WHEN octet_length(j.payload) <= inline_bytes THEN j.payload END, j.series,
        nullif(j.flags, 0::smallint), nullif(j.exclusive_key IS NOT NULL, false), j.metadata, j.ctid, j.tenant;
END $$;

-- Locks up to `most` jobs, from the given slices of lanes in their order.
--
-- A claim that has the turn and starts on a lane's trail goes on from its end, instead of stepping over the jobs that
-- other instances have taken. It does not if a free job stands right at its start: a poll has found one that was
-- left behind, and the trail then ends where this claim does.
--
-- A ctid names one version of a row, so the update succeeds only on the version that was read.
-- The usual values come back as nulls, which cost nothing to send.
CREATE FUNCTION {claim_jobs}(
    most bigint, wanted_state bigint, claimant uuid, lock_time bigint, expired_by bigint, spared_owner uuid,
    only_due boolean, has_port boolean, inline_bytes bigint, queues text[], job_types text[], priorities bigint[],
    from_due_times bigint[], from_seqs bigint[], limits bigint[], may_skip bigint[]
) RETURNS TABLE (
    slice integer, id uuid, seq bigint, version bigint, due_at bigint, attempts integer, crashes smallint,
    retry text, payload text, series text, flags smallint, is_keyed boolean, metadata text, address tid
)
LANGUAGE plpgsql
SET plan_cache_mode = force_generic_plan SET jit = off
SET enable_seqscan = off SET enable_bitmapscan = off SET enable_sort = off
AS $$
DECLARE
    clock bigint := {now};
    due_by bigint := CASE WHEN only_due THEN clock ELSE 9223372036854775807 END;
    picked tid[];
    queue_name text;
    type_name text;
    lane_hash bigint;
    from_due_at bigint;
    from_seq bigint;
    has_turn boolean := CASE WHEN most >= {LARGE_CLAIM} AND NOT has_port THEN {take_turn}(wanted_state) ELSE false END;
    trail {trails};
BEGIN
    FOR s IN 1 .. cardinality(queues) LOOP
        queue_name := queues[s];
        type_name := job_types[s];
        lane_hash := {lane}(queue_name, type_name);
        from_due_at := from_due_times[s];
        from_seq := from_seqs[s];
        IF has_turn THEN
            SELECT * INTO trail FROM {trails} t
            WHERE t.state = wanted_state AND t.lane = lane_hash AND t.priority = priorities[s]
            ORDER BY t.left_at DESC LIMIT 1;
            IF NOT FOUND OR (from_due_at, from_seq) NOT BETWEEN (trail.start_due_at, trail.start_seq)
                AND (trail.end_due_at, trail.end_seq)
            THEN
                trail.start_due_at := from_due_at;
                trail.start_seq := from_seq;
            ELSIF may_skip[s] = 1 AND NOT EXISTS (
                SELECT FROM {jobs} j
                WHERE j.state = wanted_state AND {lane}(j.queue, j.job_type) = lane_hash AND j.priority = priorities[s]
                  AND j.due_at = from_due_at AND j.seq = from_seq AND j.locked_until <= expired_by
            ) THEN
                from_due_at := trail.end_due_at;
                from_seq := trail.end_seq;
            END IF;
        END IF;
        picked := ARRAY(
            SELECT j.ctid FROM {jobs} j
            WHERE j.state = wanted_state AND {lane}(j.queue, j.job_type) = lane_hash AND j.job_type = type_name
              AND j.priority = priorities[s] AND (j.due_at, j.seq) >= (from_due_at, from_seq)
              AND j.due_at <= due_by AND j.locked_until <= expired_by AND j.owner <> spared_owner
              AND (has_port OR NOT EXISTS (SELECT FROM {ports} p WHERE p.queue = queue_name))
            ORDER BY j.due_at, j.seq LIMIT least(limits[s], most)
            FOR UPDATE SKIP LOCKED
        );
        CONTINUE WHEN cardinality(picked) = 0;
        IF has_turn AND cardinality(picked) >= {LARGE_CLAIM} THEN
            IF trail.left_at IS NULL THEN
                DELETE FROM {trails} t WHERE t.state = wanted_state AND t.left_at < clock - 60000000;
            ELSE
                DELETE FROM {trails} t
                WHERE t.state = wanted_state AND t.lane = lane_hash AND t.priority = priorities[s] AND t.left_at = trail.left_at;
            END IF;
            INSERT INTO {trails}
            SELECT wanted_state, lane_hash, priorities[s], greatest(clock, trail.left_at + 1),
                   trail.start_due_at, trail.start_seq, j.due_at, j.seq + 1
            FROM {jobs} j WHERE j.ctid = picked[cardinality(picked)];
        END IF;
        slice := nullif(s - 1, 0);
        RETURN QUERY
        UPDATE {jobs} j
        SET owner = claimant, locked_until = clock + lock_time, lock_version = j.lock_version + 1,
            crashes = CASE WHEN j.locked_until > 0 AND j.crashes < {TAKEOVERS_COUNTED} THEN j.crashes + 1 ELSE j.crashes END
        WHERE j.ctid = ANY (picked)
        RETURNING slice, j.id, j.seq, nullif(j.lock_version - 1, 0), j.due_at, nullif(j.attempts, 0), nullif(j.crashes, 0),
            j.retry, CASE WHEN octet_length(j.payload) <= inline_bytes THEN j.payload END, j.series,
            nullif(j.flags, 0::smallint), nullif(j.exclusive_key IS NOT NULL, false), j.metadata, j.ctid;
        most := most - cardinality(picked);
        EXIT WHEN most = 0;
    END LOOP;
END $$;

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
    none_overdue boolean := coalesce({first_key_timer} > clock, true);
    picked tid[];
    locked bigint;
BEGIN
    picked := ARRAY(
        SELECT (
            SELECT w.ctid FROM {jobs} w WHERE w.exclusive_key = k.key AND w.state = {State::Waiting} AND w.due_at <= clock
              AND (none_overdue OR (
                SELECT true FROM {jobs} t WHERE t.exclusive_key = k.key AND t.state = {State::KeyTimer} AND t.due_at <= clock
                ORDER BY t.priority DESC, t.seq LIMIT 1
              ) IS NULL)
            ORDER BY w.priority DESC, w.seq LIMIT 1
        )
        FROM (SELECT unnest(keys[1:most]) AS key) k
    );
    RETURN QUERY
    UPDATE {jobs} j SET state = {State::Async}, owner = claimant, locked_until = clock + lock_time, lock_version = j.lock_version + 1
    -- The first tests are repeated for a row that changed while this waited for it, in a form that no index fits.
    WHERE j.ctid = ANY (picked) AND j.state + 0 = {State::Waiting} AND j.due_at + 0 <= clock AND j.tenant IS NULL
      AND j.job_type = ANY (job_types) AND (j.queue = ANY (queues) OR cardinality(queues) = 0)
      AND (SELECT true FROM {ports} p WHERE p.queue = j.queue) IS NULL
    RETURNING NULL::bigint, j.id, j.seq, j.lock_version - 1, j.due_at, nullif(j.attempts, 0), nullif(j.crashes, 0),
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
CREATE FUNCTION {finish_jobs}(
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
            WHERE j.ctid = ANY (addresses) AND j.id = t.id AND j.lock_version = t.version AND j.owner = claimant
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
        WHERE j.ctid = ANY (addresses) AND j.id = t.id AND j.lock_version = t.version AND j.owner = claimant AND j.flags = 0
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
        WHERE id = job_id AND lock_version = job_version AND owner = claimant AND flags = 0 AND exclusive_key IS NULL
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
        WHERE id = t.id AND lock_version = t.version AND owner = claimant AND flags & {Flags::CANCELLED} = 0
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
