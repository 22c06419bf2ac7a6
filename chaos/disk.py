"""The disk of both databases, which can be made full."""

import shutil
import subprocess
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from .server import POSTGRES_USER, Server

SIZE = "size=4g"


class Disk:
    """A file system of its own, where this process may mount one."""

    def __init__(self, path: Path, cleanup: ExitStack) -> None:
        self.path = path
        path.mkdir()
        self.is_mounted = self.mount("-t", "tmpfs", "-o", SIZE, "tmpfs")
        if self.is_mounted:
            cleanup.callback(lambda: subprocess.run(["umount", "--lazy", path], check=False))
        else:
            print("Cannot mount a file system, so a limit on file size will stand for a full disk.")
        if POSTGRES_USER:
            shutil.chown(path, POSTGRES_USER)

    def mount(self, *arguments: str) -> bool:
        return (
            subprocess.run(["mount", *arguments, self.path], capture_output=True, check=False).returncode == 0
        )

    @contextmanager
    def full(self, servers: list[Server]) -> Iterator[None]:
        if self.is_mounted:
            # It fails if something was written since the count.
            while not self.mount("-o", f"remount,size={shutil.disk_usage(self.path).used}"):
                pass
            yield
            if not self.mount("-o", f"remount,{SIZE}"):
                raise OSError("cannot make room on the disk again")
        else:
            for server in servers:
                limit_file_size(server)
            yield
            for server in servers:
                server.crash()


def limit_file_size(server: Server) -> None:
    with suppress(ProcessLookupError, FileNotFoundError):
        for pid in server.family():
            command = ["prlimit", "--pid", str(pid), "--fsize=0:"]
            subprocess.run(command, user=POSTGRES_USER, capture_output=True, check=False)
