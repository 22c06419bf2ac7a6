CREATE TABLE estorno_migrations (
    version    INTEGER PRIMARY KEY,
    applied_at TEXT NOT NULL DEFAULT (strftime('%Y-%m-%dT%H:%M:%fZ', 'now'))
);

-- Tables that applications write, with any SQLite from 3.35 on.

-- Append-only. It has no CHECK, so that a bad event is parked rather than failing the business transaction.
CREATE TABLE estorno_outbox (
    -- Without AUTOINCREMENT, a purge would let new events take numbers that routes have passed.
    seq            INTEGER PRIMARY KEY AUTOINCREMENT,
    created_at     TEXT NOT NULL DEFAULT (strftime('%Y-%m-%dT%H:%M:%fZ', 'now')),
    id             TEXT NOT NULL UNIQUE DEFAULT (lower(
                       hex(randomblob(4)) || '-' || hex(randomblob(2)) || '-4' || substr(hex(randomblob(2)), 2)
                       || '-' || substr('89ab', 1 + (random() & 3), 1) || substr(hex(randomblob(2)), 2)
                       || '-' || hex(randomblob(6)))),
    topic          TEXT NOT NULL,
    key            TEXT,
    type           TEXT,
    content_type   TEXT DEFAULT 'application/json',
    headers        TEXT,
    correlation_id TEXT,
    causation_id   TEXT,
    payload        TEXT,
    payload_bytes  BLOB
);
-- For traces and flows.
CREATE INDEX estorno_outbox_key ON estorno_outbox (key) WHERE key IS NOT NULL;
CREATE INDEX estorno_outbox_correlation_id ON estorno_outbox (correlation_id) WHERE correlation_id IS NOT NULL;
CREATE INDEX estorno_outbox_causation_id ON estorno_outbox (causation_id) WHERE causation_id IS NOT NULL;

CREATE TABLE estorno_inbox (
    consumer     TEXT NOT NULL,
    message_id   TEXT NOT NULL,
    processed_at TEXT NOT NULL DEFAULT (strftime('%Y-%m-%dT%H:%M:%fZ', 'now')),
    PRIMARY KEY (consumer, message_id)
) WITHOUT ROWID;
CREATE INDEX estorno_inbox_processed_at ON estorno_inbox (processed_at);

-- The step guard. The two views below stand in for Postgres's functions of the same names.
CREATE TABLE estorno_steps (
    step_id           TEXT NOT NULL PRIMARY KEY,
    action_status     INTEGER,
    action_body       TEXT,
    compensate_status INTEGER,
    compensate_body   TEXT,
    created_at        TEXT NOT NULL DEFAULT (strftime('%Y-%m-%dT%H:%M:%fZ', 'now'))
);
CREATE INDEX estorno_steps_created_at ON estorno_steps (created_at);

CREATE VIEW estorno_step_begin (step_id, phase, verdict, status, body) AS
SELECT step_id, 'action',
    iif(compensate_status IS NOT NULL, 'skip', iif(action_status IS NULL, 'run', 'replay')),
    iif(compensate_status IS NOT NULL, 422, action_status),
    iif(compensate_status IS NOT NULL, '{"error":"this step was already compensated"}', action_body)
FROM estorno_steps
UNION ALL
SELECT step_id, 'compensate',
    iif(action_status BETWEEN 200 AND 299, iif(compensate_status IS NULL, 'run', 'replay'), 'skip'),
    compensate_status, compensate_body
FROM estorno_steps;

CREATE TRIGGER estorno_on_step_begin INSTEAD OF INSERT ON estorno_step_begin BEGIN
    SELECT RAISE(ABORT, 'step_begin takes the Saga-Step-Id header and the phase, action or compensate')
    WHERE coalesce(NEW.step_id, '') = '' OR coalesce(NEW.phase, '') NOT IN ('action', 'compensate');
    INSERT INTO estorno_steps (step_id) VALUES (NEW.step_id) ON CONFLICT DO NOTHING;
    UPDATE estorno_steps SET compensate_status = 200, compensate_body = '{}'
    WHERE step_id = NEW.step_id AND NEW.phase = 'compensate' AND coalesce(action_status, 0) NOT BETWEEN 200 AND 299;
END;

CREATE VIEW estorno_step_finish (step_id, phase, status, body) AS SELECT NULL, NULL, NULL, NULL WHERE 0;

CREATE TRIGGER estorno_on_step_finish INSTEAD OF INSERT ON estorno_step_finish BEGIN
    -- A stored answer is replayed for ever, so one that asks for a retry would never let the step end.
    SELECT RAISE(ABORT, 'step_finish stores a 2xx, or a 4xx that refuses an action; roll back for anything else')
    WHERE (NEW.status / 100 = 2 OR (NEW.phase = 'action' AND NEW.status / 100 = 4)) IS NOT 1;
    SELECT RAISE(ABORT, 'step_finish must follow a step_begin that said run, in the same transaction')
    WHERE NOT EXISTS (
        SELECT 1 FROM estorno_step_begin WHERE step_id = NEW.step_id AND phase = NEW.phase AND verdict = 'run'
    );
    UPDATE estorno_steps SET action_status = NEW.status, action_body = NEW.body
    WHERE step_id = NEW.step_id AND NEW.phase = 'action';
    UPDATE estorno_steps SET compensate_status = NEW.status, compensate_body = NEW.body
    WHERE step_id = NEW.step_id AND NEW.phase = 'compensate';
END;

CREATE TABLE estorno_idempotency (
    key           TEXT NOT NULL CONSTRAINT "a key has 1 to 255 characters" CHECK (length(key) BETWEEN 1 AND 255),
    scope         TEXT NOT NULL CONSTRAINT "a scope has up to 255 characters" CHECK (length(scope) <= 255),
    fingerprint   TEXT,
    created_at    TEXT NOT NULL DEFAULT (strftime('%Y-%m-%dT%H:%M:%fZ', 'now')),
    -- Null until the request has finished.
    status        INTEGER CONSTRAINT "status is an HTTP status" CHECK (status BETWEEN 100 AND 999),
    -- The proxy's, since its claim commits before the request runs.
    claim         INTEGER,
    node          TEXT,
    running_until TEXT,
    request       TEXT,
    error         TEXT,
    headers       TEXT,
    body          TEXT,
    body_bytes    BLOB,
    PRIMARY KEY (key, scope)
);
CREATE INDEX estorno_idempotency_created_at ON estorno_idempotency (created_at);
CREATE INDEX estorno_idempotency_open ON estorno_idempotency (created_at) WHERE status IS NULL;

CREATE VIEW estorno_saga_start (name, id, input, correlation_id) AS SELECT NULL, NULL, NULL, NULL WHERE 0;

CREATE TRIGGER estorno_on_saga_start INSTEAD OF INSERT ON estorno_saga_start BEGIN
    SELECT RAISE(ABORT, 'saga_start takes a name, an id of 1 to 255 bytes, and JSON of up to 1 MiB')
    WHERE (length(CAST(NEW.name AS BLOB)) BETWEEN 1 AND 64 AND length(CAST(NEW.id AS BLOB)) BETWEEN 1 AND 255
        AND coalesce(length(CAST(NEW.correlation_id AS BLOB)), 0) <= 1024
        AND NEW.name || NEW.id || coalesce(NEW.correlation_id, '') NOT GLOB '*[' || char(1, 45, 31, 127) || ']*'
        AND length(CAST(NEW.input AS BLOB)) <= 1048576 AND json_valid(CAST(NEW.input AS TEXT))
        AND instr(CAST(NEW.name || NEW.id || NEW.input AS BLOB), x'00') = 0) IS NOT 1;
    SELECT RAISE(ABORT, 'a saga with this name and id exists, with another input') FROM estorno_sagas
    WHERE name = NEW.name AND id = CAST(NEW.id AS TEXT) AND json(input) <> json(CAST(NEW.input AS TEXT));
    INSERT INTO estorno_sagas (
        name, id, nonce, shard, definition, correlation_id, input, progress, state, started_at, wake_at
    ) VALUES (
        NEW.name, NEW.id, lower(hex(randomblob(16))), random() & 15, '',
        coalesce(nullif(NEW.correlation_id, ''), NEW.id), CAST(NEW.input AS TEXT), '{}', 'running',
        strftime('%Y-%m-%dT%H:%M:%fZ', 'now'), strftime('%Y-%m-%dT%H:%M:%fZ', 'now')
    ) ON CONFLICT DO NOTHING;
END;

-- Estorno's own tables. They are not an interface: use the commands.

CREATE TABLE estorno_nodes (
    id         TEXT NOT NULL PRIMARY KEY,
    offer      TEXT NOT NULL,
    expires_at TEXT NOT NULL
);

CREATE TABLE estorno_leases (
    name  TEXT NOT NULL PRIMARY KEY,
    node  TEXT NOT NULL,
    token INTEGER NOT NULL
);

CREATE TABLE estorno_routes (
    id       INTEGER PRIMARY KEY AUTOINCREMENT,
    name     TEXT NOT NULL UNIQUE,
    topics   TEXT NOT NULL,
    patterns TEXT NOT NULL,
    -- Set on a route from a broker. Such a route has no patterns, and the broker keeps its cursor.
    broker_group TEXT,
    backlog  INTEGER NOT NULL DEFAULT 0,
    delivered INTEGER NOT NULL DEFAULT 0,
    start_at TEXT,
    -- Events up to this seq came before the route's start.
    start_mark INTEGER NOT NULL DEFAULT 0,
    paused   INTEGER NOT NULL DEFAULT 0,
    error    TEXT,
    -- Counts operators' changes, so that the owner knows to reload.
    revision INTEGER NOT NULL DEFAULT 0,
    -- Counts the owner's commits, so that it notices a database that lost one.
    version  INTEGER NOT NULL DEFAULT 0,
    -- The patterns before the last change of topics, and how far they had come.
    former_patterns TEXT NOT NULL DEFAULT '[]',
    former_mark INTEGER NOT NULL DEFAULT 0,
    -- The cursor. With one writer at a time, events commit in the order of seq.
    last_seq INTEGER NOT NULL DEFAULT 0
);

CREATE TABLE estorno_held (
    route    INTEGER NOT NULL REFERENCES estorno_routes ON DELETE CASCADE,
    position INTEGER NOT NULL,
    lane     INTEGER NOT NULL,
    seq      INTEGER NOT NULL,
    state    TEXT NOT NULL,
    attempts INTEGER NOT NULL,
    retry_at TEXT,
    error    TEXT,
    replayed INTEGER NOT NULL,
    PRIMARY KEY (route, position)
);
CREATE INDEX estorno_held_lane ON estorno_held (route, lane, position);
CREATE INDEX estorno_held_seq ON estorno_held (seq);

-- A held event that came from a broker, which has since been told to forget it.
CREATE TABLE estorno_copies (
    route      INTEGER NOT NULL,
    position   INTEGER NOT NULL,
    created_at TEXT NOT NULL,
    id         TEXT,
    topic      TEXT NOT NULL,
    key        TEXT,
    attributes TEXT NOT NULL,
    payload    BLOB,
    PRIMARY KEY (route, position),
    FOREIGN KEY (route, position) REFERENCES estorno_held ON DELETE CASCADE
);

-- At most one row: the events up to a mark that the routes, with these patterns, do not match.
CREATE TABLE estorno_survey (
    mark     INTEGER PRIMARY KEY,
    patterns TEXT NOT NULL,
    unrouted TEXT NOT NULL
);

CREATE TABLE estorno_replays (
    route INTEGER NOT NULL REFERENCES estorno_routes ON DELETE CASCADE,
    seq   INTEGER NOT NULL,
    PRIMARY KEY (route, seq)
) WITHOUT ROWID;

CREATE TABLE estorno_definitions (
    hash TEXT NOT NULL PRIMARY KEY,
    toml TEXT NOT NULL
);

CREATE TABLE estorno_sagas (
    name           TEXT NOT NULL,
    id             TEXT NOT NULL,
    nonce          TEXT NOT NULL,
    shard          INTEGER NOT NULL,
    definition     TEXT NOT NULL,
    correlation_id TEXT NOT NULL,
    state          TEXT NOT NULL,
    stuck          TEXT,
    version        INTEGER NOT NULL DEFAULT 0,
    started_at     TEXT NOT NULL,
    -- Null once ended.
    wake_at        TEXT,
    ended_at       TEXT,
    takes_replies  INTEGER NOT NULL DEFAULT 0,
    -- A hash of the participant that has no room for its next call.
    waits_for      INTEGER,
    progress       TEXT NOT NULL,
    input          TEXT NOT NULL,
    PRIMARY KEY (name, id)
);
CREATE INDEX estorno_sagas_wake_at ON estorno_sagas (wake_at) WHERE wake_at IS NOT NULL;
-- For lists, counts and retention.
CREATE INDEX estorno_sagas_state ON estorno_sagas (state, name, started_at);
CREATE INDEX estorno_sagas_stuck ON estorno_sagas (name, started_at) WHERE stuck IS NOT NULL;
CREATE INDEX estorno_sagas_in_rust ON estorno_sagas (shard) WHERE shard >= 16 AND wake_at IS NOT NULL;
CREATE INDEX estorno_sagas_correlation_id ON estorno_sagas (correlation_id) WHERE correlation_id <> id;
CREATE INDEX estorno_sagas_nonce ON estorno_sagas (nonce) WHERE takes_replies;
CREATE INDEX estorno_sagas_waits_for ON estorno_sagas (waits_for, started_at) WHERE waits_for IS NOT NULL;

-- Sagas defined in Rust, so that commands without the code can start them.
CREATE TABLE estorno_published (
    name TEXT NOT NULL PRIMARY KEY,
    hash TEXT NOT NULL
);

-- Replies, signals and repairs. The saga's owner deletes each in the commit that applies it.
CREATE TABLE estorno_mail (
    seq  INTEGER PRIMARY KEY AUTOINCREMENT,
    name TEXT NOT NULL,
    id   TEXT NOT NULL,
    body TEXT NOT NULL,
    FOREIGN KEY (name, id) REFERENCES estorno_sagas ON DELETE CASCADE
);
CREATE INDEX estorno_mail_saga ON estorno_mail (name, id, seq);

-- The older parts of a long timeline.
CREATE TABLE estorno_history (
    name    TEXT NOT NULL,
    id      TEXT NOT NULL,
    version INTEGER NOT NULL,
    entries TEXT NOT NULL,
    PRIMARY KEY (name, id, version),
    FOREIGN KEY (name, id) REFERENCES estorno_sagas ON DELETE CASCADE
);

-- The instances of flows.
CREATE TABLE estorno_flows (
    correlation_id TEXT NOT NULL,
    flow           TEXT NOT NULL,
    state          TEXT NOT NULL,
    start_event    TEXT NOT NULL,
    key            TEXT,
    started_at     TEXT NOT NULL,
    deadline_at    TEXT NOT NULL,
    ended_at       TEXT,
    -- When its services are next asked. Null once ended.
    look_at        TEXT,
    seen           TEXT NOT NULL,
    note           TEXT,
    PRIMARY KEY (correlation_id, flow)
);
CREATE INDEX estorno_flows_look_at ON estorno_flows (flow, look_at) WHERE look_at IS NOT NULL;
CREATE INDEX estorno_flows_state ON estorno_flows (state, flow, started_at);
-- With only the time in it, SQLite sorts the whole table for a list.
CREATE INDEX estorno_flows_started_at ON estorno_flows (started_at, correlation_id, flow);

-- Replies that name no saga's call.
CREATE TABLE estorno_strays (
    seq         INTEGER PRIMARY KEY,
    received_at TEXT NOT NULL,
    event_id    TEXT,
    reply_to    TEXT,
    body        TEXT NOT NULL
);
CREATE INDEX estorno_strays_received_at ON estorno_strays (received_at);

INSERT INTO estorno_migrations (version) VALUES (1);
