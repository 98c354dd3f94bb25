-- Erasure, and sweeping the payload store after one. These are put in place with functions.sql.

-- Whether the commits between two heads undo a plan. The caller has deleted the rows of `doomed`.
-- `sets` is as `erasure_plan.py` makes it.
CREATE OR REPLACE FUNCTION affidavit.upsets(
    its_tenant text, doomed text[], sets jsonb,
    after bigint, last bigint, after_payload bigint, last_payload bigint
) RETURNS boolean LANGUAGE plpgsql SET enable_seqscan = off SET jit = off AS $$
DECLARE
    chosen jsonb := sets -> 'chosen';
    parents jsonb := sets -> 'parents';
    sessions jsonb := sets -> 'sessions';
BEGIN
    RETURN EXISTS (
        WITH later AS MATERIALIZED (
            SELECT * FROM affidavit.events
            WHERE position > after AND position <= last AND tenant || '' = its_tenant
        ), needed(name) AS (
            SELECT matched[1]
            FROM later, regexp_matches(body, '[:,[]"(sha256:[0-9a-f]{64})"', 'g') AS matched
            UNION
            SELECT 'sha256:' || encode(substr(content, start, 32), 'hex')
            FROM affidavit.payloads, generate_series(1, octet_length(content), 32) AS start
            WHERE position > after_payload AND position <= last_payload
                AND tenant || '' = its_tenant AND form = 1
        )
        SELECT FROM later WHERE run_id = '~erasures'
            OR chosen ? regexp_replace(run_id, '^~withheld:(.*):[0-9]+$', '\1')
            OR CASE kind
                WHEN 'artifact.cited' THEN chosen ? substring(body FROM '"source":"([^"~]*)')
                WHEN 'run.started' THEN parents ? substring(body FROM '"parent":"([^"]*)')
                    OR sessions ? (
                        SELECT session FROM affidavit.runs
                        WHERE tenant = its_tenant AND position = later.position
                    )
                WHEN 'session.read' THEN EXISTS (
                    SELECT FROM json_array_elements(body::json -> 'spans') AS span,
                        affidavit.session_appends AS append
                    WHERE append.tenant = its_tenant AND session = body::json ->> 'session'
                        AND number >= (span ->> 0)::bigint AND number < (span ->> 1)::bigint
                        AND chosen ? append.run_id
                )
            END
        UNION ALL
        SELECT FROM needed WHERE CASE
            WHEN (SELECT 1 FROM affidavit.payloads WHERE tenant = its_tenant AND ref = name) IS NULL
            THEN name = ANY(doomed)
        END
    );
END $$;

-- Carries out a plan that was made when the head was at `after` and `after_payload`, or raises AF001.
-- It does what it can before it locks the head, so the transaction must be READ COMMITTED.
-- `entry` has the fields of its event, and `payload_store` is NULL if the host has none.
CREATE OR REPLACE FUNCTION affidavit.erase(
    me bigint, seen bigint, seen_hash text, after bigint, after_payload bigint,
    entry text[], its_members text, made jsonb,
    doomed_lines text, tombstone_lines text, dropped_lines text, sets jsonb, payload_store text
) RETURNS void LANGUAGE plpgsql SET jit = off SET plan_cache_mode = force_custom_plan AS $$
DECLARE
    its_tenant text := entry[1];
    doomed text[] := string_to_array(doomed_lines, E'\n');
    leaving bigint[] := string_to_array(dropped_lines, E'\n');
    earlier affidavit.head;
    top affidavit.head;
    last_hash text;
    has_external boolean;
BEGIN
    PERFORM affidavit.await_erasures();
    SELECT hash INTO last_hash FROM affidavit.events
    WHERE tenant = its_tenant AND run_id = entry[2] AND seq = entry[3]::bigint;
    IF last_hash = entry[7] THEN  -- The answer to an earlier try was lost.
        RETURN;
    ELSIF FOUND THEN
        RAISE SQLSTATE 'AF001';
    END IF;
    WITH gone AS (
        DELETE FROM affidavit.payloads
        WHERE tenant = its_tenant AND ref IN (SELECT unnest(doomed)) RETURNING form
    )
    SELECT bool_or(form = 2) INTO has_external FROM gone;
    IF payload_store IS NOT NULL THEN
        INSERT INTO affidavit.sweeps VALUES (gen_random_uuid(), its_tenant, payload_store, NULL);
    ELSIF has_external THEN  -- One was handed to a payload store since the plan was made.
        RAISE SQLSTATE 'AF010';
    END IF;
    INSERT INTO affidavit.tombstones
    SELECT its_tenant, entry[3]::bigint, unnest(string_to_array(tombstone_lines, E'\n'));
    INSERT INTO affidavit.dropped
    SELECT position, commit_number, tenant, run_id, seq, hash FROM affidavit.events
    WHERE position IN (SELECT unnest(leaving));
    DELETE FROM affidavit.runs WHERE tenant = its_tenant AND position IN (SELECT unnest(leaving));
    DELETE FROM affidavit.run_charges WHERE started IN (SELECT unnest(leaving));
    DELETE FROM affidavit.links WHERE tenant = its_tenant AND position IN (SELECT unnest(leaving));
    IF made ? 'erased_runs' THEN
        PERFORM affidavit.add_rows(jsonb_build_object('erased_runs', made -> 'erased_runs'), 0);
        made := made - 'erased_runs';
    END IF;
    SELECT * INTO STRICT earlier FROM affidavit.head;
    IF affidavit.upsets(
        its_tenant, doomed, sets, after, earlier.position, after_payload, earlier.payloads
    ) THEN
        RAISE SQLSTATE 'AF001';
    END IF;
    IF dropped_lines <> '' THEN  -- The trigger locks the head once the rows are deleted.
        DELETE FROM affidavit.events WHERE position IN (SELECT unnest(leaving));
        UPDATE affidavit.head SET checked_edits = checked_edits + 1 WHERE one;
    END IF;
    top := affidavit.lock_head(me, NULL, seen, seen_hash);
    IF top.number > earlier.number AND affidavit.upsets(
        its_tenant, doomed, sets, earlier.position, top.position, earlier.payloads, top.payloads
    ) THEN
        RAISE SQLSTATE 'AF001';
    END IF;
    PERFORM affidavit.add_commit(
        me, NULL, seen, seen_hash, entry[1], entry[2], entry[3], entry[4], entry[5], entry[6],
        entry[7], its_members, '', '', '{}', '', made
    );
    UPDATE affidavit.head SET erasures = erasures + 1 WHERE one;
    PERFORM affidavit.fence_all();
END $$;

-- Two at once would deadlock over the rows that both delete. Take this before the head.
CREATE OR REPLACE FUNCTION affidavit.await_erasures() RETURNS void LANGUAGE sql AS $$
    SELECT pg_advisory_xact_lock(tableoid::int, 0) FROM affidavit.head
$$;

CREATE OR REPLACE FUNCTION affidavit.note_sweeps() RETURNS void LANGUAGE sql AS $$
    UPDATE affidavit.head SET erasures = erasures + 1, sweeping = (
        SELECT array_agg(DISTINCT tenant) FROM affidavit.sweeps WHERE host IS NOT NULL
    ) WHERE one;
    SELECT affidavit.fence_all();
$$;

-- It takes the place of the tenant's sweeps that no host with a lease is doing.
CREATE OR REPLACE FUNCTION affidavit.begin_sweep(
    me bigint, seen bigint, seen_hash text, its_id uuid, its_tenant text, its_kind text
) RETURNS void LANGUAGE plpgsql AS $$
BEGIN
    PERFORM affidavit.lock_head(me, NULL, seen, seen_hash);
    -- So that none renews its lease, and still finds its sweep, after this has judged it.
    PERFORM FROM affidavit.hosts FOR NO KEY UPDATE;
    DELETE FROM affidavit.sweeps WHERE tenant = its_tenant AND kind = its_kind AND NOT EXISTS (
        SELECT FROM affidavit.hosts WHERE id = host AND id <> me AND expires > clock_timestamp()
    );
    INSERT INTO affidavit.sweeps VALUES (its_id, its_tenant, its_kind, me);
    PERFORM affidavit.note_sweeps();
END $$;

CREATE OR REPLACE FUNCTION affidavit.end_sweep(its_id uuid, is_done boolean) RETURNS void
LANGUAGE sql AS $$
    SELECT affidavit.be_durable() FROM affidavit.head WHERE one FOR NO KEY UPDATE;
    DELETE FROM affidavit.sweeps WHERE id = its_id AND is_done;
    UPDATE affidavit.sweeps SET host = NULL WHERE id = its_id;
    SELECT affidavit.note_sweeps();
$$;
