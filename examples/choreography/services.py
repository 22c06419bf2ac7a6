"""Two services that only react to each other's events. Usage: services.py orders|billing PORT"""

import json
import sqlite3
import sys
from contextlib import closing
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

NAME = sys.argv[1]
CREDIT_LIMIT = 10_000
Order = dict[str, int]


def orders(db: sqlite3.Connection, kind: str, order: Order) -> str | None:
    """Returns the type of the event that it has to emit."""
    state = "invoiced" if kind == "InvoiceIssued" else "cancelled"
    change = db.execute(
        "UPDATE orders SET state = ? WHERE id = ? AND state = 'created'", [state, order["id"]]
    )
    return "OrderCancelled" if state == "cancelled" and change.rowcount == 1 else None


def billing(db: sqlite3.Connection, kind: str, order: Order) -> str | None:
    if kind == "OrderCancelled":
        # The invoice may have been issued just as the order ran out of time.
        void = db.execute("DELETE FROM invoices WHERE id = ?", [order["id"]])
        return "InvoiceVoided" if void.rowcount == 1 else None
    if order["cents"] > CREDIT_LIMIT:
        return "InvoiceFailed"
    db.execute("INSERT INTO invoices VALUES (?, ?)", [order["id"], order["cents"]])
    return "InvoiceIssued"


class Service(BaseHTTPRequestHandler):
    def do_POST(self) -> None:
        headers, payload = self.headers, json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        # Estorno's event of an overdue order has the key of the event that started it.
        order = payload if "id" in payload else {"id": int(payload["key"])}
        # The inbox, the effect and the next event share one transaction.
        with closing(sqlite3.connect(f"{NAME}.db", isolation_level=None)) as db, db:
            db.execute("BEGIN IMMEDIATE")
            inbox = "INSERT INTO estorno_inbox (consumer, message_id) VALUES (?, ?) ON CONFLICT DO NOTHING"
            is_first_time = db.execute(inbox, [NAME, headers["ce-id"]]).rowcount == 1
            react = orders if NAME == "orders" else billing
            if is_first_time and (kind := react(db, headers["ce-type"], order)):
                db.execute(
                    "INSERT INTO estorno_outbox (topic, key, type, payload, correlation_id, causation_id)"
                    " VALUES (?, ?, ?, ?, ?, ?)",
                    [
                        NAME,
                        order["id"],
                        kind,
                        json.dumps(order),
                        headers["ce-correlationid"],
                        headers["ce-id"],
                    ],
                )
        self.send_response(204)
        self.end_headers()


if __name__ == "__main__":
    with closing(sqlite3.connect(f"{NAME}.db")) as setup:
        table = (
            "orders (id INTEGER PRIMARY KEY, state TEXT)"
            if NAME == "orders"
            else "invoices (id INTEGER, cents INTEGER)"
        )
        setup.execute(f"CREATE TABLE IF NOT EXISTS {table}")
    ThreadingHTTPServer.request_queue_size = 128
    ThreadingHTTPServer(("127.0.0.1", int(sys.argv[2])), Service).serve_forever()
