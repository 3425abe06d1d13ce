"""Writes a small Stable Diffusion pipeline and a LoRA, with random weights."""

import sys
from pathlib import Path

import diffusers
import torch
import transformers
from safetensors.torch import save_file

models, WIDTH = Path(sys.argv[1]), 64
torch.manual_seed(0)
sizes = {"hidden_size": WIDTH, "intermediate_size": WIDTH, "num_hidden_layers": 2, "num_attention_heads": 2}
encoder = transformers.CLIPTextModel(transformers.CLIPTextConfig(**sizes))
tokenizer = transformers.CLIPTokenizer.from_pretrained("configs/sd15/tokenizer")
levels = {"down_block_types": ["DownEncoderBlock2D"] * 4, "up_block_types": ["UpDecoderBlock2D"] * 4}
vae = diffusers.AutoencoderKL(**levels, block_out_channels=[32] * 4, sample_size=512)
levels = {"down_block_types": ["CrossAttnDownBlock2D"], "up_block_types": ["CrossAttnUpBlock2D"]}
sizes = {"block_out_channels": [WIDTH], "layers_per_block": 1, "cross_attention_dim": WIDTH, "sample_size": 64}
if "deep" in sys.argv[2:]:  # for the benchmark: SD1.5's levels
    levels = {}
    sizes |= {"block_out_channels": [WIDTH] * 4, "layers_per_block": 2}
unet = diffusers.UNet2DConditionModel(**levels, **sizes)
scheduler = diffusers.DDIMScheduler.from_pretrained("configs/sd15/scheduler")
pipeline = diffusers.StableDiffusionPipeline(vae, encoder, tokenizer, unet, scheduler, None, None, None, False)
pipeline.save_pretrained(models / "Diffusers" / "small")

lora = {}
for path, layer in (item for item in unet.named_modules() if item[0].endswith(("attn2.to_v", "ff.net.2"))):
    key = f"lora_unet_{path.replace('.', '_')}"
    lora[f"{key}.lora_down.weight"] = torch.randn(4, layer.in_features) / 4
    lora[f"{key}.lora_up.weight"] = torch.randn(layer.out_features, 4) / 4
(models / "Lora").mkdir()
save_file(lora, models / "Lora" / "style.safetensors")
