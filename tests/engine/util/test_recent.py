from shape_cache.util.recent import Recent


def test_the_entry_that_was_set_longest_ago_goes():
    recent = Recent(2)
    for key, value in zip("abac", range(4), strict=True):
        recent[key] = value
    assert list(recent.snapshot().items()) == [("a", 2), ("c", 3)]
