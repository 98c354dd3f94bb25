-- `affidavit.` stands for the store's schema. Indexed text is compared by its bytes.

-- Whatever changes the record or a lease locks this one row first.
CREATE TABLE affidavit.head (
    one boolean PRIMARY KEY DEFAULT true CHECK (one),
    version integer NOT NULL,
    store text NOT NULL,
    -- The last commit, and the positions of the last event and payload.
    number bigint NOT NULL DEFAULT 0,
    hash text NOT NULL,
    position bigint NOT NULL DEFAULT 0,
    payloads bigint NOT NULL DEFAULT 0,
    -- New whenever hosts come or go, or a run stops without an event that says so.
    roster uuid NOT NULL DEFAULT gen_random_uuid(),
    quota_changes bigint NOT NULL DEFAULT 0,
    erasures bigint NOT NULL DEFAULT 0,
    -- The tenants whose blobs are being deleted from the payload store, where none is put meanwhile.
    sweeping text[],
    -- How many statements have changed or deleted events, and how many of those left no gap.
    edits bigint NOT NULL DEFAULT 0,
    checked_edits bigint NOT NULL DEFAULT 0,
    -- Either makes the store read-only for good.
    behind text,
    moved_to text,
    -- The id of the move that retired it, until that has made the new store.
    moving text,
    -- As in the head file of a folder.
    backup bigint,
    backup_id text,
    confirmed_by jsonb NOT NULL DEFAULT '{}',
    -- If either differs, the database may have been put back to an earlier state.
    server_started timestamptz NOT NULL DEFAULT pg_postmaster_start_time(),
    home oid NOT NULL,
    -- From then nothing is written, until every host has said which commit it saw last.
    doubted_since timestamptz
);

-- The record. Commit 0 has the store's id for its hash.
CREATE TABLE affidavit.commits (
    number bigint PRIMARY KEY,
    last_position bigint NOT NULL,
    members text NOT NULL,
    hash text NOT NULL,
    host bigint NOT NULL DEFAULT 0
);

CREATE TABLE affidavit.events (
    position bigint PRIMARY KEY,
    commit_number bigint NOT NULL,
    tenant text COLLATE "C" NOT NULL,
    run_id text COLLATE "C" NOT NULL,
    seq bigint NOT NULL,
    at_us bigint NOT NULL,
    kind text NOT NULL,
    body text NOT NULL,
    hash text NOT NULL,
    UNIQUE (tenant, run_id, seq)
);

-- `form` is a `blobs.Form`. One that is `waiting` is here only until the payload store has it.
CREATE TABLE affidavit.payloads (
    position bigint NOT NULL UNIQUE,
    size bigint NOT NULL,
    form smallint NOT NULL,
    waiting boolean NOT NULL DEFAULT false,
    tenant text COLLATE "C",
    ref text COLLATE "C",
    content bytea NOT NULL,
    PRIMARY KEY (tenant, ref)
);
CREATE INDEX ON affidavit.payloads (tenant) WHERE waiting;
-- The planner's samples of it would outlive an erasure.
ALTER TABLE affidavit.payloads ALTER content SET STATISTICS 0;

-- A tenant's blobs that have no row are to be deleted from a payload store of this class.
CREATE TABLE affidavit.sweeps (
    id uuid PRIMARY KEY,
    tenant text NOT NULL,
    kind text NOT NULL,
    -- The one that is doing it, if any is.
    host bigint
);

CREATE TABLE affidavit.tombstones (
    tenant text COLLATE "C",
    erasure bigint,
    ref text COLLATE "C",
    PRIMARY KEY (tenant, ref, erasure)
);

CREATE TABLE affidavit.dropped (
    position bigint PRIMARY KEY,
    commit_number bigint NOT NULL,
    tenant text COLLATE "C" NOT NULL,
    run_id text COLLATE "C" NOT NULL,
    seq bigint NOT NULL,
    hash text NOT NULL
);
CREATE INDEX ON affidavit.dropped (tenant, run_id);

-- The fleet. A commit must quote its host's `fence`, which is new whenever that host has lost a
-- run, or what it knows of quotas, payloads or the schema is out of date.
CREATE TABLE affidavit.hosts (
    id bigint PRIMARY KEY,
    fence uuid NOT NULL DEFAULT gen_random_uuid(),
    life bigint NOT NULL DEFAULT 0,
    lease interval NOT NULL,
    expires timestamptz NOT NULL,
    lapsed boolean NOT NULL DEFAULT false,
    reported boolean NOT NULL DEFAULT true
);

-- A row whose host isn't in `hosts` stands for an owner whose lease has lapsed.
CREATE TABLE affidavit.leases (
    tenant text COLLATE "C",
    run_id text COLLATE "C",
    host bigint NOT NULL,
    PRIMARY KEY (tenant, run_id)
);

CREATE TABLE affidavit.letters (
    recipient bigint,
    sender bigint,
    number bigint,
    text text NOT NULL,
    PRIMARY KEY (recipient, sender, number)
);

-- `''` stands for all other tenants, as in `NoticeProgress`.
CREATE TABLE affidavit.notice_positions (
    tenant text COLLATE "C" PRIMARY KEY,
    position bigint NOT NULL
);

CREATE TABLE affidavit.failed_notices (
    position bigint PRIMARY KEY,
    tenant text COLLATE "C" NOT NULL,
    run_id text NOT NULL,
    seq bigint NOT NULL,
    failures bigint NOT NULL,
    retry_us bigint NOT NULL
);
CREATE INDEX ON affidavit.failed_notices (retry_us);

-- The hosts that are sending a batch of notices. NULL stands for all tenants.
CREATE TABLE affidavit.notifiers (
    host bigint PRIMARY KEY,
    tenants text[]
);

-- The rest is derived from events by `derived.py`, and added in the commit that has them.
CREATE TABLE affidavit.runs (
    tenant text COLLATE "C",
    position bigint,
    at_us bigint NOT NULL,
    run_id text COLLATE "C" NOT NULL,
    mode text NOT NULL,
    flow text COLLATE "C",
    session text COLLATE "C",
    sealed bigint,
    sealed_us bigint,
    status text COLLATE "C",
    -- The totals of its rows in `run_charges`.
    first_us bigint,
    last_us bigint,
    calls integer,
    tokens numeric,
    usd numeric,
    estimated_calls integer,
    estimated_usd numeric,
    labels jsonb,
    PRIMARY KEY (tenant, position)
);
CREATE INDEX ON affidavit.runs (tenant, session, position) WHERE session IS NOT NULL;
CREATE INDEX ON affidavit.runs (tenant, sealed) WHERE sealed IS NOT NULL;

-- What some events of a run add to its spending on one tool and model, by the rule in
-- `contracts/summaries/charges.py`. `started` is the run's position.
CREATE TABLE affidavit.run_charges (
    started bigint NOT NULL,
    first_us bigint NOT NULL,
    last_us bigint NOT NULL,
    calls integer NOT NULL,
    tenant text COLLATE "C" NOT NULL,
    mode text COLLATE "C",
    flow text COLLATE "C",
    tool text COLLATE "C" NOT NULL,
    model text COLLATE "C",
    tokens numeric NOT NULL,
    usd numeric NOT NULL,
    estimated_calls integer,
    estimated_usd numeric,
    unread bigint,
    -- JSON with the time and amounts of each try, unless all were sent at one time.
    tries text
);
CREATE INDEX ON affidavit.run_charges (started);
CREATE INDEX ON affidavit.run_charges (unread) WHERE unread IS NOT NULL;

-- The flows and label keys that runs have had. They outlive a drop.
CREATE TABLE affidavit.names (
    tenant text COLLATE "C",
    is_flow boolean,
    name text COLLATE "C",
    PRIMARY KEY (tenant, is_flow, name)
);

CREATE TABLE affidavit.open_runs (
    tenant text COLLATE "C",
    run_id text COLLATE "C",
    position bigint NOT NULL,
    changed_us bigint NOT NULL,
    flow text,
    fingerprint text,
    mode text,
    session text COLLATE "C",
    labels text,
    paused boolean NOT NULL,
    due_us bigint,
    queued bigint,
    started bigint NOT NULL,
    runnable boolean NOT NULL,
    -- What its pause says, or else the host that is running it, if any is.
    status text,
    host bigint,
    -- `run_charges` has its events up to this `seq`, and `unsettled` is what the rule goes on from.
    charged bigint NOT NULL DEFAULT 0,
    unsettled text,
    PRIMARY KEY (tenant, run_id)
);
-- No other index begins with `tenant`, since a plan that was made while the table was empty might
-- take that to find one run.
CREATE INDEX ON affidavit.open_runs (started);
CREATE INDEX ON affidavit.open_runs (position) WHERE runnable;
CREATE INDEX ON affidavit.open_runs (due_us, position) WHERE due_us IS NOT NULL;
CREATE INDEX ON affidavit.open_runs (session) WHERE queued IS NOT NULL;

CREATE TABLE affidavit.open_requests (
    tenant text COLLATE "C" NOT NULL,
    run_id text COLLATE "C" NOT NULL,
    position bigint PRIMARY KEY,
    id text,
    kind text,
    signal text,
    quota text,
    once_key text COLLATE "C",
    need text,
    expires_us bigint
);
CREATE INDEX ON affidavit.open_requests (tenant, run_id);
CREATE INDEX ON affidavit.open_requests (tenant) WHERE quota IS NOT NULL;
CREATE INDEX ON affidavit.open_requests (position) WHERE once_key IS NOT NULL;

-- Its rows outlive a drop.
CREATE TABLE affidavit.session_appends (
    tenant text COLLATE "C" NOT NULL,
    run_id text COLLATE "C" NOT NULL,
    position bigint PRIMARY KEY,
    seq bigint NOT NULL,
    session text COLLATE "C",
    number bigint
);
CREATE INDEX ON affidavit.session_appends (tenant, session, number);

CREATE TABLE affidavit.session_removals (
    tenant text COLLATE "C",
    session text COLLATE "C",
    start bigint,
    stop bigint,
    replace boolean,
    PRIMARY KEY (tenant, session, start, stop, replace)
);

-- A signal is `past` once it has been received or erased.
CREATE TABLE affidavit.session_signals (
    tenant text COLLATE "C",
    id text COLLATE "C",
    position bigint NOT NULL,
    session text COLLATE "C",
    name text,
    past boolean NOT NULL DEFAULT false,
    PRIMARY KEY (tenant, id)
);
CREATE INDEX ON affidavit.session_signals (tenant, session, position) WHERE NOT past;

-- That a run replays another or cites an artifact. `target` is a hash of the kind and that id.
CREATE TABLE affidavit.links (
    tenant text COLLATE "C",
    target text COLLATE "C",
    position bigint,
    run_id text COLLATE "C" NOT NULL,
    PRIMARY KEY (tenant, target, position)
);

CREATE TABLE affidavit.erased_runs (
    tenant text COLLATE "C",
    run_id text COLLATE "C",
    dropped_us bigint,
    PRIMARY KEY (tenant, run_id)
);

CREATE TABLE affidavit.secrets (name text COLLATE "C" PRIMARY KEY);

-- A key's holder is a fold of these rows, from the last that has a `holder`. They outlive a drop.
CREATE TABLE affidavit.key_events (
    tenant text COLLATE "C",
    key text COLLATE "C",
    position bigint,
    run_id text NOT NULL,
    kind text NOT NULL,
    body text NOT NULL,
    holder text,
    PRIMARY KEY (tenant, key, position)
);

CREATE TABLE affidavit.quotas (
    tenant text COLLATE "C" NOT NULL,
    id text COLLATE "C" PRIMARY KEY,
    first_us bigint NOT NULL,
    revision text NOT NULL,
    terms text NOT NULL
);

CREATE TABLE affidavit.quota_charges (
    tenant text COLLATE "C",
    run_id text COLLATE "C",
    call text COLLATE "C",
    at_us bigint NOT NULL,
    tokens numeric NOT NULL,
    usd numeric NOT NULL,
    drawn_on text NOT NULL,
    in_flight boolean NOT NULL,
    request text,
    PRIMARY KEY (tenant, run_id, call)
);

-- Each use counts in a period of every length, since its quota may be changed to any.
CREATE TABLE affidavit.quota_use (
    quota text COLLATE "C",
    start_us bigint,
    end_us bigint,
    value text COLLATE "C",
    calls numeric NOT NULL,
    tokens numeric NOT NULL,
    usd numeric NOT NULL,
    PRIMARY KEY (quota, start_us, end_us, value)
);
