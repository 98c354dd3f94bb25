-- Format 2 has kinds of event and fields that format 1 doesn't, and changes no stored row.

-- Where to look first for a run. `key` is made from its tenant and id, as in `payloads`.
CREATE TABLE run_places (
    key UINTEGER NOT NULL,
    first_event BIGINT NOT NULL,
    last_event BIGINT NOT NULL,
    first_payload BIGINT NOT NULL,
    last_payload BIGINT NOT NULL
);

INSERT INTO run_places
SELECT
    ('0x' || left(sha256(tenant || chr(10) || run_id), 8))::UINTEGER,
    min(position), max(position), 1, 0
FROM events GROUP BY tenant, run_id;

-- Indexes, which the store fills and keeps by the rules in `contracts/record/indexes.py`.
CREATE TABLE open_runs (
    tenant VARCHAR NOT NULL,
    run_id VARCHAR NOT NULL,
    position BIGINT NOT NULL,
    changed_us BIGINT NOT NULL,
    flow VARCHAR,
    fingerprint VARCHAR,
    mode VARCHAR,
    session VARCHAR,
    labels VARCHAR,
    paused BOOLEAN NOT NULL,
    due_us BIGINT,
    queued BIGINT,
    started BIGINT,
    runnable BOOLEAN NOT NULL,
    status VARCHAR
);

CREATE TABLE open_requests (
    tenant VARCHAR NOT NULL,
    run_id VARCHAR NOT NULL,
    position BIGINT NOT NULL,
    id VARCHAR,
    kind VARCHAR,
    signal VARCHAR,
    quota VARCHAR,
    once_key VARCHAR,
    need VARCHAR,
    expires_us BIGINT
);

-- What runs are listed from, and their spending added up from. `started` is the position of a
-- run's first event.
CREATE TABLE run_starts (
    started BIGINT NOT NULL,
    tenant VARCHAR NOT NULL,
    run_id VARCHAR NOT NULL,
    at_us BIGINT NOT NULL,
    mode VARCHAR NOT NULL,
    flow VARCHAR,
    session VARCHAR,
    label_keys VARCHAR[] NOT NULL,
    label_values VARCHAR[] NOT NULL
);

CREATE TABLE run_seals (
    started BIGINT NOT NULL,
    status VARCHAR
);

-- Kept by the rule in `contracts/summaries/charges.py`. Money is in units of 1e-18 dollars.
CREATE TABLE run_charges (
    started BIGINT NOT NULL,
    sent_us BIGINT NOT NULL,
    tool VARCHAR NOT NULL,
    model VARCHAR,
    calls BIGINT NOT NULL,
    tokens HUGEINT NOT NULL,
    usd HUGEINT NOT NULL,
    estimated_calls BIGINT NOT NULL,
    estimated_usd HUGEINT NOT NULL,
    unread BIGINT
);

CREATE TABLE unsettled_calls (
    started BIGINT NOT NULL,
    unsettled VARCHAR NOT NULL
);

-- Who holds each `once_per` key, by the rule in `contracts/once/table.py`. Its last version counts.
CREATE TABLE once_keys (
    prefix BIGINT NOT NULL,
    tenant VARCHAR NOT NULL,
    key VARCHAR NOT NULL,
    version BIGINT NOT NULL,
    state VARCHAR NOT NULL,
    run_id VARCHAR NOT NULL,
    call_id VARCHAR NOT NULL,
    writer VARCHAR NOT NULL,
    arguments VARCHAR NOT NULL,
    result VARCHAR,
    decided_by VARCHAR,
    visibility VARCHAR NOT NULL,
    reused BOOLEAN NOT NULL,
    awaited BOOLEAN NOT NULL
);

CREATE INDEX once_keys_by_prefix ON once_keys (prefix);

CREATE TABLE session_signals (
    tenant VARCHAR NOT NULL,
    run_id VARCHAR NOT NULL,
    position BIGINT NOT NULL,
    id VARCHAR,
    session VARCHAR,
    name VARCHAR,
    received BOOLEAN NOT NULL
);

CREATE TABLE session_appends (
    tenant VARCHAR NOT NULL,
    run_id VARCHAR NOT NULL,
    position BIGINT NOT NULL,
    seq BIGINT NOT NULL,
    session VARCHAR,
    number BIGINT
);

-- Kept by the rules in `contracts/quotas/tally.py`. Money is in units of 1e-18 dollars.
CREATE TABLE quotas (
    tenant VARCHAR NOT NULL,
    id VARCHAR NOT NULL,
    first_us BIGINT NOT NULL,
    revision VARCHAR NOT NULL,
    terms VARCHAR NOT NULL
);

CREATE TABLE quota_charges (
    tenant VARCHAR NOT NULL,
    run_id VARCHAR NOT NULL,
    call VARCHAR NOT NULL,
    at_us BIGINT NOT NULL,
    tokens BIGINT NOT NULL,
    usd HUGEINT NOT NULL,
    drawn_on VARCHAR NOT NULL,
    in_flight BOOLEAN NOT NULL,
    request VARCHAR
);

CREATE TABLE quota_use (
    key BIGINT NOT NULL,
    quota VARCHAR NOT NULL,
    value VARCHAR NOT NULL,
    calls BIGINT NOT NULL,
    tokens HUGEINT NOT NULL,
    usd HUGEINT NOT NULL,
    at_us BIGINT NOT NULL,
    sorted BOOLEAN NOT NULL
);

CREATE OR REPLACE VIEW replays AS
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
WHERE started.kind = 'run.started'
    AND (started.body ->> 'mode') IN ('replay', 'judgment', 'experiment');

CREATE OR REPLACE VIEW calls AS
WITH recorded AS (
    SELECT
        tenant, run_id, seq, at_us, kind, body,
        coalesce(body -> 'call', body -> '$.state.call') AS call
    FROM events e
    WHERE kind IN (
        'call.intent', 'call.receipt', 'call.failed', 'call.unknown', 'call.void', 'call.denied',
        'call.refused', 'call.reused', 'call.withheld', 'request.opened', 'request.answered'
    ) AND NOT EXISTS (FROM replays r WHERE r.tenant = e.tenant AND r.replay_id = e.run_id)
), own AS (
    -- An intent that was taken back counts for nothing.
    FROM recorded QUALIFY kind <> 'call.withheld' AND lead(kind, 1, '') OVER (
        PARTITION BY tenant, run_id, coalesce(call ->> 'id', body ->> 'id') ORDER BY seq
    ) <> 'call.withheld'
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
            WHEN 'call.refused' THEN 'failed'
            WHEN 'call.reused' THEN body ->> '$.state.status'
            WHEN 'request.opened' THEN NULL
            WHEN 'request.answered' THEN CASE
                WHEN request_kind = 'unknown_outcome'
                    THEN if((body ->> 'granted') = 'true', 'returned', 'void')
                WHEN request_kind = 'undo' THEN NULL
                -- A repeat that is denied takes the first write's result, as the answer's value.
                WHEN (body ->> 'granted') = 'false'
                    THEN if(request_kind = 'repeat', 'returned', 'denied')
                WHEN request_kind = 'question' THEN 'returned'
            END
            ELSE split_part(kind, '.', 2)
        END AS status,
        kind = 'call.refused' OR request_kind IS NOT DISTINCT FROM 'repeat' AS unsent,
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
    FROM changes WHERE dispatch > 0 AND status <> 'denied' AND NOT unsent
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
        -- A person's edit stands until the call is put to a person again.
        nullif(arg_max(coalesce(body ->> 'edited', body ->> '$.state.edited', ''), seq) FILTER (
            kind IN ('call.intent', 'call.reused') OR (body ->> 'edited') IS NOT NULL
            OR (body ->> 'request_kind') IN ('approval', 'repeat')
        ), '') AS edited,
        coalesce(min(at_us) FILTER (kind = 'call.intent'), min(at_us)) AS started_us,
        arg_max(coalesce(body ->> '$.cost.provider', body ->> '$.reserve.provider'), seq) AS provider,
        arg_max(coalesce(body ->> '$.cost.model', body ->> '$.reserve.model'), seq) AS model,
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
    coalesce(edited, call ->> 'arguments') AS arguments,
    if(status = 'returned', coalesce(outcome ->> 'result', outcome ->> 'value'), NULL) AS result,
    if(
        status = 'returned', NULL,
        coalesce(outcome ->> 'error', outcome ->> 'reason', outcome ->> 'value')
    ) AS error,
    coalesce(outcome ->> 'by', outcome ->> 'guard') AS decided_by,
    provider,
    model,
    call ->> 'arguments' AS requested_arguments,
    call ->> 'undoes' AS undoes
FROM latest LEFT JOIN charges USING (tenant, run_id, id);

CREATE OR REPLACE VIEW runs AS
WITH latest AS (
    SELECT
        tenant, run_id, arg_min(body, seq) AS started, arg_min(at_us, seq) AS started_us,
        arg_max(kind, seq) AS last_kind, arg_max(body, seq) AS last_body,
        arg_max(at_us, seq) AS changed_us
    FROM events WHERE kind IN ('run.started', 'run.resumed', 'run.paused', 'run.sealed')
    GROUP BY tenant, run_id
), spent AS (
    SELECT
        tenant, run_id,
        sum(dispatches) FILTER (
            effect <> 'wait'
            AND tool NOT IN ('ctx.session.items', 'ctx.session.append', 'ctx.undo', 'ctx.keep')
        ) AS calls,
        sum(tokens) AS tokens, sum(usd) AS usd
    FROM calls GROUP BY tenant, run_id
), upgrades AS (
    SELECT tenant, run_id, arg_max(body ->> '$.admission.fingerprint', seq) AS upgraded_to
    FROM events WHERE kind = 'flow.upgraded' AND (body ->> 'flow') = '' GROUP BY tenant, run_id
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
    coalesce(upgraded_to, started ->> '$.flow.fingerprint') AS fingerprint,
    started ->> 'session' AS session,
    map_from_entries(from_json(coalesce(started -> 'labels', '[]'), '[["VARCHAR"]]').apply(
        lambda pair: (pair[1], pair[2])
    )) AS labels
FROM latest LEFT JOIN spent USING (tenant, run_id) LEFT JOIN upgrades USING (tenant, run_id)
WHERE (started ->> 'mode') NOT IN ('replay', 'judgment', 'experiment');

CREATE OR REPLACE VIEW findings AS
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
    make_timestamp(at_us) AS found_at,
    body ->> '$.calls[*]' AS calls
FROM events e
WHERE kind = 'check.found'
    AND NOT EXISTS (FROM replays r WHERE r.tenant = e.tenant AND r.replay_id = e.run_id);

-- One row for each try of a tool's call. `contracts/summaries/charges.py` has the same rules.
CREATE VIEW charges AS
WITH started AS (
    SELECT tenant, run_id, body AS started FROM events WHERE kind = 'run.started'
), doubts AS (
    SELECT tenant, run_id, body ->> 'id' AS request_id, body ->> '$.call.id' AS id
    FROM events WHERE kind = 'request.opened' AND (body ->> 'request_kind') = 'unknown_outcome'
), changes AS (
    SELECT
        tenant, run_id, seq, at_us, kind, coalesce(body ->> '$.call.id', body ->> 'id') AS id,
        body ->> '$.call.step' AS step, body ->> '$.call.tool' AS tool,
        -- What an experiment only simulates is left out, as a wait is.
        if((body ->> 'simulated') = 'true', 'wait', body ->> '$.call.effect') AS effect,
        coalesce(body -> 'reserve', body -> 'cost', '{}') AS cost,
        (body ->> 'estimated') IS NOT DISTINCT FROM 'true' AS guessed
    FROM events
    WHERE kind IN (
        'call.intent', 'call.receipt', 'call.failed', 'call.unknown', 'call.void', 'call.withheld'
    )
    UNION ALL
    SELECT tenant, run_id, seq, at_us, 'call.void', id, NULL, NULL, NULL, '{}', false
    FROM (
        SELECT *, body ->> 'id' AS request_id FROM events
        WHERE kind = 'request.answered' AND (body ->> 'granted') = 'false'
    ) JOIN doubts USING (tenant, run_id, request_id)
), standing AS (
    FROM changes QUALIFY kind <> 'call.withheld' AND
        lead(kind, 1, '') OVER (PARTITION BY tenant, run_id, id ORDER BY seq) <> 'call.withheld'
), numbered AS (
    SELECT *, count(*) FILTER (kind = 'call.intent')
        OVER (PARTITION BY tenant, run_id, id ORDER BY seq) AS dispatch
    FROM standing
), tries AS (
    SELECT
        tenant, run_id, id, dispatch, min(seq) AS first_seq, arg_min(at_us, seq) AS sent_us,
        max(step) AS step, max(tool) AS tool, max(effect) AS effect,
        arg_max(kind, seq) AS last_kind, arg_max(guessed, seq) AS guessed,
        arg_max(cost, seq) FILTER (kind <> 'call.unknown') AS charged,
        arg_max(cost ->> 'provider', seq) AS provider, arg_max(cost ->> 'model', seq) AS named
    FROM numbered WHERE dispatch > 0 GROUP BY tenant, run_id, id, dispatch
)
SELECT
    tenant, run_id, id AS call_id, dispatch, first_seq AS seq,
    make_timestamp(sent_us) AS sent_at,
    started ->> '$.flow.name' AS flow,
    started ->> 'mode' AS mode,
    (started ->> 'mode') IN ('live', 'unsafe', 'replay', 'experiment') AS executed,
    map_from_entries(from_json(coalesce(started -> 'labels', '[]'), '[["VARCHAR"]]').apply(
        lambda pair: (pair[1], pair[2])
    )) AS labels,
    step, tool, effect, provider,
    coalesce(named, if(effect = 'model', tool, NULL)) AS model,
    coalesce((charged ->> 'tokens')::BIGINT, 0) AS tokens,
    -- A budget rounds a finer cost up, where a cast would round it to the nearest.
    (
        coalesce(try_cast(
            regexp_extract(charged ->> 'usd', '^\d+(\.\d{1,18})?') AS DECIMAL(38, 18)
        ), 0) + if(regexp_matches(charged ->> 'usd', '\.\d{18}0*[1-9]'), 0.000000000000000001, 0)
    )::DECIMAL(38, 18) AS usd,
    CASE
        WHEN last_kind IN ('call.intent', 'call.unknown')
            THEN effect = 'model' OR coalesce(charged ->> 'tokens', charged ->> 'usd') IS NOT NULL
        ELSE guessed
            OR (last_kind = 'call.receipt' AND effect = 'model' AND (charged ->> 'usd') IS NULL)
    END AS estimated
FROM tries JOIN started USING (tenant, run_id)
WHERE effect <> 'wait'
    AND tool NOT IN ('ctx.session.items', 'ctx.session.append', 'ctx.undo', 'ctx.keep');
