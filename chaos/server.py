"""A process that can be killed, frozen and started again."""

import os
import signal
import socket
import subprocess
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import TypeVar

# Postgres refuses to run as root.
POSTGRES_USER = "nobody" if os.geteuid() == 0 else None
RESERVED: list[socket.socket] = []
T = TypeVar("T")


def reserve_port() -> int:
    """It stays bound, so that no outgoing connection takes it while its server is down."""
    holder = socket.socket()
    holder.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
    holder.bind(("127.0.0.1", 0))
    RESERVED.append(holder)
    return int(holder.getsockname()[1])


def retry(attempt: Callable[[], T], error: type[Exception] | tuple[type[Exception], ...]) -> T:
    deadline = time.monotonic() + 60
    while True:
        try:
            return attempt()
        except error:
            if time.monotonic() > deadline:
                raise
            time.sleep(0.1)


class Server:
    def __init__(
        self,
        name: str,
        command: list[str],
        folder: Path,
        *,
        variables: dict[str, str] | None = None,
        user: str | None = None,
        crash_signal: int = signal.SIGKILL,
    ) -> None:
        self.name, self.command, self.folder, self.user = name, command, folder, user
        self.variables, self.crash_signal = variables or {}, crash_signal
        # Its exit status, each time that it ended without being told to.
        self.surprises: list[int] = []
        self.start()

    def start(self) -> None:
        with open(self.folder / f"{self.name}.log", "ab") as log:
            environment = os.environ | self.variables
            self.process = subprocess.Popen(
                self.command, stdout=log, stderr=log, cwd=self.folder, env=environment, user=self.user
            )

    def is_running(self) -> bool:
        return self.process.poll() is None

    def ends_within(self, seconds: float) -> bool:
        with suppress(subprocess.TimeoutExpired):
            self.process.wait(seconds)
        return not self.is_running()

    def stop(self, how: int) -> None:
        if not self.is_running():
            self.surprises.append(self.process.returncode)
        self.process.send_signal(how)
        self.process.wait()

    def crash(self) -> None:
        self.stop(self.crash_signal)

    def family(self) -> list[int]:
        pid = self.process.pid
        return [pid, *map(int, Path(f"/proc/{pid}/task/{pid}/children").read_text().split())]
