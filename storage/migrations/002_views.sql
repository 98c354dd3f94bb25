-- A body leaves out fields that are at their defaults, so each `coalesce` here restores one.
-- Times are in UTC.

CREATE VIEW replays AS
SELECT
    started.tenant,
    started.run_id AS replay_id,
    started.body ->> 'mode' AS mode,
    started.body ->> 'parent' AS run_id,
    started.body ->> '$.flow.name' AS flow,
    sealed.body ->> 'verdict' AS verdict,
    make_timestamp(started.at_us) AS started_at,
    make_timestamp(sealed.at_us) AS ended_at,
    sealed.body ->> 'report' AS report
FROM events started
LEFT JOIN (FROM events WHERE kind = 'run.sealed') sealed USING (tenant, run_id)
WHERE started.kind = 'run.started' AND (started.body ->> 'mode') IN ('replay', 'judgment');

CREATE VIEW calls AS
WITH own AS (
    SELECT
        tenant, run_id, seq, at_us, kind, body,
        coalesce(body -> 'call', body -> '$.state.call') AS call
    FROM events e
    WHERE kind IN (
        'call.intent', 'call.receipt', 'call.failed', 'call.unknown', 'call.void', 'call.denied',
        'call.reused', 'request.opened', 'request.answered'
    ) AND NOT EXISTS (FROM replays r WHERE r.tenant = e.tenant AND r.replay_id = e.run_id)
), requests AS (
    SELECT
        tenant, run_id, body ->> 'id' AS request_id, call ->> 'id' AS call_id,
        body ->> 'request_kind' AS request_kind
    FROM own WHERE kind = 'request.opened'
), changes AS (
    SELECT
        own.*,
        coalesce(call ->> 'id', requests.call_id, if(kind LIKE 'call.%', body ->> 'id', NULL)) AS id,
        CASE kind
            WHEN 'call.intent' THEN 'sent'
            WHEN 'call.receipt' THEN 'returned'
            WHEN 'call.reused' THEN body ->> '$.state.status'
            WHEN 'request.opened' THEN NULL
            WHEN 'request.answered' THEN CASE
                WHEN request_kind = 'unknown_outcome'
                    THEN if((body ->> 'granted') = 'true', 'returned', 'void')
                WHEN (body ->> 'granted') = 'false' THEN 'denied'
            END
            ELSE split_part(kind, '.', 2)
        END AS status,
        count(*) FILTER (kind = 'call.intent')
            OVER (PARTITION BY own.tenant, own.run_id, id ORDER BY seq) AS dispatch
    FROM own
    LEFT JOIN requests
        ON requests.tenant = own.tenant AND requests.run_id = own.run_id
        AND request_id = if(kind = 'request.answered', body ->> 'id', NULL)
), dispatches AS (
    -- A dispatch is charged by its last outcome: one that stayed unknown, at its reserve.
    SELECT tenant, run_id, id, CASE
        WHEN arg_max(status, seq) IN ('sent', 'void') THEN NULL
        WHEN arg_max(kind, seq) IN ('call.receipt', 'call.failed')
            THEN arg_max(body, seq) -> 'cost'
        ELSE arg_min(body, seq) -> 'reserve'
    END AS cost,
    arg_max(kind, seq) NOT IN ('call.receipt', 'call.failed')
        OR (arg_max(body, seq) ->> 'estimated') = 'true' AS estimated
    FROM changes WHERE dispatch > 0 AND status <> 'denied'
    GROUP BY tenant, run_id, id, dispatch
), charges AS (
    SELECT
        tenant, run_id, id, count(*) AS dispatches,
        sum((cost ->> 'tokens')::BIGINT) AS tokens,
        sum(try_cast(cost ->> 'usd' AS DECIMAL(38, 18))) AS usd,
        bool_or(cost IS NOT NULL AND estimated) AS estimated
    FROM dispatches GROUP BY ALL
), latest AS (
    SELECT
        tenant, run_id, id, min(seq) AS seq, arg_min(call, seq) AS call,
        coalesce(arg_max(status, seq), 'requested') AS status,
        coalesce(min(at_us) FILTER (kind = 'call.intent'), min(at_us)) AS started_us,
        arg_max(at_us, seq) FILTER (status IS NOT NULL) AS changed_us,
        arg_max(coalesce(body -> 'state', body::JSON), seq) FILTER (status IS NOT NULL) AS outcome
    FROM changes WHERE id IS NOT NULL GROUP BY tenant, run_id, id
)
SELECT
    tenant, run_id, id AS call_id, seq,
    call ->> 'step' AS step,
    call ->> 'path' AS path,
    call ->> 'tool' AS tool,
    call ->> 'effect' AS effect,
    status,
    coalesce(dispatches, 0)::BIGINT AS dispatches,
    make_timestamp(started_us) AS started_at,
    make_timestamp(if(status = 'sent', NULL, changed_us)) AS ended_at,
    tokens::BIGINT AS tokens,
    usd::DECIMAL(38, 18) AS usd,
    coalesce(estimated, false) AS estimated,
    call ->> 'arguments' AS arguments,
    if(status = 'returned', coalesce(outcome ->> 'result', outcome ->> 'value'), NULL) AS result,
    if(
        status = 'returned', NULL,
        coalesce(outcome ->> 'error', outcome ->> 'reason', outcome ->> 'value')
    ) AS error,
    coalesce(outcome ->> 'by', outcome ->> 'guard') AS decided_by
FROM latest LEFT JOIN charges USING (tenant, run_id, id);

CREATE VIEW steps AS
WITH latest AS (
    SELECT
        tenant, run_id, body ->> 'step' AS step, min(seq) AS seq, max(seq) AS last_seq,
        arg_max(body, seq) FILTER (kind = 'step.started') AS started,
        arg_max(kind, seq) AS last_kind, arg_max(body, seq) AS last_body,
        arg_min(at_us, seq) AS started_us, arg_max(at_us, seq) AS changed_us
    FROM events e
    WHERE kind IN ('step.started', 'step.finished', 'step.failed', 'step.suspended')
        AND NOT EXISTS (FROM replays r WHERE r.tenant = e.tenant AND r.replay_id = e.run_id)
    GROUP BY tenant, run_id, step
), pauses AS (
    SELECT tenant, run_id, max(seq) AS paused_seq FROM events WHERE kind = 'run.paused' GROUP BY ALL
)
SELECT
    tenant, run_id, step, seq,
    coalesce(started ->> 'step_kind', 'step') AS kind,
    CASE last_kind
        WHEN 'step.started' THEN if(paused_seq > last_seq, 'suspended', 'running')
        WHEN 'step.failed' THEN if((last_body ->> 'final') = 'false', 'retrying', 'failed')
        ELSE split_part(last_kind, '.', 2)
    END AS status,
    coalesce((started ->> 'attempt')::BIGINT, 1) AS attempts,
    make_timestamp(started_us) AS started_at,
    make_timestamp(if(status IN ('finished', 'failed'), changed_us, NULL)) AS ended_at,
    last_body ->> 'output' AS output,
    last_body ->> 'error' AS error
FROM latest LEFT JOIN pauses USING (tenant, run_id);

CREATE VIEW runs AS
WITH latest AS (
    SELECT
        tenant, run_id, arg_min(body, seq) AS started, arg_min(at_us, seq) AS started_us,
        arg_max(kind, seq) AS last_kind, arg_max(body, seq) AS last_body,
        arg_max(at_us, seq) AS changed_us
    FROM events WHERE kind IN ('run.started', 'run.resumed', 'run.paused', 'run.sealed')
    GROUP BY tenant, run_id
), spent AS (
    SELECT
        tenant, run_id, sum(dispatches) FILTER (effect <> 'wait') AS calls,
        sum(tokens) AS tokens, sum(usd) AS usd
    FROM calls GROUP BY tenant, run_id
)
SELECT
    tenant, run_id,
    started ->> '$.flow.name' AS flow,
    started ->> 'mode' AS mode,
    -- Another client can open the database only while no runtime has it, so nothing is running.
    coalesce(last_body ->> 'status', 'interrupted') AS status,
    make_timestamp(started_us) AS started_at,
    make_timestamp(if(last_kind = 'run.sealed', changed_us, NULL)) AS ended_at,
    coalesce(calls, 0)::BIGINT AS calls,
    coalesce(tokens, 0)::BIGINT AS tokens,
    coalesce(usd, 0)::DECIMAL(38, 18) AS usd,
    last_body ->> '$.stop.code' AS stop_code,
    last_body ->> '$.stop.summary' AS stop_summary,
    started ->> 'parent' AS parent,
    started ->> '$.flow.fingerprint' AS fingerprint
FROM latest LEFT JOIN spent USING (tenant, run_id)
WHERE (started ->> 'mode') NOT IN ('replay', 'judgment');

CREATE VIEW artifacts AS
WITH inputs AS (
    SELECT
        tenant, run_id, seq, at_us, body ->> 'step' AS step,
        if(kind = 'child.started', (body ->> 'flow') || '/', '') AS prefix,
        unnest(json_extract(
            body, if(kind = 'child.started', '$.admission.inputs', '$.flow.inputs')
        )::JSON[]) AS input
    FROM events WHERE kind IN ('run.started', 'child.started')
), starts AS (
    SELECT tenant, run_id, body ->> 'step' AS step, arg_max(body, seq) AS started
    FROM events WHERE kind = 'step.started' GROUP BY ALL
), made AS (
    SELECT
        tenant, run_id, seq, at_us, 'input' AS scope, prefix || (input ->> 'name') AS path,
        input ->> 'name' AS name, input ->> 'value' AS ref, step, input::VARCHAR AS body
    FROM inputs
    UNION ALL
    SELECT
        tenant, run_id, seq, at_us, 'output', body ->> 'step',
        split_part(body ->> 'step', '/', -1), body ->> 'output', body ->> 'step', body
    FROM events WHERE kind = 'step.finished'
    UNION ALL
    SELECT
        tenant, run_id, seq, at_us, coalesce(body ->> 'scope', 'working'), body ->> 'path',
        body ->> 'name', body ->> 'value', body ->> 'step', body
    FROM events WHERE kind = 'artifact.made'
)
SELECT
    tenant, run_id, run_id || '~' || path AS artifact_id, seq, name, scope, step,
    coalesce(body ->> 'schema', '') AS schema,
    coalesce((body ->> 'schema_version')::BIGINT, 1) AS schema_version,
    coalesce(if(scope = 'output', started, body) ->> 'visibility', 'operator') AS visibility,
    body ->> 'revises' AS revises,
    ref,
    coalesce((body ->> 'size')::BIGINT, 0) AS size_bytes,
    make_timestamp(at_us) AS created_at
FROM made e LEFT JOIN starts USING (tenant, run_id, step)
WHERE NOT EXISTS (FROM replays r WHERE r.tenant = e.tenant AND r.replay_id = e.run_id)
QUALIFY row_number() OVER (PARTITION BY tenant, run_id, path ORDER BY seq) = 1;

CREATE VIEW evidence AS
SELECT
    tenant, run_id, run_id || '~' || (body ->> 'path') AS evidence_id, seq,
    body ->> 'step' AS step,
    body ->> 'evidence_kind' AS kind,
    (body ->> 'passed')::BOOLEAN AS passed,
    coalesce((body ->> 'deterministic')::BOOLEAN, true) AS deterministic,
    body ->> '$.artifacts[*]' AS artifact_ids,
    body ->> 'detail' AS detail,
    make_timestamp(at_us) AS created_at
FROM events e
WHERE e.kind = 'evidence.given'
    AND NOT EXISTS (FROM replays r WHERE r.tenant = e.tenant AND r.replay_id = e.run_id);

CREATE VIEW findings AS
SELECT
    tenant, run_id, seq,
    body ->> 'flow' AS path,
    body ->> 'rule' AS rule,
    body ->> '$.targets[*]' AS targets,
    body ->> 'result' AS result,
    coalesce((body ->> 'blocking')::BOOLEAN, true) AS blocking,
    coalesce((body ->> 'deterministic')::BOOLEAN, true) AS deterministic,
    coalesce(body ->> 'engine', 'check') AS engine,
    body ->> 'reason' AS reason,
    make_timestamp(at_us) AS found_at
FROM events e
WHERE kind = 'check.found'
    AND NOT EXISTS (FROM replays r WHERE r.tenant = e.tenant AND r.replay_id = e.run_id);

CREATE VIEW erasures AS
SELECT
    tenant, seq AS erasure,
    body ->> 'by' AS erased_by,
    make_timestamp(at_us) AS erased_at,
    body ->> '$.runs[*]' AS runs,
    (body ->> 'payloads')::BIGINT AS payloads,
    body ->> 'archive' AS archive
FROM events WHERE kind = 'store.erased';
