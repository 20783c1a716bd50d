"""Serves the data in the working folder on the loopback port given as the only argument."""

import os
import signal
import socket
import socketserver
import sys
import threading

from .engine import Engine
from .interface import answer
from .wire import serve_connection


class Server(socketserver.ThreadingTCPServer):
    allow_reuse_address = True
    daemon_threads = True
    request_queue_size = 1024


def main() -> None:
    # Blocked before any thread exists, so that only sigwait below receives them.
    stop_signals = {signal.SIGTERM, signal.SIGINT}
    signal.pthread_sigmask(signal.SIG_BLOCK, stop_signals)
    engine = Engine()

    class Handler(socketserver.BaseRequestHandler):
        def handle(self) -> None:
            self.request.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            serve_connection(self.request, lambda request: answer(engine, request))

    server = Server(("127.0.0.1", int(sys.argv[1])), Handler)
    threading.Thread(target=server.serve_forever, args=(3600,), daemon=True).start()
    print("Ready for connections")
    signal.sigwait(stop_signals)
    # Acknowledged inserts are parts on disk already; closing the engine would wait for queries.
    os._exit(0)


main()
