"""Writes small SDXL, Flux and Wan checkpoints and LoRAs, with random weights. `deep` is for the benchmark.

Neo takes the sizes of text encoders and VAEs from its folder of configurations, so a copy of that gets small ones.
"""

import json
import shutil
import sys
from pathlib import Path

models, IS_DEEP = Path(sys.argv[1]), "deep" in sys.argv[2:]
sys.argv[1:] = ["--cpu"]
sys.path[:1] = [".", "modules_forge/packages"]

import torch  # noqa: E402
from backend import huggingface  # noqa: E402
from backend.nn import clip, flux, t5, unet, vae, wan, wan_vae  # noqa: E402
from safetensors.torch import save_file  # noqa: E402
from transformers import CLIPTextConfig, CLIPTextModel  # noqa: E402

SDXL, FLUX, WAN = "stabilityai/stable-diffusion-xl-base-1.0", "black-forest-labs/FLUX.1-dev", "Wan-AI/Wan2.1-T2V-14B"
CONFIGS, CHECKPOINTS, TEXT_WIDTH = models / "configurations", models / "Stable-diffusion", 64


def shrunk(folder, **sizes):
    path = CONFIGS / folder / "config.json"
    path.write_text(json.dumps(config := json.loads(path.read_text()) | sizes))
    return config


def weights(prefix, module):
    found = module.state_dict()
    for name, weight in found.items():
        if weight.ndim > 1 and "gamma" not in name:
            weight.normal_(std=weight[0].numel() ** -0.5)
        else:
            weight.normal_(0.1 if name.endswith("bias") else 1.0, 0.05)  # emphasis divides by the mean
    return {f"{prefix}{name}": weight.contiguous() for name, weight in found.items()}


def clip_weights(prefix, folder):
    config = CLIPTextConfig(**shrunk(folder, num_hidden_layers=3, intermediate_size=64))
    found = weights(prefix, clip.IntegratedCLIP(CLIPTextModel, config, add_text_projection=True))
    return {name: weight.half() for name, weight in found.items()}


def t5_weights(prefix, folder):
    return weights(prefix, t5.IntegratedT5(shrunk(folder, d_model=TEXT_WIDTH, d_ff=64, num_heads=1, num_layers=2)))


def vae_weights(prefix, folder):
    config = shrunk(folder, block_out_channels=[32] * 4, layers_per_block=1)
    return weights(prefix, vae.IntegratedAutoencoderKL.from_config(config))


def write(name, model, others, adapted=()):
    save_file(weights("model.diffusion_model.", model) | others, CHECKPOINTS / f"{name}.safetensors")
    lora = {}
    for path, layer in (item for item in model.named_modules() if item[0].endswith(adapted)):
        key = f"lora_unet_{path.replace('.', '_')}"
        lora[f"{key}.lora_down.weight"] = torch.randn(4, layer.in_features) / 10
        lora[f"{key}.lora_up.weight"] = torch.randn(layer.out_features, 4) / 10
    if lora:
        save_file(lora, models / "Lora" / f"{name}.safetensors")


def write_sdxl():
    levels = {"num_res_blocks": [1, 1], "channel_mult": [1, 1], "transformer_depth": [0, 2]}
    attention = {"use_spatial_transformer": True, "use_linear_in_transformer": True, "num_head_channels": 64}
    attention |= {"transformer_depth_output": [0, 0, 2, 2], "transformer_depth_middle": 10, "context_dim": 2048}
    if IS_DEEP:
        levels = {"num_res_blocks": [2] * 3, "channel_mult": [1] * 3, "transformer_depth": [0, 0, 2, 2, 10, 10]}
        attention |= {"transformer_depth_output": [0] * 3 + [2] * 3 + [10] * 3, "context_dim": TEXT_WIDTH}
    model = unet.IntegratedUNet2DConditionModel(
        4, 64, 4, num_classes="sequential", adm_in_channels=2816, **levels, **attention
    )
    others = clip_weights("conditioner.embedders.0.", f"{SDXL}/text_encoder")
    others |= clip_weights("conditioner.embedders.1.model.", f"{SDXL}/text_encoder_2")
    write("sdxl", model, others | vae_weights("first_stage_model.", f"{SDXL}/vae"), ("attn2.to_v", "ff.net.2"))


def write_flux():
    sizes = {"in_channels": 16, "out_channels": 16, "vec_in_dim": 768, "context_in_dim": TEXT_WIDTH, "patch_size": 2}
    sizes |= {"hidden_size": 128, "num_heads": 1, "mlp_ratio": 4.0, "axes_dim": [16, 56, 56], "theta": 10000}
    depth = 19 if IS_DEEP else 4
    model = flux.IntegratedFluxTransformer2DModel(
        **sizes, depth=depth, depth_single_blocks=2 * depth, qkv_bias=True, guidance_embed=True
    )
    parts = {
        "text_encoder/clip_l": clip_weights("", f"{FLUX}/text_encoder"),
        "text_encoder/t5": t5_weights("", f"{FLUX}/text_encoder_2"),
        "VAE/flux": vae_weights("", f"{FLUX}/vae"),
    }
    for name, found in parts.items():
        own = {key.removeprefix("transformer."): weight for key, weight in found.items() if key != "logit_scale"}
        save_file(own, models / f"{name}.safetensors")
    write("flux", model, {}, ("img_attn.qkv", "linear2"))


def write_wan():
    model = wan.WanModel(dim=128, ffn_dim=256, num_heads=1, num_layers=3, text_dim=TEXT_WIDTH)
    coder = wan_vae.WanVAE.from_config(shrunk(f"{WAN}/vae", base_dim=8, num_res_blocks=1))
    write("wan", model, t5_weights("text_encoders.umt5xxl.", f"{WAN}/text_encoder") | weights("vae.", coder))


torch.manual_seed(0)
huggingface.process()  # unpacks the tokenizers, as each start of Neo does
for repository in (SDXL, FLUX, WAN):
    shutil.copytree(Path(huggingface.folder, repository), CONFIGS / repository)
for folder in (CHECKPOINTS, *(models / name for name in ("Lora", "text_encoder", "VAE"))):
    folder.mkdir()
write_sdxl(), write_flux(), write_wan()
