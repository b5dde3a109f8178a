-- Schema version 2 with a job in every state. Never edit it: every later release must open it.
SET statement_timeout = 0;
SET lock_timeout = 0;
SET idle_in_transaction_session_timeout = 0;
SET client_encoding = 'SQL_ASCII';
SET standard_conforming_strings = on;
SELECT pg_catalog.set_config('search_path', '', false);
SET check_function_bodies = false;
SET xmloption = content;
SET client_min_messages = warning;
SET row_security = off;
CREATE FUNCTION public.v2_checkpoint(claimant uuid, idle_millis bigint, results_time bigint, ids uuid[], versions bigint[], job_values text[], owners bigint[], ordinals bigint[], occurrences bigint[], kinds bigint[], stages bigint[], names text[], details text[], bodies text[]) RETURNS SETOF bigint
    LANGUAGE plpgsql
    SET plan_cache_mode TO 'force_generic_plan'
    SET jit TO 'off'
    SET enable_seqscan TO 'off'
    SET enable_bitmapscan TO 'off'
    AS $$
DECLARE
    clock bigint := (extract(epoch FROM statement_timestamp()) * 1000000)::bigint;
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
        array_agg(j.ctid) FILTER (WHERE t.value IS NULL AND j.flags & 256 = 0),
        array_agg(j.ctid) FILTER (WHERE t.value IS NOT NULL AND j.flags IS NOT NULL),
        array_agg(t.id) FILTER (WHERE t.value IS NOT NULL AND j.flags & 64 <> 0),
        array_agg(t.value) FILTER (WHERE t.value IS NOT NULL AND j.flags & 64 <> 0),
        array_agg(t.id) FILTER (WHERE t.value IS NOT NULL AND j.flags = 256)
    INTO missed, unmarked, finished, kept, kept_values, forgotten
    FROM (SELECT unnest(ids) AS id, unnest(versions) AS version, unnest(job_values) AS value,
            generate_series(1, cardinality(ids)) AS n) t
    LEFT JOIN LATERAL (
        SELECT flags, ctid FROM v2_jobs
        WHERE id = t.id AND lock_version = t.version AND owner = claimant AND flags & 1 = 0
          AND (t.value IS NULL OR flags & ~(256 | 64) = 0 AND exclusive_key IS NULL
                AND coalesce((SELECT s.number FROM v2_settings s WHERE s.name = 'history.keep'), 0) = 0)
        FOR UPDATE SKIP LOCKED
    ) j ON true;
    IF unmarked IS NOT NULL THEN
        UPDATE v2_jobs SET flags = flags | 256 WHERE ctid = ANY (unmarked);
    END IF;
    IF cardinality(owners) > 0 THEN
        INSERT INTO v2_steps (job_id, ordinal, recorded_at, occurrence, kind, stage, name, detail, body)
        SELECT ids[e.owner], e.ordinal, clock, e.occurrence, e.kind, e.stage, e.name, e.detail, e.body
        FROM (SELECT unnest(owners) AS owner, unnest(ordinals) AS ordinal, unnest(occurrences) AS occurrence,
                unnest(kinds) AS kind, unnest(stages) AS stage, unnest(names) AS name, unnest(details) AS detail,
                unnest(bodies) AS body) e
        WHERE missed IS NULL OR e.owner <> ALL (missed);
    END IF;
    IF finished IS NOT NULL THEN
        DELETE FROM v2_jobs WHERE ctid = ANY (finished);
    END IF;
    IF kept IS NOT NULL THEN
        INSERT INTO v2_results (job_id, expires_at, state, body)
        SELECT unnest(kept), clock + results_time, 8, unnest(kept_values);
    END IF;
    IF forgotten IS NOT NULL THEN
        DELETE FROM v2_steps WHERE job_id = ANY (forgotten);
    END IF;
    IF missed IS NOT NULL THEN
        RETURN QUERY SELECT unnest(missed);
    END IF;
END $$;
CREATE FUNCTION public.v2_claim_jobs(most bigint, wanted_state bigint, claimant uuid, lock_time bigint, expired_by bigint, spared_owner uuid, only_due boolean, has_port boolean, inline_bytes bigint, queues text[], job_types text[], priorities bigint[], from_due_times bigint[], from_seqs bigint[], limits bigint[], may_skip bigint[]) RETURNS TABLE(slice integer, id uuid, seq bigint, version bigint, due_at bigint, attempts integer, crashes smallint, retry text, payload text, series text, flags smallint, is_keyed boolean, metadata text, address tid)
    LANGUAGE plpgsql
    SET plan_cache_mode TO 'force_generic_plan'
    SET jit TO 'off'
    SET enable_seqscan TO 'off'
    SET enable_bitmapscan TO 'off'
    SET enable_sort TO 'off'
    AS $$
DECLARE
    clock bigint := (extract(epoch FROM statement_timestamp()) * 1000000)::bigint;
    due_by bigint := CASE WHEN only_due THEN clock ELSE 9223372036854775807 END;
    picked tid[];
    queue_name text;
    type_name text;
    lane_hash bigint;
    from_due_at bigint;
    from_seq bigint;
    has_turn boolean := CASE WHEN most >= 100 AND NOT has_port THEN v2_take_turn(wanted_state) ELSE false END;
    trail v2_trails;
BEGIN
    FOR s IN 1 .. cardinality(queues) LOOP
        queue_name := queues[s];
        type_name := job_types[s];
        lane_hash := v2_lane(queue_name, type_name);
        from_due_at := from_due_times[s];
        from_seq := from_seqs[s];
        IF has_turn THEN
            SELECT * INTO trail FROM v2_trails t
            WHERE t.state = wanted_state AND t.lane = lane_hash AND t.priority = priorities[s]
            ORDER BY t.left_at DESC LIMIT 1;
            IF NOT FOUND OR (from_due_at, from_seq) NOT BETWEEN (trail.start_due_at, trail.start_seq)
                AND (trail.end_due_at, trail.end_seq)
            THEN
                trail.start_due_at := from_due_at;
                trail.start_seq := from_seq;
            ELSIF may_skip[s] = 1 AND NOT EXISTS (
                SELECT FROM v2_jobs j
                WHERE j.state = wanted_state AND v2_lane(j.queue, j.job_type) = lane_hash AND j.priority = priorities[s]
                  AND j.due_at = from_due_at AND j.seq = from_seq AND j.locked_until <= expired_by
            ) THEN
                from_due_at := trail.end_due_at;
                from_seq := trail.end_seq;
            END IF;
        END IF;
        picked := ARRAY(
            SELECT j.ctid FROM v2_jobs j
            WHERE j.state = wanted_state AND v2_lane(j.queue, j.job_type) = lane_hash AND j.job_type = type_name
              AND j.priority = priorities[s] AND (j.due_at, j.seq) >= (from_due_at, from_seq)
              AND j.due_at <= due_by AND j.locked_until <= expired_by AND j.owner <> spared_owner
              AND (has_port OR NOT EXISTS (SELECT FROM v2_ports p WHERE p.queue = queue_name))
            ORDER BY j.due_at, j.seq LIMIT least(limits[s], most)
            FOR UPDATE SKIP LOCKED
        );
        CONTINUE WHEN cardinality(picked) = 0;
        IF has_turn AND cardinality(picked) >= 100 THEN
            IF trail.left_at IS NULL THEN
                DELETE FROM v2_trails t WHERE t.state = wanted_state AND t.left_at < clock - 60000000;
            ELSE
                DELETE FROM v2_trails t
                WHERE t.state = wanted_state AND t.lane = lane_hash AND t.priority = priorities[s] AND t.left_at = trail.left_at;
            END IF;
            INSERT INTO v2_trails
            SELECT wanted_state, lane_hash, priorities[s], greatest(clock, trail.left_at + 1),
                   trail.start_due_at, trail.start_seq, j.due_at, j.seq + 1
            FROM v2_jobs j WHERE j.ctid = picked[cardinality(picked)];
        END IF;
        slice := nullif(s - 1, 0);
        RETURN QUERY
        UPDATE v2_jobs j
        SET owner = claimant, locked_until = clock + lock_time, lock_version = j.lock_version + 1,
            crashes = CASE WHEN j.locked_until > 0 AND j.crashes < 2 THEN j.crashes + 1 ELSE j.crashes END
        WHERE j.ctid = ANY (picked)
        RETURNING slice, j.id, j.seq, nullif(j.lock_version - 1, 0), j.due_at, nullif(j.attempts, 0), nullif(j.crashes, 0),
            j.retry, CASE WHEN octet_length(j.payload) <= inline_bytes THEN j.payload END, j.series,
            nullif(j.flags, 0::smallint), nullif(j.exclusive_key IS NOT NULL, false), j.metadata, j.ctid;
        most := most - cardinality(picked);
        EXIT WHEN most = 0;
    END LOOP;
END $$;
CREATE FUNCTION public.v2_claim_turns(claimant uuid, lock_time bigint, expired_by bigint, spared_owner uuid, has_port boolean, inline_bytes bigint, queue_name text, type_name text, lane_priority bigint, addresses tid[], seqs bigint[], versions bigint[], tenants text[], from_due_times bigint[], from_seqs bigint[], limits bigint[]) RETURNS TABLE(slice integer, id uuid, seq bigint, version bigint, due_at bigint, attempts integer, crashes smallint, retry text, payload text, series text, flags smallint, is_keyed boolean, metadata text, address tid, tenant text)
    LANGUAGE plpgsql
    SET plan_cache_mode TO 'force_generic_plan'
    SET jit TO 'off'
    SET enable_seqscan TO 'off'
    SET enable_bitmapscan TO 'off'
    SET enable_sort TO 'off'
    AS $$
DECLARE
    clock bigint := (extract(epoch FROM statement_timestamp()) * 1000000)::bigint;
    lane_hash bigint := v2_lane(queue_name, type_name);
    picked tid[];
BEGIN
    IF NOT has_port AND EXISTS (SELECT FROM v2_ports p WHERE p.queue = queue_name) THEN
        RETURN;
    END IF;
    picked := ARRAY(
        SELECT j.ctid FROM v2_jobs j
        WHERE j.ctid = ANY (addresses) AND j.job_type = type_name AND j.locked_until <= expired_by
          -- Inside a test, the list is looked up by hash. Joined, it would be searched for each row.
          AND ((j.seq, j.lock_version) IN (SELECT unnest(seqs), unnest(versions))) IS TRUE
        FOR UPDATE SKIP LOCKED
    ) || ARRAY(
        SELECT free.ctid
        FROM (SELECT unnest(tenants) AS name, unnest(from_due_times) AS due_at, unnest(from_seqs) AS seq,
                unnest(limits) AS most) t,
        LATERAL (
            SELECT j.ctid FROM v2_jobs j
            WHERE j.state = 10 AND v2_lane(j.queue, j.job_type) = lane_hash AND j.job_type = type_name
              AND j.priority = lane_priority AND (j.tenant, j.due_at, j.seq) >= (t.name, t.due_at, t.seq)
              AND j.tenant <= t.name AND j.locked_until <= expired_by AND j.owner <> spared_owner
            ORDER BY j.tenant, j.due_at, j.seq LIMIT t.most
            FOR UPDATE SKIP LOCKED
        ) free
    );
    RETURN QUERY
    UPDATE v2_jobs j
    SET owner = claimant, locked_until = clock + lock_time, lock_version = j.lock_version + 1,
        crashes = CASE WHEN j.locked_until > 0 AND j.crashes < 2 THEN j.crashes + 1 ELSE j.crashes END
    WHERE j.ctid = ANY (picked)
    RETURNING NULL::integer, j.id, j.seq, nullif(j.lock_version - 1, 0), j.due_at, nullif(j.attempts, 0), nullif(j.crashes, 0),
        j.retry, CASE WHEN octet_length(j.payload) <= inline_bytes THEN j.payload END, j.series,
        nullif(j.flags, 0::smallint), nullif(j.exclusive_key IS NOT NULL, false), j.metadata, j.ctid, j.tenant;
END $$;
CREATE FUNCTION public.v2_finish_jobs(claimant uuid, addresses tid[], ids uuid[], versions bigint[], seem_plain boolean, most bigint, lock_time bigint, inline_bytes bigint, job_types text[], queues text[]) RETURNS TABLE(place bigint, id uuid, seq bigint, version bigint, due_at bigint, attempts integer, crashes smallint, retry text, payload text, series text, flags smallint, is_keyed boolean, metadata text, address tid, queue text, job_type text, priority integer)
    LANGUAGE plpgsql
    SET plan_cache_mode TO 'force_generic_plan'
    SET jit TO 'off'
    SET lock_timeout TO '50ms'
    SET enable_seqscan TO 'off'
    SET enable_bitmapscan TO 'off'
    SET enable_indexscan TO 'off'
    SET enable_nestloop TO 'off'
    SET enable_mergejoin TO 'off'
    AS $$
DECLARE
    gone_count bigint;
    deleted bigint[];
    keys text[];
BEGIN
    IF (SELECT s.number FROM v2_settings s WHERE s.name = 'history.keep') > 0 THEN
        FOR place IN SELECT generate_series(1::bigint, cardinality(ids)) LOOP
            RETURN NEXT;
        END LOOP;
        RETURN;
    END IF;
    -- Learning which rows were deleted costs half as much again. Where it is likely to be all, a count will do.
    IF seem_plain AND cardinality(ids) >= 100 THEN
        BEGIN
            DELETE FROM v2_jobs j USING (SELECT unnest(ids) AS id, unnest(versions) AS version) t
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
        DELETE FROM v2_jobs j
        USING (SELECT unnest(ids) AS id, unnest(versions) AS version, generate_series(1, cardinality(ids)) AS n) t
        WHERE j.ctid = ANY (addresses) AND j.id = t.id AND j.lock_version = t.version AND j.owner = claimant AND j.flags = 0
        RETURNING t.n, j.exclusive_key
    )
    SELECT array_agg(n), array_agg(exclusive_key) FILTER (WHERE exclusive_key IS NOT NULL) INTO deleted, keys FROM gone;
    IF keys IS NOT NULL THEN
        RETURN QUERY SELECT * FROM v2_pass_on(keys, claimant, most, lock_time, inline_bytes, job_types, queues);
    END IF;
    IF cardinality(deleted) IS DISTINCT FROM cardinality(ids) THEN
        FOR place IN SELECT generate_series(1::bigint, cardinality(ids)) EXCEPT SELECT unnest(deleted) LOOP
            RETURN NEXT;
        END LOOP;
    END IF;
END $$;
CREATE FUNCTION public.v2_finish_one(claimant uuid, job_id uuid, job_version bigint, idle_millis bigint) RETURNS boolean
    LANGUAGE plpgsql
    SET plan_cache_mode TO 'force_generic_plan'
    SET enable_seqscan TO 'off'
    AS $$
DECLARE
    idle_limit text := set_config('idle_in_transaction_session_timeout', idle_millis::text, true);
BEGIN
    DELETE FROM v2_jobs WHERE ctid = (
        SELECT ctid FROM v2_jobs
        WHERE id = job_id AND lock_version = job_version AND owner = claimant AND flags = 0 AND exclusive_key IS NULL
          AND coalesce((SELECT s.number FROM v2_settings s WHERE s.name = 'history.keep'), 0) = 0
        FOR UPDATE SKIP LOCKED
    );
    RETURN FOUND;
END $$;
CREATE FUNCTION public.v2_insert_jobs(ids uuid[], payloads text[], states bigint[], queues text[], job_types text[], priorities bigint[], due_times bigint[], from_now bigint[], all_flags bigint[], retries text[], serieses text[], exclusive_keys text[], all_links text[], all_metadata text[], tenants text[] DEFAULT NULL::text[]) RETURNS bigint
    LANGUAGE plpgsql
    SET plan_cache_mode TO 'force_generic_plan'
    AS $$
DECLARE
    clock bigint := (extract(epoch FROM statement_timestamp()) * 1000000)::bigint;
BEGIN
    INSERT INTO v2_jobs (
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
CREATE FUNCTION public.v2_lane(queue text, job_type text) RETURNS bigint
    LANGUAGE sql IMMUTABLE PARALLEL SAFE
    AS $$SELECT hashtextextended(job_type, hashtextextended(queue, 0))$$;
CREATE FUNCTION public.v2_pass_on(keys text[], claimant uuid, most bigint, lock_time bigint, inline_bytes bigint, job_types text[], queues text[]) RETURNS TABLE(place bigint, id uuid, seq bigint, version bigint, due_at bigint, attempts integer, crashes smallint, retry text, payload text, series text, flags smallint, is_keyed boolean, metadata text, address tid, queue text, job_type text, priority integer)
    LANGUAGE plpgsql
    SET plan_cache_mode TO 'force_generic_plan'
    SET jit TO 'off'
    SET enable_seqscan TO 'off'
    SET enable_bitmapscan TO 'off'
    SET enable_sort TO 'off'
    SET enable_indexscan TO 'on'
    SET enable_nestloop TO 'on'
    AS $$
DECLARE
    clock bigint := (extract(epoch FROM statement_timestamp()) * 1000000)::bigint;
    none_overdue boolean := coalesce((SELECT d.due_at FROM v2_jobs d  WHERE d.state = 12 ORDER BY d.due_at LIMIT 1) > clock, true);
    picked tid[];
    locked bigint;
BEGIN
    picked := ARRAY(
        SELECT (
            SELECT w.ctid FROM v2_jobs w WHERE w.exclusive_key = k.key AND w.state = 2 AND w.due_at <= clock
              AND (none_overdue OR (
                SELECT true FROM v2_jobs t WHERE t.exclusive_key = k.key AND t.state = 12 AND t.due_at <= clock
                ORDER BY t.priority DESC, t.seq LIMIT 1
              ) IS NULL)
            ORDER BY w.priority DESC, w.seq LIMIT 1
        )
        FROM (SELECT unnest(keys[1:most]) AS key) k
    );
    RETURN QUERY
    UPDATE v2_jobs j SET state = 0, owner = claimant, locked_until = clock + lock_time, lock_version = j.lock_version + 1
    -- The first tests are repeated for a row that changed while this waited for it, in a form that no index fits.
    WHERE j.ctid = ANY (picked) AND j.state + 0 = 2 AND j.due_at + 0 <= clock AND j.tenant IS NULL
      AND j.job_type = ANY (job_types) AND (j.queue = ANY (queues) OR cardinality(queues) = 0)
      AND (SELECT true FROM v2_ports p WHERE p.queue = j.queue) IS NULL
    RETURNING NULL::bigint, j.id, j.seq, j.lock_version - 1, j.due_at, nullif(j.attempts, 0), nullif(j.crashes, 0),
        j.retry, CASE WHEN octet_length(j.payload) <= inline_bytes THEN j.payload END, j.series,
        nullif(j.flags, 0::smallint), true, j.metadata, j.ctid, j.queue, j.job_type, j.priority;
    GET DIAGNOSTICS locked = ROW_COUNT;
    IF locked < cardinality(keys) THEN
        -- If every job that was picked is locked, only the keys without one need a look.
        IF locked < cardinality(array_remove(picked, NULL)) THEN
            picked := NULL;
        END IF;
        INSERT INTO v2_nudges (kind, names, due_at)
        SELECT 0, string_agg(k.key, E'\n'), clock
        FROM (SELECT unnest(keys) AS key, unnest(picked) AS next, generate_subscripts(keys, 1) / 100 AS part) k
        WHERE k.next IS NULL GROUP BY k.part;
        place := -1;
        RETURN NEXT;
    END IF;
END $$;
CREATE FUNCTION public.v2_poll(states bigint[], job_types text[], take_expired boolean, depth bigint, most_lanes bigint, from_queue text, from_type text, from_priority bigint) RETURNS TABLE(due_at bigint, seq bigint, queue text, job_type text, priority integer, port bigint, state bigint)
    LANGUAGE plpgsql STABLE
    SET plan_cache_mode TO 'force_generic_plan'
    SET jit TO 'off'
    SET enable_seqscan TO 'off'
    SET enable_bitmapscan TO 'off'
    SET enable_sort TO 'off'
    AS $$
DECLARE
    clock bigint := (extract(epoch FROM statement_timestamp()) * 1000000)::bigint;
    expired_by bigint := CASE WHEN take_expired THEN clock ELSE 0 END;
    last_lane bigint := v2_lane(from_queue, from_type);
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
            SELECT j.queue, j.job_type, j.priority INTO queue, job_type, priority FROM v2_jobs j
            WHERE j.state = wanted_state AND (v2_lane(j.queue, j.job_type), j.priority)
                <= (coalesce(last_lane, 9223372036854775807), coalesce(last_priority, 2147483647))
            ORDER BY v2_lane(j.queue, j.job_type) DESC, j.priority DESC LIMIT 1;
            EXIT WHEN NOT FOUND;
            most_lanes := most_lanes - 1;
            IF most_lanes < 0 THEN
                port := -1;
                RETURN NEXT;
                RETURN;
            END IF;
            IF last_lane <> v2_lane(queue, job_type) THEN
                found_in_type := 0;
            END IF;
            last_lane := v2_lane(queue, job_type);
            last_priority := priority;
            IF job_type = ANY (job_types) THEN
                SELECT j.due_at, j.seq, (SELECT 1 + p.is_stopped FROM v2_ports p WHERE p.queue = j.queue)
                INTO due_at, seq, port FROM v2_jobs j
                WHERE j.state = wanted_state AND v2_lane(j.queue, j.job_type) = last_lane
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
CREATE FUNCTION public.v2_scan_tenants(queue_name text, type_name text, lane_priority bigint, earliest bigint, expired_by bigint, spared_owner uuid, quantum bigint, most bigint, firsts text[], from_due_times bigint[], from_seqs bigint[], befores text[]) RETURNS TABLE(due_at bigint, seq bigint, tenant text, stretch integer, version bigint, address tid)
    LANGUAGE plpgsql STABLE
    SET plan_cache_mode TO 'force_generic_plan'
    SET jit TO 'off'
    SET enable_seqscan TO 'off'
    SET enable_bitmapscan TO 'off'
    SET enable_sort TO 'off'
    AS $$
DECLARE
    lane_hash bigint := v2_lane(queue_name, type_name);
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
                    SELECT j.due_at, j.seq, j.tenant, j.lock_version, j.ctid FROM v2_jobs j
                    WHERE j.state = 10 AND v2_lane(j.queue, j.job_type) = lane_hash AND j.priority = lane_priority
                      AND (j.tenant, j.due_at, j.seq) >= (from_tenant, v2_scan_tenants.due_at, v2_scan_tenants.seq)
                      AND j.tenant <= from_tenant AND j.locked_until <= expired_by AND j.owner <> spared_owner
                    ORDER BY j.tenant, j.due_at, j.seq LIMIT quantum + 1
                ) UNION ALL (
                    SELECT j.due_at, j.seq, j.tenant, j.lock_version, j.ctid FROM v2_jobs j
                    WHERE j.state = 10 AND v2_lane(j.queue, j.job_type) = lane_hash AND j.priority = lane_priority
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
CREATE FUNCTION public.v2_survey(bigint, text[], boolean, bigint) RETURNS TABLE(due_at bigint, seq bigint, queue text, job_type text, priority integer, port bigint)
    LANGUAGE plpgsql
    AS $$ BEGIN RAISE 'tables need fusee 0.2.0 or later, stop this instance'; END $$;
CREATE FUNCTION public.v2_take_turn(wanted_state bigint) RETURNS boolean
    LANGUAGE plpgsql
    SET lock_timeout TO '1s'
    AS $$
DECLARE
    last_turn bigint;
BEGIN
    FOR try IN 1 .. 3 LOOP
        last_turn := (SELECT max(left_at) FROM v2_trails WHERE state = wanted_state);
        BEGIN
            PERFORM pg_advisory_xact_lock('v2_jobs'::regclass::oid::integer, wanted_state::integer);
            RETURN true;
        EXCEPTION WHEN lock_not_available THEN
            EXIT WHEN last_turn IS NOT DISTINCT FROM (SELECT max(left_at) FROM v2_trails WHERE state = wanted_state);
        END;
    END LOOP;
    RETURN false;
END $$;
SET default_tablespace = '';
SET default_table_access_method = heap;
CREATE TABLE public.v2_activity (
    started_at bigint NOT NULL,
    reporter uuid NOT NULL,
    finished bigint NOT NULL,
    failed bigint NOT NULL,
    backlog_age bigint NOT NULL
);
CREATE TABLE public.v2_admissions (
    queue text NOT NULL COLLATE pg_catalog."C",
    tenant text NOT NULL COLLATE pg_catalog."C",
    admitted_at bigint NOT NULL,
    expires_at bigint NOT NULL
);
CREATE TABLE public.v2_inbox (
    seq bigint NOT NULL,
    job_type text NOT NULL,
    payload text NOT NULL,
    queue text DEFAULT 'default'::text NOT NULL,
    priority integer DEFAULT 0 NOT NULL,
    due_at double precision,
    retry text,
    exclusive_key text,
    unique_key text,
    business_key text,
    metadata text,
    tenant text,
    CONSTRAINT v2_inbox_due_at_check CHECK (((due_at >= (0)::double precision) AND (due_at <= ('32503680000'::bigint)::double precision))),
    CONSTRAINT v2_inbox_job_type_check CHECK (((length(job_type) >= 1) AND (length(job_type) <= 200))),
    CONSTRAINT v2_inbox_metadata_check CHECK ((json_typeof((metadata)::json) = 'object'::text)),
    CONSTRAINT v2_inbox_payload_check CHECK ((((payload)::json IS NOT NULL) AND (octet_length(payload) <= 8388608))),
    CONSTRAINT v2_inbox_queue_check CHECK (((length(queue) >= 1) AND (length(queue) <= 200)))
);
ALTER TABLE public.v2_inbox ALTER COLUMN seq ADD GENERATED ALWAYS AS IDENTITY (
    SEQUENCE NAME public.v2_inbox_seq_seq
    START WITH 1
    INCREMENT BY 1
    NO MINVALUE
    NO MAXVALUE
    CACHE 1
);
CREATE TABLE public.v2_instances (
    id uuid NOT NULL,
    name text NOT NULL,
    job_types text NOT NULL,
    tasks text NOT NULL,
    queues text NOT NULL,
    schedulers text NOT NULL,
    workload text NOT NULL,
    adopts bigint NOT NULL,
    mail bigint DEFAULT 0 NOT NULL,
    started_at bigint NOT NULL,
    seen_at bigint NOT NULL,
    expires_at bigint NOT NULL,
    schema_version bigint DEFAULT 1 NOT NULL,
    CONSTRAINT "tables need fusee 0.2.0 or later, stop this instance" CHECK ((schema_version >= 2))
);
CREATE TABLE public.v2_jobs (
    id uuid NOT NULL,
    seq bigint NOT NULL,
    due_at bigint NOT NULL,
    locked_until bigint DEFAULT 0 NOT NULL,
    lock_version bigint DEFAULT 0 NOT NULL,
    priority integer NOT NULL,
    attempts integer DEFAULT 0 NOT NULL,
    crashes smallint DEFAULT 0 NOT NULL,
    flags smallint DEFAULT 0 NOT NULL,
    state smallint NOT NULL,
    owner uuid DEFAULT '00000000-0000-0000-0000-000000000000'::uuid NOT NULL,
    queue text NOT NULL COLLATE pg_catalog."C",
    job_type text NOT NULL COLLATE pg_catalog."C",
    retry text,
    metadata text,
    series text,
    exclusive_key text COLLATE pg_catalog."C",
    links text,
    payload text NOT NULL,
    cause text,
    errors text,
    progress text,
    tenant text COLLATE pg_catalog."C"
)
WITH (fillfactor='45', autovacuum_vacuum_scale_factor='0.02', autovacuum_vacuum_threshold='5000', autovacuum_vacuum_cost_delay='0', vacuum_truncate='false');
ALTER TABLE public.v2_jobs ALTER COLUMN seq ADD GENERATED ALWAYS AS IDENTITY (
    SEQUENCE NAME public.v2_jobs_seq_seq
    START WITH 1
    INCREMENT BY 1
    NO MINVALUE
    NO MAXVALUE
    CACHE 1
);
CREATE TABLE public.v2_keys (
    kind bigint NOT NULL,
    name text NOT NULL COLLATE pg_catalog."C",
    slot uuid NOT NULL,
    job_id uuid NOT NULL
);
CREATE TABLE public.v2_locks (
    id bigint NOT NULL,
    touched_at bigint NOT NULL
);
CREATE TABLE public.v2_losses (
    job_id uuid NOT NULL,
    lost_at bigint NOT NULL
);
CREATE TABLE public.v2_messages (
    seq bigint NOT NULL,
    job_id uuid NOT NULL,
    child uuid NOT NULL,
    sent_at bigint NOT NULL,
    state integer NOT NULL,
    name text NOT NULL COLLATE pg_catalog."C",
    body text NOT NULL
);
ALTER TABLE public.v2_messages ALTER COLUMN seq ADD GENERATED ALWAYS AS IDENTITY (
    SEQUENCE NAME public.v2_messages_seq_seq
    START WITH 1
    INCREMENT BY 1
    NO MINVALUE
    NO MAXVALUE
    CACHE 1
);
CREATE TABLE public.v2_migrations (
    version bigint NOT NULL,
    oldest_release character varying(40) NOT NULL
);
CREATE TABLE public.v2_nudges (
    seq bigint NOT NULL,
    kind bigint NOT NULL,
    names text NOT NULL,
    due_at bigint NOT NULL,
    note text
);
ALTER TABLE public.v2_nudges ALTER COLUMN seq ADD GENERATED ALWAYS AS IDENTITY (
    SEQUENCE NAME public.v2_nudges_seq_seq
    START WITH 1
    INCREMENT BY 1
    NO MINVALUE
    NO MAXVALUE
    CACHE 1
);
CREATE TABLE public.v2_ports (
    queue text NOT NULL COLLATE pg_catalog."C",
    name text NOT NULL COLLATE pg_catalog."C",
    is_stopped bigint NOT NULL,
    limits text NOT NULL,
    throttle_state text NOT NULL
);
CREATE TABLE public.v2_replicas (
    id uuid NOT NULL,
    session_id text NOT NULL COLLATE pg_catalog."C",
    job_type text NOT NULL COLLATE pg_catalog."C",
    payload text NOT NULL,
    series text NOT NULL
);
CREATE TABLE public.v2_results (
    job_id uuid NOT NULL,
    expires_at bigint NOT NULL,
    state integer NOT NULL,
    body text NOT NULL
);
CREATE TABLE public.v2_sessions (
    id text NOT NULL COLLATE pg_catalog."C",
    owner uuid NOT NULL,
    backup uuid NOT NULL,
    epoch bigint NOT NULL
);
CREATE TABLE public.v2_settings (
    name text NOT NULL,
    number bigint NOT NULL
);
CREATE TABLE public.v2_signal_keys (
    job_id uuid NOT NULL,
    name text NOT NULL COLLATE pg_catalog."C",
    token uuid NOT NULL
);
CREATE TABLE public.v2_slots (
    queue text NOT NULL COLLATE pg_catalog."C",
    job_id uuid NOT NULL
);
CREATE TABLE public.v2_steps (
    job_id uuid NOT NULL,
    ordinal bigint NOT NULL,
    recorded_at bigint NOT NULL,
    occurrence integer NOT NULL,
    kind integer NOT NULL,
    stage integer NOT NULL,
    name text NOT NULL COLLATE pg_catalog."C",
    detail text,
    body text
);
CREATE TABLE public.v2_subscriptions (
    name text NOT NULL COLLATE pg_catalog."C",
    topic text NOT NULL COLLATE pg_catalog."C",
    queue text NOT NULL COLLATE pg_catalog."C",
    job_type text NOT NULL COLLATE pg_catalog."C"
);
CREATE TABLE public.v2_tenants (
    name text NOT NULL COLLATE pg_catalog."C",
    weight bigint NOT NULL,
    is_stopped bigint NOT NULL,
    limits text NOT NULL
);
CREATE TABLE public.v2_trails (
    state bigint NOT NULL,
    lane bigint NOT NULL,
    priority bigint NOT NULL,
    left_at bigint NOT NULL,
    start_due_at bigint NOT NULL,
    start_seq bigint NOT NULL,
    end_due_at bigint NOT NULL,
    end_seq bigint NOT NULL
);
CREATE TABLE public.v2_workers (
    id uuid NOT NULL,
    name text NOT NULL,
    job_types text NOT NULL,
    seen_at bigint NOT NULL
);
INSERT INTO public.v2_activity VALUES (1799476610000000, '01a2f92a-2233-7368-8ef5-e5912cf3f47a', 1, 0, 86110);
INSERT INTO public.v2_jobs OVERRIDING SYSTEM VALUE VALUES ('9782235a-3634-5712-8323-a6f5d8d8d456', 2, 1798941600000000, 0, 0, 1, 0, 0, 0, 5, '00000000-0000-0000-0000-000000000000', 'scheduler:internal', 'step', NULL, NULL, '{"schedule":{"expression":"0 0 3 * * ?","zone":"Europe/Paris"},"missed":"last","origin":1798894225821383,"next":1798941600000000,"is_retrying":false,"dropped":0,"edition":0,"task":{"name":"task","declared_schedule":{"expression":"0 0 3 * * ?","zone":"Europe/Paris"},"declared_enabled":true,"is_rescheduled":false,"enabled":null,"run_now":null,"last_run":null}}', NULL, NULL, '"task"', NULL, NULL, NULL, NULL);
INSERT INTO public.v2_jobs OVERRIDING SYSTEM VALUE VALUES ('01a2d673-89a4-7682-baf8-b1e64d78f8e1', 7, 1798894225846208, 0, 0, 0, 0, 0, 6, 2, '00000000-0000-0000-0000-000000000000', 'default', 'step', NULL, NULL, NULL, 'order', '{"exclusive":"order","business":"waiting"}', '"waiting"', NULL, NULL, NULL, NULL);
INSERT INTO public.v2_jobs OVERRIDING SYSTEM VALUE VALUES ('0b67c961-390e-5bf7-aa0b-1762fae38c78', 1, 0, 0, 2, 1, 0, 0, 0, 6, '00000000-0000-0000-0000-000000000000', 'scheduler:internal', 'step', NULL, NULL, '{"schedule":{"expression":"PT0S","zone":"Europe/Paris"},"missed":"last","origin":1798894225816243,"next":null,"is_retrying":false,"dropped":0,"edition":0,"task":{"name":"spent","declared_schedule":{"expression":"PT0S","zone":"Europe/Paris"},"declared_enabled":true,"is_rescheduled":false,"enabled":null,"run_now":null,"last_run":{"at":"2027-01-02T12:50:25.843958Z","error":null}}}', NULL, NULL, '"spent"', NULL, NULL, NULL, NULL);
INSERT INTO public.v2_jobs OVERRIDING SYSTEM VALUE VALUES ('01a2d673-89a4-7682-baf8-b1e5063d68ce', 6, 1798894225846208, 1798894285890665, 2, 0, 0, 0, 4, 0, '01a2d673-88e8-735a-8f69-0d0d26cde4b1', 'default', 'step', NULL, NULL, NULL, 'order', '{"exclusive":"order","business":"running"}', '"running"', NULL, NULL, NULL, NULL);
INSERT INTO public.v2_jobs OVERRIDING SYSTEM VALUE VALUES ('01a2d673-89a4-7682-baf8-b1e3b73f7375', 4, 1798894225892829, 0, 2, 0, 1, 0, 4, 4, '00000000-0000-0000-0000-000000000000', 'default', 'step', NULL, NULL, NULL, NULL, '{"business":"dead","follow_up":{"id":"00000000-0000-0000-0000-000000000000","job_type":"step","queue":"default","priority":0,"due":"Now","retry":null,"payload":"\"follow-up\"","metadata":null,"series":null,"links":{"business":"follow-up"}}}', '"dead"', 'order # is gone', '1 2027-01-02T12:50:25.889Z order 7 is gone', NULL, NULL);
INSERT INTO public.v2_jobs OVERRIDING SYSTEM VALUE VALUES ('01a2d673-89a4-7682-baf8-b1e2a2b3033b', 3, 1798894225894485, 0, 2, 0, 0, 0, 0, 8, '00000000-0000-0000-0000-000000000000', 'default', 'step', NULL, NULL, NULL, NULL, '{"business":"finished"}', '"finished"', NULL, NULL, NULL, NULL);
INSERT INTO public.v2_jobs OVERRIDING SYSTEM VALUE VALUES ('01a2d673-89a4-7682-baf8-b1e4856bbbaa', 5, 4952494225899867, 0, 2, 0, 1, 0, 4, 1, '00000000-0000-0000-0000-000000000000', 'default', 'step', 'PT876000H', NULL, NULL, NULL, '{"business":"retrying"}', '"retrying"', 'timed out', '1 2027-01-02T12:50:25.894Z timed out', NULL, NULL);
INSERT INTO public.v2_jobs OVERRIDING SYSTEM VALUE VALUES ('01a2d673-89a4-7682-baf8-b1e7b2cf9131', 8, 1798894225846208, 0, 0, 3, 0, 0, 4, 0, '00000000-0000-0000-0000-000000000000', 'mail', 'step', NULL, '{"trace":"é"}', NULL, NULL, '{"unique":"once","business":"ready"}', '"ready"', NULL, NULL, NULL, NULL);
INSERT INTO public.v2_jobs OVERRIDING SYSTEM VALUE VALUES ('01a2d673-89a4-7682-baf8-b1e982ac1cb6', 10, 5364662400000000, 0, 1, 0, 0, 0, 4, 3, '00000000-0000-0000-0000-000000000000', 'default', 'step', NULL, NULL, NULL, NULL, '{"business":"suspended"}', '"suspended"', NULL, NULL, NULL, NULL);
INSERT INTO public.v2_jobs OVERRIDING SYSTEM VALUE VALUES ('01a2d673-89a4-7682-baf8-b1e8ab1e4c68', 9, 5364662400000000, 0, 0, 0, 0, 0, 6, 1, '00000000-0000-0000-0000-000000000000', 'default', 'step', NULL, NULL, NULL, NULL, '{"business":"scheduled"}', '"scheduled"', NULL, NULL, NULL, NULL);
INSERT INTO public.v2_jobs OVERRIDING SYSTEM VALUE VALUES ('01a2d673-89a4-7682-baf8-b1ea9d577771', 11, 1798894225875245, 0, 1, 0, 0, 0, 0, 9, '00000000-0000-0000-0000-000000000000', 'default', 'step', NULL, NULL, NULL, NULL, '{"business":"cancelled"}', '"cancelled"', NULL, NULL, NULL, NULL);
INSERT INTO public.v2_jobs OVERRIDING SYSTEM VALUE VALUES ('01a2d673-89c4-71d6-ade7-2d097d3d823f', 12, 1798894225861666, 0, 0, 0, 0, 0, 4, 7, '00000000-0000-0000-0000-000000000000', 'default', 'step', NULL, NULL, NULL, NULL, '{"business":"join","is_join":true}', '"join"', NULL, NULL, NULL, NULL);
INSERT INTO public.v2_jobs OVERRIDING SYSTEM VALUE VALUES ('01a2d673-89d4-75d9-a97f-001eb6fda3b6', 13, 5364662400000000, 0, 0, 0, 0, 0, 4, 5, '00000000-0000-0000-0000-000000000000', 'scheduler:internal', 'step', NULL, NULL, '{"schedule":{"expression":"2140-01-01T00:00:00Z","zone":"UTC"},"missed":"last","origin":1798894225876935,"next":5364662400000000,"is_retrying":false,"dropped":0,"edition":0,"task":null}', NULL, '{"business":"timer"}', '"timer"', NULL, NULL, NULL, NULL);
INSERT INTO public.v2_jobs OVERRIDING SYSTEM VALUE VALUES ('01a2d673-89e6-712d-98c7-fb435ffd8813', 14, 1798894225905698, 0, 2, 0, 0, 0, 0, 8, '00000000-0000-0000-0000-000000000000', 'default', 'step', NULL, NULL, NULL, NULL, '{"business":"follow-up"}', '"follow-up"', NULL, NULL, NULL, NULL);
INSERT INTO public.v2_jobs OVERRIDING SYSTEM VALUE VALUES ('01a2f92a-2250-7009-bbfb-fae1fcf1ba7a', 15, 1799476617809361, 0, 0, 0, 0, 0, 4, 0, '00000000-0000-0000-0000-000000000000', 'default', 'step', NULL, NULL, NULL, NULL, '{"business":"inbox"}', '"inbox"', NULL, NULL, NULL, NULL);
INSERT INTO public.v2_jobs OVERRIDING SYSTEM VALUE VALUES ('01a2f92a-227e-76e0-a1db-b3840bb7080a', 18, 1799476617859119, 0, 0, 0, 0, 0, 4, 10, '00000000-0000-0000-0000-000000000000', 'default', 'step', NULL, NULL, NULL, NULL, '{"business":"tenant"}', '"tenant"', NULL, NULL, NULL, 'acme');
INSERT INTO public.v2_jobs OVERRIDING SYSTEM VALUE VALUES ('01a2f92a-2286-77c1-8afb-b452bf4ac504', 19, 4953076617862790, 0, 0, 0, 0, 0, 4, 12, '00000000-0000-0000-0000-000000000000', 'default', 'step', NULL, NULL, NULL, 'later', '{"exclusive":"later","business":"key-timer"}', '"key-timer"', NULL, NULL, NULL, NULL);
INSERT INTO public.v2_jobs OVERRIDING SYSTEM VALUE VALUES ('01a2f92a-2296-764b-a5e0-1e76eaa9d5d8', 20, 1799476617900783, 0, 0, 0, 0, 0, 128, 10, '00000000-0000-0000-0000-000000000000', 'default', 'step', NULL, NULL, NULL, NULL, '{"workflow":"01a2f92a-2265-7485-9076-1ef240a5a057"}', '"child"', NULL, NULL, NULL, 'acme');
INSERT INTO public.v2_jobs OVERRIDING SYSTEM VALUE VALUES ('01a2f92a-2270-73cb-a43f-c1baf4a40473', 17, 1799476617923680, 0, 2, 0, 0, 0, 320, 8, '00000000-0000-0000-0000-000000000000', 'default', 'sum', NULL, NULL, NULL, NULL, '{"business":"summed"}', 'false', NULL, NULL, NULL, NULL);
INSERT INTO public.v2_jobs OVERRIDING SYSTEM VALUE VALUES ('01a2f92a-2265-7485-9076-1ef240a5a057', 16, 9000000000000000000, 0, 4, 0, 0, 0, 2884, 11, '00000000-0000-0000-0000-000000000000', 'default', 'sum', NULL, NULL, NULL, NULL, '{"business":"parked"}', 'true', NULL, NULL, NULL, 'acme');
INSERT INTO public.v2_keys VALUES (0, 'once', '00000000-0000-0000-0000-000000000000', '01a2d673-89a4-7682-baf8-b1e7b2cf9131');
INSERT INTO public.v2_keys VALUES (1, 'finished', '01a2d673-89a4-7682-baf8-b1e2a2b3033b', '01a2d673-89a4-7682-baf8-b1e2a2b3033b');
INSERT INTO public.v2_keys VALUES (1, 'dead', '01a2d673-89a4-7682-baf8-b1e3b73f7375', '01a2d673-89a4-7682-baf8-b1e3b73f7375');
INSERT INTO public.v2_keys VALUES (1, 'retrying', '01a2d673-89a4-7682-baf8-b1e4856bbbaa', '01a2d673-89a4-7682-baf8-b1e4856bbbaa');
INSERT INTO public.v2_keys VALUES (1, 'running', '01a2d673-89a4-7682-baf8-b1e5063d68ce', '01a2d673-89a4-7682-baf8-b1e5063d68ce');
INSERT INTO public.v2_keys VALUES (1, 'waiting', '01a2d673-89a4-7682-baf8-b1e64d78f8e1', '01a2d673-89a4-7682-baf8-b1e64d78f8e1');
INSERT INTO public.v2_keys VALUES (1, 'ready', '01a2d673-89a4-7682-baf8-b1e7b2cf9131', '01a2d673-89a4-7682-baf8-b1e7b2cf9131');
INSERT INTO public.v2_keys VALUES (1, 'scheduled', '01a2d673-89a4-7682-baf8-b1e8ab1e4c68', '01a2d673-89a4-7682-baf8-b1e8ab1e4c68');
INSERT INTO public.v2_keys VALUES (1, 'suspended', '01a2d673-89a4-7682-baf8-b1e982ac1cb6', '01a2d673-89a4-7682-baf8-b1e982ac1cb6');
INSERT INTO public.v2_keys VALUES (1, 'cancelled', '01a2d673-89a4-7682-baf8-b1ea9d577771', '01a2d673-89a4-7682-baf8-b1ea9d577771');
INSERT INTO public.v2_keys VALUES (1, 'join', '01a2d673-89c4-71d6-ade7-2d097d3d823f', '01a2d673-89c4-71d6-ade7-2d097d3d823f');
INSERT INTO public.v2_keys VALUES (2, '01a2d673-89c4-71d6-ade7-2d097d3d823f', '01a2d673-89a4-7682-baf8-b1e64d78f8e1', '01a2d673-89a4-7682-baf8-b1e64d78f8e1');
INSERT INTO public.v2_keys VALUES (2, '01a2d673-89c4-71d6-ade7-2d097d3d823f', '01a2d673-89a4-7682-baf8-b1e8ab1e4c68', '01a2d673-89a4-7682-baf8-b1e8ab1e4c68');
INSERT INTO public.v2_keys VALUES (1, 'timer', '01a2d673-89d4-75d9-a97f-001eb6fda3b6', '01a2d673-89d4-75d9-a97f-001eb6fda3b6');
INSERT INTO public.v2_keys VALUES (1, 'follow-up', '01a2d673-89e6-712d-98c7-fb435ffd8813', '01a2d673-89e6-712d-98c7-fb435ffd8813');
INSERT INTO public.v2_keys VALUES (1, 'inbox', '01a2f92a-2250-7009-bbfb-fae1fcf1ba7a', '01a2f92a-2250-7009-bbfb-fae1fcf1ba7a');
INSERT INTO public.v2_keys VALUES (1, 'parked', '01a2f92a-2265-7485-9076-1ef240a5a057', '01a2f92a-2265-7485-9076-1ef240a5a057');
INSERT INTO public.v2_keys VALUES (1, 'summed', '01a2f92a-2270-73cb-a43f-c1baf4a40473', '01a2f92a-2270-73cb-a43f-c1baf4a40473');
INSERT INTO public.v2_keys VALUES (1, 'tenant', '01a2f92a-227e-76e0-a1db-b3840bb7080a', '01a2f92a-227e-76e0-a1db-b3840bb7080a');
INSERT INTO public.v2_keys VALUES (1, 'key-timer', '01a2f92a-2286-77c1-8afb-b452bf4ac504', '01a2f92a-2286-77c1-8afb-b452bf4ac504');
INSERT INTO public.v2_locks VALUES (2, 0);
INSERT INTO public.v2_locks VALUES (4, 0);
INSERT INTO public.v2_locks VALUES (6, 0);
INSERT INTO public.v2_messages OVERRIDING SYSTEM VALUE VALUES (1, '01a2f92a-2265-7485-9076-1ef240a5a057', '00000000-0000-0000-0000-000000000000', 1799476617869428, 8, 'number', '1');
INSERT INTO public.v2_migrations VALUES (1, '0.1.0');
INSERT INTO public.v2_migrations VALUES (2, '0.2.0');
INSERT INTO public.v2_ports VALUES ('mail', 'mail', 1, '{"max_sessions":8,"low_threshold":null,"rate_limit":"100/PT1S","stop_after_failures":null,"trial_interval":"PT30S"}', '{"is_blocked":false,"failures_in_a_row":0,"total":0,"errors":0,"times_blocked":0,"reset_at":1798894225809751,"next_by_rate":0,"next_trial":0}');
INSERT INTO public.v2_results VALUES ('01a2f92a-2270-73cb-a43f-c1baf4a40473', 4953076617923680, 8, '43');
INSERT INTO public.v2_settings VALUES ('history.keep', 3153600000000000);
INSERT INTO public.v2_signal_keys VALUES ('01a2f92a-2265-7485-9076-1ef240a5a057', 'first', '01a2f92a-228b-7225-a0f1-193a2a00aa69');
INSERT INTO public.v2_steps VALUES ('01a2f92a-2265-7485-9076-1ef240a5a057', 4294967297, 1799476617871527, 1, 0, 1, 'first', NULL, '41');
INSERT INTO public.v2_steps VALUES ('01a2f92a-2270-73cb-a43f-c1baf4a40473', 4294967297, 1799476617896120, 1, 0, 1, 'first', NULL, '41');
INSERT INTO public.v2_steps VALUES ('01a2f92a-2265-7485-9076-1ef240a5a057', 4294967298, 1799476617899504, 1, 3, 0, 'child', '{"child":"01a2f92a-2296-764b-a5e0-1e76eaa9d5d8"}', NULL);
INSERT INTO public.v2_steps VALUES ('01a2f92a-2270-73cb-a43f-c1baf4a40473', 4294967299, 1799476617909602, 1, 2, 1, 'number', NULL, '2');
INSERT INTO public.v2_subscriptions VALUES ('news', 'orders', 'default', 'step');
INSERT INTO public.v2_tenants VALUES ('acme', 3, 0, '{}');
SELECT pg_catalog.setval('public.v2_inbox_seq_seq', 1, true);
SELECT pg_catalog.setval('public.v2_jobs_seq_seq', 20, true);
SELECT pg_catalog.setval('public.v2_messages_seq_seq', 2, true);
SELECT pg_catalog.setval('public.v2_nudges_seq_seq', 5, true);
ALTER TABLE ONLY public.v2_activity
    ADD CONSTRAINT v2_activity_pkey PRIMARY KEY (started_at, reporter);
ALTER TABLE ONLY public.v2_admissions
    ADD CONSTRAINT v2_admissions_pkey PRIMARY KEY (queue, tenant, admitted_at);
ALTER TABLE ONLY public.v2_inbox
    ADD CONSTRAINT v2_inbox_pkey PRIMARY KEY (seq);
ALTER TABLE ONLY public.v2_instances
    ADD CONSTRAINT v2_instances_pkey PRIMARY KEY (id);
ALTER TABLE ONLY public.v2_jobs
    ADD CONSTRAINT v2_jobs_pkey PRIMARY KEY (id);
ALTER TABLE ONLY public.v2_keys
    ADD CONSTRAINT v2_keys_pkey PRIMARY KEY (name, kind, slot);
ALTER TABLE ONLY public.v2_locks
    ADD CONSTRAINT v2_locks_pkey PRIMARY KEY (id);
ALTER TABLE ONLY public.v2_losses
    ADD CONSTRAINT v2_losses_pkey PRIMARY KEY (job_id);
ALTER TABLE ONLY public.v2_messages
    ADD CONSTRAINT v2_messages_pkey PRIMARY KEY (seq);
ALTER TABLE ONLY public.v2_migrations
    ADD CONSTRAINT v2_migrations_pkey PRIMARY KEY (version);
ALTER TABLE ONLY public.v2_nudges
    ADD CONSTRAINT v2_nudges_pkey PRIMARY KEY (seq);
ALTER TABLE ONLY public.v2_ports
    ADD CONSTRAINT v2_ports_pkey PRIMARY KEY (queue);
ALTER TABLE ONLY public.v2_replicas
    ADD CONSTRAINT v2_replicas_pkey PRIMARY KEY (id);
ALTER TABLE ONLY public.v2_results
    ADD CONSTRAINT v2_results_pkey PRIMARY KEY (job_id);
ALTER TABLE ONLY public.v2_sessions
    ADD CONSTRAINT v2_sessions_pkey PRIMARY KEY (id);
ALTER TABLE ONLY public.v2_settings
    ADD CONSTRAINT v2_settings_pkey PRIMARY KEY (name);
ALTER TABLE ONLY public.v2_signal_keys
    ADD CONSTRAINT v2_signal_keys_pkey PRIMARY KEY (job_id, name);
ALTER TABLE ONLY public.v2_slots
    ADD CONSTRAINT v2_slots_pkey PRIMARY KEY (queue, job_id);
ALTER TABLE ONLY public.v2_steps
    ADD CONSTRAINT v2_steps_pkey PRIMARY KEY (job_id, ordinal);
ALTER TABLE ONLY public.v2_subscriptions
    ADD CONSTRAINT v2_subscriptions_pkey PRIMARY KEY (name);
ALTER TABLE ONLY public.v2_tenants
    ADD CONSTRAINT v2_tenants_pkey PRIMARY KEY (name);
ALTER TABLE ONLY public.v2_trails
    ADD CONSTRAINT v2_trails_pkey PRIMARY KEY (state, lane, priority, left_at);
ALTER TABLE ONLY public.v2_workers
    ADD CONSTRAINT v2_workers_pkey PRIMARY KEY (id);
CREATE INDEX v2_admissions_expires_at ON public.v2_admissions USING btree (queue, expires_at);
CREATE INDEX v2_jobs_due ON public.v2_jobs USING btree (state, due_at) WHERE ((state = 1) OR (state = 11) OR (state = 12));
CREATE INDEX v2_jobs_lane ON public.v2_jobs USING btree (state, public.v2_lane(queue, job_type), priority, due_at, seq);
CREATE INDEX v2_jobs_tenant ON public.v2_jobs USING btree (state, public.v2_lane(queue, job_type), priority, tenant, due_at, seq) WHERE (tenant IS NOT NULL);
CREATE INDEX v2_jobs_turn ON public.v2_jobs USING btree (exclusive_key, state, priority DESC, seq) WHERE (exclusive_key IS NOT NULL);
CREATE INDEX v2_keys_job_id ON public.v2_keys USING btree (job_id);
CREATE INDEX v2_losses_lost_at ON public.v2_losses USING btree (lost_at);
CREATE INDEX v2_messages_job_id ON public.v2_messages USING btree (job_id, name, seq);
CREATE INDEX v2_nudges_due_at ON public.v2_nudges USING btree (due_at);
CREATE INDEX v2_replicas_session_id ON public.v2_replicas USING btree (session_id);
CREATE INDEX v2_results_expires_at ON public.v2_results USING btree (expires_at);
CREATE INDEX v2_sessions_backup ON public.v2_sessions USING btree (backup);
CREATE INDEX v2_sessions_owner ON public.v2_sessions USING btree (owner);
