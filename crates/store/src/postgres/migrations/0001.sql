CREATE SCHEMA IF NOT EXISTS estorno;

CREATE TABLE estorno.migrations (
    version    integer PRIMARY KEY,
    applied_at timestamptz NOT NULL DEFAULT now()
);

-- Tables that applications write.

-- Append-only. It has no CHECK, so that a bad event is parked rather than failing the business transaction.
CREATE TABLE estorno.outbox (
    -- CACHE 1 makes seq follow the order of inserts across sessions.
    seq            bigint GENERATED ALWAYS AS IDENTITY (CACHE 1) PRIMARY KEY,
    txid           xid8 NOT NULL DEFAULT pg_current_xact_id(),
    created_at     timestamptz NOT NULL DEFAULT clock_timestamp(),
    id             text NOT NULL DEFAULT gen_random_uuid()::text UNIQUE,
    topic          text NOT NULL,
    key            text,
    type           text,
    content_type   text DEFAULT 'application/json',
    headers        text,
    correlation_id text,
    causation_id   text,
    payload        text,
    payload_bytes  bytea
);
CREATE INDEX outbox_txid ON estorno.outbox (txid, seq);
-- For traces and flows. Of a hash, since a long value would not fit an index, and would fail the insert.
CREATE INDEX outbox_key ON estorno.outbox (hashtext(key)) WHERE key IS NOT NULL;
CREATE INDEX outbox_correlation_id ON estorno.outbox (hashtext(correlation_id)) WHERE correlation_id IS NOT NULL;
CREATE INDEX outbox_causation_id ON estorno.outbox (hashtext(causation_id)) WHERE causation_id IS NOT NULL;
-- The planner takes no statistics from a partial index, and without any it scans a large table instead.
CREATE STATISTICS estorno.outbox_key ON (hashtext(key)) FROM estorno.outbox;
CREATE STATISTICS estorno.outbox_correlation_id ON (hashtext(correlation_id)) FROM estorno.outbox;
CREATE STATISTICS estorno.outbox_causation_id ON (hashtext(causation_id)) FROM estorno.outbox;

CREATE TABLE estorno.inbox (
    consumer     text NOT NULL,
    message_id   text NOT NULL,
    processed_at timestamptz NOT NULL DEFAULT now(),
    PRIMARY KEY (consumer, message_id)
);
CREATE INDEX inbox_processed_at ON estorno.inbox (processed_at);

-- The step guard. Both phases share one row, so that they queue on its lock.
CREATE TABLE estorno.steps (
    step_id           text PRIMARY KEY,
    action_status     integer,
    action_body       text,
    compensate_status integer,
    compensate_body   text,
    created_at        timestamptz NOT NULL DEFAULT now()
);
CREATE INDEX steps_created_at ON estorno.steps (created_at);

CREATE FUNCTION estorno.step_begin(step_id text, phase text, OUT verdict text, OUT status integer, OUT body text)
LANGUAGE plpgsql AS $$
DECLARE
    step estorno.steps;
BEGIN
    IF coalesce(step_id, '') = '' OR phase IS NULL OR phase NOT IN ('action', 'compensate') THEN
        RAISE invalid_parameter_value
            USING MESSAGE = 'step_begin takes the Saga-Step-Id header and the phase, action or compensate';
    END IF;
    -- An update and not only a lock, so that a stricter isolation level sees the conflict.
    INSERT INTO estorno.steps AS s (step_id) VALUES (step_begin.step_id)
        ON CONFLICT ON CONSTRAINT steps_pkey DO UPDATE SET action_status = s.action_status
        RETURNING s.* INTO step;
    IF phase = 'action' AND step.compensate_status IS NOT NULL THEN
        SELECT 'skip', 422, '{"error":"this step was already compensated"}' INTO verdict, status, body;
    ELSIF phase = 'action' AND step.action_status IS NOT NULL THEN
        SELECT 'replay', step.action_status, step.action_body INTO verdict, status, body;
    ELSIF phase = 'compensate' AND coalesce(step.action_status, 0) NOT BETWEEN 200 AND 299 THEN
        UPDATE estorno.steps s SET compensate_status = 200 WHERE s.step_id = step.step_id;
        SELECT 'skip', 200, '{}' INTO verdict, status, body;
    ELSIF phase = 'compensate' AND step.compensate_status IS NOT NULL THEN
        SELECT 'replay', step.compensate_status, step.compensate_body INTO verdict, status, body;
    ELSE
        verdict := 'run';
    END IF;
END $$;

CREATE FUNCTION estorno.step_finish(step_id text, phase text, status integer, body text) RETURNS boolean
LANGUAGE plpgsql AS $$
BEGIN
    -- A stored answer is replayed for ever, so one that asks for a retry would never let the step end.
    IF (status BETWEEN 200 AND 299 OR (phase = 'action' AND status BETWEEN 400 AND 499)) IS NOT TRUE THEN
        RAISE invalid_parameter_value
            USING MESSAGE = 'step_finish stores a 2xx, or a 4xx that refuses an action; roll back for anything else';
    END IF;
    IF phase = 'action' THEN
        UPDATE estorno.steps s SET action_status = status, action_body = body
        WHERE s.step_id = step_finish.step_id AND s.action_status IS NULL AND s.compensate_status IS NULL;
    ELSIF phase = 'compensate' THEN
        UPDATE estorno.steps s SET compensate_status = status, compensate_body = body
        WHERE s.step_id = step_finish.step_id AND s.action_status IS NOT NULL AND s.compensate_status IS NULL;
    END IF;
    IF NOT FOUND THEN
        RAISE object_not_in_prerequisite_state
            USING MESSAGE = 'step_finish must follow a step_begin that said run, in the same transaction';
    END IF;
    RETURN true;
END $$;

CREATE TABLE estorno.idempotency (
    key           text NOT NULL,
    scope         text NOT NULL,
    fingerprint   text,
    created_at    timestamptz NOT NULL DEFAULT now(),
    -- Null until the request has finished.
    status        integer,
    headers       text,
    body          text,
    body_bytes    bytea,
    -- The proxy's, since its claim commits before the request runs.
    claim         bigint,
    node          text,
    running_until timestamptz,
    request       text,
    error         text,
    PRIMARY KEY (key, scope)
);
CREATE INDEX idempotency_created_at ON estorno.idempotency (created_at);
CREATE INDEX idempotency_open ON estorno.idempotency (created_at) WHERE status IS NULL;

CREATE FUNCTION estorno.idempotency_begin(
    scope text, key text, fingerprint text, OUT verdict text, OUT status integer, OUT body text
) LANGUAGE plpgsql AS $$
DECLARE
    earlier estorno.idempotency;
BEGIN
    IF (length(key) BETWEEN 1 AND 255 AND length(scope) <= 255) IS NOT TRUE THEN
        RAISE invalid_parameter_value
            USING MESSAGE = 'idempotency_begin takes a scope of up to 255 characters, and a key of 1 to 255';
    END IF;
    LOOP
        SELECT * INTO earlier FROM estorno.idempotency i
        WHERE i.key = idempotency_begin.key AND i.scope = idempotency_begin.scope;
        EXIT WHEN FOUND;
        -- The first request's row is not visible yet, and inserting would wait for it.
        IF NOT pg_try_advisory_xact_lock(hashtextextended(key, hashtextextended(scope, 0))) THEN
            verdict := 'busy';
            RETURN;
        END IF;
        INSERT INTO estorno.idempotency (key, scope, fingerprint) VALUES (key, scope, fingerprint)
            ON CONFLICT DO NOTHING;
        IF FOUND THEN
            verdict := 'run';
            RETURN;
        END IF;
    END LOOP;
    IF earlier.fingerprint IS DISTINCT FROM fingerprint THEN
        verdict := 'mismatch';
    ELSIF earlier.status IS NULL THEN
        verdict := 'busy';
    ELSE
        SELECT 'replay', earlier.status, earlier.body INTO verdict, status, body;
    END IF;
END $$;

CREATE FUNCTION estorno.idempotency_finish(
    scope text, key text, status integer, body text, headers text DEFAULT NULL, body_bytes bytea DEFAULT NULL
) RETURNS boolean LANGUAGE plpgsql AS $$
#variable_conflict use_variable
BEGIN
    IF (status BETWEEN 100 AND 999) IS NOT TRUE THEN
        RAISE invalid_parameter_value USING MESSAGE = 'idempotency_finish takes an HTTP status';
    END IF;
    -- coalesce keeps the plan on the primary key: the index of open keys fills with dead entries.
    UPDATE estorno.idempotency i SET status = status, body = body, headers = headers, body_bytes = body_bytes
    WHERE i.key = key AND i.scope = scope AND coalesce(i.status, 0) = 0;
    IF NOT FOUND THEN
        RAISE object_not_in_prerequisite_state
            USING MESSAGE = 'idempotency_finish must follow an idempotency_begin that said run, in the same transaction';
    END IF;
    RETURN true;
END $$;

-- It runs with its owner's rights, so that an application needs none on the table of sagas.
CREATE FUNCTION estorno.saga_start(name text, id text, input text, correlation_id text DEFAULT NULL) RETURNS boolean
LANGUAGE plpgsql SECURITY DEFINER SET search_path = pg_catalog, pg_temp AS $$
#variable_conflict use_variable
DECLARE
    earlier text;
BEGIN
    IF (octet_length(name) BETWEEN 1 AND 64 AND octet_length(id) BETWEEN 1 AND 255
        AND coalesce(octet_length(correlation_id), 0) <= 1024 AND concat(name, id, correlation_id) !~ '[[:cntrl:]]'
        AND octet_length(input) <= 1048576 AND input::json IS NOT NULL) IS NOT TRUE
    THEN
        RAISE invalid_parameter_value
            USING MESSAGE = 'saga_start takes a name, an id of 1 to 255 bytes, and JSON of up to 1 MiB';
    END IF;
    INSERT INTO estorno.sagas (
        name, id, nonce, shard, definition, correlation_id, input, progress, state, started_at, wake_at
    ) VALUES (
        name, id, replace(gen_random_uuid()::text, '-', ''), floor(random() * 16), '',
        coalesce(nullif(correlation_id, ''), id), input, '{}', 'running', clock_timestamp(), clock_timestamp()
    ) ON CONFLICT DO NOTHING;
    IF FOUND THEN
        RETURN true;
    END IF;
    SELECT s.input INTO earlier FROM estorno.sagas s WHERE s.name = name AND s.id = id;
    IF earlier <> input AND earlier::jsonb <> input::jsonb THEN
        RAISE unique_violation USING MESSAGE = 'a saga with this name and id exists, with another input';
    END IF;
    RETURN false;
END $$;
REVOKE ALL ON FUNCTION estorno.saga_start FROM PUBLIC;

-- Estorno's own tables. They are not an interface: use the commands.

-- Two rows that each hold their own xmin. A physical copy and pg_upgrade keep it. A dump or logical replication
-- writes both in one transaction, so at least one no longer does.
CREATE TABLE estorno.origin (
    id     uuid PRIMARY KEY DEFAULT gen_random_uuid(),
    writer xid,
    -- New in each copy. Every cursor bears the one under which it was made.
    era    text NOT NULL
);

CREATE FUNCTION estorno.era() RETURNS text LANGUAGE sql STABLE AS $$ SELECT min(era) FROM estorno.origin $$;

CREATE FUNCTION estorno.mark_origin(new_era text) RETURNS boolean LANGUAGE plpgsql AS $$
BEGIN
    FOR mark IN 1..2 LOOP
        BEGIN
            INSERT INTO estorno.origin (era) VALUES (new_era);
            UPDATE estorno.origin SET writer = xmin WHERE writer IS NULL;
        -- A handler gives the block a transaction id of its own.
        EXCEPTION WHEN unique_violation THEN
            RAISE;
        END;
    END LOOP;
    RETURN true;
END $$;
DO $$ BEGIN PERFORM estorno.mark_origin(gen_random_uuid()::text); END $$;

-- In a copy, the stored snapshots would hide events.
CREATE FUNCTION estorno.check_origin() RETURNS boolean LANGUAGE plpgsql STABLE AS $$
BEGIN
    IF EXISTS (SELECT FROM estorno.origin WHERE writer <> xmin) THEN
        RAISE 'this database is a copy: run estorno migrate' USING ERRCODE = 'ES001';
    END IF;
    RETURN true;
END $$;

CREATE TABLE estorno.nodes (
    id         text PRIMARY KEY,
    offer      text NOT NULL,
    expires_at timestamptz NOT NULL
);

CREATE TABLE estorno.leases (
    name  text PRIMARY KEY,
    node  text NOT NULL,
    token bigint NOT NULL
);

CREATE TABLE estorno.routes (
    id            bigint GENERATED ALWAYS AS IDENTITY PRIMARY KEY,
    name          text NOT NULL UNIQUE,
    topics        text NOT NULL,
    patterns      text[] NOT NULL,
    -- Set on a route from a broker. Such a route has no patterns, and the broker keeps its cursor.
    broker_group  text,
    backlog       bigint NOT NULL DEFAULT 0,
    delivered     bigint NOT NULL DEFAULT 0,
    start_at      timestamptz,
    -- What it sees came before the route's start.
    start_mark    pg_snapshot NOT NULL DEFAULT '1:1:',
    paused        boolean NOT NULL DEFAULT false,
    error         text,
    -- Counts operators' changes, so that the owner knows to reload.
    revision      bigint NOT NULL DEFAULT 0,
    -- Counts the owner's commits, so that it notices a database that lost one.
    version       bigint NOT NULL DEFAULT 0,
    -- The cursor has passed all that done_snapshot sees, and up to last_seq all that open_snapshot sees.
    done_snapshot pg_snapshot NOT NULL DEFAULT '1:1:',
    open_snapshot pg_snapshot NOT NULL DEFAULT '1:1:',
    last_seq      bigint NOT NULL DEFAULT 0,
    -- In a copy of the database, these tell the rows that the cursor has met from those written since.
    seq_at_commit  bigint,
    time_at_commit timestamptz,
    era            text DEFAULT estorno.era(),
    -- The patterns before the last change of topics, and how far they had come.
    former_patterns text[] NOT NULL DEFAULT '{}',
    former_mark     pg_snapshot NOT NULL DEFAULT '1:1:'
);

CREATE TABLE estorno.held (
    route    bigint NOT NULL REFERENCES estorno.routes ON DELETE CASCADE,
    position bigint NOT NULL,
    lane     bigint NOT NULL,
    seq      bigint NOT NULL,
    state    text NOT NULL,
    attempts bigint NOT NULL,
    retry_at timestamptz,
    error    text,
    replayed boolean NOT NULL,
    PRIMARY KEY (route, position)
);
CREATE INDEX held_lane ON estorno.held (route, lane, position);
CREATE INDEX held_seq ON estorno.held (seq);

-- A held event that came from a broker, which has since been told to forget it.
CREATE TABLE estorno.copies (
    route      bigint NOT NULL,
    position   bigint NOT NULL,
    created_at timestamptz NOT NULL,
    id         text,
    topic      text NOT NULL,
    key        text,
    attributes text NOT NULL,
    payload    bytea,
    PRIMARY KEY (route, position),
    FOREIGN KEY (route, position) REFERENCES estorno.held ON DELETE CASCADE
);

-- At most one row: the events up to a mark that the routes, with these patterns, do not match.
CREATE TABLE estorno.survey (
    mark     bigint PRIMARY KEY,
    patterns text NOT NULL,
    unrouted text NOT NULL
);

CREATE TABLE estorno.replays (
    route bigint NOT NULL REFERENCES estorno.routes ON DELETE CASCADE,
    seq   bigint NOT NULL,
    PRIMARY KEY (route, seq)
);

-- One row.
CREATE TABLE estorno.capture (
    -- The publication for which the slot was made. Null while no slot should exist.
    publication bigint,
    error       text,
    loss        text,
    lost_at     timestamptz,
    -- Raised to force a commit into the WAL, and so that only one node adopts a copy.
    flushes     bigint PRIMARY KEY
);
INSERT INTO estorno.capture (flushes) VALUES (0);

-- An application's own outbox table, whose rows are copied into Estorno's.
CREATE TABLE estorno.sources (
    id                     bigint GENERATED ALWAYS AS IDENTITY PRIMARY KEY,
    name                   text NOT NULL UNIQUE,
    table_oid              bigint NOT NULL,
    -- Keeps the ids that are made for its rows apart from those of every other source.
    salt                   text NOT NULL,
    start_at               timestamptz,
    deleted_by_application boolean NOT NULL,
    version                bigint NOT NULL DEFAULT 0,
    -- What it sees has been copied.
    done                   pg_snapshot NOT NULL,
    -- Every row that done does not see has an estorno_txid.
    stamped                boolean NOT NULL DEFAULT false,
    -- The WAL has all the rest, while the slot is not past lsn and the table keeps this place in the publication.
    lsn                    bigint,
    membership             bigint,
    gap                    text,
    era                    text DEFAULT estorno.era(),
    is_from_a_copy         boolean NOT NULL DEFAULT false
);

-- A source's row that must not be copied again: it waits to be marked as sent or, with no event, is from before the start.
CREATE TABLE estorno.imports (
    source   bigint NOT NULL,
    row_id   text NOT NULL,
    event_id text,
    PRIMARY KEY (source, row_id)
);
CREATE INDEX imports_unsent ON estorno.imports (source) WHERE event_id IS NOT NULL;

CREATE TABLE estorno.definitions (
    hash text PRIMARY KEY,
    toml text NOT NULL
);

-- JSON is kept as text: jsonb refuses \u0000, and one saga's value must not fail a shared commit.
CREATE TABLE estorno.sagas (
    name           text NOT NULL,
    id             text NOT NULL,
    nonce          text NOT NULL,
    shard          bigint NOT NULL,
    definition     text NOT NULL,
    correlation_id text NOT NULL,
    input          text NOT NULL,
    progress       text NOT NULL,
    state          text NOT NULL,
    stuck          text,
    version        bigint NOT NULL DEFAULT 0,
    started_at     timestamptz NOT NULL,
    -- Null once ended. It stays put while the saga runs, so most updates touch no index.
    wake_at        timestamptz,
    ended_at       timestamptz,
    takes_replies  boolean NOT NULL DEFAULT false,
    -- A hash of the participant that has no room for its next call.
    waits_for      bigint,
    PRIMARY KEY (name, id)
-- A row about doubles as its saga runs, and an update that stays in its page touches no index.
) WITH (fillfactor = 50);
CREATE INDEX sagas_wake_at ON estorno.sagas (wake_at) WHERE wake_at IS NOT NULL;
-- For lists, counts and retention.
CREATE INDEX sagas_state ON estorno.sagas (state, name, started_at);
CREATE INDEX sagas_stuck ON estorno.sagas (name, started_at) WHERE stuck IS NOT NULL;
CREATE INDEX sagas_in_rust ON estorno.sagas (shard) WHERE shard >= 16 AND wake_at IS NOT NULL;
CREATE INDEX sagas_correlation_id ON estorno.sagas (correlation_id) WHERE correlation_id <> id;
CREATE INDEX sagas_nonce ON estorno.sagas (nonce) WHERE takes_replies;
CREATE INDEX sagas_waits_for ON estorno.sagas (waits_for, started_at) WHERE waits_for IS NOT NULL;

-- Sagas defined in Rust, so that nodes and commands without the code can start them.
CREATE TABLE estorno.published (
    name text PRIMARY KEY,
    hash text NOT NULL
);

-- Replies, signals and repairs. The saga's owner deletes each in the commit that applies it.
CREATE TABLE estorno.mail (
    seq  bigint GENERATED ALWAYS AS IDENTITY PRIMARY KEY,
    name text NOT NULL,
    id   text NOT NULL,
    body text NOT NULL,
    FOREIGN KEY (name, id) REFERENCES estorno.sagas ON DELETE CASCADE
);
CREATE INDEX mail_saga ON estorno.mail (name, id, seq);

-- The older parts of a long timeline.
CREATE TABLE estorno.history (
    name    text NOT NULL,
    id      text NOT NULL,
    version bigint NOT NULL,
    entries text NOT NULL,
    PRIMARY KEY (name, id, version),
    FOREIGN KEY (name, id) REFERENCES estorno.sagas ON DELETE CASCADE
);

-- The instances of flows.
CREATE TABLE estorno.flows (
    correlation_id text NOT NULL,
    flow           text NOT NULL,
    state          text NOT NULL,
    start_event    text NOT NULL,
    key            text,
    started_at     timestamptz NOT NULL,
    deadline_at    timestamptz NOT NULL,
    ended_at       timestamptz,
    -- When its services are next asked. Null once ended.
    look_at        timestamptz,
    seen           text NOT NULL,
    note           text,
    PRIMARY KEY (correlation_id, flow)
);
CREATE INDEX flows_look_at ON estorno.flows (flow, look_at) WHERE look_at IS NOT NULL;
CREATE INDEX flows_state ON estorno.flows (state, flow, started_at);
CREATE INDEX flows_started_at ON estorno.flows (started_at);

-- Replies that name no saga's call.
CREATE TABLE estorno.strays (
    seq         bigint GENERATED ALWAYS AS IDENTITY PRIMARY KEY,
    received_at timestamptz NOT NULL,
    event_id    text,
    reply_to    text,
    body        text NOT NULL
);
CREATE INDEX strays_received_at ON estorno.strays (received_at);

CREATE FUNCTION estorno.clock(offset_ms bigint) RETURNS timestamptz LANGUAGE sql STABLE AS $$
    SELECT statement_timestamp() + offset_ms * interval '1 millisecond'
$$;

-- Returns the tokens that still hold a lease, and keeps a takeover waiting until this transaction ends.
CREATE FUNCTION estorno.fence(tokens bigint[]) RETURNS bigint[] LANGUAGE plpgsql AS $$
BEGIN
    PERFORM estorno.check_origin();
    IF current_setting('synchronous_commit') = 'off' THEN
        PERFORM set_config('synchronous_commit', 'on', true);
    END IF;
    RETURN ARRAY(SELECT token FROM estorno.leases WHERE token = ANY (tokens) ORDER BY name FOR SHARE);
END $$;

-- Applies a group of transitions, and returns the nonces of those that took. It is a function so that its plans are
-- kept. The settings hold them to the primary key, since they may be made while the table is empty.
-- The arrays are unnested in a select list, because in FROM each would first be copied to a store of its own.
CREATE FUNCTION estorno.write_sagas(
    names text[], ids text[], nonces text[], shards bigint[], definitions text[], correlation_ids text[], inputs text[],
    starts timestamptz[], progresses text[], states text[], stucks text[], wakes timestamptz[], ends timestamptz[],
    take_replies boolean[], waits bigint[], versions bigint[], tokens bigint[]
) RETURNS SETOF text LANGUAGE plpgsql
SET plan_cache_mode = force_generic_plan SET enable_seqscan = off SET enable_hashjoin = off SET enable_mergejoin = off
SET enable_sort = off SET jit = off AS $$
DECLARE
    held bigint[] := estorno.fence(tokens);
BEGIN
    IF 0 = ANY (versions) THEN
        RETURN QUERY INSERT INTO estorno.sagas (
            name, id, nonce, shard, definition, correlation_id, input, started_at, progress, state, stuck, wake_at,
            ended_at, takes_replies, waits_for
        ) SELECT name, id, nonce, shard, definition, correlation_id, input, started_at, progress, state, stuck, wake_at,
            ended_at, takes_replies, waits_for
        FROM (
            SELECT unnest(names), unnest(ids), unnest(nonces), unnest(shards), unnest(definitions), unnest(correlation_ids),
                unnest(inputs), unnest(starts), unnest(progresses), unnest(states), unnest(stucks), unnest(wakes),
                unnest(ends), unnest(take_replies), unnest(waits), unnest(versions), unnest(tokens)
        ) c (
            name, id, nonce, shard, definition, correlation_id, input, started_at, progress, state, stuck, wake_at,
            ended_at, takes_replies, waits_for, version, token
        ) WHERE version = 0 AND (token IS NULL OR token = ANY (held))
        ORDER BY name, id ON CONFLICT DO NOTHING RETURNING nonce;
    END IF;
    IF 0 < ANY (versions) THEN
        -- Only the primary key has this order. With `=`, another index could look as good on an empty table.
        RETURN QUERY UPDATE estorno.sagas s SET progress = c.progress, state = c.state, stuck = c.stuck,
            wake_at = c.wake_at, ended_at = c.ended_at, version = c.version, definition = c.definition, shard = c.shard,
            takes_replies = c.takes_replies, waits_for = c.waits_for
        FROM (
            SELECT unnest(names), unnest(ids), unnest(nonces), unnest(shards), unnest(definitions), unnest(progresses),
                unnest(states), unnest(stucks), unnest(wakes), unnest(ends), unnest(take_replies), unnest(waits),
                unnest(versions), unnest(tokens)
        ) c (name, id, nonce, shard, definition, progress, state, stuck, wake_at, ended_at, takes_replies, waits_for, version, token),
        LATERAL (SELECT ctid FROM estorno.sagas WHERE name = c.name AND id BETWEEN c.id AND c.id ORDER BY id LIMIT 1) stored
        WHERE c.version > 0 AND c.token = ANY (held) AND s.ctid = stored.ctid
            AND s.nonce = c.nonce AND s.version = c.version - 1
        RETURNING s.nonce;
    END IF;
END $$;

-- The stretches of seq that hold events which `newer` sees and `older` does not. It visits only the
-- transactions that ended between the two, so an open one costs nothing, however long or large.
CREATE FUNCTION estorno.window_blocks(older pg_snapshot, newer pg_snapshot)
RETURNS TABLE (first_seq bigint, last_seq bigint, events bigint)
LANGUAGE plpgsql STABLE SET enable_seqscan = off SET jit = off SET plan_cache_mode = force_generic_plan AS $$
BEGIN
    RETURN QUERY
    WITH bounds AS (
        SELECT x::text::bigint AS x FROM pg_snapshot_xip(newer) x WHERE x >= pg_snapshot_xmax(older)
        UNION ALL
        SELECT pg_snapshot_xmax(newer)::text::bigint
    ), ended (low, high) AS (
        SELECT coalesce(lag(x) OVER (ORDER BY x) + 1, pg_snapshot_xmax(older)::text::bigint), x FROM bounds
        UNION ALL
        SELECT x::text::bigint, x::text::bigint + 1 FROM pg_snapshot_xip(older) x
        WHERE pg_visible_in_snapshot(x, newer)
    )
    SELECT min(o.seq), max(o.seq), count(*)
    FROM ended, LATERAL (
        SELECT seq FROM estorno.outbox WHERE txid >= low::text::xid8 AND txid < high::text::xid8 OFFSET 0
    ) o
    GROUP BY o.seq >> 10;
END $$;

-- Null where the payload is not JSON, so that one bad row cannot stop its table.
CREATE FUNCTION estorno.payload_field(payload text, path text[]) RETURNS text LANGUAGE plpgsql IMMUTABLE AS $$
BEGIN
    RETURN payload::json #>> path;
EXCEPTION WHEN data_exception OR program_limit_exceeded THEN
    RETURN NULL;
END $$;

-- A JSON string with the very escapes of Kafka Connect's converter, since a key's bytes choose its partition.
CREATE FUNCTION estorno.connect_json(value text) RETURNS text LANGUAGE plpgsql IMMUTABLE STRICT AS $$
BEGIN
    IF value !~ '[\U00010000-\U0010FFFF]' THEN
        RETURN to_json(value)::text;
    END IF;
    RETURN string_agg(CASE WHEN ascii(c) < 65536 THEN c ELSE format(
        '\u%s\u%s', upper(to_hex(55232 + (ascii(c) >> 10))), upper(to_hex(56320 + (ascii(c) & 1023)))
    ) END, '' ORDER BY place) FROM string_to_table(to_json(value)::text, NULL) WITH ORDINALITY s (c, place);
END $$;

INSERT INTO estorno.migrations (version) VALUES (1);
