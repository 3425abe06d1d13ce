"""Writes two small Stable Diffusion 1.5 checkpoints and a LoRA, with random weights. It runs in Forge's Python."""

import sys
from pathlib import Path

models = Path(sys.argv[1])
sys.argv[1:] = ["--always-cpu"]
sys.path[:1] = [".", "packages_3rdparty"]

import torch  # noqa: E402
from backend.nn.unet import IntegratedUNet2DConditionModel  # noqa: E402
from backend.nn.vae import IntegratedAutoencoderKL  # noqa: E402
from safetensors.torch import save_file  # noqa: E402
from transformers import CLIPTextConfig, CLIPTextModel  # noqa: E402

CONFIGS = Path("backend/huggingface/runwayml/stable-diffusion-v1-5")


def weights(prefix, module):
    return {f"{prefix}.{name}": weight.half().contiguous() for name, weight in module.state_dict().items()}


def unet():
    levels = {"num_res_blocks": [1], "channel_mult": [1], "transformer_depth": [1], "transformer_depth_output": [1, 1]}
    attention = {"use_spatial_transformer": True, "context_dim": 768, "num_heads": 8, "transformer_depth_middle": 1}
    return IntegratedUNet2DConditionModel(in_channels=4, model_channels=320, out_channels=4, **levels, **attention)


torch.manual_seed(0)
clip = CLIPTextModel(CLIPTextConfig.from_pretrained(CONFIGS / "text_encoder"))
torch.nn.init.constant_(clip.text_model.final_layer_norm.bias, 0.1)  # emphasis divides by the mean
vae = IntegratedAutoencoderKL.from_config(IntegratedAutoencoderKL.load_config(CONFIGS / "vae"))
shared = weights("cond_stage_model.transformer", clip) | weights("first_stage_model", vae)
for folder in ("Stable-diffusion", "Lora"):
    (models / folder).mkdir(parents=True)
for name in ("base", "tuned <b>&"):
    save_file(shared | weights("model.diffusion_model", unet()), models / "Stable-diffusion" / f"{name}.safetensors")
lora = {}
for name, layer in unet().named_modules():
    if name.endswith(("attn2.to_v", "ff.net.2", "emb_layers.1")):
        key = f"lora_unet_{name.replace('.', '_')}"
        lora[f"{key}.lora_down.weight"] = torch.randn(4, layer.in_features) / 10
        lora[f"{key}.lora_up.weight"] = torch.randn(layer.out_features, 4) / 10
save_file(lora, models / "Lora" / "style.safetensors")
