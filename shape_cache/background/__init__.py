"""Builds that no job waits for.

A run leaves a weightless `sketch` of each call that missed with the `builder`, which has a `worker` process (`entry`,
`work`) build it, or an idle host. `ledger` decides from when runs see the result.
"""
