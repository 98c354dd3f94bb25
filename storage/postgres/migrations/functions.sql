-- These are put in place anew after every migration. None leaves any state in its session.
--
-- AF001 says that the host is out of date and must follow, and AF002 that it must `report` first.
-- A table that was empty when a plan was made would be scanned for as long as the plan is kept, so
-- the functions that commits and polls go through rule that out.

CREATE OR REPLACE FUNCTION affidavit.note_edit() RETURNS trigger LANGUAGE plpgsql AS $$
BEGIN
    UPDATE affidavit.head SET edits = edits + 1 WHERE one;
    RETURN NULL;
END $$;

CREATE OR REPLACE TRIGGER edited AFTER UPDATE OR DELETE OR TRUNCATE ON affidavit.events
FOR EACH STATEMENT EXECUTE FUNCTION affidavit.note_edit();

CREATE OR REPLACE FUNCTION affidavit.be_durable() RETURNS text LANGUAGE sql AS $$
    SELECT CASE WHEN current_setting('synchronous_commit') = 'off'
        THEN set_config('synchronous_commit', 'on', true) END
$$;

-- For a head that isn't in the table that it was made in. A dump is restored piece by piece, with
-- its triggers after all rows and indexes. Until then the schema counts as missing.
CREATE OR REPLACE FUNCTION affidavit.check_restored() RETURNS void LANGUAGE plpgsql STABLE AS $$
BEGIN
    IF NOT EXISTS (
        SELECT FROM pg_trigger WHERE tgrelid = 'affidavit.events'::regclass AND tgname = 'edited'
    ) THEN
        RAISE SQLSTATE '42P01' USING MESSAGE = 'its schema is still being restored';
    END IF;
END $$;

-- Locks the head for a host that may write. With no `its_fence`, any will do.
CREATE OR REPLACE FUNCTION affidavit.lock_head(me bigint, its_fence uuid, seen bigint, seen_hash text)
RETURNS affidavit.head LANGUAGE plpgsql SET enable_seqscan = off AS $$
DECLARE
    top affidavit.head;
    current_fence uuid;
BEGIN
    SELECT * INTO top FROM affidavit.head
    WHERE one AND home = tableoid AND server_started = pg_postmaster_start_time()
        AND doubted_since IS NULL
    FOR NO KEY UPDATE;
    SELECT fence, affidavit.be_durable() INTO current_fence FROM affidavit.hosts
    WHERE id = me AND NOT lapsed AND (
        top.hash = seen_hash
        OR EXISTS (SELECT FROM affidavit.commits WHERE number = seen AND hash = seen_hash)
    );
    IF top.one IS NULL OR current_fence IS NULL THEN
        RAISE SQLSTATE 'AF002';
    ELSIF current_fence <> its_fence OR top.behind IS NOT NULL OR top.moved_to IS NOT NULL THEN
        RAISE SQLSTATE 'AF001';
    END IF;
    RETURN top;
END $$;

CREATE OR REPLACE FUNCTION affidavit.fence_all() RETURNS void LANGUAGE sql AS $$
    UPDATE affidavit.hosts SET fence = gen_random_uuid()
$$;

CREATE OR REPLACE FUNCTION affidavit.change_roster() RETURNS void LANGUAGE sql AS $$
    UPDATE affidavit.head SET roster = gen_random_uuid() WHERE one
$$;

-- Until its commit has a place, an event's position is negative and counts from the commit's start.
CREATE OR REPLACE FUNCTION affidavit.placed(given bigint, base bigint)
RETURNS bigint LANGUAGE sql IMMUTABLE AS $$
    SELECT CASE WHEN given < 0 THEN base - given ELSE given END
$$;

-- The sum of one amount of those `tries`, in a row of `run_charges`, that were sent in a period.
CREATE OR REPLACE FUNCTION affidavit.part(tries text, place integer, since bigint, until bigint)
RETURNS numeric LANGUAGE sql IMMUTABLE PARALLEL SAFE AS $$
    SELECT coalesce(sum((try ->> place)::numeric), 0) FROM jsonb_array_elements(tries::jsonb) AS try
    WHERE (try -> 0)::bigint >= since AND (try -> 0)::bigint < until
$$;

-- `made` is what `derived.py` makes of some events, and `base` the position before the first.
CREATE OR REPLACE FUNCTION affidavit.add_rows(made jsonb, base bigint) RETURNS void
LANGUAGE plpgsql SET enable_seqscan = off SET jit = off SET plan_cache_mode = force_generic_plan
SET enable_hashjoin = off SET enable_mergejoin = off SET enable_bitmapscan = off AS $$
DECLARE
    one_run record;
BEGIN
    IF made ? 'runs' THEN
        INSERT INTO affidavit.runs (tenant, position, at_us, run_id, mode, flow, session, labels)
        SELECT tenant, affidavit.placed(position, base), at_us, run_id, mode, flow, session, labels
        FROM jsonb_populate_recordset(NULL::affidavit.runs, made -> 'runs');
    END IF;
    IF made ? 'names' THEN
        INSERT INTO affidavit.names
        SELECT value ->> 0, (value -> 1)::boolean, value ->> 2
        FROM jsonb_array_elements(made -> 'names') ON CONFLICT DO NOTHING;
    END IF;
    IF made ? 'run_changes' THEN
        FOR one_run IN
            SELECT * FROM jsonb_populate_recordset(NULL::affidavit.runs, made -> 'run_changes')
        LOOP
            UPDATE affidavit.runs
            SET sealed = affidavit.placed(one_run.sealed, base), sealed_us = one_run.sealed_us,
                status = one_run.status,
                first_us = least(first_us, one_run.first_us),
                last_us = greatest(last_us, one_run.last_us),
                calls = coalesce(calls + one_run.calls, calls, one_run.calls),
                tokens = coalesce(tokens + one_run.tokens, tokens, one_run.tokens),
                usd = coalesce(usd + one_run.usd, usd, one_run.usd),
                estimated_calls = coalesce(
                    estimated_calls + one_run.estimated_calls, estimated_calls,
                    one_run.estimated_calls
                ),
                estimated_usd = coalesce(
                    estimated_usd + one_run.estimated_usd, estimated_usd, one_run.estimated_usd
                )
            WHERE tenant = one_run.tenant AND position = affidavit.placed(one_run.position, base);
        END LOOP;
    END IF;
    IF made ? 'run_charges' THEN
        INSERT INTO affidavit.run_charges
        SELECT affidavit.placed(started, base), first_us, last_us, calls, tenant, mode, flow, tool,
            model, tokens, usd, estimated_calls, estimated_usd, unread, tries
        FROM jsonb_populate_recordset(NULL::affidavit.run_charges, made -> 'run_charges');
    END IF;
    IF made ? 'old_open_runs' THEN
        FOR one_run IN SELECT * FROM jsonb_array_elements(made -> 'old_open_runs') LOOP
            DELETE FROM affidavit.open_runs
            WHERE run_id = one_run.value ->> 1 AND tenant = one_run.value ->> 0;
        END LOOP;
    END IF;
    IF made ? 'open_runs' THEN
        INSERT INTO affidavit.open_runs
        SELECT tenant, run_id, affidavit.placed(position, base), changed_us, flow, fingerprint,
            mode, session, labels, paused, due_us, affidavit.placed(queued, base),
            affidavit.placed(started, base), runnable, status, host, charged, unsettled
        FROM jsonb_populate_recordset(NULL::affidavit.open_runs, made -> 'open_runs');
    END IF;
    IF made ? 'old_open_requests' THEN
        DELETE FROM affidavit.open_requests
        WHERE position = ANY(ARRAY(SELECT jsonb_array_elements(made -> 'old_open_requests')::bigint));
    END IF;
    IF made ? 'open_requests' THEN
        INSERT INTO affidavit.open_requests
        SELECT tenant, run_id, affidavit.placed(position, base), id, kind, signal, quota, once_key,
            need, expires_us
        FROM jsonb_populate_recordset(NULL::affidavit.open_requests, made -> 'open_requests');
    END IF;
    IF made ? 'session_appends' THEN
        INSERT INTO affidavit.session_appends
        SELECT tenant, run_id, affidavit.placed(position, base), seq, session, number
        FROM jsonb_populate_recordset(NULL::affidavit.session_appends, made -> 'session_appends')
        ON CONFLICT DO NOTHING;
    END IF;
    IF made ? 'session_removals' THEN
        INSERT INTO affidavit.session_removals
        SELECT * FROM jsonb_populate_recordset(
            NULL::affidavit.session_removals, made -> 'session_removals'
        ) ON CONFLICT DO NOTHING;
    END IF;
    IF made ? 'session_signals' THEN
        INSERT INTO affidavit.session_signals
        SELECT tenant, id, affidavit.placed(position, base), session, name
        FROM jsonb_populate_recordset(NULL::affidavit.session_signals, made -> 'session_signals')
        ON CONFLICT DO NOTHING;
    END IF;
    IF made ? 'past_signals' THEN
        INSERT INTO affidavit.session_signals (tenant, id, position, past)
        SELECT DISTINCT value ->> 0, value ->> 1, 0, true
        FROM jsonb_array_elements(made -> 'past_signals')
        ON CONFLICT (tenant, id) DO UPDATE SET past = true;
    END IF;
    IF made ? 'links' THEN
        INSERT INTO affidavit.links
        SELECT tenant, target, affidavit.placed(position, base), run_id
        FROM jsonb_populate_recordset(NULL::affidavit.links, made -> 'links');
    END IF;
    IF made ? 'erased_runs' THEN
        INSERT INTO affidavit.erased_runs
        SELECT tenant, run_id, max(dropped_us)
        FROM jsonb_populate_recordset(NULL::affidavit.erased_runs, made -> 'erased_runs')
        GROUP BY tenant, run_id
        ON CONFLICT (tenant, run_id) DO UPDATE
        SET dropped_us = coalesce(erased_runs.dropped_us, excluded.dropped_us);
    END IF;
    IF made ? 'secrets' THEN
        INSERT INTO affidavit.secrets SELECT jsonb_array_elements_text(made -> 'secrets')
        ON CONFLICT DO NOTHING;
    END IF;
    IF made ? 'key_events' THEN
        INSERT INTO affidavit.key_events
        SELECT tenant, key, affidavit.placed(position, base), run_id, kind, body
        FROM jsonb_populate_recordset(NULL::affidavit.key_events, made -> 'key_events');
    END IF;
    IF made ? 'old_quota_charges' THEN
        FOR one_run IN SELECT * FROM jsonb_array_elements(made -> 'old_quota_charges') LOOP
            DELETE FROM affidavit.quota_charges
            WHERE tenant = one_run.value ->> 0 AND run_id = one_run.value ->> 1
                AND call = one_run.value ->> 2;
        END LOOP;
    END IF;
    IF made ? 'quota_charges' THEN
        INSERT INTO affidavit.quota_charges
        SELECT * FROM jsonb_populate_recordset(NULL::affidavit.quota_charges, made -> 'quota_charges');
    END IF;
    IF made ? 'quota_use' THEN
        INSERT INTO affidavit.quota_use AS used
        SELECT * FROM jsonb_populate_recordset(NULL::affidavit.quota_use, made -> 'quota_use')
        ON CONFLICT (quota, start_us, end_us, value) DO UPDATE
        SET calls = used.calls + excluded.calls, tokens = used.tokens + excluded.tokens,
            usd = used.usd + excluded.usd;
    END IF;
    IF made ? 'old_quotas' THEN
        DELETE FROM affidavit.quotas
        WHERE tenant IN (SELECT jsonb_array_elements_text(made -> 'old_quotas'));
        INSERT INTO affidavit.quotas
        SELECT * FROM jsonb_populate_recordset(NULL::affidavit.quotas, made -> 'quotas');
        DELETE FROM affidavit.quota_charges AS charge
        WHERE NOT EXISTS (SELECT FROM affidavit.quotas WHERE tenant = charge.tenant);
        PERFORM affidavit.fence_all();
    END IF;
END $$;

-- Each of `released` is a tenant, a run, and whether its next owner must be told that an earlier
-- one's lease lapsed. The caller has locked the head.
CREATE OR REPLACE FUNCTION affidavit.release(me bigint, released jsonb) RETURNS void
LANGUAGE plpgsql SET enable_seqscan = off SET enable_bitmapscan = off
SET plan_cache_mode = force_generic_plan AS $$
DECLARE
    run jsonb;
    left_running boolean;
BEGIN
    FOR run IN SELECT * FROM jsonb_array_elements(released) LOOP
        DELETE FROM affidavit.leases WHERE tenant = run ->> 0 AND run_id = run ->> 1 AND host = me;
        CONTINUE WHEN NOT FOUND;
        SELECT host IS NOT NULL INTO left_running FROM affidavit.open_runs
        WHERE tenant = run ->> 0 AND run_id = run ->> 1;
        IF FOUND AND (run ->> 2)::boolean THEN
            INSERT INTO affidavit.leases VALUES (run ->> 0, run ->> 1, 0);
        END IF;
        IF left_running THEN
            UPDATE affidavit.open_runs SET host = NULL
            WHERE tenant = run ->> 0 AND run_id = run ->> 1;
            PERFORM affidavit.change_roster();
        END IF;
    END LOOP;
END $$;

CREATE OR REPLACE FUNCTION affidavit.let_go(me bigint, released jsonb) RETURNS void
LANGUAGE sql AS $$
    SELECT affidavit.be_durable() FROM affidavit.head WHERE one FOR NO KEY UPDATE;
    SELECT affidavit.release(me, released);
$$;

-- Extends the chain. The parameters from `tenants` to `hashes` have a line for each event.
-- `blob_numbers` has each blob's size, form, whether it waits, and its start and length in `contents`.
CREATE OR REPLACE FUNCTION affidavit.add_commit(
    me bigint, its_fence uuid, seen bigint, seen_hash text,
    tenants text, run_ids text, seqs text, times text, kinds text, bodies text, hashes text,
    its_members text, blob_tenants text, refs text, blob_numbers text, contents bytea, made jsonb
) RETURNS text
LANGUAGE plpgsql SET enable_seqscan = off SET jit = off SET plan_cache_mode = force_generic_plan
SET enable_bitmapscan = off AS $$
DECLARE
    top affidavit.head := affidavit.lock_head(me, its_fence, seen, seen_hash);
    base bigint := top.position;
    added bigint := 0;
    numbers bigint[];
BEGIN
    IF made ? 'ceilings' THEN
        IF EXISTS (
            SELECT FROM jsonb_populate_recordset(NULL::affidavit.quota_use, made -> 'ceilings') most,
            LATERAL (
                SELECT * FROM affidavit.quota_use
                WHERE (quota, start_us, end_us, value)
                    = (most.quota, most.start_us, most.end_us, most.value)
                LIMIT 1
            ) used
            WHERE used.calls > most.calls OR used.tokens > most.tokens OR used.usd > most.usd
        ) THEN
            RAISE SQLSTATE 'AF001';
        END IF;
    END IF;
    top.number := top.number + 1;
    top.hash := encode(sha256(convert_to(
        concat_ws(E'\n', top.hash, top.number, nullif(hashes, '')), 'UTF8'
    )), 'hex');
    INSERT INTO affidavit.events
    SELECT base + n, top.number, tenant, run_id, seq::bigint, at_us::bigint, kind, body, hash
    FROM unnest(
        string_to_array(tenants, E'\n'), string_to_array(run_ids, E'\n'),
        string_to_array(seqs, E'\n'), string_to_array(times, E'\n'), string_to_array(kinds, E'\n'),
        string_to_array(bodies, E'\n'), string_to_array(hashes, E'\n')
    ) WITH ORDINALITY AS given(tenant, run_id, seq, at_us, kind, body, hash, n);
    GET DIAGNOSTICS added = ROW_COUNT;
    top.position := base + added;
    INSERT INTO affidavit.commits VALUES (top.number, top.position, its_members, top.hash, me);
    IF refs <> '' THEN
        numbers := blob_numbers::bigint[];
        INSERT INTO affidavit.payloads
        SELECT top.payloads + row_number() OVER (), numbers[n][1], numbers[n][2], numbers[n][3] = 1,
            given.tenant, given.ref, substr(contents, numbers[n][4]::int, numbers[n][5]::int)
        FROM unnest(string_to_array(blob_tenants, E'\n'), string_to_array(refs, E'\n'))
            WITH ORDINALITY AS given(tenant, ref, n)
        WHERE (SELECT 1 FROM affidavit.payloads WHERE tenant = given.tenant AND ref = given.ref)
            IS NULL;
        GET DIAGNOSTICS added = ROW_COUNT;
        top.payloads := top.payloads + added;
    END IF;
    IF made IS NOT NULL THEN
        PERFORM affidavit.add_rows(made, base);
        IF made ? 'leases' THEN
            INSERT INTO affidavit.leases
            SELECT value ->> 0, value ->> 1, me FROM jsonb_array_elements(made -> 'leases');
        END IF;
        IF made ? 'released' THEN
            PERFORM affidavit.release(me, made -> 'released');
        END IF;
        IF made ?| ARRAY['old_quotas', 'old_quota_charges', 'quota_charges', 'quota_use'] THEN
            top.quota_changes := top.quota_changes + 1;
        END IF;
    END IF;
    UPDATE affidavit.head
    SET number = top.number, hash = top.hash, position = top.position, payloads = top.payloads,
        quota_changes = top.quota_changes
    WHERE one;
    RETURN concat_ws(' ', top.number, top.hash, top.position, top.quota_changes);
END $$;

-- Gives the run to `taker`, which is `me` or 0. True if its owner's lease had lapsed, and NULL if
-- that still holds.
CREATE OR REPLACE FUNCTION affidavit.take(
    me bigint, seen bigint, seen_hash text, its_tenant text, run text, taker bigint
) RETURNS boolean LANGUAGE plpgsql SET enable_seqscan = off AS $$
DECLARE
    owner bigint;
    is_held boolean;
BEGIN
    PERFORM affidavit.lock_head(me, NULL, seen, seen_hash);
    UPDATE affidavit.head SET one = true WHERE one;  -- So that no older snapshot can lock it.
    SELECT host INTO owner FROM affidavit.leases WHERE tenant = its_tenant AND run_id = run;
    IF owner IS NULL THEN
        INSERT INTO affidavit.leases SELECT its_tenant, run, me WHERE taker = me;
        RETURN false;
    ELSIF owner = me THEN  -- The answer to an earlier try was lost.
        RETURN true;
    END IF;
    SELECT expires > clock_timestamp() INTO is_held FROM affidavit.hosts WHERE id = owner
    FOR NO KEY UPDATE;
    IF is_held THEN
        RETURN NULL;
    END IF;
    UPDATE affidavit.hosts SET fence = gen_random_uuid() WHERE id = owner;
    UPDATE affidavit.leases SET host = taker WHERE tenant = its_tenant AND run_id = run;
    UPDATE affidavit.open_runs SET host = NULL WHERE tenant = its_tenant AND run_id = run
        AND host IS NOT NULL;
    IF FOUND THEN
        PERFORM affidavit.change_roster();
    END IF;
    RETURN true;
END $$;

-- Whether `report` has more to do than to renew a lease.
CREATE OR REPLACE FUNCTION affidavit.needs_report(me bigint, seen bigint, seen_hash text)
RETURNS boolean LANGUAGE plpgsql STABLE SET enable_seqscan = off SET jit = off AS $$
BEGIN
    RETURN NOT EXISTS (
        SELECT FROM affidavit.head
        WHERE one AND home = tableoid AND server_started = pg_postmaster_start_time()
            AND doubted_since IS NULL AND (
                behind IS NOT NULL
                OR EXISTS (SELECT FROM affidavit.commits WHERE number = seen AND hash = seen_hash)
            )
    )
        OR NOT EXISTS (SELECT FROM affidavit.hosts WHERE id = me AND NOT lapsed)
        OR EXISTS (SELECT FROM affidavit.hosts WHERE NOT lapsed AND expires < clock_timestamp());
END $$;

-- Renews a host's lease, and checks that the database still has the last commit that it saw. With
-- `anew`, no commit that it has sent so far can be made. False while the database is in doubt.
CREATE OR REPLACE FUNCTION affidavit.report(
    me bigint, seconds float8, seen bigint, seen_hash text, anew boolean
) RETURNS boolean LANGUAGE plpgsql AS $$
DECLARE
    top record;
    length interval := make_interval(secs => seconds);
BEGIN
    PERFORM affidavit.be_durable();
    IF NOT (anew OR affidavit.needs_report(me, seen, seen_hash)) THEN
        UPDATE affidavit.hosts SET expires = clock_timestamp() + length WHERE id = me AND NOT lapsed;
        IF FOUND THEN
            RETURN true;
        END IF;
    END IF;
    UPDATE affidavit.head SET one = true WHERE one RETURNING *, tableoid AS here INTO STRICT top;
    IF top.home <> top.here THEN
        PERFORM affidavit.check_restored();
    END IF;
    IF top.home <> top.here OR top.server_started <> pg_postmaster_start_time() THEN
        top.doubted_since := clock_timestamp();
        UPDATE affidavit.head
        SET home = tableoid, server_started = pg_postmaster_start_time(),
            doubted_since = top.doubted_since;
        -- No host could renew while the server was away.
        UPDATE affidavit.hosts SET reported = false, expires = clock_timestamp() + lease
        WHERE NOT lapsed;
        -- Taking a run makes no commit, so it can have been lost unseen.
        PERFORM affidavit.fence_all();
    END IF;
    IF top.behind IS NULL
        AND NOT EXISTS (SELECT FROM affidavit.commits WHERE number = seen AND hash = seen_hash)
    THEN
        UPDATE affidavit.head SET behind = format('it no longer has commit %s', seen);
        PERFORM affidavit.fence_all();
    END IF;
    UPDATE affidavit.hosts
    SET expires = clock_timestamp() + length, reported = true,
        fence = CASE WHEN anew THEN gen_random_uuid() ELSE fence END
    WHERE id = me AND NOT lapsed;
    IF NOT FOUND THEN
        INSERT INTO affidavit.hosts (id, lease, expires) VALUES (me, length, clock_timestamp() + length)
        ON CONFLICT (id) DO UPDATE
        SET expires = excluded.expires, lapsed = false, reported = true, life = hosts.life + 1,
            fence = excluded.fence;
        PERFORM affidavit.change_roster();
    END IF;
    UPDATE affidavit.hosts SET lapsed = true
    WHERE NOT lapsed AND expires < clock_timestamp() AND id <> me;
    IF FOUND THEN
        DELETE FROM affidavit.hosts WHERE expires < clock_timestamp() - interval '1 day';
        DELETE FROM affidavit.letters
        WHERE recipient NOT IN (SELECT id FROM affidavit.hosts WHERE NOT lapsed);
        DELETE FROM affidavit.notifiers
        WHERE host NOT IN (SELECT id FROM affidavit.hosts WHERE NOT lapsed);
        PERFORM affidavit.change_roster();
    END IF;
    -- The second is for hosts that joined after the state that the database was put back to.
    IF top.doubted_since > clock_timestamp() - interval '1 second' OR (
        top.doubted_since IS NOT NULL
        AND EXISTS (SELECT FROM affidavit.hosts WHERE NOT lapsed AND NOT reported)
    ) THEN
        RETURN false;
    END IF;
    UPDATE affidavit.head SET doubted_since = NULL WHERE doubted_since IS NOT NULL;
    RETURN true;
END $$;

CREATE OR REPLACE FUNCTION affidavit.leave(me bigint) RETURNS void LANGUAGE sql AS $$
    SELECT affidavit.change_roster();
    DELETE FROM affidavit.hosts WHERE id = me;
    DELETE FROM affidavit.letters WHERE recipient = me;
    DELETE FROM affidavit.notifiers WHERE host = me;
$$;

-- What a host polls: its state as `follower.View` has it, any letters, and whether to report.
CREATE OR REPLACE FUNCTION affidavit.glance(
    me bigint, seen bigint, seen_hash text,
    OUT number bigint, OUT roster text, OUT fence text, OUT has_letters boolean, OUT must boolean
) LANGUAGE plpgsql STABLE SET enable_seqscan = off SET jit = off AS $$
BEGIN
    SELECT head.number, head.roster, (SELECT hosts.fence FROM affidavit.hosts WHERE id = me),
        EXISTS (SELECT FROM affidavit.letters WHERE recipient = me),
        affidavit.needs_report(me, seen, seen_hash)
    INTO STRICT number, roster, fence, has_letters, must FROM affidavit.head WHERE one;
END $$;

-- What has changed since a host last followed, all from one snapshot. `bare` kinds get no body.
CREATE OR REPLACE FUNCTION affidavit.news(
    me bigint, seen bigint, seen_hash text, after bigint, most bigint, its_roster text,
    its_fence text, kinds text[], bare text[], watched text[]
) RETURNS jsonb LANGUAGE plpgsql STABLE SET enable_seqscan = off SET jit = off
SET enable_hashjoin = off SET enable_mergejoin = off SET plan_cache_mode = force_generic_plan AS $$
DECLARE
    top affidavit.head;
    last bigint;
    told jsonb;
BEGIN
    SELECT * INTO STRICT top FROM affidavit.head WHERE one;
    IF top.home <> 'affidavit.head'::regclass::oid THEN
        PERFORM affidavit.check_restored();
    END IF;
    last := CASE WHEN after IS NULL THEN top.position ELSE least(top.position, after + most) END;
    told := to_jsonb(top) || jsonb_build_object(
        'last', last,
        'fence', (SELECT fence FROM affidavit.hosts WHERE id = me),
        'has_seen', seen IS NULL
            OR EXISTS (SELECT FROM affidavit.commits WHERE number = seen AND hash = seen_hash)
    );
    IF last > after THEN
        told := told || (
            SELECT jsonb_build_object(
                'entries', jsonb_agg(jsonb_build_array(
                    (SELECT host FROM affidavit.commits WHERE number = commit_number),
                    tenant, run_id, seq, at_us, kind,
                    CASE WHEN kind = ANY(bare) THEN '{}' ELSE body END, hash
                ) ORDER BY position) FILTER (WHERE kind = ANY(kinds)),
                'changed', jsonb_agg(DISTINCT run_id) FILTER (WHERE run_id = ANY(watched))
            )
            FROM affidavit.events WHERE position > after AND position <= last
        );
    END IF;
    IF last < top.position THEN
        RETURN told;
    END IF;
    IF top.roster::text IS DISTINCT FROM its_roster THEN
        told := told || jsonb_build_object(
            'hosts', (SELECT jsonb_agg(ARRAY[id, life]) FROM affidavit.hosts WHERE NOT lapsed),
            'running', (
                SELECT jsonb_agg(jsonb_build_array(
                    tenant, run_id, host, CASE WHEN queued IS NOT NULL THEN session END
                ) ORDER BY queued)
                FROM affidavit.open_runs WHERE runnable AND host IS NOT NULL
            )
        );
    END IF;
    IF its_fence IS NULL OR told ->> 'fence' IS DISTINCT FROM its_fence THEN
        told := told || jsonb_build_object(
            'leases', (SELECT jsonb_agg(ARRAY[tenant, run_id]) FROM affidavit.leases WHERE host = me),
            'quotas', (
                SELECT jsonb_agg(jsonb_build_array(tenant, id, first_us, revision, terms)
                    ORDER BY tenant, first_us, id)
                FROM affidavit.quotas
            )
        );
    END IF;
    RETURN told || jsonb_build_object('letters', (
        SELECT jsonb_agg(jsonb_build_array(sender, number, text) ORDER BY sender, number)
        FROM affidavit.letters WHERE recipient = me
    ));
END $$;

-- One host at a time sends a tenant's notices.
CREATE OR REPLACE FUNCTION affidavit.take_turn(me bigint, wanted text[]) RETURNS boolean
LANGUAGE plpgsql AS $$
BEGIN
    UPDATE affidavit.head SET one = true WHERE one;
    DELETE FROM affidavit.notifiers WHERE host = me;
    INSERT INTO affidavit.notifiers SELECT me, wanted WHERE NOT EXISTS (
        SELECT FROM affidavit.notifiers JOIN affidavit.hosts ON id = host
        WHERE NOT lapsed AND coalesce(tenants && wanted, true)
    );
    RETURN FOUND;
END $$;
