"""A Celery application that knows nothing of Estorno."""

import os
from pathlib import Path

from celery import Celery

app = Celery(broker=os.environ["AMQP_URL"])


@app.task(name="tasks.send_receipt", bind=True)
def send_receipt(task, order, email):
    Path("receipt.txt").write_text(f"{task.request.id} {order} {email}", encoding="utf-8")
