"""moto's S3 server on loopback, behind a proxy that can spoil requests."""

import contextlib
import http.client
import http.server
import os
import subprocess
import sys
import threading

from processes import assert_loopback_only, started

SERVER = """
import logging, sys
from moto.server import ThreadedMotoServer
logging.getLogger("werkzeug").setLevel(logging.ERROR)
server = ThreadedMotoServer("127.0.0.1", 0, verbose=False)
server.start()
print(server.get_host_and_port()[1], flush=True)
sys.stdin.read()
"""


def client_environment(port):
    """Variables with which a client reaches only `port`. None marks those that must be unset."""
    inherited = [
        name
        for name in os.environ
        if name.startswith(("AWS_", "FSSPEC_")) or name.lower().endswith("_proxy")
    ]
    return dict.fromkeys(inherited) | {
        "AWS_ENDPOINT_URL": f"http://127.0.0.1:{port}",
        "AWS_ACCESS_KEY_ID": "dummy",
        "AWS_SECRET_ACCESS_KEY": "dummy",
        "AWS_DEFAULT_REGION": "us-east-1",
        "AWS_EC2_METADATA_DISABLED": "true",
        "AWS_CONFIG_FILE": os.devnull,
        "AWS_SHARED_CREDENTIALS_FILE": os.devnull,
        "AWS_MAX_ATTEMPTS": "1",
    }


@contextlib.contextmanager
def s3_server():
    """The port of a new server."""
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with started(sys.executable, "-c", SERVER, env=client_environment(9), **pipes) as process:
        port = int(process.stdout.readline())
        assert assert_loopback_only(process.pid) == {port}
        yield port


class _Handler(http.server.BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"

    def relay(self):
        body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        fault = self.server.fault(self)
        self.close_connection = fault is not None
        if fault == "drop":
            return
        headers = {key: value for key, value in self.headers.items() if key.lower() != "expect"}
        with contextlib.closing(http.client.HTTPConnection("127.0.0.1", self.server.port)) as link:
            link.request(self.command, self.path, body, headers)
            reply = link.getresponse()
            data = reply.read()
        if fault == "lose the reply":
            return
        length = reply.getheader("Content-Length", len(data))
        if fault in ("cut", "shorten"):
            data = data[: len(data) // 2]
        self.send_response_only(reply.status)
        for key, value in reply.getheaders():
            if key.lower() not in ("connection", "content-length", "transfer-encoding"):
                self.send_header(key, value)
        self.send_header("Content-Length", len(data) if fault == "shorten" else length)
        if fault:
            self.send_header("Connection", "close")
        self.end_headers()
        self.wfile.write(data)

    do_GET = do_HEAD = do_PUT = do_POST = do_DELETE = relay


class Proxy(http.server.ThreadingHTTPServer):
    """Set `fault` to a function of the request that returns None or one of these:

    "drop"            closes the connection before the server has seen the request
    "lose the reply"  closes it after the server has acted
    "cut"             closes it halfway through the reply's body
    "shorten"         gives half of the body as if that were all
    """

    request_queue_size = 64

    def __init__(self, port):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.port, self.fault = port, lambda request: None
        threading.Thread(target=self.serve_forever, args=(0.01,), daemon=True).start()

    def __exit__(self, *exception):
        self.shutdown()
        self.server_close()
