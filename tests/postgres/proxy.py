"""A TCP proxy on loopback, through which one host reaches PostgreSQL."""

import select
import socket
import threading
from contextlib import suppress
from urllib.parse import urlsplit

from tests.postgres.servers import LOOPBACK

READY = b"Z\0\0\0\5I"
"""What the server says once a statement has ended."""


class Proxy:
    """A fault that is given a `marker` happens once, to the next statement that has those bytes."""

    def __init__(self, url):
        self._port = urlsplit(url).port
        self._listener = socket.create_server((LOOPBACK, 0))
        self.url = url.replace(f":{self._port}/", f":{self._listener.getsockname()[1]}/")
        self.answer = None
        """The server's, to the statement that a fault happened to."""
        self._fault = None
        self._is_whole, self._may_deliver = threading.Event(), threading.Event()
        self._sockets, self._threads = [self._listener], []

    def __enter__(self):
        self.mend()
        self._start(self._accept)
        return self

    def __exit__(self, *_):
        _hang_up(self._listener)
        self._threads[0].join()
        _hang_up(*self._sockets)
        self.mend()
        self.deliver()
        for thread in self._threads:
            thread.join()
        for each in self._sockets:
            each.close()

    def cut(self):
        """Holds back everything until `mend`, and tells neither end."""
        self._is_whole.clear()

    def mend(self):
        self._is_whole.set()

    def hang_up(self):
        _hang_up(*self._sockets[1:])

    def cut_after(self, marker):
        """The statement is committed, and its answer is held back with all that follows."""

        def fault(client, server, data):
            self.cut()
            self._exchange(server, data)
            self._is_whole.wait()
            client.sendall(self.answer)

        self._fault, self.answer = (marker, fault), None

    def lose_answer(self, marker):
        def fault(client, server, data):
            self._exchange(server, data)
            _hang_up(client)

        self._fault, self.answer = (marker, fault), None

    def delay_statement(self, marker):
        """The host's connection breaks, and the statement arrives only after `deliver`."""

        def fault(client, server, data):
            _hang_up(client)
            self._may_deliver.wait()
            self._exchange(server, data)

        self._fault, self.answer = (marker, fault), None

    def deliver(self):
        self._may_deliver.set()

    def _start(self, work, *arguments):
        self._threads.append(thread := threading.Thread(target=work, args=arguments))
        thread.start()

    def _accept(self):
        with suppress(OSError):
            while True:
                pair = self._listener.accept()[0], socket.create_connection((LOOPBACK, self._port))
                self._sockets += pair
                self._start(self._relay, *pair)

    def _relay(self, client, server):
        with suppress(OSError):
            for each in (client, server):
                each.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            while data := (source := select.select([client, server], [], [])[0][0]).recv(1 << 20):
                self._is_whole.wait()
                if source is client and (fault := self._fault) and fault[0] in data:
                    self._fault = None
                    fault[1](client, server, data)
                else:
                    (server if source is client else client).sendall(data)
        _hang_up(client, server)

    def _exchange(self, server, data):
        server.sendall(data)
        answer = b""
        while not answer.endswith(READY) and (more := server.recv(1 << 20)):
            answer += more
        self.answer = answer


def _hang_up(*sockets):
    for each in sockets:
        with suppress(OSError):
            each.shutdown(socket.SHUT_RDWR)
