"""A network between one node and one server, which can be broken."""

import random
import socket
import threading
from collections.abc import Callable
from contextlib import suppress
from functools import partial


class Link:
    def __init__(self, target: int) -> None:
        self.target = target
        self.listener = socket.create_server(("127.0.0.1", 0))
        self.port = int(self.listener.getsockname()[1])
        self.sockets: set[socket.socket] = set()
        # While one is clear, the bytes that go its way are held back.
        self.requests_flow, self.answers_flow = threading.Event(), threading.Event()
        # Connections that carry nothing any more, and are not closed either.
        self.silenced: set[socket.socket] = set()
        self.mend()
        threading.Thread(target=self.accept, daemon=True).start()

    def mend(self) -> None:
        self.requests_flow.set()
        self.answers_flow.set()

    def cut(self) -> None:
        for end in self.sockets - self.silenced:
            with suppress(OSError):
                end.shutdown(socket.SHUT_RDWR)

    def silence(self, share: float = 1) -> None:
        self.silenced |= {end for end in list(self.sockets) if random.random() < share}

    def accept(self) -> None:
        while True:
            threading.Thread(target=self.join, args=[self.listener.accept()[0]], daemon=True).start()

    def join(self, client: socket.socket) -> None:
        with client, suppress(OSError), socket.create_connection(("127.0.0.1", self.target)) as server:
            self.sockets.add(client)
            is_silent = partial(self.silenced.__contains__, client)
            answers = threading.Thread(
                target=carry, args=[server, client, self.answers_flow, is_silent], daemon=True
            )
            answers.start()
            carry(client, server, self.requests_flow, is_silent)
            answers.join()
        self.sockets.discard(client)
        self.silenced.discard(client)


def carry(
    source: socket.socket, sink: socket.socket, flows: threading.Event, is_silent: Callable[[], bool]
) -> None:
    with suppress(OSError):
        sink.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        while data := source.recv(65536):
            flows.wait()
            if not is_silent():
                sink.sendall(data)
    with suppress(OSError):
        sink.shutdown(socket.SHUT_RDWR)
