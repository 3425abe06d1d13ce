"""Makes buckets. `decision` says where, `producing` makes one there, and `admitting` takes it in.

For a build that no job waits for, a run leaves a `request`, with a weightless `sketch` of the call, with the `builder`.
That has a `worker` process (`entry`, `work`) produce it, or an idle host, as its `schedule` allows.
"""
