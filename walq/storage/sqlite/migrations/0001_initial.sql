-- Times are seconds since the epoch. Arguments, results and definitions are JSON text.

CREATE TABLE walq_meta (name TEXT PRIMARY KEY, value INTEGER NOT NULL) WITHOUT ROWID;
INSERT INTO walq_meta VALUES ('version', 0), ('last_id', 0), ('turn', 1);

CREATE TABLE walq_jobs (
    id INTEGER PRIMARY KEY,
    state TEXT NOT NULL,
    queue TEXT NOT NULL,
    task TEXT NOT NULL,
    group_name TEXT NOT NULL DEFAULT '',
    rate_key TEXT NOT NULL DEFAULT '',
    priority INTEGER NOT NULL,
    due REAL NOT NULL,
    enqueued_at REAL NOT NULL,
    scheduled_for REAL,                         -- the first due time, once a retry has moved `due`
    started_at REAL,
    finished_at REAL,
    ttl REAL,                                   -- null once the job has started
    token INTEGER,                              -- the fencing token; set only while running
    worker INTEGER,
    attempts INTEGER NOT NULL DEFAULT 0,
    crashes INTEGER NOT NULL DEFAULT 0,
    suspect INTEGER NOT NULL DEFAULT 0,
    cancel INTEGER NOT NULL DEFAULT 0,          -- cancelled while running
    committed INTEGER NOT NULL DEFAULT 0,       -- its handler's transaction committed, so it must complete
    open_parents INTEGER NOT NULL DEFAULT 0,
    group_limit INTEGER NOT NULL DEFAULT 1,
    unique_key TEXT,
    unique_while TEXT,
    unique_held INTEGER NOT NULL DEFAULT 0,
    size INTEGER,                               -- length of arguments and result, where they are large
    meta TEXT,
    progress TEXT,
    args TEXT NOT NULL,                         -- empty where they are in walq_payloads
    result TEXT
);
CREATE INDEX walq_pending ON walq_jobs (queue, task, group_name, rate_key, priority DESC, due)
    WHERE state = 'pending';
CREATE INDEX walq_others ON walq_jobs (state, queue, coalesce(finished_at, due)) WHERE state <> 'pending';
CREATE INDEX walq_running ON walq_jobs (queue, group_name) WHERE group_name <> '' AND state = 'running';
CREATE INDEX walq_expiring ON walq_jobs (due + ttl) WHERE ttl IS NOT NULL AND state = 'pending';
CREATE UNIQUE INDEX walq_unique ON walq_jobs (task, unique_key) WHERE unique_held = 1;

-- Large arguments, kept apart so that a change of state does not rewrite them.
CREATE TABLE walq_payloads (job INTEGER PRIMARY KEY, args TEXT NOT NULL);

CREATE TABLE walq_errors (
    id INTEGER PRIMARY KEY,
    job INTEGER NOT NULL,
    at REAL NOT NULL,
    attempt INTEGER NOT NULL,
    kind TEXT NOT NULL,
    cause TEXT NOT NULL,
    traceback TEXT NOT NULL
);
CREATE INDEX walq_errors_job ON walq_errors (job);

CREATE TABLE walq_edges (
    parent INTEGER NOT NULL,
    child INTEGER NOT NULL,
    any_end INTEGER NOT NULL,
    open INTEGER NOT NULL,
    PRIMARY KEY (parent, child)
) WITHOUT ROWID;
CREATE INDEX walq_edges_child ON walq_edges (child, parent);

-- See walq/storage/sql/lanes.py.
CREATE TABLE walq_lanes (
    id INTEGER PRIMARY KEY,
    queue TEXT NOT NULL,
    group_name TEXT NOT NULL,
    task TEXT NOT NULL,
    rate_key TEXT NOT NULL,
    grouped INTEGER NOT NULL,
    not_before REAL NOT NULL DEFAULT 0,
    priority INTEGER NOT NULL,
    turn REAL NOT NULL,
    tie INTEGER NOT NULL,
    group_limit INTEGER NOT NULL,
    limit_from INTEGER NOT NULL
);
CREATE UNIQUE INDEX walq_lanes_key ON walq_lanes (queue, group_name, rate_key, task);
CREATE INDEX walq_lanes_groups ON walq_lanes (queue, task, not_before, priority DESC, turn, tie) WHERE grouped = 1;
CREATE INDEX walq_lanes_keyed ON walq_lanes (queue, task, group_name, not_before, priority DESC, turn, tie)
    WHERE grouped = 0;
CREATE INDEX walq_lanes_closed ON walq_lanes (not_before) WHERE not_before > 0;

CREATE VIEW walq_arrivals (queue, group_name, task, rate_key, priority, due, job, group_limit)
    AS SELECT NULL, NULL, NULL, NULL, NULL, NULL, NULL, NULL WHERE 0;
CREATE TRIGGER walq_arrive INSTEAD OF INSERT ON walq_arrivals BEGIN
    INSERT INTO walq_lanes (queue, group_name, task, rate_key, grouped, priority, turn, tie, group_limit, limit_from)
    VALUES (
        new.queue, new.group_name, new.task, new.rate_key, new.rate_key = '', new.priority,
        iif(new.rate_key <> '', new.due, (SELECT value FROM walq_meta WHERE name = 'turn')),
        new.job, new.group_limit, new.job
    )
    ON CONFLICT (queue, group_name, rate_key, task) DO UPDATE SET
        priority = max(priority, new.priority),
        not_before = iif(grouped, 0, not_before),
        turn = iif(NOT grouped AND (-new.priority, new.due, new.job) < (-priority, turn, tie), new.due, turn),
        tie = iif(NOT grouped AND (-new.priority, new.due, new.job) < (-priority, turn, tie), new.job, tie),
        group_limit = iif(new.job > limit_from, new.group_limit, group_limit),
        limit_from = max(limit_from, new.job);
END;

CREATE TABLE walq_group_limits (
    queue TEXT NOT NULL,
    group_name TEXT NOT NULL,
    group_limit INTEGER NOT NULL,
    PRIMARY KEY (queue, group_name)
) WITHOUT ROWID;

-- See walq/storage/sql/rates.py.
CREATE TABLE walq_starts (
    token INTEGER NOT NULL,
    rate_key TEXT NOT NULL,
    at REAL NOT NULL,
    total INTEGER NOT NULL,
    starts INTEGER NOT NULL,
    keep_until REAL NOT NULL,
    jobs TEXT NOT NULL
);
CREATE INDEX walq_starts_window ON walq_starts (rate_key, at, total);
CREATE INDEX walq_starts_claim ON walq_starts (token);
CREATE INDEX walq_starts_old ON walq_starts (keep_until);

-- Spool files that have become jobs and may still be on disk.
CREATE TABLE walq_receipts (receipt TEXT PRIMARY KEY) WITHOUT ROWID;

CREATE TABLE walq_pauses (kind TEXT NOT NULL, name TEXT NOT NULL, PRIMARY KEY (kind, name)) WITHOUT ROWID;

CREATE TABLE walq_workers (
    id INTEGER PRIMARY KEY,
    beat INTEGER NOT NULL,
    seen_at REAL NOT NULL,
    keeper_pid INTEGER NOT NULL,
    info TEXT NOT NULL
);

CREATE TABLE walq_tasks (name TEXT PRIMARY KEY, boot REAL NOT NULL, definition TEXT NOT NULL);

CREATE TABLE walq_schedules (
    name TEXT PRIMARY KEY,
    rule TEXT NOT NULL,
    job TEXT NOT NULL,
    next_at REAL NOT NULL,
    declared INTEGER NOT NULL,
    last_at REAL,
    last_job INTEGER,
    skipped INTEGER NOT NULL DEFAULT 0,
    boot REAL NOT NULL
);

CREATE TABLE walq_tallies (
    at INTEGER NOT NULL,
    queue TEXT NOT NULL,
    task TEXT NOT NULL,
    outcome TEXT NOT NULL,
    bucket INTEGER NOT NULL,
    shard INTEGER NOT NULL,
    runs INTEGER NOT NULL,
    ran REAL NOT NULL,
    waited REAL NOT NULL,
    PRIMARY KEY (at, queue, task, outcome, bucket, shard)
) WITHOUT ROWID;
