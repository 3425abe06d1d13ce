"""Python runs this at the start of each process that the tests start."""

import atexit
import gc

gc.set_threshold(500_000)  # at the usual 700, a tenth of an import or a build is garbage collection
atexit.register(gc.freeze)  # or it would take a second to end
