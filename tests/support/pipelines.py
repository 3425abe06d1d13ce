"""diffusers' real pipelines with small random weights, and a harness that checks each call against an eager twin."""

import itertools

import diffusers
import gguf
import tokenizers
import torch
import transformers
from diffusers.quantizers.gguf.utils import GGUFLinear, GGUFParameter

import shape_cache

from . import relative_error
from .outcome import Outcome
from .probe_pack.counting import counts
from .probe_pack.packed import random_packed

WIDTH = 32
_WORDS = ["pad", "a", "lighthouse", "at", "night"]
_CALL = {"prompt": "a lighthouse", "num_inference_steps": 2, "output_type": "latent"}


def _tokenizer():
    words = tokenizers.Tokenizer(tokenizers.models.WordLevel(dict(zip(_WORDS, range(5), strict=True)), "pad"))
    words.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    return transformers.PreTrainedTokenizerFast(tokenizer_object=words, pad_token="pad", model_max_length=12)


def _clip():
    sizes = {"hidden_size": WIDTH, "intermediate_size": WIDTH, "num_hidden_layers": 1, "num_attention_heads": 2}
    return transformers.CLIPTextModel(
        transformers.CLIPTextConfig(vocab_size=5, bos_token_id=1, eos_token_id=2, **sizes)
    )


def _t5(cls):
    return cls(cls.config_class(vocab_size=5, d_model=WIDTH, d_kv=8, d_ff=WIDTH, num_layers=1, num_heads=2))


def _vae(**more):
    """It scales by 8."""
    levels = {"down_block_types": ["DownEncoderBlock2D"] * 4, "up_block_types": ["UpDecoderBlock2D"] * 4}
    return diffusers.AutoencoderKL(**levels, block_out_channels=[8] * 4, norm_num_groups=4, **more)


def _unet():
    levels = {"down_block_types": ["DownBlock2D"], "up_block_types": ["UpBlock2D"], "block_out_channels": [WIDTH]}
    sizes = {"layers_per_block": 1, "cross_attention_dim": WIDTH, "attention_head_dim": 2, "norm_num_groups": 8}
    return diffusers.UNet2DConditionModel(**levels, **sizes, sample_size=64, mid_block_scale_factor=1.0)


def flux():
    sizes = {"attention_head_dim": 16, "num_attention_heads": 2, "axes_dims_rope": [4, 4, 8], "in_channels": 16}
    text = {"joint_attention_dim": WIDTH, "pooled_projection_dim": WIDTH}
    transformer = diffusers.FluxTransformer2DModel(num_layers=2, num_single_layers=2, **sizes, **text)
    encoders = _clip(), _tokenizer(), _t5(transformers.T5EncoderModel), _tokenizer()
    return diffusers.FluxPipeline(
        diffusers.FlowMatchEulerDiscreteScheduler(), _vae(shift_factor=0.1), *encoders, transformer
    )


def flux_transformer(sizes, device="cpu", dtype=torch.float32, types=()):
    """Made in its dtype, or a full-size one would not fit. Its blocks' weights are packed in `types` by turns."""
    before = torch.get_default_dtype()
    torch.set_default_dtype(dtype)
    try:
        with torch.device(device):
            model = diffusers.FluxTransformer2DModel(**sizes).eval().requires_grad_(False)
    finally:
        torch.set_default_dtype(before)
    names = itertools.cycle(types)
    for seed, (path, layer) in enumerate(list(model.named_modules()) if types else ()):
        if isinstance(layer, torch.nn.Linear) and "blocks." in path:
            name, sizes = next(names), (layer.in_features, layer.out_features)
            data = torch.from_numpy(random_packed(name, *sizes[::-1], seed)).to(device)
            packed = GGUFLinear(*sizes, compute_dtype=dtype, device="meta")
            packed.weight, packed.bias = GGUFParameter(data, quant_type=gguf.GGMLQuantizationType[name]), layer.bias
            model.set_submodule(path, packed)
    return model


def auraflow():
    sizes = {"attention_head_dim": 16, "num_attention_heads": 2, "pos_embed_max_size": 256, "sample_size": 32}
    text = {"joint_attention_dim": WIDTH, "caption_projection_dim": WIDTH}
    transformer = diffusers.AuraFlowTransformer2DModel(num_mmdit_layers=1, num_single_dit_layers=1, **sizes, **text)
    scheduler = diffusers.FlowMatchEulerDiscreteScheduler()
    return diffusers.AuraFlowPipeline(_tokenizer(), _t5(transformers.UMT5EncoderModel), _vae(), transformer, scheduler)


def _stable_diffusion_parts():
    scheduler = diffusers.DDIMScheduler(steps_offset=1, clip_sample=False)
    return {"vae": _vae(), "text_encoder": _clip(), "tokenizer": _tokenizer(), "unet": _unet(), "scheduler": scheduler}


_NO_CHECKER = {"safety_checker": None, "feature_extractor": None, "requires_safety_checker": False}


def stable_diffusion():
    return diffusers.StableDiffusionPipeline(**_stable_diffusion_parts(), **_NO_CHECKER)


def with_two_controlnets():
    parts = _stable_diffusion_parts()
    nets = [diffusers.ControlNetModel.from_unet(parts["unet"], load_weights_from_unet=False) for _ in range(2)]
    for weight in (weight for net in nets for weight in net.parameters() if not weight.any()):
        torch.nn.init.normal_(weight, std=0.1)  # a new ControlNet adds nothing
    return diffusers.StableDiffusionControlNetPipeline(**parts, controlnet=nets, **_NO_CHECKER)


def animatediff():
    sizes = {"motion_layers_per_block": 1, "motion_num_attention_heads": 2, "motion_norm_num_groups": 8}
    adapter = diffusers.MotionAdapter([WIDTH], use_motion_mid_block=False, **sizes)
    return diffusers.AnimateDiffVideoToVideoPipeline(**_stable_diffusion_parts(), motion_adapter=adapter)


def wan_with_two_denoisers():
    sizes = {"num_attention_heads": 2, "attention_head_dim": 12, "text_dim": WIDTH, "ffn_dim": WIDTH, "num_layers": 2}
    first, second = (diffusers.WanTransformer3DModel(**sizes, rope_max_seq_len=32) for _ in range(2))
    vae = diffusers.AutoencoderKLWan(base_dim=4, dim_mult=[1, 1, 1, 1], num_res_blocks=1)
    text = {"tokenizer": _tokenizer(), "text_encoder": _t5(transformers.UMT5EncoderModel)}
    scheduler = diffusers.FlowMatchEulerDiscreteScheduler()
    return diffusers.WanPipeline(
        **text, vae=vae, scheduler=scheduler, transformer=first, transformer_2=second, boundary_ratio=0.5
    )


def made(make):
    """The same weights each time."""
    with torch.random.fork_rng():
        torch.manual_seed(0)
        pipeline = make()
    for component in pipeline.components.values():
        if isinstance(component, torch.nn.Module):
            component.eval()
    pipeline.set_progress_bar_config(disable=True)
    return pipeline


def lora_for(model, prefix, rank, layers):
    """A state dict for the linear layers whose names end as one of `layers`."""
    generator, weights = torch.Generator().manual_seed(rank), {}
    for name, layer in model.named_modules():
        if name.endswith(layers):
            for half, shape in {"A": (rank, layer.in_features), "B": (layer.out_features, rank)}.items():
                weights[f"{prefix}.{name}.lora_{half}.weight"] = torch.randn(shape, generator=generator) / 3
    return weights


class Paired:
    def __init__(self, store, make, before=lambda pipeline: None, call=_CALL, **settings):
        """`before` changes both pipelines ahead of the compile."""
        self.pipe, self.eager, self._call = made(make), made(make), call
        self.change(before)
        self.handle = shape_cache.compile(self.pipe, store, **{"background": False, **settings})

    def change(self, change):
        for pipeline in (self.pipe, self.eager):
            change(pipeline)

    def __call__(self, bound=1e-4, **arguments):
        before, runs = counts(), len(self.handle.report()["runs"])
        self.result, expected = (
            torch.as_tensor(pipeline(**self._call | arguments, generator=torch.Generator().manual_seed(1))[0])
            for pipeline in (self.pipe, self.eager)
        )
        self.error = relative_error(self.result, expected)
        assert self.error < bound
        work = {name: count - before[name] for name, count in counts().items()}
        return Outcome(self.handle.report()["runs"][runs:], **work)
