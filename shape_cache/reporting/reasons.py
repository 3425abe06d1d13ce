"""Says in a user's words why no bucket serves a call."""

from __future__ import annotations

from ..blocks.call import Call
from ..buckets.coverage import Coverage
from ..buckets.header import Key, install_of, key_changes
from ..cache.region import Region
from ..cache.store_view import StoreView
from ..compiler import Trace
from ..settings import Policy
from ..store import Listing

NEVER_BUILT = "nothing has been built for it"
REMOVED = "its build was removed"
UNFINISHED = "its build had not finished"
# What users call the settings that are kept in these attributes.
_SETTINGS = {
    "._attention_backend": "the attention backend",
    "._active_backend": "the attention backend",
    ".fused_projections": "the fusing of its projections",
}


def why_not_warm(store: StoreView, region: Region, call: Call, trace: Trace | None) -> str | None:
    """None for a region that has never been built. `trace` is the call's own, if it has one."""
    if not region.buckets:
        changes = _changed_ingredients(listing := store.listing(region), region.key)
        is_removed = region.key["region"] not in listing.outdated and store.has_removed(region)
        return REMOVED if is_removed else ", and ".join(changes) or None
    failures = (region.state.failed_trace(call, bucket.header.id) for bucket in region.covering(call))
    if failure := next(filter(None, failures), None):
        return f"at the sizes of its build {failure}"
    divergence = region.trie.divergence(trace.steps) if trace else None
    difference = _changed_state(region, call) if region.covering(call) else _changed_shapes(region, call)
    return (
        "; ".join(filter(None, (difference, divergence)))
        or "its graph has other constants or weights than the known ones"
    )


def _changed_ingredients(listing: Listing, key: Key) -> list[str]:
    """Against the nearest bucket of the region. Failing that, against any of the model, as under another scope."""
    if outdated := listing.outdated.get(key["region"]):
        return outdated
    if any(header.key | {"region": key["region"]} == key for header in listing.headers):
        return []  # other blocks are built for just this job, so nothing has changed
    others = [*(header.key for header in listing.headers), *listing.other_keys]
    changes = [key_changes(other, key) for other in others if other.get("region") == key["region"] and other != key]
    if not changes and not listing.headers:
        changes = [key_changes(install_of(other), install_of(key)) for other in listing.other_keys]
    nearest: list[str] = min(changes, key=len, default=[])
    return [change for change in nearest if change.startswith("scope ")] or nearest  # it decides which code counts


def _changed_shapes(region: Region, call: Call) -> str:
    """The first difference from the nearest bucket. The others mostly follow from it."""

    def distance(coverage: Coverage) -> tuple[int, int]:
        gaps = (abs(size - call.shapes.sizes.get(name, 0)) for name, size in coverage.example.sizes.items())
        return len(coverage.differences(call.shapes)), sum(gaps)

    first = min((bucket.header.coverage for bucket in region.buckets), key=distance).differences(call.shapes)[0]
    return f"{first} (duck_shape is on)" if Policy.of_key(region.key).duck_shape and first.endswith("tied") else first


def _changed_state(region: Region, call: Call) -> str | None:
    """By the nearest binding, which tells all that differs. A trace tells only the first guard that fails."""
    covering, frame = region.covering(call), call.frame()
    names = min((it.objections(frame) for bucket in covering for it in bucket.bindings), key=len, default=[])
    graphs = {bucket.header.graph for bucket in covering}
    names = names or [name for it in region.traces if it.digest in graphs and (name := it.objection(frame))]
    known = (words for attribute, words in _SETTINGS.items() if any(it.endswith(attribute) for it in names))
    name = next(known, None) or next((name for name in names if name.startswith("block.")), None)
    return f"{name} differs from what it was built with" if name else None
