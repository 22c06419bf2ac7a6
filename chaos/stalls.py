"""Faults that break nothing outright, and could make Estorno wait."""

import os
import random
import signal
import subprocess
import time
import uuid
from contextlib import suppress

import psycopg
from psycopg.sql import SQL, Identifier

from .link import Link
from .system import NODE_ROLE, System

# Longer than Estorno's deadline for a statement, so that only a new connection gets a node going again.
FREEZE_SECONDS = 20
BAD_KEYS = 40


def go_silent(link: Link, _: float) -> None:
    """Open connections carry nothing from now on, and new ones work."""
    link.silence()


class Stalls:
    """Each gives up if Postgres is down, since another fault is then at work."""

    def __init__(self, system: System, dice: random.Random) -> None:
        self.system, self.dice = system, dice

    def connect(self) -> psycopg.Connection[tuple[int]]:
        return psycopg.connect(self.system.urls[0], autocommit=True, connect_timeout=5)

    def estorno(self, *arguments: str) -> None:
        """It fails if there is nothing to do, or no database."""
        command = [str(self.system.estorno), *arguments, "-c", str(self.system.folder / "BANK_A.toml")]
        subprocess.run(command, check=False, capture_output=True, timeout=120)

    def freeze_backend(self, _: object, __: float) -> None:
        """One that is idle, since a frozen holder of a lock stops any program."""
        with suppress(psycopg.Error, IndexError, ProcessLookupError), self.connect() as database:
            idle = "SELECT pid FROM pg_stat_activity WHERE usename = %s AND state = 'idle' AND backend_type = 'client backend'"
            (backend,) = self.dice.choice(database.execute(idle, [NODE_ROLE]).fetchall())
            os.kill(backend, signal.SIGSTOP)
            try:
                time.sleep(0.1)
                if database.execute(f"{idle} AND pid = %s".encode(), [NODE_ROLE, backend]).fetchall():
                    time.sleep(FREEZE_SECONDS)
            finally:
                os.kill(backend, signal.SIGCONT)

    def lock_table(self, _: object, seconds: float) -> None:
        table = Identifier("estorno", self.dice.choice(["outbox", "held", "sagas", "routes", "idempotency"]))
        with suppress(psycopg.Error), self.connect() as database, database.transaction():
            database.execute(SQL("SET LOCAL lock_timeout = '2s'; LOCK TABLE {}").format(table))
            time.sleep(seconds)

    def limit_connections(self, _: object, seconds: float) -> None:
        limit = SQL("ALTER ROLE {} CONNECTION LIMIT {}")
        with suppress(psycopg.Error), self.connect() as database:
            database.execute(limit.format(Identifier(NODE_ROLE), 4 * len(self.system.nodes)))
            end = "SELECT pg_terminate_backend(pid) FROM pg_stat_activity WHERE usename = %s AND backend_type = 'client backend'"
            database.execute(end, [NODE_ROLE])
            time.sleep(seconds)
        with self.system.connect_when_up() as database:
            database.execute(limit.format(Identifier(NODE_ROLE), -1))

    def add_bad_keys(self, _: object, seconds: float) -> None:
        """The bank refuses their events until the run ends, so they are parked, retried and parked again."""
        status = self.dice.choice([400, 404, 429, 500, 503])
        insert = """INSERT INTO estorno.outbox (topic, key, payload) SELECT 'parcels', %s || n %% %s,
            json_build_object('gets', %s, 'number', n / %s + 1) FROM generate_series(0, 5 * %s - 1) n"""
        with suppress(psycopg.Error), self.connect() as database:
            database.execute(insert, [f"bad {uuid.uuid4().hex} ", BAD_KEYS, status, BAD_KEYS, BAD_KEYS])
        time.sleep(seconds)
        self.estorno("events", "retry", "--route", "parcels")

    def replay(self, _: object, __: float) -> None:
        route = self.dice.choice(["by-http", "to-nats", "to-redis", "of-tables", "sagas"])
        self.estorno("events", "replay", "--route", route, "--since", "20s")
