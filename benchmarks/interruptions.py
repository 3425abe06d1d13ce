"""Measures how long a job and Cancel wait for a build in the server, when they come at several points of it."""

import argparse
import time

from figures import add_device_arguments
from host import new_server
from support.workflows import compile_node, small, waiting_node, workflow

DELAYS = (0.2, 0.6, 1.0, 1.5, 2.0, 3.0, 4.0)  # seconds into the build


def timed(server, nodes):
    start = time.perf_counter()
    server.history(server.queue(nodes))
    return time.perf_counter() - start


def jobs_wait(server, model, delay):
    """No worker can import this model, so it is built in the server while the queue is empty."""
    usual = min(timed(server, workflow(model)) for _ in range(2))
    timed(server, workflow(model, compile_node(dynamic=False), size=(64, 64 + 16 * DELAYS.index(delay))))
    time.sleep(delay)
    is_building = server.request("/shape_cache/nodes")["background"]
    wait = timed(server, workflow(model)) - usual
    server.wait_for_builds()
    return wait if is_building else None


def cancels_wait(server, model, delay):
    id = server.queue(workflow(model, waiting_node(dynamic=False, unbacked=False), size=(64, 64 + int(160 * delay))))
    time.sleep(delay)
    start = time.perf_counter()
    server.request("/interrupt", {})
    return None if server.history(id)["status"]["completed"] else time.perf_counter() - start


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    add_device_arguments(parser)
    options = parser.parse_args()
    for name, measure in ("A job", jobs_wait), ("Cancel", cancels_wait):
        with new_server(options) as server:
            model = small("unlisted", dtype=options.dtype)
            timed(server, workflow(model))
            waits = [wait for delay in DELAYS if (wait := measure(server, model, delay)) is not None]
        print(f"{name} waited at most {max(waits):.2f} s, in {len(waits)} builds:", *(f"{wait:.2f}" for wait in waits))


if __name__ == "__main__":
    main()
