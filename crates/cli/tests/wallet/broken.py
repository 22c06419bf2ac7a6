"""A wallet on Postgres, with the one flaw that its path names. Usage: broken.py URL PORT"""

import json
import sys
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import psycopg

# What any real handler does between two statements.
WORK = 0.05


class Wallet(BaseHTTPRequestHandler):
    def act(self, db, flaw, call):
        state = "SELECT state FROM calls WHERE id = %s"
        if flaw == "no-guard":
            db.execute("INSERT INTO calls VALUES (%s, 'done') ON CONFLICT DO NOTHING", [call])
            is_new = db.execute(state, [call]).fetchone() == ("done",)
        elif flaw == "check-then-insert":
            is_new = db.execute(state, [call]).fetchone() is None
            time.sleep(WORK)
            db.execute("INSERT INTO calls VALUES (%s, 'done') ON CONFLICT DO NOTHING", [call])
        else:
            is_new = db.execute(
                "INSERT INTO calls VALUES (%s, 'done') ON CONFLICT DO NOTHING", [call]
            ).rowcount
        if flaw == "guard-apart" and is_new:
            db.commit()
            time.sleep(10 * WORK)
        if is_new:
            db.execute("UPDATE wallet SET cents = cents - 100")
        return 400 if flaw == "refuses-repeats" and not is_new else 200

    def undo(self, db, flaw, call):
        record = "INSERT INTO calls VALUES (%s, 'barred') ON CONFLICT DO NOTHING"
        has_no_action = flaw != "late-action" and db.execute(record, [call]).rowcount
        owed = "('done', 'undone')" if flaw == "refunds-twice" else "('done')"
        is_owed = db.execute(
            f"UPDATE calls SET state = 'undone' WHERE id = %s AND state IN {owed}", [call]
        ).rowcount
        if is_owed or (has_no_action and flaw == "refunds-no-charge"):
            db.execute("UPDATE wallet SET cents = cents + %s", [99 if flaw == "keeps-a-cent" else 100])
        return 200

    def answer(self, status, body):
        self.send_response(status)
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        self.wfile.write(body.encode())

    def do_POST(self):
        self.rfile.read(int(self.headers["Content-Length"]))
        call = self.headers["Saga-Step-Id"] or self.headers["Idempotency-Key"]
        work = self.undo if self.headers["Saga-Phase"] == "compensate" else self.act
        with psycopg.connect(sys.argv[1]) as db:
            status = work(db, self.path[1:], call)
        self.answer(status, "{}")

    def do_GET(self):
        with psycopg.connect(sys.argv[1]) as db:
            self.answer(200, json.dumps(db.execute("SELECT cents FROM wallet").fetchone()))


ThreadingHTTPServer.request_queue_size = 128
ThreadingHTTPServer(("127.0.0.1", int(sys.argv[2])), Wallet).serve_forever()
