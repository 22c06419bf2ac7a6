"""Deletes some events from the Redis stream `orders`, and then handles all that come. Usage: REDIS DATABASE ID..."""

import sys

import psycopg
import redis

broker, lost = redis.from_url(sys.argv[1], decode_responses=True), set(sys.argv[3:])
broker.xdel("orders", *[entry for entry, fields in broker.xrange("orders") if fields["id"] in lost])
with psycopg.connect(sys.argv[2]) as database:
    last = "0"
    while True:
        for _, entries in broker.xread({"orders": last}, count=5000, block=1000):
            handle = "INSERT INTO estorno.inbox SELECT 'billing', unnest(%s::text[]) ON CONFLICT DO NOTHING"
            database.execute(handle, [[fields["id"] for _, fields in entries]])
            database.commit()
            last = entries[-1][0]
