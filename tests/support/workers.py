"""For the tests of builds in a real worker process."""

import time

import psutil

from shape_cache.builds.schedule import Schedule

from .toys import Compiled


class Gate(Schedule):
    is_open = True

    def has_room(self, device, needed):
        return self.is_open


def workers():
    found = []
    for child in psutil.Process().children():
        try:
            found += [child] * child.cmdline()[-1].endswith("entry.py")
        except (IndexError, psutil.Error):  # it has just ended
            continue
    return found


def until(condition):
    for _ in range(6000):
        if result := condition():
            return result
        time.sleep(0.05)
    raise AssertionError("it did not come about")


def in_background(store, model=None, **settings):
    return Compiled(store, model, background=True, **settings)
