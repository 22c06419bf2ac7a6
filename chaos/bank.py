"""A bank that uses the inbox and the step guard, and loses some of its answers. Its arguments are a URL and a port."""

import json
import random
import sys
import threading
import uuid
from contextlib import suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from queue import Empty, SimpleQueue
from typing import Any

from .sql import ERRORS, Session

Transfer = dict[str, Any]
IDLE: SimpleQueue[Session] = SimpleQueue()
TURNS = threading.Semaphore(16)
# For each step: the field that names its account, and the sign of its action.
STEPS = {"debit": ("payer", -1), "credit": ("payee", 1), "confirm": ("payer", 0)}


def book(database: Session, transfer: str, effect: str, account: int, cents: int) -> None:
    database.run("UPDATE accounts SET cents = cents + %s WHERE id = %s", [cents, account])
    database.run(
        "INSERT INTO ledger (transfer, effect, account, cents) VALUES (%s, %s, %s, %s)",
        [transfer, effect, account, cents],
    )


class Bank(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def step(self, database: Session, transfer: Transfer) -> int:
        step, phase = self.headers["Saga-Step"], self.headers["Saga-Phase"]
        call = [self.headers["Saga-Step-Id"], phase]
        invoke = "CALL" if database.is_mysql else "SELECT * FROM"
        [(verdict, status, _)] = database.run(f"{invoke} estorno.step_begin(%s, %s)", call)
        if verdict == "run":
            field, sign = STEPS[step]
            status = 422 if phase == "action" and transfer["refused_at"] == step else 200
            if status == 200:
                effect, sign = (step, sign) if phase == "action" else (f"undo {step}", -sign)
                book(database, self.headers["Saga-Id"], effect, transfer[field], sign * transfer["cents"])
            database.run(f"{invoke} estorno.step_finish(%s, %s, %s, '{{}}')", [*call, status])
        return int(status)

    def receive(self, database: Session, transfer: Transfer) -> int:
        event, key = self.headers["ce-id"], self.headers["ce-partitionkey"]
        database.run(
            "INSERT INTO arrivals (event, key, number) VALUES (%s, %s, %s)", [event, key, transfer["number"]]
        )
        claim = "INSERT INTO estorno.inbox (consumer, message_id) VALUES ('bank', %s) ON CONFLICT DO NOTHING RETURNING 'run'"
        if database.run("CALL estorno_inbox_begin('bank', %s)" if database.is_mysql else claim, [event]) == [
            ("run",)
        ]:
            book(database, event, "receive", transfer["payee"], transfer["cents"])
        return 200

    def parcel(self, database: Session, parcel: Transfer) -> int:
        """It moves no money. One of a bad key says what it gets."""
        if "gets" in parcel and not Path("cured").exists():
            return int(parcel["gets"])
        arrival = [self.headers["ce-id"], self.headers["ce-partitionkey"], parcel["number"]]
        database.run("INSERT INTO arrivals (event, key, number) VALUES (%s, %s, %s)", arrival)
        return 200

    def pay(self, database: Session, transfer: Transfer) -> int:
        """It knows nothing of repeats: the proxy is its only guard."""
        legs = [(transfer["payer"], "pay", -1), (transfer["payee"], "be paid", 1)]
        for account, effect, sign in sorted(legs):
            book(database, self.headers["Idempotency-Key"], effect, account, sign * transfer["cents"])
        return 200

    def commit(self, transfer: Transfer) -> int:
        work = {"/step": self.step, "/receive": self.receive, "/parcel": self.parcel, "/pay": self.pay}[
            self.path
        ]
        try:
            database = IDLE.get_nowait()
        except Empty:
            database = Session(sys.argv[1])
        with database.transaction():
            status = work(database, transfer)
        IDLE.put(database)
        return status

    def do_POST(self) -> None:
        transfer = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        status = 500
        if random.random() > 0.02:
            with TURNS, suppress(*ERRORS):
                status = self.commit(transfer)
        is_mute = self.headers["Saga-Phase"] == "action" and self.headers["Saga-Step"] == transfer["mute_at"]
        if is_mute or random.random() < 0.02:
            self.close_connection = True
            return
        receipt = json.dumps({"receipt": uuid.uuid4().hex}).encode()
        self.send_response_only(status)
        self.send_header("Content-Length", str(len(receipt)))
        self.end_headers()
        self.wfile.write(receipt)


class Server(ThreadingHTTPServer):
    request_queue_size = 1024


Server(("127.0.0.1", int(sys.argv[2])), Bank).serve_forever()
