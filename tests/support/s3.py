"""A real S3-compatible server on loopback: SeaweedFS, with one account that may write and one that may only read."""

import contextlib
import json
import socket
import subprocess
import time

import s3fs

ACCOUNTS = {"writer": ["Admin", "Read", "List", "Write"], "reader": ["Read", "List"]}


class S3:
    def __init__(self, port):
        self.url = f"http://127.0.0.1:{port}"
        key, secret, _ = self.environment().values()
        self.files = s3fs.S3FileSystem(key=key, secret=secret, endpoint_url=self.url, use_listings_cache=False)

    def environment(self, account="writer"):
        secrets = {"AWS_ACCESS_KEY_ID": f"id-of-the-{account}", "AWS_SECRET_ACCESS_KEY": f"secret-of-the-{account}"}
        return secrets | {"AWS_ENDPOINT_URL": self.url}


def free_ports(count):
    with contextlib.ExitStack() as sockets:
        return [sockets.enter_context(socket.create_server(("127.0.0.1", 0))).getsockname()[1] for _ in range(count)]


@contextlib.contextmanager
def running_s3(folder):
    names = [f"{part}.port{kind}" for part in ("master", "volume", "filer", "s3") for kind in ("", ".grpc")]
    ports = dict(zip(names, free_ports(len(names)), strict=True))
    server, identities = S3(ports["s3.port"]), []
    for name, actions in ACCOUNTS.items():
        key, secret, _ = server.environment(name).values()
        identities.append({"name": name, "credentials": [{"accessKey": key, "secretKey": secret}], "actions": actions})
    (folder / "s3.json").write_text(json.dumps({"identities": identities}))
    command = ["weed", "server", "-s3", "-ip=127.0.0.1", "-ip.bind=127.0.0.1", "-master.telemetry=false", "-dir=."]
    command += ["-s3.config=s3.json", "-s3.port.iceberg=0", "-volume.max=100", "-master.volumeSizeLimitMB=64"]
    command += [f"-{name}={port}" for name, port in ports.items()]
    with open(folder / "log", "wb") as log:
        process = subprocess.Popen(command, cwd=folder, stdout=log, stderr=log)
    try:
        deadline = time.monotonic() + 120
        while not _takes_a_file(server):
            assert process.poll() is None, (folder / "log").read_text()[-3000:]
            assert time.monotonic() < deadline, (folder / "log").read_text()[-3000:]
            time.sleep(0.3)
        yield server
    finally:
        process.kill()
        process.wait()


def _takes_a_file(server):
    with contextlib.suppress(Exception):
        server.files.makedirs("tests", exist_ok=True)
        server.files.pipe_file("tests/ready", b"yes")
        return True
