"""Starting a database's server, on the disk that can be made full."""

import getpass
import os
import signal
import subprocess
from pathlib import Path

from .server import POSTGRES_USER, Server, retry
from .sql import ERRORS, Session


def start_postgres(name: str, data: Path, port: int, folder: Path) -> tuple[Server, str]:
    # Small segments make the WAL meet a full disk too.
    create = [
        "initdb",
        "-D",
        str(data),
        "-U",
        "postgres",
        "-A",
        "trust",
        "-E",
        "UTF8",
        "--no-locale",
        "--wal-segsize=1",
    ]
    subprocess.run(create, user=POSTGRES_USER, cwd=folder, check=True, stdout=subprocess.DEVNULL)
    settings = ["wal_level=logical", "max_connections=400", "unix_socket_directories="]
    command = ["postgres", "-D", str(data), "-h", "127.0.0.1", "-p", str(port)]
    command += [f"--{setting}" for setting in settings]
    # It ends every process at once with no checkpoint, so the next start is a crash recovery.
    server = Server(name, command, folder, user=POSTGRES_USER, crash_signal=signal.SIGQUIT)
    return server, f"postgres://postgres@127.0.0.1:{port}/postgres"


def start_mysql(kind: str, name: str, data: Path, port: int, folder: Path) -> tuple[Server, str]:
    own = folder / name
    own.mkdir()
    common = ["--no-defaults", f"--user={getpass.getuser()}", f"--datadir={data}", f"--tmpdir={own}"]
    if kind == "mysql":
        command = [f"{os.environ['MYSQL_PROGRAMS']}/mysqld", *common, "--mysqlx=OFF"]
        create = [*command, "--initialize-insecure"]
    else:
        command = ["mariadbd", *common]
        create = ["mariadb-install-db", *common, "--auth-root-authentication-method=normal", "--skip-test-db"]
    subprocess.run(create, check=True, capture_output=True)
    command += [
        "--bind-address=127.0.0.1",
        f"--port={port}",
        f"--socket={own}/socket",
        "--performance-schema=OFF",
    ]
    # By default, a host whose connections are often cut is shut out.
    command += ["--max-connections=400", "--max-connect-errors=1000000", "--default-time-zone=+00:00"]
    server, address = Server(name, command, folder), f"mysql://root@127.0.0.1:{port}"
    with retry(lambda: Session(f"{address}/mysql"), ERRORS) as database:
        database.run("CREATE DATABASE bank")
    return server, f"{address}/bank"
