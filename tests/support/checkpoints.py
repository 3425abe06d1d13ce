"""Writes small random-weight checkpoints of ComfyUI's own classes. Run with ComfyUI as the working folder."""

import itertools
import json
import sys
from pathlib import Path

import gguf
import torch
from probe_pack.base import randomise
from safetensors.torch import save_file

FLUX = {
    **{"in_channels": 16, "out_channels": 16, "vec_in_dim": 32, "context_in_dim": 64, "patch_size": 2},
    **{"hidden_size": 256, "num_heads": 2, "mlp_ratio": 4.0},
    **{"axes_dim": [16, 56, 56], "theta": 10000, "qkv_bias": True, "guidance_embed": True, "txt_ids_dims": []},
}
WAN = {"dim": 256, "ffn_dim": 512, "num_heads": 2, "num_layers": 3}
FORMATS = {"quantised": ("float8_e4m3fn", "nvfp4", None, "float8_e5m2"), "int8": ("int8_tensorwise",)}


def lora(model, seed):
    generator = torch.Generator().manual_seed(seed)
    return {
        f"diffusion_model.{name}.lora_{side}.weight": torch.randn(shape, generator=generator) / 10
        for name, layer in model.named_modules()
        if isinstance(layer, torch.nn.Linear) and "blocks." in name
        for side, shape in (("up", (layer.out_features, 4)), ("down", (4, layer.in_features)))
    }


def _block_layers(model):
    return [name for name, layer in model.named_modules() if isinstance(layer, torch.nn.Linear) and "blocks." in name]


def quantised(model, formats):
    """The state dict with the blocks' linear layers in these comfy-kitchen formats by turns; None is plain."""
    from comfy.quant_ops import QUANT_ALGOS, QuantizedTensor

    state = model.state_dict()
    for name, format in zip(_block_layers(model), itertools.cycle(formats), strict=False):
        if format:
            weight = QuantizedTensor.from_float(
                state.pop(f"{name}.weight"), QUANT_ALGOS[format]["comfy_tensor_layout"], scale="recalculate"
            )
            state |= weight.state_dict(f"{name}.weight")
            state[f"{name}.comfy_quant"] = torch.tensor(
                list(json.dumps({"format": format}).encode()), dtype=torch.uint8
            )
    return state


def write_gguf(model, architecture, path):
    """With the blocks' linear layers in four types by turns."""
    kinds = itertools.cycle(getattr(gguf.GGMLQuantizationType, name) for name in ("Q8_0", "Q4_0", "F16", "Q5_1"))
    chosen = {f"{name}.weight": kind for name, kind in zip(_block_layers(model), kinds, strict=False)}
    writer = gguf.GGUFWriter(path, architecture)
    for name, weight in model.state_dict().items():
        kind = chosen.get(name, gguf.GGMLQuantizationType.F32)
        writer.add_tensor(name, gguf.quantize(weight.numpy(), kind), raw_dtype=kind)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def main(folder, double, single):
    sys.path.insert(0, "")
    import comfy.cli_args

    comfy.cli_args.args.cpu = True
    from comfy.ldm.flux.model import Flux
    from comfy.ldm.wan.model import WanModel
    from comfy.ops import disable_weight_init as operations

    flux = Flux(**FLUX, depth=double, depth_single_blocks=single, dtype=torch.float32, operations=operations)
    wan = WanModel(**WAN, dtype=torch.float32, operations=operations)
    for kind in ("diffusion_models", "loras"):
        (folder / kind).mkdir(parents=True)
    for name, model in (("flux", flux), ("wan", wan)):
        for seed, suffix in enumerate(("", "-finetune")):
            save_file(randomise(model, seed).state_dict(), folder / "diffusion_models" / f"{name}{suffix}.safetensors")
        for seed, suffix in enumerate(("", "-other")):
            save_file(lora(model, seed), folder / "loras" / f"{name}{suffix}.safetensors")
        for suffix, formats in FORMATS.items():
            save_file(quantised(model, formats), folder / "diffusion_models" / f"{name}-{suffix}.safetensors")
    scales = {
        f"diffusion_model.{name}.dora_scale": torch.ones(flux.get_submodule(name).out_features, 1)
        for name in _block_layers(flux)
    }
    save_file(lora(flux, 0) | scales, folder / "loras" / "flux-dora.safetensors")
    write_gguf(flux, "flux", folder / "diffusion_models" / "flux.gguf")


if __name__ == "__main__":
    main(Path(sys.argv[1]), *map(int, sys.argv[2:]))
