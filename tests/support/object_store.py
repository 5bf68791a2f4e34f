"""moto's S3 server in a process of its own, behind a proxy that tests steer. Both are on loopback.

Use the fixture `bucket`. This process and its children then know no other endpoint.
"""

import contextlib
import http.client
import http.server
import itertools
import os
import re
import subprocess
import sys
import threading
from typing import NamedTuple
from urllib.parse import unquote

_WAIT_SECONDS = 60
_MOTO = """
import logging, sys, threading
from moto.moto_server.werkzeug_app import create_backend_app
from werkzeug.serving import make_server

logging.getLogger("werkzeug").setLevel(logging.ERROR)
server = make_server("127.0.0.1", 0, create_backend_app("s3"), threaded=True)
threading.Thread(target=server.serve_forever, daemon=True).start()
print(server.port, flush=True)
sys.stdin.read()
"""
# moto checks no signature, but takes a request without one for a stranger's.
_HEADERS = {"Authorization": "AWS tester:none", "Content-Type": "application/octet-stream"}
_ERRORS = {403: "AccessDenied", 500: "InternalError", 503: "SlowDown"}


class Request(NamedTuple):
    """`kind` is head, get, list, delete, begin (an upload), put (a part or an object) or finish."""

    kind: str
    key: str


class Rule:
    """Acts on requests of one kind whose key matches, until it is lifted or its block ends."""

    def __init__(self, kind, key, status=None, skip=0, times=None, after=False):
        self.kind, self.key, self.status, self.after = kind, key, status, after
        self._skip, self._times, self._seen = skip, times, itertools.count()
        self.reached, self._lifted = threading.Event(), threading.Event()

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.lift()

    def wait(self):
        assert self.reached.wait(_WAIT_SECONDS), f"no {self.kind} of {self.key!r} came"

    def lift(self):
        self._lifted.set()

    def act(self, request):
        """The status with which to fail the request, or None."""
        if self._lifted.is_set() or self.kind not in ("any", request.kind):
            return None
        if not re.search(self.key, request.key):
            return None
        number = next(self._seen) - self._skip
        if number < 0 or (self._times is not None and number >= self._times):
            return None
        self.reached.set()
        if self.status is None:
            self._lifted.wait(_WAIT_SECONDS)
        return self.status


class Bucket:
    """`url` is its address, `requests` what it was asked, and `page_size` limits its listings."""

    def __init__(self, server, name):
        self.name, self.url, self._server = name, f"s3://{name}", server
        self.requests, self.rules, self.page_size = [], [], None

    def fail(self, kind, key="", *, status=403, skip=0, times=None, after=False):
        """Clients repeat a request after 500 and 503. With `after`, it has had its effect."""
        self.rules.append(rule := Rule(kind, key, status, skip, times, after))
        return rule

    def hold(self, kind, key="", *, skip=0, times=None, after=False):
        """Requests wait until the rule is lifted. With `after`, only their answers do."""
        self.rules.append(rule := Rule(kind, key, None, skip, times, after))
        return rule

    def keys(self, containing=""):
        """Of all objects, without the empty ones that stand for folders."""
        listing = self._server.ask("GET", f"/{self.name}?list-type=2")[2].decode()
        found = re.findall("<Key>(.*?)</Key>", listing)
        return [key for key in found if containing in key and key[-1] != "/"]

    def get(self, key):
        status, _, content = self._server.ask("GET", f"/{self.name}/{key}")
        assert status == 200, content
        return content

    def put(self, key, content):
        assert self._server.ask("PUT", f"/{self.name}/{key}", content)[0] == 200

    def delete(self, key):
        assert self._server.ask("DELETE", f"/{self.name}/{key}")[0] == 204


class Proxy(http.server.ThreadingHTTPServer):
    request_queue_size = 128

    def __init__(self, store_port):
        super().__init__(("127.0.0.1", 0), _Handler)
        self._store_port, self._numbers, self.buckets = store_port, itertools.count(), {}

    def handle_error(self, request, client_address):
        if not isinstance(sys.exception(), ConnectionError):  # tests kill clients
            super().handle_error(request, client_address)

    def ask(self, method, target, body=b"", headers=None):
        """Straight to the store."""
        connection = http.client.HTTPConnection("127.0.0.1", self._store_port, _WAIT_SECONDS)
        with contextlib.closing(connection):
            connection.request(method, target, body, headers or _HEADERS)
            answer = connection.getresponse()
            return answer.status, answer.getheaders(), answer.read()

    @contextlib.contextmanager
    def new_bucket(self):
        bucket = Bucket(self, f"bucket-{next(self._numbers)}")
        assert self.ask("PUT", f"/{bucket.name}")[0] == 200
        self.buckets[bucket.name] = bucket
        try:
            yield bucket
        finally:
            del self.buckets[bucket.name]
            for rule in bucket.rules:
                rule.lift()


class _Handler(http.server.BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"  # so that clients keep connections, which a fork then shares
    disable_nagle_algorithm = True

    def log_message(self, *_):
        pass

    def _forward(self):
        body, target = self._body(), self.path
        path, _, query = target.partition("?")
        name, _, key = unquote(path[1:]).partition("/")
        bucket = self.server.buckets.get(name) or Bucket(self.server, name)
        request = Request(self._kind(query), key)
        if request.kind == "list":
            request = Request("list", unquote("".join(re.findall("prefix=([^&]*)", query))))
            if bucket.page_size:
                target = re.sub(r"max-keys=\d{2,}", f"max-keys={bucket.page_size}", target)
        bucket.requests.append(request)
        if not self._fails(bucket, request, after=False):
            dropped = ("expect", "transfer-encoding", "content-length")
            headers = {k: v for k, v in self.headers.items() if k.lower() not in dropped}
            answer = self.server.ask(self.command, target, body, headers)
            if not self._fails(bucket, request, after=True):
                self._answer(*answer)

    do_GET = do_HEAD = do_PUT = do_POST = do_DELETE = _forward

    def _kind(self, query):
        if self.command == "POST":
            return "finish" if "uploadId" in query else "begin" if "uploads" in query else "delete"
        return "list" if "list-type" in query else self.command.lower()

    def _body(self):
        if self.headers.get("Transfer-Encoding") != "chunked":
            return self._read(int(self.headers.get("Content-Length", 0)))
        chunks = []
        while size := int(self.rfile.readline() or b"0", 16):
            chunks.append(self._read(size + 2)[:-2])
        self._read(2)
        return b"".join(chunks)

    def _read(self, size):
        if len(content := self.rfile.read(size)) < size:
            raise ConnectionResetError
        return content

    def _fails(self, bucket, request, after):
        for rule in list(bucket.rules):
            if rule.after == after and (status := rule.act(request)):
                text = f"<Error><Code>{_ERRORS[status]}</Code><Message>by a test</Message></Error>"
                self._answer(status, [], text.encode())
                return True
        return False

    def _answer(self, status, headers, body):
        self.send_response_only(status)
        length = len(body)
        for name, value in headers:
            if name.lower() == "content-length":
                length = value
            elif name.lower() not in ("connection", "transfer-encoding"):
                self.send_header(name, value)
        self.send_header("Content-Length", length)
        self.end_headers()
        if self.command != "HEAD":
            self.wfile.write(body)


@contextlib.contextmanager
def proxy_to(store_port):
    with Proxy(store_port) as proxy:
        # Never restored, so that a thread that outlives its test finds no other host either.
        for name in list(os.environ):
            if name.startswith("AWS_"):
                del os.environ[name]
        os.environ.update(
            AWS_ENDPOINT_URL=f"http://127.0.0.1:{proxy.server_port}",
            AWS_REGION="us-east-1",
            AWS_ACCESS_KEY_ID="tester",
            AWS_SECRET_ACCESS_KEY="not-a-secret",
            AWS_EC2_METADATA_DISABLED="true",
            AWS_CONFIG_FILE=os.devnull,
            AWS_SHARED_CREDENTIALS_FILE=os.devnull,
            AWS_MAX_ATTEMPTS="2",
            no_proxy=",".join(filter(None, ["127.0.0.1", os.environ.get("no_proxy")])),
        )
        threading.Thread(target=proxy.serve_forever, args=[0.05], daemon=True).start()
        try:
            yield proxy
        finally:
            proxy.shutdown()


@contextlib.contextmanager
def started():
    # `env` keeps it from being forked from a process that has imported torch.
    command = ["env", "AWS_EC2_METADATA_DISABLED=true", sys.executable, "-P", "-c", _MOTO]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as moto:
        try:
            with proxy_to(int(moto.stdout.readline())) as proxy:
                yield proxy
        finally:
            moto.kill()
