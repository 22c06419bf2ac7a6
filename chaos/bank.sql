CREATE TABLE accounts (id integer PRIMARY KEY, cents bigint NOT NULL, events integer NOT NULL DEFAULT 0);
INSERT INTO accounts SELECT generate_series(1, 60), 1000000;

-- Every effect. It has no unique key, so that a repeated one shows.
CREATE TABLE ledger (
    transfer text NOT NULL,
    effect   text NOT NULL,
    account  integer NOT NULL,
    cents    bigint NOT NULL,
    at       timestamptz NOT NULL DEFAULT clock_timestamp()
);

-- Every event that the bank took, repeats too.
CREATE TABLE arrivals (seq bigserial, event text NOT NULL, key text NOT NULL, number integer NOT NULL,
    at timestamptz NOT NULL DEFAULT clock_timestamp());

-- The bank's own outbox tables. Estorno marks the rows of the first, and deletes those of the second. The bank deletes
-- those of the third at once, so that only the WAL has them.
CREATE TABLE marked (id text PRIMARY KEY, place bigserial, payer text, body text, sent boolean NOT NULL DEFAULT false);
CREATE TABLE deleted (LIKE marked INCLUDING ALL);
CREATE TABLE fleeting (LIKE marked INCLUDING ALL);

-- A commit by a node that did not have the lease. Each node connects under its own name.
CREATE TABLE trespasses (node text, lease text);
CREATE TABLE members (id text PRIMARY KEY, node text NOT NULL DEFAULT current_setting('application_name'));

CREATE FUNCTION note_member() RETURNS trigger LANGUAGE plpgsql AS $$
BEGIN
    INSERT INTO members VALUES (NEW.id);
    RETURN NULL;
END $$;
CREATE TRIGGER note AFTER INSERT ON estorno.nodes FOR EACH ROW EXECUTE FUNCTION note_member();

CREATE FUNCTION note_trespass() RETURNS trigger LANGUAGE plpgsql AS $$
DECLARE
    writer text := current_setting('application_name');
    lease  text := TG_ARGV[0] || (coalesce(to_jsonb(OLD), to_jsonb(NEW)) ->> TG_ARGV[1]);
BEGIN
    INSERT INTO trespasses SELECT writer, lease WHERE NOT EXISTS (
        SELECT FROM estorno.leases l JOIN members m ON m.id = l.node WHERE l.name = lease AND m.node = writer);
    RETURN NULL;
END $$;
CREATE TRIGGER note AFTER UPDATE OF version ON estorno.routes FOR EACH ROW EXECUTE FUNCTION note_trespass('route:', 'name');
-- Any node may insert a saga that has no call in flight.
CREATE TRIGGER note AFTER INSERT OR UPDATE ON estorno.sagas FOR EACH ROW
    WHEN (NEW.version > 0 OR NEW.progress LIKE '%"calling"%') EXECUTE FUNCTION note_trespass('sagas:', 'shard');

CREATE ROLE node LOGIN;
GRANT USAGE ON SCHEMA estorno TO node;
GRANT SELECT, INSERT, UPDATE, DELETE ON ALL TABLES IN SCHEMA estorno, public TO node;
