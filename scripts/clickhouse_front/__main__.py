"""Serves the data in the working folder on a loopback port, and with a second port also over HTTPS."""

import contextlib
import os
import signal
import socket
import socketserver
import sys
import threading
from collections.abc import Callable
from pathlib import Path

from .access import OPEN, Access, common_name, read_users, tls_context
from .engine import Engine
from .interface import answer
from .wire import serve_connection


class Server(socketserver.ThreadingTCPServer):
    allow_reuse_address = True
    daemon_threads = True
    request_queue_size = 1024


def listen(port: str, serve: Callable[[socket.socket], None]) -> None:
    class Handler(socketserver.BaseRequestHandler):
        def handle(self) -> None:
            self.request.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            serve(self.request)

    server = Server(("127.0.0.1", int(port)), Handler)
    threading.Thread(target=server.serve_forever, args=(3600,), daemon=True).start()


def main() -> None:
    # Blocked before any thread exists, so that only sigwait below receives them.
    stop_signals = {signal.SIGTERM, signal.SIGINT}
    signal.pthread_sigmask(signal.SIG_BLOCK, stop_signals)
    engine = Engine()

    def serve(client: socket.socket, access: Access = OPEN) -> None:
        serve_connection(client, lambda request: answer(engine, access, request))

    listen(sys.argv[1], serve)
    if len(sys.argv) > 2:
        context, users = tls_context(Path("tls")), read_users(Path("tls"))

        def serve_securely(client: socket.socket) -> None:
            # A handshake that fails is the client's to report.
            with contextlib.suppress(OSError), context.wrap_socket(client, server_side=True) as secured:
                serve(secured, Access(users, common_name(secured)))

        listen(sys.argv[2], serve_securely)
    print("Ready for connections")
    signal.sigwait(stop_signals)
    # Acknowledged inserts are parts on disk already; closing the engine would wait for queries.
    os._exit(0)


main()
