"""Writes small random-weight checkpoints of ComfyUI's own classes. Run with ComfyUI as the working folder."""

import sys
from pathlib import Path

import torch
from safetensors.torch import save_file

FLUX = {
    **{"in_channels": 16, "out_channels": 16, "vec_in_dim": 32, "context_in_dim": 64, "patch_size": 2},
    **{"hidden_size": 256, "num_heads": 2, "mlp_ratio": 4.0, "depth": 4, "depth_single_blocks": 8},
    **{"axes_dim": [16, 56, 56], "theta": 10000, "qkv_bias": True, "guidance_embed": True, "txt_ids_dims": []},
}
WAN = {"dim": 256, "ffn_dim": 512, "num_heads": 2, "num_layers": 3}


def randomise(model, seed):
    """ComfyUI's layers skip initialisation. These scales keep every block's effect near its input's size."""
    generator = torch.Generator().manual_seed(seed)
    for name, weight in model.named_parameters():
        noise = torch.randn(weight.shape, generator=generator)
        is_norm = weight.ndim == 1 and not name.endswith("bias")
        weight.data = 1 + noise / 10 if is_norm else noise / (10 if weight.ndim == 1 else weight[0].numel() ** 0.5)
    return model


def lora(model):
    generator = torch.Generator().manual_seed(0)
    return {
        f"diffusion_model.{name}.lora_{side}.weight": torch.randn(shape, generator=generator) / 10
        for name, layer in model.named_modules()
        if isinstance(layer, torch.nn.Linear) and "blocks." in name
        for side, shape in (("up", (layer.out_features, 4)), ("down", (4, layer.in_features)))
    }


def main(folder):
    sys.path.insert(0, "")
    import comfy.cli_args

    comfy.cli_args.args.cpu = True
    from comfy.ldm.flux.model import Flux
    from comfy.ldm.wan.model import WanModel
    from comfy.ops import disable_weight_init as operations

    flux = Flux(**FLUX, dtype=torch.float32, operations=operations)
    wan = WanModel(**WAN, dtype=torch.float32, operations=operations)
    for kind in ("diffusion_models", "loras"):
        (folder / kind).mkdir(parents=True)
    for name, model in (("flux", flux), ("wan", wan)):
        for seed, suffix in enumerate(("", "-finetune")):
            save_file(randomise(model, seed).state_dict(), folder / "diffusion_models" / f"{name}{suffix}.safetensors")
        save_file(lora(model), folder / "loras" / f"{name}.safetensors")


if __name__ == "__main__":
    main(Path(sys.argv[1]))
