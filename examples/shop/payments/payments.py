"""Payments. A saga step, an event consumer, and an endpoint with idempotency keys."""

import hashlib
import json
import os
from collections.abc import Callable
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import psycopg

Answer = tuple[int, str]


def move(db: psycopg.Connection, customer: str, cents: int) -> Answer:
    db.execute("INSERT INTO wallets VALUES (%s, 0) ON CONFLICT DO NOTHING", [customer])
    update = "UPDATE wallets SET cents = cents + %s WHERE customer = %s AND cents + %s >= 0"
    if db.execute(update, [cents, customer, cents]).rowcount == 0:
        return 402, '{"error": "insufficient funds"}'
    return 200, "{}"


def guard_step(db: psycopg.Connection, step: str, phase: str, effect: Callable[[], Answer]) -> Answer:
    [(verdict, status, body)] = db.execute("SELECT * FROM estorno.step_begin(%s, %s)", [step, phase])
    if verdict == "run":
        status, body = effect()
        db.execute("SELECT estorno.step_finish(%s, %s, %s, %s)", [step, phase, status, body])
    return status, body


def once_per_key(
    db: psycopg.Connection, scope: str, key: str, request: bytes, effect: Callable[[], Answer]
) -> Answer:
    if not 1 <= len(key) <= 255:
        return 400, '{"error": "send an Idempotency-Key of 1 to 255 characters"}'
    begin = "SELECT * FROM estorno.idempotency_begin(%s, %s, %s)"
    [(verdict, status, body)] = db.execute(begin, [scope, key, hashlib.sha256(request).hexdigest()])
    if verdict == "run":
        status, body = effect()
        db.execute("SELECT estorno.idempotency_finish(%s, %s, %s, %s)", [scope, key, status, body])
    refusals = {"busy": (409, '{"error": "still running"}'), "mismatch": (422, '{"error": "key reused"}')}
    return refusals.get(verdict, (status, body))


class Payments(BaseHTTPRequestHandler):
    def answer(self, db: psycopg.Connection, request: bytes) -> Answer:
        body, headers = json.loads(request), self.headers
        customer, cents = body["customer"], body["cents"]
        if self.path in ("/charge", "/refund"):
            change = -cents if self.path == "/charge" else cents
            step, phase = headers["Saga-Step-Id"], headers["Saga-Phase"]
            return guard_step(db, step, phase, lambda: move(db, customer, change))
        if self.path == "/deposits":
            key = headers.get("Idempotency-Key", "")
            return once_per_key(db, customer, key, request, lambda: move(db, customer, cents))
        if self.path == "/receipts":
            inbox = "INSERT INTO estorno.inbox (consumer, message_id) VALUES (%s, %s) ON CONFLICT DO NOTHING"
            if db.execute(inbox, ["receipts", headers["ce-id"]]).rowcount == 1:
                db.execute("INSERT INTO receipts VALUES (%s, %s)", [body["id"], cents])
            return 200, "{}"
        return 404, "{}"

    def do_POST(self) -> None:
        request = self.rfile.read(int(self.headers["Content-Length"]))
        # The block is one transaction, and it commits before the answer leaves.
        with psycopg.connect(os.environ["DATABASE_URL"]) as db:
            status, body = self.answer(db, request)
        self.send_response(status)
        self.send_header("Content-Type", "application/json")
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        self.wfile.write(body.encode())


if __name__ == "__main__":
    with psycopg.connect(os.environ["DATABASE_URL"]) as setup:
        setup.execute("CREATE TABLE IF NOT EXISTS wallets (customer text PRIMARY KEY, cents bigint)")
        setup.execute("CREATE TABLE IF NOT EXISTS receipts (order_id bigint, cents bigint)")
    ThreadingHTTPServer.request_queue_size = 128
    ThreadingHTTPServer(("127.0.0.1", int(os.environ["PORT"])), Payments).serve_forever()
