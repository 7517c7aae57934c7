-- The same tables as in SQLite, whose migration explains the columns.
-- Names compare as bytes, so that a change of the server's locale cannot disorder an index.

CREATE TABLE walq_meta (name text COLLATE "C" PRIMARY KEY, value bigint NOT NULL);
INSERT INTO walq_meta VALUES ('version', 0), ('turn', 1), ('identity', (random() * 4e18)::bigint);

CREATE TABLE walq_jobs (
    id bigserial PRIMARY KEY,
    state text COLLATE "C" NOT NULL,
    queue text COLLATE "C" NOT NULL,
    task text COLLATE "C" NOT NULL,
    group_name text COLLATE "C" NOT NULL DEFAULT '',
    rate_key text COLLATE "C" NOT NULL DEFAULT '',
    priority integer NOT NULL,
    due float8 NOT NULL,
    enqueued_at float8 NOT NULL,
    scheduled_for float8,
    started_at float8,
    finished_at float8,
    ttl float8,
    token bigint,
    worker bigint,
    attempts integer NOT NULL DEFAULT 0,
    crashes integer NOT NULL DEFAULT 0,
    suspect smallint NOT NULL DEFAULT 0,
    cancel smallint NOT NULL DEFAULT 0,
    committed smallint NOT NULL DEFAULT 0,
    open_parents integer NOT NULL DEFAULT 0,
    group_limit integer NOT NULL DEFAULT 1,
    unique_key text COLLATE "C",
    unique_while text,
    unique_held smallint NOT NULL DEFAULT 0,
    size integer,
    meta text,
    progress text,
    args text NOT NULL,
    result text
) WITH (autovacuum_vacuum_scale_factor = 0.01, autovacuum_analyze_scale_factor = 0.02, autovacuum_vacuum_cost_delay = 0);
CREATE INDEX walq_pending ON walq_jobs (queue, task, group_name, rate_key, priority DESC, due, id)
    WHERE state = 'pending';
CREATE INDEX walq_others ON walq_jobs (state, queue, coalesce(finished_at, due), id) WHERE state <> 'pending';
CREATE INDEX walq_running ON walq_jobs (queue, group_name) WHERE group_name <> '' AND state = 'running';
CREATE INDEX walq_expiring ON walq_jobs ((due + ttl)) WHERE ttl IS NOT NULL AND state = 'pending';
-- Here and in walq_lanes_key, the column that is matched to a list leads: elsewhere the planner may not seek by it.
CREATE UNIQUE INDEX walq_unique ON walq_jobs (unique_key, task) WHERE unique_held = 1;

CREATE TABLE walq_payloads (job bigint PRIMARY KEY, args text NOT NULL);

CREATE TABLE walq_errors (
    id bigserial PRIMARY KEY,
    job bigint NOT NULL,
    at float8 NOT NULL,
    attempt integer NOT NULL,
    kind text NOT NULL,
    cause text NOT NULL,
    traceback text NOT NULL
);
CREATE INDEX walq_errors_job ON walq_errors (job, id);

CREATE TABLE walq_edges (
    parent bigint NOT NULL,
    child bigint NOT NULL,
    any_end smallint NOT NULL,
    open smallint NOT NULL,
    PRIMARY KEY (parent, child)
);
CREATE INDEX walq_edges_child ON walq_edges (child, parent);

-- Parents that were given a dependent in a caller's transaction, and may have ended without seeing it.
CREATE TABLE walq_rechecks (parent bigint NOT NULL);
CREATE INDEX walq_rechecks_parent ON walq_rechecks (parent);

CREATE TABLE walq_lanes (
    id bigserial PRIMARY KEY,
    queue text COLLATE "C" NOT NULL,
    group_name text COLLATE "C" NOT NULL,
    task text COLLATE "C" NOT NULL,
    rate_key text COLLATE "C" NOT NULL,
    grouped smallint NOT NULL,
    not_before float8 NOT NULL DEFAULT 0,
    priority integer NOT NULL,
    turn float8 NOT NULL,
    tie bigint NOT NULL,
    group_limit integer NOT NULL,
    limit_from bigint NOT NULL
) WITH (autovacuum_vacuum_scale_factor = 0.01, autovacuum_vacuum_cost_delay = 0);
CREATE UNIQUE INDEX walq_lanes_key ON walq_lanes (group_name, queue, rate_key, task);
CREATE INDEX walq_lanes_groups ON walq_lanes (queue, task, not_before, priority DESC, turn, tie) WHERE grouped = 1;
CREATE INDEX walq_lanes_keyed ON walq_lanes (queue, task, group_name, not_before, priority DESC, turn, tie)
    WHERE grouped = 0;
CREATE INDEX walq_lanes_closed ON walq_lanes (not_before) WHERE not_before > 0;

-- Producers only append here, so a long transaction of theirs holds no lane against the workers.
-- A negative job has left its lane.
CREATE TABLE walq_arrivals (
    queue text COLLATE "C" NOT NULL,
    group_name text COLLATE "C" NOT NULL,
    task text COLLATE "C" NOT NULL,
    rate_key text COLLATE "C" NOT NULL,
    priority integer NOT NULL,
    due float8 NOT NULL,
    job bigint NOT NULL,
    group_limit integer NOT NULL
);
CREATE INDEX walq_arrivals_job ON walq_arrivals (job);

-- Counting a group's running jobs and then claiming is safe only under this lock; SKIP LOCKED is not enough.
-- Returns the lanes that jobs have left, for the caller to refresh.
CREATE FUNCTION walq_lock_lanes() RETURNS SETOF bigint LANGUAGE plpgsql AS $$
BEGIN
    PERFORM pg_advisory_xact_lock('walq_lanes'::regclass::oid::integer, 0);
    WITH arrived AS (DELETE FROM walq_arrivals WHERE job > 0 RETURNING *)
    INSERT INTO walq_lanes AS l
        (queue, group_name, task, rate_key, grouped, priority, turn, tie, group_limit, limit_from)
    SELECT queue, group_name, task, rate_key, (rate_key = '')::integer, max(priority),
        CASE WHEN rate_key <> '' THEN (array_agg(due ORDER BY priority DESC, due, job))[1]
            ELSE (SELECT value FROM walq_meta WHERE name = 'turn') END,
        CASE WHEN rate_key <> '' THEN (array_agg(job ORDER BY priority DESC, due, job))[1] ELSE min(job) END,
        (array_agg(group_limit ORDER BY job DESC))[1], max(job)
    FROM arrived GROUP BY queue, group_name, task, rate_key
    ON CONFLICT (queue, group_name, rate_key, task) DO UPDATE SET
        priority = greatest(l.priority, excluded.priority),
        not_before = CASE WHEN l.grouped = 1 THEN 0 ELSE l.not_before END,
        turn = CASE WHEN l.grouped = 0 AND (-excluded.priority, excluded.turn, excluded.tie) < (-l.priority, l.turn, l.tie)
            THEN excluded.turn ELSE l.turn END,
        tie = CASE WHEN l.grouped = 0 AND (-excluded.priority, excluded.turn, excluded.tie) < (-l.priority, l.turn, l.tie)
            THEN excluded.tie ELSE l.tie END,
        group_limit = CASE WHEN excluded.limit_from > l.limit_from THEN excluded.group_limit ELSE l.group_limit END,
        limit_from = greatest(l.limit_from, excluded.limit_from);
    RETURN QUERY WITH departed AS (DELETE FROM walq_arrivals WHERE job < 0 RETURNING *)
    SELECT (SELECT l.id FROM walq_lanes AS l WHERE l.group_name = d.group_name AND l.queue = d.queue
        AND l.rate_key = d.rate_key AND l.task = d.task) FROM departed AS d;
END
$$;

CREATE TABLE walq_group_limits (
    queue text COLLATE "C" NOT NULL,
    group_name text COLLATE "C" NOT NULL,
    group_limit integer NOT NULL,
    PRIMARY KEY (queue, group_name)
);

CREATE TABLE walq_starts (
    token bigint NOT NULL,
    rate_key text COLLATE "C" NOT NULL,
    at float8 NOT NULL,
    total bigint NOT NULL,
    starts integer NOT NULL,
    keep_until float8 NOT NULL,
    jobs text NOT NULL
);
CREATE INDEX walq_starts_window ON walq_starts (rate_key, at, total);
CREATE INDEX walq_starts_claim ON walq_starts (token);
CREATE INDEX walq_starts_old ON walq_starts (keep_until);

CREATE TABLE walq_receipts (receipt text COLLATE "C" PRIMARY KEY);

CREATE TABLE walq_pauses (kind text NOT NULL, name text COLLATE "C" NOT NULL, PRIMARY KEY (kind, name));

CREATE TABLE walq_workers (
    id bigint PRIMARY KEY,
    beat bigint NOT NULL,
    seen_at float8 NOT NULL,
    keeper_pid integer NOT NULL,
    info text NOT NULL
) WITH (fillfactor = 30);

CREATE TABLE walq_tasks (name text COLLATE "C" PRIMARY KEY, boot float8 NOT NULL, definition text NOT NULL);

CREATE TABLE walq_schedules (
    name text COLLATE "C" PRIMARY KEY,
    rule text NOT NULL,
    job text NOT NULL,
    next_at float8 NOT NULL,
    declared smallint NOT NULL,
    last_at float8,
    last_job bigint,
    skipped bigint NOT NULL DEFAULT 0,
    boot float8 NOT NULL
);

CREATE TABLE walq_tallies (
    at bigint NOT NULL,
    queue text COLLATE "C" NOT NULL,
    task text COLLATE "C" NOT NULL,
    outcome text NOT NULL,
    bucket smallint NOT NULL,
    shard smallint NOT NULL,
    runs bigint NOT NULL,
    ran float8 NOT NULL,
    waited float8 NOT NULL,
    PRIMARY KEY (at, queue, task, outcome, bucket, shard)
) WITH (fillfactor = 70);
