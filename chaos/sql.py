"""A connection to Postgres or MySQL, which takes the SQL that they share."""

import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from typing import Any, Self
from urllib.parse import urlsplit

import psycopg
import pymysql

ERRORS = (psycopg.Error, pymysql.Error)


class Session:
    def __init__(self, url: str) -> None:
        parts = urlsplit(url)
        self.is_mysql, self.is_closed = parts.scheme == "mysql", False
        self.connection: Any
        if self.is_mysql:
            self.connection = pymysql.connect(
                host=parts.hostname,
                port=parts.port or 0,
                user=parts.username,
                database=parts.path[1:],
                autocommit=True,
                connect_timeout=5,
                client_flag=pymysql.constants.CLIENT.MULTI_STATEMENTS,
                ssl_disabled=True,
            )
        else:
            self.connection = psycopg.connect(url, autocommit=True, connect_timeout=5)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.is_closed = True
        with suppress(*ERRORS):
            self.connection.close()

    def run(self, sql: str, values: Sequence[object] | None = None) -> list[Any]:
        """Returns the first statement's rows. An error closes the session."""
        if self.is_mysql:
            sql = re.sub(r"\bkey\b", "`key`", sql.replace("estorno.", "estorno_"))
        try:
            with self.connection.cursor() as cursor:
                cursor.execute(sql, values)
                return list(cursor.fetchall()) if cursor.description else []
        except ERRORS:
            self.__exit__()
            raise

    @contextmanager
    def transaction(self, end: str = "COMMIT") -> Iterator[None]:
        self.run("BEGIN")
        yield
        self.run(end)
