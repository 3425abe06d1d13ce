"""Prints the bytes that a worker is asked for, for a Flux block that is resident and then paged by dynamic VRAM."""

import json
import sys

import torch

from . import comfy_blocks


def main(comfyui):
    comfy_blocks.load(comfyui)
    from comfy.ldm.flux.layers import SingleStreamBlock

    block, sizes = SingleStreamBlock(256, 2, **comfy_blocks.layers()), []
    arguments = {"x": torch.zeros(1, 8, 256), "vec": torch.zeros(1, 256), "pe": None, "transformer_options": {}}
    host, pins = comfy_blocks.pack("nodes.host").COMFYUI, {"of the whole model": [torch.zeros(2**20)]}
    for _ in range(2):
        frame = comfy_blocks.pack("shape_cache.blocks.call").Call(host, block, block.forward, (), arguments).frame()
        sizes.append(comfy_blocks.pack("shape_cache.builds.sketch").Sketch.of(frame, {}).bytes)
        for layer in (layer for layer in block.modules() if host.layers.manages(layer) and layer.weight is not None):
            paged = layer.weight.detach().clone()
            vars(layer).update(_v=(0, paged), _v_weight=paged, _v_bias=None, _pins={"weights": paged}, _pin_state=pins)
            vars(layer).update(_prefetch={"xfer_dest": paged}, weight_lowvram_function=[pins])
    print(json.dumps({"inputs": arguments["x"].nbytes + arguments["vec"].nbytes, "sketches": sizes}))


if __name__ == "__main__":
    main(sys.argv[1])
