"""The workflow that the page's tests work on."""

import re

from playwright.sync_api import expect

from .versions import UNBACKED
from .workflows import COMPILE, seeds

LOADER, PROMPT, LATENT, SAMPLER, REPORT, NODE = "123456"
PLACES = {LOADER: [430, 130], PROMPT: [430, 440], LATENT: [430, 690], SAMPLER: [1170, 340], REPORT: [1170, 700]}
BATCHES = "any batch" if UNBACKED else "batch 1"


def open_graph(front, *, compiled, name="lighthouse", more=()):
    """Wan at `ONE_SIZE`. The front end takes only numbers for ids."""
    text, size = [PROMPT, 0], {"width": 128, "height": 128, "length": 1, "batch_size": 1}
    sampler = {"model": [NODE if compiled else LOADER, 0], "positive": text, "negative": text, "steps": 4, "cfg": 1.0}
    nodes = {
        LOADER: ("UNETLoader", {"unet_name": "wan.safetensors"}),
        PROMPT: ("RandomPrompt", {"tokens": 8, "width": 4096}),
        LATENT: ("EmptyHunyuanLatentVideo", size),
        SAMPLER: ("KSampler", {**sampler, "latent_image": [LATENT, 0], "seed": next(seeds)}),
        REPORT: ("ShapeCacheReport", {"source": [SAMPLER, 0]}),
        **({NODE: (COMPILE, {"model": [LOADER, 0], "dynamic": False})} if compiled else {}),
    }
    nodes |= dict(more)
    prompt = {id: {"class_type": kind, "inputs": inputs} for id, (kind, inputs) in nodes.items()}
    front.load(prompt, PLACES | {id: [790, 480] for id in dict(more)} | ({NODE: [790, 130]} if compiled else {}), name)


def resize(front, width, height):
    front.type_number(LATENT, "width", width)
    front.type_number(LATENT, "height", height)


def expect_panel(front, state, sizes, summary):
    expect(front.panel.locator(".sc-model .sc-chip")).to_have_text(state)
    expect(front.panel.locator(".sc-bucket")).to_contain_text([f"{size}, {BATCHES}" for size in sizes])
    expect(front.panel.locator(".sc-bucket")).to_have_count(len(sizes))
    expect(front.panel.locator(".sc-summary").first).to_have_text(summary)


def expect_building(front, title):
    """On the node and in the panel."""
    building = front.page.locator("[data-state=building]", has=front.page.get_by_role("progressbar"))
    words = re.compile(f"{title}, [1-9].* s.*(left|than expected) · WanAttentionBlock")
    building.filter(has_text=words).nth(1).wait_for()
