"""A network between one node and one server, which can be broken."""

import socket
import threading
from contextlib import suppress


class Link:
    def __init__(self, target: int) -> None:
        self.target = target
        self.listener = socket.create_server(("127.0.0.1", 0))
        self.port = int(self.listener.getsockname()[1])
        self.sockets: set[socket.socket] = set()
        # While one is clear, the bytes that go its way are held back.
        self.requests_flow, self.answers_flow = threading.Event(), threading.Event()
        self.mend()
        threading.Thread(target=self.accept, daemon=True).start()

    def mend(self) -> None:
        self.requests_flow.set()
        self.answers_flow.set()

    def cut(self) -> None:
        for end in self.sockets.copy():
            with suppress(OSError):
                end.shutdown(socket.SHUT_RDWR)

    def accept(self) -> None:
        while True:
            threading.Thread(target=self.join, args=[self.listener.accept()[0]], daemon=True).start()

    def join(self, client: socket.socket) -> None:
        with client, suppress(OSError), socket.create_connection(("127.0.0.1", self.target)) as server:
            self.sockets.add(client)
            answers = threading.Thread(target=carry, args=[server, client, self.answers_flow], daemon=True)
            answers.start()
            carry(client, server, self.requests_flow)
            answers.join()
        self.sockets.discard(client)


def carry(source: socket.socket, sink: socket.socket, flows: threading.Event) -> None:
    with suppress(OSError):
        sink.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        while data := source.recv(65536):
            flows.wait()
            sink.sendall(data)
    with suppress(OSError):
        sink.shutdown(socket.SHUT_RDWR)
