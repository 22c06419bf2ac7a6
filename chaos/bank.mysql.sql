-- The tables of bank.sql, for MySQL and MariaDB.
CREATE TABLE accounts (id INT PRIMARY KEY, cents BIGINT NOT NULL, events INT NOT NULL DEFAULT 0);
INSERT INTO accounts (id, cents) WITH RECURSIVE ids (id) AS (SELECT 1 UNION ALL SELECT id + 1 FROM ids WHERE id < 60)
SELECT id, 1000000 FROM ids;

CREATE TABLE ledger (transfer TEXT NOT NULL, effect TEXT NOT NULL, account INT NOT NULL, cents BIGINT NOT NULL,
    at DATETIME(6) NOT NULL DEFAULT now(6));
CREATE TABLE arrivals (seq BIGINT AUTO_INCREMENT PRIMARY KEY, event VARCHAR(255) NOT NULL, key TEXT NOT NULL, number INT NOT NULL,
    at DATETIME(6) NOT NULL DEFAULT now(6));

-- They stay empty, since Estorno reads no existing table here.
CREATE TABLE marked (id TEXT, sent BOOLEAN);
CREATE TABLE deleted (id TEXT);

-- Each node connects as a user of its own.
CREATE TABLE trespasses (node TEXT, lease TEXT);
CREATE TABLE members (id VARBINARY(255) PRIMARY KEY, node VARBINARY(255) NOT NULL);
CREATE TRIGGER note_member AFTER INSERT ON estorno.nodes FOR EACH ROW INSERT INTO members VALUES (NEW.id, user());

CREATE PROCEDURE note_trespass(the_lease VARBINARY(255))
INSERT INTO trespasses SELECT user(), the_lease FROM DUAL WHERE NOT EXISTS (
    SELECT 1 FROM estorno.leases l JOIN members m ON m.id = l.node WHERE l.name = the_lease AND m.node = CAST(user() AS binary));
-- A poll raises a route's version without the fence, and changes nothing else.
CREATE TRIGGER note_route AFTER UPDATE ON estorno.routes FOR EACH ROW
    IF (NEW.last_position, NEW.delivered) <> (OLD.last_position, OLD.delivered) THEN CALL note_trespass(concat('route:', OLD.name)); END IF;
CREATE TRIGGER note_new_saga AFTER INSERT ON estorno.sagas FOR EACH ROW
    IF NEW.progress LIKE '%"calling"%' THEN CALL note_trespass(concat('sagas:', NEW.shard)); END IF;
CREATE TRIGGER note_saga AFTER UPDATE ON estorno.sagas FOR EACH ROW CALL note_trespass(concat('sagas:', OLD.shard));

CREATE USER 'node-0', 'node-1', 'node-2';
GRANT SELECT, INSERT, UPDATE, DELETE, EXECUTE ON bank.* TO 'node-0', 'node-1', 'node-2';
