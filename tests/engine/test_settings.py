import pytest
from support.toys import Toy

import shape_cache


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"max_graphs": 0}, "max_graphs must be a whole number from 1 to 256, not 0"),
        ({"max_graphs": 257}, "max_graphs must be a whole number from 1 to 256, not 257"),
        ({"warmup_runs": -1}, "warmup_runs must be a whole number from 0 to 1000, not -1"),
        ({"warmup_runs": 1.5}, "warmup_runs must be a whole number from 0 to 1000, not 1.5"),
        ({"warmup_runs": True}, "warmup_runs must be a whole number"),
        ({"on_miss": "raise"}, "on_miss must be 'eager' or 'error', not 'raise'"),
        ({"scope": None}, "scope must be 'blocks' or 'whole', not None"),
        ({"mode": "reduce-overhead"}, "mode must be 'default' or 'max-autotune'"),
        ({"dynamic": "false"}, "dynamic must be True or False, not 'false'"),
        ({"fullgraph": True}, "no setting 'fullgraph'. The settings are dynamic, unbacked"),
    ],
)
def test_a_bad_setting_is_named_with_its_limits_and_changes_nothing(settings, message):
    model = Toy()
    with pytest.raises(shape_cache.SettingError, match=message):
        shape_cache.compile(model, **settings)
    assert not any("forward" in vars(part) for part in model.modules())


def test_only_a_module_can_be_compiled():
    with pytest.raises(TypeError, match=r"takes a torch\.nn\.Module, not a str"):
        shape_cache.compile("model.safetensors")


@pytest.mark.parametrize("store", ["", 3, b"folder"])
def test_the_store_must_be_a_path(store):
    with pytest.raises(TypeError, match="store must be the path of a folder"):
        shape_cache.compile(Toy(), store)
