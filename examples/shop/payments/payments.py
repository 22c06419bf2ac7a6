"""Payments. A saga step, an event consumer, and an endpoint with idempotency keys."""

import hashlib
import json
import os
from collections.abc import Callable
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import psycopg

Answer = tuple[int, str]
Effect = Callable[[], Answer]


def move(db: psycopg.Connection, customer: str, cents: int) -> Answer:
    db.execute("INSERT INTO wallets VALUES (%s, 0) ON CONFLICT DO NOTHING", [customer])
    update = "UPDATE wallets SET cents = cents + %s WHERE customer = %s AND cents + %s >= 0"
    if db.execute(update, [cents, customer, cents]).rowcount == 0:
        return 402, '{"error": "insufficient funds"}'
    return 200, "{}"


def guard_step(db: psycopg.Connection, step: str, phase: str, effect: Effect) -> Answer:
    [(verdict, status, body)] = db.execute("SELECT * FROM estorno.step_begin(%s, %s)", [step, phase])
    if verdict == "run":
        status, body = effect()
        db.execute("SELECT estorno.step_finish(%s, %s, %s, %s)", [step, phase, status, body])
    return status, body


class Payments(BaseHTTPRequestHandler):
    extra_headers: dict[str, str]

    def once_per_key(self, db: psycopg.Connection, scope: str, request: bytes, effect: Effect) -> Answer:
        key = self.headers.get("Idempotency-Key", "")
        if not 1 <= len(key) <= 255:
            return 400, '{"error": "send an Idempotency-Key of 1 to 255 characters"}'
        fingerprint = hashlib.sha256(f"{self.command} {self.path}\n".encode() + request).hexdigest()
        begin = "SELECT * FROM estorno.idempotency_begin(%s, %s, %s)"
        [(verdict, status, body)] = db.execute(begin, [scope, key, fingerprint])
        if verdict == "run":
            status, body = effect()
            db.execute("SELECT estorno.idempotency_finish(%s, %s, %s, %s)", [scope, key, status, body])
        elif verdict == "replay":
            self.extra_headers["Idempotent-Replayed"] = "true"
        elif verdict == "busy":
            self.extra_headers["Retry-After"] = "1"
            return 409, '{"error": "the first request is still running"}'
        else:
            return 422, '{"error": "this key was used for another request"}'
        return status, body

    def answer(self, db: psycopg.Connection, request: bytes) -> Answer:
        body, headers = json.loads(request), self.headers
        customer, cents = body.get("customer"), body.get("cents")
        if not isinstance(customer, str) or not isinstance(cents, int) or cents < 1:
            return 400, '{"error": "send a customer, and cents above zero"}'
        if self.path in ("/charge", "/refund"):
            change = -cents if self.path == "/charge" else cents
            step, phase = headers["Saga-Step-Id"], headers["Saga-Phase"]
            return guard_step(db, step, phase, lambda: move(db, customer, change))
        if self.path == "/deposits":
            return self.once_per_key(db, customer, request, lambda: move(db, customer, cents))
        if self.path == "/receipts":
            inbox = "INSERT INTO estorno.inbox (consumer, message_id) VALUES (%s, %s) ON CONFLICT DO NOTHING"
            if db.execute(inbox, ["receipts", headers["ce-id"]]).rowcount == 1:
                db.execute("INSERT INTO receipts VALUES (%s, %s)", [body["id"], cents])
            return 200, "{}"
        return 404, "{}"

    def do_POST(self) -> None:
        request = self.rfile.read(int(self.headers["Content-Length"]))
        self.extra_headers = {"Content-Type": "application/json"}
        # The block is one transaction, and it commits before the answer leaves.
        with psycopg.connect(os.environ["DATABASE_URL"]) as db:
            status, body = self.answer(db, request)
        self.send_response(status)
        for name, value in self.extra_headers.items():
            self.send_header(name, value)
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        self.wfile.write(body.encode())


if __name__ == "__main__":
    with psycopg.connect(os.environ["DATABASE_URL"]) as setup:
        setup.execute("CREATE TABLE IF NOT EXISTS wallets (customer text PRIMARY KEY, cents bigint)")
        setup.execute("CREATE TABLE IF NOT EXISTS receipts (order_id bigint, cents bigint)")
    ThreadingHTTPServer.request_queue_size = 128
    ThreadingHTTPServer(("127.0.0.1", int(os.environ["PORT"])), Payments).serve_forever()
