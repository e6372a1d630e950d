"""A TCP link on the loopback interface that a test can cut."""

import contextlib
import socket
import struct
import threading

from collector.protocol.transport.address import parse_address


class Proxy:
    """Forwards to `target`. With `cut_after`, a function, each connection lasts that many bytes."""

    def __init__(self, target, cut_after=None):
        self._target = parse_address(target)
        self._server = socket.create_server(("127.0.0.1", 0))
        self.address = str(self._target._replace(port=self._server.getsockname()[1]))
        self.cut_after, self.is_down, self.connections = cut_after, False, 0
        self._open = set()
        threading.Thread(target=self._accept, daemon=True).start()

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self._server.shutdown(socket.SHUT_RDWR)
        self._server.close()
        self.cut()

    def cut(self):
        for sock in list(self._open):
            with contextlib.suppress(OSError):
                sock.shutdown(socket.SHUT_RDWR)

    def _accept(self):
        with contextlib.suppress(OSError):
            while True:
                near, _ = self._server.accept()
                threading.Thread(target=self._link, args=(near,), daemon=True).start()

    def _link(self, near):
        with near, socket.socket() as far, contextlib.suppress(OSError):
            if self.is_down:
                return
            far.connect((self._target.place, self._target.port))
            self.connections += 1
            for sock in (near, far):
                sock.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
                sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            self._open |= {near, far}
            back = threading.Thread(target=self._pump, args=(far, near, 1 << 62), daemon=True)
            back.start()
            self._pump(near, far, self.cut_after() if self.cut_after else 1 << 62)
            back.join()
            self._open -= {near, far}

    def _pump(self, source, sink, left):
        with contextlib.suppress(OSError):
            while left and (data := source.recv(min(left, 1 << 18))):
                sink.sendall(data)
                left -= len(data)
        for sock in (source, sink):
            with contextlib.suppress(OSError):
                sock.shutdown(socket.SHUT_RDWR)
