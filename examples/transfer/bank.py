"""A bank with its own SQLite file. Usage: bank.py FILE PORT ACCOUNT=CENTS..."""

import json
import sqlite3
import sys
from contextlib import closing
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer


def connect() -> sqlite3.Connection:
    return sqlite3.connect(sys.argv[1], isolation_level=None)


def move(db: sqlite3.Connection, account: str, cents: int) -> tuple[int, str]:
    """The business logic, which knows nothing of repeats."""
    found = db.execute("SELECT cents FROM accounts WHERE name = ?", [account]).fetchone()
    if found is None:
        return 422, json.dumps({"error": "no such account"})
    if found[0] + cents < 0:
        return 402, json.dumps({"error": "insufficient funds"})
    db.execute("UPDATE accounts SET cents = cents + ? WHERE name = ?", [cents, account])
    return 200, json.dumps({"balance": found[0] + cents})


def guarded_move(step: str, phase: str, account: str, cents: int) -> tuple[int, str]:
    """The step guard and the money share one transaction."""
    with closing(connect()) as db, db:
        db.execute("BEGIN IMMEDIATE")
        db.execute("INSERT INTO estorno_step_begin (step_id, phase) VALUES (?, ?)", [step, phase])
        ask = "SELECT verdict, status, body FROM estorno_step_begin WHERE step_id = ? AND phase = ?"
        verdict, status, body = db.execute(ask, [step, phase]).fetchone()
        if verdict == "run":
            status, body = move(db, account, cents)
            finish = "INSERT INTO estorno_step_finish (step_id, phase, status, body) VALUES (?, ?, ?, ?)"
            db.execute(finish, [step, phase, status, body])
        return status, body


class Bank(BaseHTTPRequestHandler):
    def do_POST(self) -> None:
        transfer = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        if type(transfer["cents"]) is int and transfer["cents"] > 0:
            cents = -transfer["cents"] if self.path == "/debit" else transfer["cents"]
            step, phase = self.headers["Saga-Step-Id"], self.headers["Saga-Phase"]
            status, body = guarded_move(step, phase, transfer["account"], cents)
        else:
            status, body = 400, json.dumps({"error": "cents must be a whole number above zero"})
        self.send_response(status)
        self.send_header("Content-Type", "application/json")
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        self.wfile.write(body.encode())


if __name__ == "__main__":
    with closing(connect()) as setup:
        setup.execute("CREATE TABLE IF NOT EXISTS accounts (name TEXT PRIMARY KEY, cents INTEGER NOT NULL)")
        openings = [opening.split("=") for opening in sys.argv[3:]]
        setup.executemany("INSERT OR IGNORE INTO accounts VALUES (?, ?)", openings)
    ThreadingHTTPServer(("127.0.0.1", int(sys.argv[2])), Bank).serve_forever()
