"""A host's server as a process on loopback."""

import contextlib
import json
import socket
import subprocess
import time
import urllib.error
import urllib.request

_http = urllib.request.build_opener(urllib.request.ProxyHandler({}))


class Loopback:
    patience = 600  # seconds
    port = 0

    def choose_port(self):
        """The same after a restart, so that an open page finds the server again."""
        with socket.create_server(("127.0.0.1", self.port)) as free:
            self.port = free.getsockname()[1]
        return self.port

    @contextlib.contextmanager
    def started(self, command, folder, environment, route):
        """It is up once `route` answers."""

        def is_up():
            with contextlib.suppress(urllib.error.URLError, ConnectionError):
                return self.request(route)

        with open(self._log, "wb") as log:
            self._process = subprocess.Popen(command, cwd=folder, env=environment, stdout=log, stderr=log)
        try:
            self.wait_for(is_up)
            yield
        finally:
            self._process.kill()  # no orderly shutdown: nothing may depend on one
            self._process.wait()

    @property
    def _log(self):
        return self.folder / "server.log"

    @property
    def log(self):
        return self._log.read_text(errors="replace")

    @property
    def pid(self):
        return self._process.pid

    @property
    def url(self):
        return f"http://127.0.0.1:{self.port}"

    def request(self, route, body=None):
        return json.loads(self.fetch(route, None if body is None else json.dumps(body).encode()) or "null")

    def fetch(self, route, data=None, content_type="application/json", method=None, headers=()):
        request = urllib.request.Request(
            self.url + route, data, {"Content-Type": content_type, **dict(headers)}, method=method
        )
        with _http.open(request, timeout=self.patience) as response:
            return response.read()

    def wait_for(self, condition):
        start = time.monotonic()
        while not (result := condition()):
            if self._process.poll() is not None or (waited := time.monotonic() - start) > self.patience:
                raise RuntimeError(f"The server has stopped or hangs:\n{self.log[-4000:]}")
            time.sleep(min(0.01 + waited / 20, 0.25))
        return result
