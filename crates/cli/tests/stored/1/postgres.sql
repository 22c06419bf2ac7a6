--
-- PostgreSQL database dump
--


-- Dumped from database version 15.18 (Debian 15.18-0+deb12u1)
-- Dumped by pg_dump version 15.18 (Debian 15.18-0+deb12u1)

SET statement_timeout = 0;
SET lock_timeout = 0;
SET idle_in_transaction_session_timeout = 0;
SET client_encoding = 'UTF8';
SET standard_conforming_strings = on;
SELECT pg_catalog.set_config('search_path', '', false);
SET check_function_bodies = false;
SET xmloption = content;
SET client_min_messages = warning;
SET row_security = off;

--
-- Name: estorno; Type: SCHEMA; Schema: -; Owner: -
--

CREATE SCHEMA estorno;


--
-- Name: check_origin(); Type: FUNCTION; Schema: estorno; Owner: -
--

CREATE FUNCTION estorno.check_origin() RETURNS boolean
    LANGUAGE plpgsql STABLE
    AS $$
BEGIN
    IF EXISTS (SELECT FROM estorno.origin WHERE writer <> xmin) THEN
        RAISE 'this database is a copy: run estorno migrate' USING ERRCODE = 'ES001';
    END IF;
    RETURN true;
END $$;


--
-- Name: clock(bigint); Type: FUNCTION; Schema: estorno; Owner: -
--

CREATE FUNCTION estorno.clock(offset_ms bigint) RETURNS timestamp with time zone
    LANGUAGE sql STABLE
    AS $$
    SELECT statement_timestamp() + offset_ms * interval '1 millisecond'
$$;


--
-- Name: connect_json(text); Type: FUNCTION; Schema: estorno; Owner: -
--

CREATE FUNCTION estorno.connect_json(value text) RETURNS text
    LANGUAGE plpgsql IMMUTABLE STRICT
    AS $$
BEGIN
    IF value !~ '[\U00010000-\U0010FFFF]' THEN
        RETURN to_json(value)::text;
    END IF;
    RETURN string_agg(CASE WHEN ascii(c) < 65536 THEN c ELSE format(
        '\u%s\u%s', upper(to_hex(55232 + (ascii(c) >> 10))), upper(to_hex(56320 + (ascii(c) & 1023)))
    ) END, '' ORDER BY place) FROM string_to_table(to_json(value)::text, NULL) WITH ORDINALITY s (c, place);
END $$;


--
-- Name: era(); Type: FUNCTION; Schema: estorno; Owner: -
--

CREATE FUNCTION estorno.era() RETURNS text
    LANGUAGE sql STABLE
    AS $$ SELECT min(era) FROM estorno.origin $$;


--
-- Name: fence(bigint[]); Type: FUNCTION; Schema: estorno; Owner: -
--

CREATE FUNCTION estorno.fence(tokens bigint[]) RETURNS bigint[]
    LANGUAGE plpgsql
    AS $$
BEGIN
    PERFORM estorno.check_origin();
    IF current_setting('synchronous_commit') = 'off' THEN
        PERFORM set_config('synchronous_commit', 'on', true);
    END IF;
    RETURN ARRAY(SELECT token FROM estorno.leases WHERE token = ANY (tokens) ORDER BY name FOR SHARE);
END $$;


--
-- Name: idempotency_begin(text, text, text); Type: FUNCTION; Schema: estorno; Owner: -
--

CREATE FUNCTION estorno.idempotency_begin(scope text, key text, fingerprint text, OUT verdict text, OUT status integer, OUT body text) RETURNS record
    LANGUAGE plpgsql
    AS $$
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


--
-- Name: idempotency_finish(text, text, integer, text, text, bytea); Type: FUNCTION; Schema: estorno; Owner: -
--

CREATE FUNCTION estorno.idempotency_finish(scope text, key text, status integer, body text, headers text DEFAULT NULL::text, body_bytes bytea DEFAULT NULL::bytea) RETURNS boolean
    LANGUAGE plpgsql
    AS $$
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


--
-- Name: mark_origin(text); Type: FUNCTION; Schema: estorno; Owner: -
--

CREATE FUNCTION estorno.mark_origin(new_era text) RETURNS boolean
    LANGUAGE plpgsql
    AS $$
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


--
-- Name: payload_field(text, text[]); Type: FUNCTION; Schema: estorno; Owner: -
--

CREATE FUNCTION estorno.payload_field(payload text, path text[]) RETURNS text
    LANGUAGE plpgsql IMMUTABLE
    AS $$
BEGIN
    RETURN payload::json #>> path;
EXCEPTION WHEN data_exception OR program_limit_exceeded THEN
    RETURN NULL;
END $$;


--
-- Name: saga_start(text, text, text, text); Type: FUNCTION; Schema: estorno; Owner: -
--

CREATE FUNCTION estorno.saga_start(name text, id text, input text, correlation_id text DEFAULT NULL::text) RETURNS boolean
    LANGUAGE plpgsql SECURITY DEFINER
    SET search_path TO 'pg_catalog', 'pg_temp'
    AS $$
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


--
-- Name: step_begin(text, text); Type: FUNCTION; Schema: estorno; Owner: -
--

CREATE FUNCTION estorno.step_begin(step_id text, phase text, OUT verdict text, OUT status integer, OUT body text) RETURNS record
    LANGUAGE plpgsql
    AS $$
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


--
-- Name: step_finish(text, text, integer, text); Type: FUNCTION; Schema: estorno; Owner: -
--

CREATE FUNCTION estorno.step_finish(step_id text, phase text, status integer, body text) RETURNS boolean
    LANGUAGE plpgsql
    AS $$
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


--
-- Name: window_blocks(pg_snapshot, pg_snapshot); Type: FUNCTION; Schema: estorno; Owner: -
--

CREATE FUNCTION estorno.window_blocks(older pg_snapshot, newer pg_snapshot) RETURNS TABLE(first_seq bigint, last_seq bigint, events bigint)
    LANGUAGE plpgsql STABLE
    SET enable_seqscan TO 'off'
    SET jit TO 'off'
    SET plan_cache_mode TO 'force_generic_plan'
    AS $$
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


--
-- Name: write_sagas(text[], text[], text[], bigint[], text[], text[], text[], timestamp with time zone[], text[], text[], text[], timestamp with time zone[], timestamp with time zone[], boolean[], bigint[], bigint[], bigint[]); Type: FUNCTION; Schema: estorno; Owner: -
--

CREATE FUNCTION estorno.write_sagas(names text[], ids text[], nonces text[], shards bigint[], definitions text[], correlation_ids text[], inputs text[], starts timestamp with time zone[], progresses text[], states text[], stucks text[], wakes timestamp with time zone[], ends timestamp with time zone[], take_replies boolean[], waits bigint[], versions bigint[], tokens bigint[]) RETURNS SETOF text
    LANGUAGE plpgsql
    SET plan_cache_mode TO 'force_generic_plan'
    SET enable_seqscan TO 'off'
    SET enable_hashjoin TO 'off'
    SET enable_mergejoin TO 'off'
    SET enable_sort TO 'off'
    SET jit TO 'off'
    AS $$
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


SET default_tablespace = '';

SET default_table_access_method = heap;

--
-- Name: capture; Type: TABLE; Schema: estorno; Owner: -
--

CREATE TABLE estorno.capture (
    publication bigint,
    error text,
    loss text,
    lost_at timestamp with time zone,
    flushes bigint NOT NULL
);


--
-- Name: copies; Type: TABLE; Schema: estorno; Owner: -
--

CREATE TABLE estorno.copies (
    route bigint NOT NULL,
    "position" bigint NOT NULL,
    created_at timestamp with time zone NOT NULL,
    id text,
    topic text NOT NULL,
    key text,
    attributes text NOT NULL,
    payload bytea
);


--
-- Name: definitions; Type: TABLE; Schema: estorno; Owner: -
--

CREATE TABLE estorno.definitions (
    hash text NOT NULL,
    toml text NOT NULL
);


--
-- Name: flows; Type: TABLE; Schema: estorno; Owner: -
--

CREATE TABLE estorno.flows (
    correlation_id text NOT NULL,
    flow text NOT NULL,
    state text NOT NULL,
    start_event text NOT NULL,
    key text,
    started_at timestamp with time zone NOT NULL,
    deadline_at timestamp with time zone NOT NULL,
    ended_at timestamp with time zone,
    look_at timestamp with time zone,
    seen text NOT NULL,
    note text
);


--
-- Name: held; Type: TABLE; Schema: estorno; Owner: -
--

CREATE TABLE estorno.held (
    route bigint NOT NULL,
    "position" bigint NOT NULL,
    lane bigint NOT NULL,
    seq bigint NOT NULL,
    state text NOT NULL,
    attempts bigint NOT NULL,
    retry_at timestamp with time zone,
    error text,
    replayed boolean NOT NULL
);


--
-- Name: history; Type: TABLE; Schema: estorno; Owner: -
--

CREATE TABLE estorno.history (
    name text NOT NULL,
    id text NOT NULL,
    version bigint NOT NULL,
    entries text NOT NULL
);


--
-- Name: idempotency; Type: TABLE; Schema: estorno; Owner: -
--

CREATE TABLE estorno.idempotency (
    key text NOT NULL,
    scope text NOT NULL,
    fingerprint text,
    created_at timestamp with time zone DEFAULT now() NOT NULL,
    status integer,
    headers text,
    body text,
    body_bytes bytea,
    claim bigint,
    node text,
    running_until timestamp with time zone,
    request text,
    error text
);


--
-- Name: imports; Type: TABLE; Schema: estorno; Owner: -
--

CREATE TABLE estorno.imports (
    source bigint NOT NULL,
    row_id text NOT NULL,
    event_id text
);


--
-- Name: inbox; Type: TABLE; Schema: estorno; Owner: -
--

CREATE TABLE estorno.inbox (
    consumer text NOT NULL,
    message_id text NOT NULL,
    processed_at timestamp with time zone DEFAULT now() NOT NULL
);


--
-- Name: leases; Type: TABLE; Schema: estorno; Owner: -
--

CREATE TABLE estorno.leases (
    name text NOT NULL,
    node text NOT NULL,
    token bigint NOT NULL
);


--
-- Name: mail; Type: TABLE; Schema: estorno; Owner: -
--

CREATE TABLE estorno.mail (
    seq bigint NOT NULL,
    name text NOT NULL,
    id text NOT NULL,
    body text NOT NULL
);


--
-- Name: mail_seq_seq; Type: SEQUENCE; Schema: estorno; Owner: -
--

ALTER TABLE estorno.mail ALTER COLUMN seq ADD GENERATED ALWAYS AS IDENTITY (
    SEQUENCE NAME estorno.mail_seq_seq
    START WITH 1
    INCREMENT BY 1
    NO MINVALUE
    NO MAXVALUE
    CACHE 1
);


--
-- Name: migrations; Type: TABLE; Schema: estorno; Owner: -
--

CREATE TABLE estorno.migrations (
    version integer NOT NULL,
    applied_at timestamp with time zone DEFAULT now() NOT NULL
);


--
-- Name: nodes; Type: TABLE; Schema: estorno; Owner: -
--

CREATE TABLE estorno.nodes (
    id text NOT NULL,
    offer text NOT NULL,
    expires_at timestamp with time zone NOT NULL
);


--
-- Name: origin; Type: TABLE; Schema: estorno; Owner: -
--

CREATE TABLE estorno.origin (
    id uuid DEFAULT gen_random_uuid() NOT NULL,
    writer xid,
    era text NOT NULL
);


--
-- Name: outbox; Type: TABLE; Schema: estorno; Owner: -
--

CREATE TABLE estorno.outbox (
    seq bigint NOT NULL,
    txid xid8 DEFAULT pg_current_xact_id() NOT NULL,
    created_at timestamp with time zone DEFAULT clock_timestamp() NOT NULL,
    id text DEFAULT (gen_random_uuid())::text NOT NULL,
    topic text NOT NULL,
    key text,
    type text,
    content_type text DEFAULT 'application/json'::text,
    headers text,
    correlation_id text,
    causation_id text,
    payload text,
    payload_bytes bytea
);


--
-- Name: outbox_seq_seq; Type: SEQUENCE; Schema: estorno; Owner: -
--

ALTER TABLE estorno.outbox ALTER COLUMN seq ADD GENERATED ALWAYS AS IDENTITY (
    SEQUENCE NAME estorno.outbox_seq_seq
    START WITH 1
    INCREMENT BY 1
    NO MINVALUE
    NO MAXVALUE
    CACHE 1
);


--
-- Name: published; Type: TABLE; Schema: estorno; Owner: -
--

CREATE TABLE estorno.published (
    name text NOT NULL,
    hash text NOT NULL
);


--
-- Name: replays; Type: TABLE; Schema: estorno; Owner: -
--

CREATE TABLE estorno.replays (
    route bigint NOT NULL,
    seq bigint NOT NULL
);


--
-- Name: routes; Type: TABLE; Schema: estorno; Owner: -
--

CREATE TABLE estorno.routes (
    id bigint NOT NULL,
    name text NOT NULL,
    topics text NOT NULL,
    patterns text[] NOT NULL,
    broker_group text,
    backlog bigint DEFAULT 0 NOT NULL,
    delivered bigint DEFAULT 0 NOT NULL,
    start_at timestamp with time zone,
    start_mark pg_snapshot DEFAULT '1:1:'::pg_snapshot NOT NULL,
    paused boolean DEFAULT false NOT NULL,
    error text,
    revision bigint DEFAULT 0 NOT NULL,
    version bigint DEFAULT 0 NOT NULL,
    done_snapshot pg_snapshot DEFAULT '1:1:'::pg_snapshot NOT NULL,
    open_snapshot pg_snapshot DEFAULT '1:1:'::pg_snapshot NOT NULL,
    last_seq bigint DEFAULT 0 NOT NULL,
    seq_at_commit bigint,
    time_at_commit timestamp with time zone,
    era text DEFAULT estorno.era(),
    former_patterns text[] DEFAULT '{}'::text[] NOT NULL,
    former_mark pg_snapshot DEFAULT '1:1:'::pg_snapshot NOT NULL
);


--
-- Name: routes_id_seq; Type: SEQUENCE; Schema: estorno; Owner: -
--

ALTER TABLE estorno.routes ALTER COLUMN id ADD GENERATED ALWAYS AS IDENTITY (
    SEQUENCE NAME estorno.routes_id_seq
    START WITH 1
    INCREMENT BY 1
    NO MINVALUE
    NO MAXVALUE
    CACHE 1
);


--
-- Name: sagas; Type: TABLE; Schema: estorno; Owner: -
--

CREATE TABLE estorno.sagas (
    name text NOT NULL,
    id text NOT NULL,
    nonce text NOT NULL,
    shard bigint NOT NULL,
    definition text NOT NULL,
    correlation_id text NOT NULL,
    input text NOT NULL,
    progress text NOT NULL,
    state text NOT NULL,
    stuck text,
    version bigint DEFAULT 0 NOT NULL,
    started_at timestamp with time zone NOT NULL,
    wake_at timestamp with time zone,
    ended_at timestamp with time zone,
    takes_replies boolean DEFAULT false NOT NULL,
    waits_for bigint
)
WITH (fillfactor='50');


--
-- Name: sources; Type: TABLE; Schema: estorno; Owner: -
--

CREATE TABLE estorno.sources (
    id bigint NOT NULL,
    name text NOT NULL,
    table_oid bigint NOT NULL,
    salt text NOT NULL,
    start_at timestamp with time zone,
    deleted_by_application boolean NOT NULL,
    version bigint DEFAULT 0 NOT NULL,
    done pg_snapshot NOT NULL,
    stamped boolean DEFAULT false NOT NULL,
    lsn bigint,
    membership bigint,
    gap text,
    era text DEFAULT estorno.era(),
    is_from_a_copy boolean DEFAULT false NOT NULL
);


--
-- Name: sources_id_seq; Type: SEQUENCE; Schema: estorno; Owner: -
--

ALTER TABLE estorno.sources ALTER COLUMN id ADD GENERATED ALWAYS AS IDENTITY (
    SEQUENCE NAME estorno.sources_id_seq
    START WITH 1
    INCREMENT BY 1
    NO MINVALUE
    NO MAXVALUE
    CACHE 1
);


--
-- Name: steps; Type: TABLE; Schema: estorno; Owner: -
--

CREATE TABLE estorno.steps (
    step_id text NOT NULL,
    action_status integer,
    action_body text,
    compensate_status integer,
    compensate_body text,
    created_at timestamp with time zone DEFAULT now() NOT NULL
);


--
-- Name: strays; Type: TABLE; Schema: estorno; Owner: -
--

CREATE TABLE estorno.strays (
    seq bigint NOT NULL,
    received_at timestamp with time zone NOT NULL,
    event_id text,
    reply_to text,
    body text NOT NULL
);


--
-- Name: strays_seq_seq; Type: SEQUENCE; Schema: estorno; Owner: -
--

ALTER TABLE estorno.strays ALTER COLUMN seq ADD GENERATED ALWAYS AS IDENTITY (
    SEQUENCE NAME estorno.strays_seq_seq
    START WITH 1
    INCREMENT BY 1
    NO MINVALUE
    NO MAXVALUE
    CACHE 1
);


--
-- Name: survey; Type: TABLE; Schema: estorno; Owner: -
--

CREATE TABLE estorno.survey (
    mark bigint NOT NULL,
    patterns text NOT NULL,
    unrouted text NOT NULL
);


--
-- Name: calls; Type: TABLE; Schema: public; Owner: -
--

CREATE TABLE public.calls (
    callback text,
    in_doubt text
);


--
-- Data for Name: capture; Type: TABLE DATA; Schema: estorno; Owner: -
--

COPY estorno.capture (publication, error, loss, lost_at, flushes) FROM stdin;
\N	\N	\N	\N	0
\.


--
-- Data for Name: copies; Type: TABLE DATA; Schema: estorno; Owner: -
--

COPY estorno.copies (route, "position", created_at, id, topic, key, attributes, payload) FROM stdin;
\.


--
-- Data for Name: definitions; Type: TABLE DATA; Schema: estorno; Owner: -
--

COPY estorno.definitions (hash, toml) FROM stdin;
177cf81e53079fff86566ae0834a64e2	[[step]]\nname = 'reserve'\naction = '${SHOP}/reserve'\ncompensate = '${SHOP}/release'\ntimeout = '1h'\n[[step]]\nname = 'charge'\naction = '${SHOP}/charge'\ncompensate = '${SHOP}/refund'\ntimeout = '1h'\n[[step]]\nname = 'ship'\naction = '${SHOP}/ship'\ncompensate = '${SHOP}/cancel'\ntimeout = '1h'\n\n[[step]]\nname = 'review'\nwhen = 'has(input.review)'\nsignal = 'reviewed'\n\n[[step]]\nname = 'pack'\nfor_each = 'has(input.boxes) ? input.boxes : []'\naction = '${SHOP}/pack/{{ item }}?charge={{ steps.charge.id }}'\ncompensate = '${SHOP}/unpack/{{ item }}'\n\n[[step]]\nname = 'verify'\nwhen = 'has(input.verify)'\nread_only = true\naction = { url = '${SHOP}/verify', callback = '30000d' }\n
\.


--
-- Data for Name: flows; Type: TABLE DATA; Schema: estorno; Owner: -
--

COPY estorno.flows (correlation_id, flow, state, start_event, key, started_at, deadline_at, ended_at, look_at, seen, note) FROM stdin;
delivered	order	open	delivered	1	2026-12-29 03:30:22.428484+00	2109-02-17 03:30:22.428484+00	\N	2026-12-29 03:30:23.167084+00	{"Placed":"2026-12-29T03:30:22.428484Z"}	\N
\.


--
-- Data for Name: held; Type: TABLE DATA; Schema: estorno; Owner: -
--

COPY estorno.held (route, "position", lane, seq, state, attempts, retry_at, error, replayed) FROM stdin;
1	1	725467823825307942	2	parked	1	\N	HTTP 400	f
1	2	725467823825307942	3	waiting	0	\N	\N	f
\.


--
-- Data for Name: history; Type: TABLE DATA; Schema: estorno; Owner: -
--

COPY estorno.history (name, id, version, entries) FROM stdin;
\.


--
-- Data for Name: idempotency; Type: TABLE DATA; Schema: estorno; Owner: -
--

COPY estorno.idempotency (key, scope, fingerprint, created_at, status, headers, body, body_bytes, claim, node, running_until, request, error) FROM stdin;
k	proxy:1:d9Av4hrJ49ZxlJkpyaPUDJv_qvh7WllzBBVxuOH4G8w	IyClveeq-JVQ6aoT_NmhShWiJ04t52Z3O3e-MJx1MbU	2026-12-29 03:30:22.717502+00	200	[["content-type","text/plain; charset=utf-8"],["date","Tue, 29 Dec 2026 03:30:22 GMT"]]	\N	\\x7b226964223a202263685f31227d	8512759451221937739	c27ae9cd-ee79-4d58-89ea-b234c81aa4af	\N	POST /pay	\N
\.


--
-- Data for Name: imports; Type: TABLE DATA; Schema: estorno; Owner: -
--

COPY estorno.imports (source, row_id, event_id) FROM stdin;
\.


--
-- Data for Name: inbox; Type: TABLE DATA; Schema: estorno; Owner: -
--

COPY estorno.inbox (consumer, message_id, processed_at) FROM stdin;
billing	handled	2026-12-29 03:30:22.427583+00
\.


--
-- Data for Name: leases; Type: TABLE DATA; Schema: estorno; Owner: -
--

COPY estorno.leases (name, node, token) FROM stdin;
flow:order	c27ae9cd-ee79-4d58-89ea-b234c81aa4af/7af29c46-dc44-434a-8a47-676fc51d9a7c	-4140440176417637167
janitor	c27ae9cd-ee79-4d58-89ea-b234c81aa4af/7af29c46-dc44-434a-8a47-676fc51d9a7c	-9148779687863926780
route:billing	c27ae9cd-ee79-4d58-89ea-b234c81aa4af/7af29c46-dc44-434a-8a47-676fc51d9a7c	-5324349058541106092
route:paused	c27ae9cd-ee79-4d58-89ea-b234c81aa4af/7af29c46-dc44-434a-8a47-676fc51d9a7c	-538462813849168638
sagas:0	c27ae9cd-ee79-4d58-89ea-b234c81aa4af/7af29c46-dc44-434a-8a47-676fc51d9a7c	9052017952717602047
sagas:1	c27ae9cd-ee79-4d58-89ea-b234c81aa4af/7af29c46-dc44-434a-8a47-676fc51d9a7c	1356975658664139309
sagas:10	c27ae9cd-ee79-4d58-89ea-b234c81aa4af/7af29c46-dc44-434a-8a47-676fc51d9a7c	7220795371124543932
sagas:11	c27ae9cd-ee79-4d58-89ea-b234c81aa4af/7af29c46-dc44-434a-8a47-676fc51d9a7c	6418047787599482582
sagas:12	c27ae9cd-ee79-4d58-89ea-b234c81aa4af/7af29c46-dc44-434a-8a47-676fc51d9a7c	620997286699249757
sagas:13	c27ae9cd-ee79-4d58-89ea-b234c81aa4af/7af29c46-dc44-434a-8a47-676fc51d9a7c	-347404491254894751
sagas:14	c27ae9cd-ee79-4d58-89ea-b234c81aa4af/7af29c46-dc44-434a-8a47-676fc51d9a7c	9137503185112799050
sagas:15	c27ae9cd-ee79-4d58-89ea-b234c81aa4af/7af29c46-dc44-434a-8a47-676fc51d9a7c	4354251405444327869
sagas:2	c27ae9cd-ee79-4d58-89ea-b234c81aa4af/7af29c46-dc44-434a-8a47-676fc51d9a7c	-3583350717120168842
sagas:3	c27ae9cd-ee79-4d58-89ea-b234c81aa4af/7af29c46-dc44-434a-8a47-676fc51d9a7c	8207994538573415881
sagas:4	c27ae9cd-ee79-4d58-89ea-b234c81aa4af/7af29c46-dc44-434a-8a47-676fc51d9a7c	-3611824511128199943
sagas:5	c27ae9cd-ee79-4d58-89ea-b234c81aa4af/7af29c46-dc44-434a-8a47-676fc51d9a7c	3628115353815617065
sagas:6	c27ae9cd-ee79-4d58-89ea-b234c81aa4af/7af29c46-dc44-434a-8a47-676fc51d9a7c	-801638217054700032
sagas:7	c27ae9cd-ee79-4d58-89ea-b234c81aa4af/7af29c46-dc44-434a-8a47-676fc51d9a7c	-4521272964729528752
sagas:8	c27ae9cd-ee79-4d58-89ea-b234c81aa4af/7af29c46-dc44-434a-8a47-676fc51d9a7c	6170998614740811861
sagas:9	c27ae9cd-ee79-4d58-89ea-b234c81aa4af/7af29c46-dc44-434a-8a47-676fc51d9a7c	-7565000862804596759
\.


--
-- Data for Name: mail; Type: TABLE DATA; Schema: estorno; Owner: -
--

COPY estorno.mail (seq, name, id, body) FROM stdin;
1	order	signalled	{"id":"a4032585c8a520e1","sent_at":"2026-12-29T03:30:23.142700129Z","note":null,"content":{"signal":{"name":"reviewed","body":{}}}}
\.


--
-- Data for Name: migrations; Type: TABLE DATA; Schema: estorno; Owner: -
--

COPY estorno.migrations (version, applied_at) FROM stdin;
1	2026-12-29 03:30:21.652252+00
\.


--
-- Data for Name: nodes; Type: TABLE DATA; Schema: estorno; Owner: -
--

COPY estorno.nodes (id, offer, expires_at) FROM stdin;
c27ae9cd-ee79-4d58-89ea-b234c81aa4af/7af29c46-dc44-434a-8a47-676fc51d9a7c	{"name":"vm:3447","started_at":"2026-12-29T03:30:22.11255477Z","leases":{"flow:order":5251286032304376165,"janitor":0,"route:billing":16052039986826855636,"route:paused":4198554796878618469,"sagas:0":0,"sagas:1":0,"sagas:10":0,"sagas:11":0,"sagas:12":0,"sagas:13":0,"sagas:14":0,"sagas:15":0,"sagas:2":0,"sagas:3":0,"sagas:4":0,"sagas:5":0,"sagas:6":0,"sagas:7":0,"sagas:8":0,"sagas:9":0},"abilities":["SHOP","saga:order"]}	2026-12-29 03:30:24.596919+00
\.


--
-- Data for Name: origin; Type: TABLE DATA; Schema: estorno; Owner: -
--

COPY estorno.origin (id, writer, era) FROM stdin;
25ad0557-7356-4497-a97f-a134a7944696	726	6d7dd352-61c3-4b94-ae00-959c273668e0
1b873ff0-0a5a-4f09-8012-896316dbfd45	727	6d7dd352-61c3-4b94-ae00-959c273668e0
\.


--
-- Data for Name: outbox; Type: TABLE DATA; Schema: estorno; Owner: -
--

COPY estorno.outbox (seq, txid, created_at, id, topic, key, type, content_type, headers, correlation_id, causation_id, payload, payload_bytes) FROM stdin;
1	757	2026-12-29 03:30:22.428484+00	delivered	orders	1	Placed	application/json	\N	\N	\N	\N	\N
2	759	2026-12-29 03:30:22.444551+00	parked	orders	2	\N	application/json	\N	\N	\N	parked	\N
3	761	2026-12-29 03:30:22.448773+00	waiting	orders	2	\N	application/json	\N	\N	\N	waiting	\N
4	795	2026-12-29 03:30:23.100579+00	pending	orders	2	\N	application/json	\N	\N	\N	pending	\N
5	796	2026-12-29 03:30:23.104509+00	binary	files	\N	\N	application/json	{"tenant": "7"}	\N	\N	\N	\\x00ff
\.


--
-- Data for Name: published; Type: TABLE DATA; Schema: estorno; Owner: -
--

COPY estorno.published (name, hash) FROM stdin;
\.


--
-- Data for Name: replays; Type: TABLE DATA; Schema: estorno; Owner: -
--

COPY estorno.replays (route, seq) FROM stdin;
\.


--
-- Data for Name: routes; Type: TABLE DATA; Schema: estorno; Owner: -
--

COPY estorno.routes (id, name, topics, patterns, broker_group, backlog, delivered, start_at, start_mark, paused, error, revision, version, done_snapshot, open_snapshot, last_seq, seq_at_commit, time_at_commit, era, former_patterns, former_mark) FROM stdin;
2	paused	["files"]	{files}	\N	0	0	\N	1:1:	t	\N	1	3	1:1:	1:1:	0	\N	2026-12-29 03:30:22.441319+00	6d7dd352-61c3-4b94-ae00-959c273668e0	{}	1:1:
1	billing	["*"]	{%}	\N	0	1	\N	1:1:	f	\N	0	3	762:762:	762:762:	0	3	2026-12-29 03:30:22.478957+00	6d7dd352-61c3-4b94-ae00-959c273668e0	{}	1:1:
3	flow:order	[]	{}	\N	0	0	1944-11-09 03:30:22.188785+00	1:1:	f	\N	0	3	764:764:	764:764:	0	3	2026-12-29 03:30:22.677164+00	6d7dd352-61c3-4b94-ae00-959c273668e0	{}	1:1:
\.


--
-- Data for Name: sagas; Type: TABLE DATA; Schema: estorno; Owner: -
--

COPY estorno.sagas (name, id, nonce, shard, definition, correlation_id, input, progress, state, stuck, version, started_at, wake_at, ended_at, takes_replies, waits_for) FROM stdin;
order	undoing	93ab8dc9c01a46f7ae45dca5efcee4a1	9	177cf81e53079fff86566ae0834a64e2	undoing	{}	{"state":"compensating","cause":"step `ship`: HTTP 422","takes_replies":true,"steps":[{"name":"reserve","state":"done","action":{"count":1,"allowed_from":1},"output":{"id": "ch_1"}},{"name":"charge","state":"compensating","action":{"count":1,"allowed_from":1},"compensation":{"count":1},"calling":"compensate","called_at":"2026-12-29T03:30:22.901324888Z","output":{"id": "ch_1"}},{"name":"ship","state":"refused","action":{"count":1,"allowed_from":1},"error":"HTTP 422"},{"name":"review","state":"pending"},{"name":"pack","state":"pending"},{"name":"verify","state":"pending"}],"history":[{"at":"2026-12-29T03:30:22.87Z","what":"done","step":"reserve","phase":"action","attempt":1,"took_ms":9},{"at":"2026-12-29T03:30:22.88Z","what":"done","step":"charge","phase":"action","attempt":1,"took_ms":10},{"at":"2026-12-29T03:30:22.901Z","what":"refused","step":"ship","phase":"action","attempt":1,"took_ms":20,"detail":"HTTP 422"},{"at":"2026-12-29T03:30:22.901Z","what":"undoing","detail":"step `ship`: HTTP 422"}]}	compensating	\N	3	2026-12-29 03:30:22.861+00	2026-12-29 03:30:22.861+00	\N	t	\N
order	ended	0eed07ad3d334c369745cecdfb7dccfd	10	177cf81e53079fff86566ae0834a64e2	ended	{}	{"state":"completed","takes_replies":true,"steps":[{"name":"reserve","state":"done","action":{"count":1},"output":{"id": "ch_1"}},{"name":"charge","state":"done","action":{"count":1},"output":{"id": "ch_1"}},{"name":"ship","state":"done","action":{"count":1},"output":{"id": "ch_1"}},{"name":"review","state":"skipped"},{"name":"pack","state":"done"},{"name":"verify","state":"skipped"}],"history":[{"at":"2026-12-29T03:30:22.749Z","what":"done","step":"reserve","phase":"action","attempt":1,"took_ms":10},{"at":"2026-12-29T03:30:22.759Z","what":"done","step":"charge","phase":"action","attempt":1,"took_ms":10},{"at":"2026-12-29T03:30:22.765Z","what":"done","step":"ship","phase":"action","attempt":1,"took_ms":6},{"at":"2026-12-29T03:30:22.765Z","what":"skipped","step":"review"},{"at":"2026-12-29T03:30:22.765Z","what":"skipped","step":"verify"}]}	completed	\N	3	2026-12-29 03:30:22.739+00	\N	2026-12-29 03:30:22.765+00	t	\N
order	in-doubt	c0ace9a730574d08938683fa5f1fea0a	0	177cf81e53079fff86566ae0834a64e2	in-doubt	{}	{"state":"running","takes_replies":true,"steps":[{"name":"reserve","state":"done","action":{"count":1},"output":{"id": "ch_1"}},{"name":"charge","state":"running","action":{"count":1},"calling":"action","called_at":"2026-12-29T03:30:22.81664413Z"},{"name":"ship","state":"pending"},{"name":"review","state":"pending"},{"name":"pack","state":"pending"},{"name":"verify","state":"pending"}],"history":[{"at":"2026-12-29T03:30:22.816Z","what":"done","step":"reserve","phase":"action","attempt":1,"took_ms":15}]}	running	\N	1	2026-12-29 03:30:22.801+00	2026-12-29 03:30:22.801+00	\N	t	\N
order	signalled	837b743b94a64cb78188c2b087b481b1	2	177cf81e53079fff86566ae0834a64e2	signalled	{"review": "ação"}	{"state":"running","takes_replies":true,"steps":[{"name":"reserve","state":"done","action":{"count":1},"output":{"id": "ch_1"}},{"name":"charge","state":"done","action":{"count":1},"output":{"id": "ch_1"}},{"name":"ship","state":"done","action":{"count":1},"output":{"id": "ch_1"}},{"name":"review","state":"running"},{"name":"pack","state":"pending"},{"name":"verify","state":"pending"}],"history":[{"at":"2026-12-29T03:30:22.933Z","what":"done","step":"reserve","phase":"action","attempt":1,"took_ms":19},{"at":"2026-12-29T03:30:22.938Z","what":"done","step":"charge","phase":"action","attempt":1,"took_ms":5},{"at":"2026-12-29T03:30:22.95Z","what":"done","step":"ship","phase":"action","attempt":1,"took_ms":12},{"at":"2026-12-29T03:30:22.95Z","what":"waiting","step":"review","detail":"for the signal `reviewed`"}]}	running	\N	3	2026-12-29 03:30:22.913+00	9000-01-01 00:00:00+00	\N	t	\N
order	packing	2c58241344b64ebd8aa7108a593747a3	2	177cf81e53079fff86566ae0834a64e2	packing	{"boxes": [1, 2]}	{"state":"running","takes_replies":true,"steps":[{"name":"reserve","state":"done","action":{"count":1},"output":{"id": "ch_1"}},{"name":"charge","state":"done","action":{"count":1},"output":{"id": "ch_1"}},{"name":"ship","state":"done","action":{"count":1},"output":{"id": "ch_1"}},{"name":"review","state":"skipped"},{"name":"pack","state":"running","items":[{"name":"pack[0]","state":"done","item":1,"action":{"count":1},"output":{"id": "ch_1"}},{"name":"pack[1]","state":"running","item":2,"action":{"count":1},"calling":"action","called_at":"2026-12-29T03:30:23.00483323Z"}]},{"name":"verify","state":"pending"}],"history":[{"at":"2026-12-29T03:30:22.99Z","what":"done","step":"reserve","phase":"action","attempt":1,"took_ms":5},{"at":"2026-12-29T03:30:22.998Z","what":"done","step":"charge","phase":"action","attempt":1,"took_ms":8},{"at":"2026-12-29T03:30:23.004Z","what":"done","step":"ship","phase":"action","attempt":1,"took_ms":6},{"at":"2026-12-29T03:30:23.004Z","what":"skipped","step":"review"},{"at":"2026-12-29T03:30:23.01Z","what":"done","step":"pack[0]","phase":"action","attempt":1,"took_ms":6}]}	running	\N	4	2026-12-29 03:30:22.985+00	2026-12-29 03:30:22.985+00	\N	t	\N
order	unstarted	134e7f6ceff84708a793cd329581b01d	2	177cf81e53079fff86566ae0834a64e2	unstarted	{}	{"state":"running","takes_replies":true,"steps":[{"name":"reserve","state":"pending"},{"name":"charge","state":"pending"},{"name":"ship","state":"pending"},{"name":"review","state":"pending"},{"name":"pack","state":"pending"},{"name":"verify","state":"pending"}],"history":[]}	running	\N	0	2026-12-29 03:30:28.328+00	2026-12-29 03:30:28.328+00	\N	t	\N
order	called-back	9c5b5e1db1584b3ca3ca6b58e3b433be	3	177cf81e53079fff86566ae0834a64e2	called-back	{"verify": true}	{"state":"running","takes_replies":true,"steps":[{"name":"reserve","state":"done","action":{"count":1},"output":{"id": "ch_1"}},{"name":"charge","state":"done","action":{"count":1},"output":{"id": "ch_1"}},{"name":"ship","state":"done","action":{"count":1},"output":{"id": "ch_1"}},{"name":"review","state":"skipped"},{"name":"pack","state":"done"},{"name":"verify","state":"running","action":{"count":1},"calling":"action","called_at":"2026-12-29T03:30:23.049821789Z","until":"2109-02-17T03:30:23.056927043Z"}],"history":[{"at":"2026-12-29T03:30:23.041Z","what":"done","step":"reserve","phase":"action","attempt":1,"took_ms":5},{"at":"2026-12-29T03:30:23.045Z","what":"done","step":"charge","phase":"action","attempt":1,"took_ms":4},{"at":"2026-12-29T03:30:23.049Z","what":"done","step":"ship","phase":"action","attempt":1,"took_ms":4},{"at":"2026-12-29T03:30:23.049Z","what":"skipped","step":"review"},{"at":"2026-12-29T03:30:23.056Z","what":"accepted","step":"verify","phase":"action","attempt":1,"took_ms":7}]}	running	\N	4	2026-12-29 03:30:23.036+00	2109-02-17 03:30:23.056927+00	\N	t	\N
\.


--
-- Data for Name: sources; Type: TABLE DATA; Schema: estorno; Owner: -
--

COPY estorno.sources (id, name, table_oid, salt, start_at, deleted_by_application, version, done, stamped, lsn, membership, gap, era, is_from_a_copy) FROM stdin;
\.


--
-- Data for Name: steps; Type: TABLE DATA; Schema: estorno; Owner: -
--

COPY estorno.steps (step_id, action_status, action_body, compensate_status, compensate_body, created_at) FROM stdin;
\.


--
-- Data for Name: strays; Type: TABLE DATA; Schema: estorno; Owner: -
--

COPY estorno.strays (seq, received_at, event_id, reply_to, body) FROM stdin;
\.


--
-- Data for Name: survey; Type: TABLE DATA; Schema: estorno; Owner: -
--

COPY estorno.survey (mark, patterns, unrouted) FROM stdin;
\.


--
-- Data for Name: calls; Type: TABLE DATA; Schema: public; Owner: -
--

COPY public.calls (callback, in_doubt) FROM stdin;
9c5b5e1db1584b3ca3ca6b58e3b433be-5-action	c0ace9a730574d08938683fa5f1fea0a-1-action
\.


--
-- Name: mail_seq_seq; Type: SEQUENCE SET; Schema: estorno; Owner: -
--

SELECT pg_catalog.setval('estorno.mail_seq_seq', 1, true);


--
-- Name: outbox_seq_seq; Type: SEQUENCE SET; Schema: estorno; Owner: -
--

SELECT pg_catalog.setval('estorno.outbox_seq_seq', 5, true);


--
-- Name: routes_id_seq; Type: SEQUENCE SET; Schema: estorno; Owner: -
--

SELECT pg_catalog.setval('estorno.routes_id_seq', 3, true);


--
-- Name: sources_id_seq; Type: SEQUENCE SET; Schema: estorno; Owner: -
--

SELECT pg_catalog.setval('estorno.sources_id_seq', 1, false);


--
-- Name: strays_seq_seq; Type: SEQUENCE SET; Schema: estorno; Owner: -
--

SELECT pg_catalog.setval('estorno.strays_seq_seq', 1, false);


--
-- Name: capture capture_pkey; Type: CONSTRAINT; Schema: estorno; Owner: -
--

ALTER TABLE ONLY estorno.capture
    ADD CONSTRAINT capture_pkey PRIMARY KEY (flushes);


--
-- Name: copies copies_pkey; Type: CONSTRAINT; Schema: estorno; Owner: -
--

ALTER TABLE ONLY estorno.copies
    ADD CONSTRAINT copies_pkey PRIMARY KEY (route, "position");


--
-- Name: definitions definitions_pkey; Type: CONSTRAINT; Schema: estorno; Owner: -
--

ALTER TABLE ONLY estorno.definitions
    ADD CONSTRAINT definitions_pkey PRIMARY KEY (hash);


--
-- Name: flows flows_pkey; Type: CONSTRAINT; Schema: estorno; Owner: -
--

ALTER TABLE ONLY estorno.flows
    ADD CONSTRAINT flows_pkey PRIMARY KEY (correlation_id, flow);


--
-- Name: held held_pkey; Type: CONSTRAINT; Schema: estorno; Owner: -
--

ALTER TABLE ONLY estorno.held
    ADD CONSTRAINT held_pkey PRIMARY KEY (route, "position");


--
-- Name: history history_pkey; Type: CONSTRAINT; Schema: estorno; Owner: -
--

ALTER TABLE ONLY estorno.history
    ADD CONSTRAINT history_pkey PRIMARY KEY (name, id, version);


--
-- Name: idempotency idempotency_pkey; Type: CONSTRAINT; Schema: estorno; Owner: -
--

ALTER TABLE ONLY estorno.idempotency
    ADD CONSTRAINT idempotency_pkey PRIMARY KEY (key, scope);


--
-- Name: imports imports_pkey; Type: CONSTRAINT; Schema: estorno; Owner: -
--

ALTER TABLE ONLY estorno.imports
    ADD CONSTRAINT imports_pkey PRIMARY KEY (source, row_id);


--
-- Name: inbox inbox_pkey; Type: CONSTRAINT; Schema: estorno; Owner: -
--

ALTER TABLE ONLY estorno.inbox
    ADD CONSTRAINT inbox_pkey PRIMARY KEY (consumer, message_id);


--
-- Name: leases leases_pkey; Type: CONSTRAINT; Schema: estorno; Owner: -
--

ALTER TABLE ONLY estorno.leases
    ADD CONSTRAINT leases_pkey PRIMARY KEY (name);


--
-- Name: mail mail_pkey; Type: CONSTRAINT; Schema: estorno; Owner: -
--

ALTER TABLE ONLY estorno.mail
    ADD CONSTRAINT mail_pkey PRIMARY KEY (seq);


--
-- Name: migrations migrations_pkey; Type: CONSTRAINT; Schema: estorno; Owner: -
--

ALTER TABLE ONLY estorno.migrations
    ADD CONSTRAINT migrations_pkey PRIMARY KEY (version);


--
-- Name: nodes nodes_pkey; Type: CONSTRAINT; Schema: estorno; Owner: -
--

ALTER TABLE ONLY estorno.nodes
    ADD CONSTRAINT nodes_pkey PRIMARY KEY (id);


--
-- Name: origin origin_pkey; Type: CONSTRAINT; Schema: estorno; Owner: -
--

ALTER TABLE ONLY estorno.origin
    ADD CONSTRAINT origin_pkey PRIMARY KEY (id);


--
-- Name: outbox outbox_id_key; Type: CONSTRAINT; Schema: estorno; Owner: -
--

ALTER TABLE ONLY estorno.outbox
    ADD CONSTRAINT outbox_id_key UNIQUE (id);


--
-- Name: outbox outbox_pkey; Type: CONSTRAINT; Schema: estorno; Owner: -
--

ALTER TABLE ONLY estorno.outbox
    ADD CONSTRAINT outbox_pkey PRIMARY KEY (seq);


--
-- Name: published published_pkey; Type: CONSTRAINT; Schema: estorno; Owner: -
--

ALTER TABLE ONLY estorno.published
    ADD CONSTRAINT published_pkey PRIMARY KEY (name);


--
-- Name: replays replays_pkey; Type: CONSTRAINT; Schema: estorno; Owner: -
--

ALTER TABLE ONLY estorno.replays
    ADD CONSTRAINT replays_pkey PRIMARY KEY (route, seq);


--
-- Name: routes routes_name_key; Type: CONSTRAINT; Schema: estorno; Owner: -
--

ALTER TABLE ONLY estorno.routes
    ADD CONSTRAINT routes_name_key UNIQUE (name);


--
-- Name: routes routes_pkey; Type: CONSTRAINT; Schema: estorno; Owner: -
--

ALTER TABLE ONLY estorno.routes
    ADD CONSTRAINT routes_pkey PRIMARY KEY (id);


--
-- Name: sagas sagas_pkey; Type: CONSTRAINT; Schema: estorno; Owner: -
--

ALTER TABLE ONLY estorno.sagas
    ADD CONSTRAINT sagas_pkey PRIMARY KEY (name, id);


--
-- Name: sources sources_name_key; Type: CONSTRAINT; Schema: estorno; Owner: -
--

ALTER TABLE ONLY estorno.sources
    ADD CONSTRAINT sources_name_key UNIQUE (name);


--
-- Name: sources sources_pkey; Type: CONSTRAINT; Schema: estorno; Owner: -
--

ALTER TABLE ONLY estorno.sources
    ADD CONSTRAINT sources_pkey PRIMARY KEY (id);


--
-- Name: steps steps_pkey; Type: CONSTRAINT; Schema: estorno; Owner: -
--

ALTER TABLE ONLY estorno.steps
    ADD CONSTRAINT steps_pkey PRIMARY KEY (step_id);


--
-- Name: strays strays_pkey; Type: CONSTRAINT; Schema: estorno; Owner: -
--

ALTER TABLE ONLY estorno.strays
    ADD CONSTRAINT strays_pkey PRIMARY KEY (seq);


--
-- Name: survey survey_pkey; Type: CONSTRAINT; Schema: estorno; Owner: -
--

ALTER TABLE ONLY estorno.survey
    ADD CONSTRAINT survey_pkey PRIMARY KEY (mark);


--
-- Name: flows_look_at; Type: INDEX; Schema: estorno; Owner: -
--

CREATE INDEX flows_look_at ON estorno.flows USING btree (flow, look_at) WHERE (look_at IS NOT NULL);


--
-- Name: flows_started_at; Type: INDEX; Schema: estorno; Owner: -
--

CREATE INDEX flows_started_at ON estorno.flows USING btree (started_at);


--
-- Name: flows_state; Type: INDEX; Schema: estorno; Owner: -
--

CREATE INDEX flows_state ON estorno.flows USING btree (state, flow, started_at);


--
-- Name: held_lane; Type: INDEX; Schema: estorno; Owner: -
--

CREATE INDEX held_lane ON estorno.held USING btree (route, lane, "position");


--
-- Name: held_seq; Type: INDEX; Schema: estorno; Owner: -
--

CREATE INDEX held_seq ON estorno.held USING btree (seq);


--
-- Name: idempotency_created_at; Type: INDEX; Schema: estorno; Owner: -
--

CREATE INDEX idempotency_created_at ON estorno.idempotency USING btree (created_at);


--
-- Name: idempotency_open; Type: INDEX; Schema: estorno; Owner: -
--

CREATE INDEX idempotency_open ON estorno.idempotency USING btree (created_at) WHERE (status IS NULL);


--
-- Name: imports_unsent; Type: INDEX; Schema: estorno; Owner: -
--

CREATE INDEX imports_unsent ON estorno.imports USING btree (source) WHERE (event_id IS NOT NULL);


--
-- Name: inbox_processed_at; Type: INDEX; Schema: estorno; Owner: -
--

CREATE INDEX inbox_processed_at ON estorno.inbox USING btree (processed_at);


--
-- Name: mail_saga; Type: INDEX; Schema: estorno; Owner: -
--

CREATE INDEX mail_saga ON estorno.mail USING btree (name, id, seq);


--
-- Name: outbox_causation_id; Type: INDEX; Schema: estorno; Owner: -
--

CREATE INDEX outbox_causation_id ON estorno.outbox USING btree (hashtext(causation_id)) WHERE (causation_id IS NOT NULL);


--
-- Name: outbox_correlation_id; Type: INDEX; Schema: estorno; Owner: -
--

CREATE INDEX outbox_correlation_id ON estorno.outbox USING btree (hashtext(correlation_id)) WHERE (correlation_id IS NOT NULL);


--
-- Name: outbox_key; Type: INDEX; Schema: estorno; Owner: -
--

CREATE INDEX outbox_key ON estorno.outbox USING btree (hashtext(key)) WHERE (key IS NOT NULL);


--
-- Name: outbox_txid; Type: INDEX; Schema: estorno; Owner: -
--

CREATE INDEX outbox_txid ON estorno.outbox USING btree (txid, seq);


--
-- Name: sagas_correlation_id; Type: INDEX; Schema: estorno; Owner: -
--

CREATE INDEX sagas_correlation_id ON estorno.sagas USING btree (correlation_id) WHERE (correlation_id <> id);


--
-- Name: sagas_in_rust; Type: INDEX; Schema: estorno; Owner: -
--

CREATE INDEX sagas_in_rust ON estorno.sagas USING btree (shard) WHERE ((shard >= 16) AND (wake_at IS NOT NULL));


--
-- Name: sagas_nonce; Type: INDEX; Schema: estorno; Owner: -
--

CREATE INDEX sagas_nonce ON estorno.sagas USING btree (nonce) WHERE takes_replies;


--
-- Name: sagas_state; Type: INDEX; Schema: estorno; Owner: -
--

CREATE INDEX sagas_state ON estorno.sagas USING btree (state, name, started_at);


--
-- Name: sagas_stuck; Type: INDEX; Schema: estorno; Owner: -
--

CREATE INDEX sagas_stuck ON estorno.sagas USING btree (name, started_at) WHERE (stuck IS NOT NULL);


--
-- Name: sagas_waits_for; Type: INDEX; Schema: estorno; Owner: -
--

CREATE INDEX sagas_waits_for ON estorno.sagas USING btree (waits_for, started_at) WHERE (waits_for IS NOT NULL);


--
-- Name: sagas_wake_at; Type: INDEX; Schema: estorno; Owner: -
--

CREATE INDEX sagas_wake_at ON estorno.sagas USING btree (wake_at) WHERE (wake_at IS NOT NULL);


--
-- Name: steps_created_at; Type: INDEX; Schema: estorno; Owner: -
--

CREATE INDEX steps_created_at ON estorno.steps USING btree (created_at);


--
-- Name: strays_received_at; Type: INDEX; Schema: estorno; Owner: -
--

CREATE INDEX strays_received_at ON estorno.strays USING btree (received_at);


--
-- Name: outbox_causation_id; Type: STATISTICS; Schema: estorno; Owner: -
--

CREATE STATISTICS estorno.outbox_causation_id ON hashtext(causation_id) FROM estorno.outbox;


--
-- Name: outbox_correlation_id; Type: STATISTICS; Schema: estorno; Owner: -
--

CREATE STATISTICS estorno.outbox_correlation_id ON hashtext(correlation_id) FROM estorno.outbox;


--
-- Name: outbox_key; Type: STATISTICS; Schema: estorno; Owner: -
--

CREATE STATISTICS estorno.outbox_key ON hashtext(key) FROM estorno.outbox;


--
-- Name: copies copies_route_position_fkey; Type: FK CONSTRAINT; Schema: estorno; Owner: -
--

ALTER TABLE ONLY estorno.copies
    ADD CONSTRAINT copies_route_position_fkey FOREIGN KEY (route, "position") REFERENCES estorno.held(route, "position") ON DELETE CASCADE;


--
-- Name: held held_route_fkey; Type: FK CONSTRAINT; Schema: estorno; Owner: -
--

ALTER TABLE ONLY estorno.held
    ADD CONSTRAINT held_route_fkey FOREIGN KEY (route) REFERENCES estorno.routes(id) ON DELETE CASCADE;


--
-- Name: history history_name_id_fkey; Type: FK CONSTRAINT; Schema: estorno; Owner: -
--

ALTER TABLE ONLY estorno.history
    ADD CONSTRAINT history_name_id_fkey FOREIGN KEY (name, id) REFERENCES estorno.sagas(name, id) ON DELETE CASCADE;


--
-- Name: mail mail_name_id_fkey; Type: FK CONSTRAINT; Schema: estorno; Owner: -
--

ALTER TABLE ONLY estorno.mail
    ADD CONSTRAINT mail_name_id_fkey FOREIGN KEY (name, id) REFERENCES estorno.sagas(name, id) ON DELETE CASCADE;


--
-- Name: replays replays_route_fkey; Type: FK CONSTRAINT; Schema: estorno; Owner: -
--

ALTER TABLE ONLY estorno.replays
    ADD CONSTRAINT replays_route_fkey FOREIGN KEY (route) REFERENCES estorno.routes(id) ON DELETE CASCADE;


--
-- Name: FUNCTION saga_start(name text, id text, input text, correlation_id text); Type: ACL; Schema: estorno; Owner: -
--

REVOKE ALL ON FUNCTION estorno.saga_start(name text, id text, input text, correlation_id text) FROM PUBLIC;


--
-- PostgreSQL database dump complete
--


