import diffusers
import pytest
import torch
from support.toys import Block, Toy
from torch import nn

from shape_cache.blocks.discovery import discover
from shape_cache.blocks.host import Layers


def regions(model, scope="blocks"):
    return {region.name: region.paths for region in discover(model, Layers(), scope).regions}


def holder(**children):
    model = nn.Module()
    for name, child in children.items():
        model.add_module(name, child)
    return model


class OneLayer(nn.Module):
    def __init__(self, heads=2):
        super().__init__()
        self.heads = heads
        self.layer = nn.Linear(4, 4)


def test_blocks_are_found_under_any_name_and_depth():
    model = holder(head=Block(), deep=holder(zzz=nn.Sequential(Block(), Block())), keyed=nn.ModuleDict({"a": Block()}))
    assert regions(model) == {"Block": ("deep.zzz.0", "deep.zzz.1", "keyed.a", "head")}  # `head` is their like


def test_each_width_of_a_class_is_a_region_of_its_own():
    found = regions(holder(stack=nn.ModuleList(Block(width) for width in (8, 8, 16))))
    assert found == {"Block at stack.0": ("stack.0", "stack.1"), "Block at stack.2": ("stack.2",)}


@pytest.mark.parametrize(
    ("model", "expected"),
    [
        (holder(first=Block(), second=Block(), out=nn.Linear(2, 2)), {"Block": ("first", "second")}),
        (nn.Sequential(OneLayer(), OneLayer()), {"OneLayer": ("0", "1")}),
        (nn.Sequential(nn.Linear(4, 4), nn.ReLU(), nn.Linear(4, 4)), {"Sequential": ("",)}),
        (nn.Linear(4, 4), {"Linear": ("",)}),
    ],
    ids=["named siblings", "blocks of one layer", "plain layers", "one layer"],
)
def test_a_model_with_no_stack_of_blocks(model, expected):
    assert regions(model) == expected


def test_scope_whole_is_the_model_itself():
    assert regions(Toy(), "whole") == {"Toy": ("",)}


def test_a_unet_is_compiled_by_its_blocks_and_not_by_its_levels():
    with torch.device("meta"):
        found = regions(diffusers.UNet2DConditionModel())
    assert {name.split()[0] for name in found} == {"BasicTransformerBlock", "ResnetBlock2D"}
    assert sum(len(paths) for name, paths in found.items() if name.startswith("Basic")) == 16


def test_a_model_that_declares_no_repeated_blocks():
    with torch.device("meta"):
        found = regions(diffusers.AuraFlowTransformer2DModel(num_mmdit_layers=2, num_single_dit_layers=3))
    assert {name: len(paths) for name, paths in found.items()} == {
        "AuraFlowJointTransformerBlock": 2,
        "AuraFlowSingleTransformerBlock": 3,
    }


def model_hash(model):
    return discover(model, Layers(), "blocks").model_hash


def test_the_model_hash_ignores_weights_and_load_state():
    used = Toy().half().eval()
    used.cached_step = 3
    assert model_hash(Toy()) == model_hash(used) == model_hash(Toy().to("meta"))


def test_the_model_hash_follows_classes_configuration_and_weight_shapes():
    class Other(Block):
        pass

    models = (Toy(), Toy(Other), Toy(width=8), OneLayer(heads=2), OneLayer(heads=4))
    assert len(set(map(model_hash, models))) == len(models)
