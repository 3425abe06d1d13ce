"""ComfyUI's networks for sound, 3D and depth, and the older or rarer ones for images and video."""

from functools import partial
from types import SimpleNamespace
from unittest import mock

import torch

from ..base import randomise
from ..families import POOLED_WIDTH, TEXT_WIDTH, unet
from .network import Inputs, Network, image, pooled, text


def _sequence(job, *channels):
    return torch.randn(job.batch, *channels, job.height * job.width)


def _resized(job, factor=1, extra=0):
    return job._replace(height=int(job.height * factor) + extra, width=int(job.width * factor) + extra)


def _padded(job, length):
    """A prompt of at least `length` tokens, and its mask."""
    length = max(job.tokens, length)
    return text(job._replace(tokens=length)), (torch.arange(length)[None] < job.tokens).long()


def _hunyuan_dit(job):
    (prompt, mask), (second, second_mask) = _padded(job, 77), _padded(job, 256)
    values = {"attention_mask": mask, "conditioning_mt5xl": second, "attention_mask_mt5xl": second_mask}
    return Inputs(image(job, 4), prompt, values)


def _pixart(job):
    job = _resized(job, extra=32)  # its positions divide by zero in a smaller latent
    return Inputs(image(job, 4), text(job), {"width": 8 * job.width, "height": 8 * job.height})


def _pixels(job, **values):
    prompt, mask = _padded(job, 300)
    return Inputs(image(_resized(job, 8), 3), prompt, {"attention_mask": mask, **values})


def _fill_buffers(model):
    """Those that a checkpoint would bring."""
    for name, buffer in model.diffusion_model.named_buffers():
        if name.endswith("inv_freq"):
            buffer.copy_(torch.logspace(0, -4, len(buffer)))
        elif name.endswith("beta"):
            buffer.zero_()
    return model


def _build_stable_audio(config):
    """The embedders of the duration set the prompt's width, and ComfyUI fixes theirs at 768."""
    from comfy.ldm.audio import embedders

    real = embedders.NumberConditioner
    embedder = randomise(real(TEXT_WIDTH, fourier_features_type=config.unet_config["timestep_features_type"]))
    weights = {f"seconds_{end}.{k}": v for end in ("start", "total") for k, v in embedder.state_dict().items()}
    weights["prompt.padding_embedding"] = torch.linspace(-1, 1, TEXT_WIDTH)
    with mock.patch.object(embedders, "NumberConditioner", lambda _, **options: real(TEXT_WIDTH, **options)):
        return _fill_buffers(config.get_model({f"conditioner.conditioners.{k}": v for k, v in weights.items()}))


def _build_ace_step(config):
    """No option sets the size of its encoder of lyrics."""
    from comfy.ldm.ace import model

    small = partial(model.LyricEncoder, output_size=64, attention_heads=2, linear_units=128, num_blocks=2)
    with mock.patch.object(model, "LyricEncoder", small):
        return config.get_model({})


def _ace_step(job):
    values = {"conditioning_lyrics": torch.randint(100, (1, 2 * job.tokens + 1)), "lyrics_strength": 0.99}
    return Inputs(_sequence(job, 8, 16), text(job), values)


def _ace_step_15(job, **values):
    lyrics = text(job._replace(tokens=2 * job.tokens + 1))
    return Inputs(_sequence(job, 64), text(job), {"conditioning_lyrics": lyrics, **values})


def _build_minimax_music(config):
    """It has no options at all, so its layers are narrowed as they are made."""
    from comfy import ops
    from comfy.ldm.minimax_music import dit

    def narrowed(layer):
        widths = {2048: 128, 2048 + 256: 128 + 256}
        return lambda *sizes, **options: layer(*(widths.get(size, size) for size in sizes), **options)

    real, block = ops.pick_operations(config.unet_config["dtype"], config.manual_cast_dtype), dit.TransformerBlock
    config.custom_operations = SimpleNamespace(Linear=narrowed(real.Linear), Conv1d=narrowed(real.Conv1d))
    with mock.patch.object(dit, "TransformerBlock", lambda _, head, __, *rest: block(128, head, 256, *rest)):
        model = config.get_model({})
    config.custom_operations = None
    del model.diffusion_model.diffusion_transformer.transformer.layers[2:]
    return _fill_buffers(model)


def _minimax_music(job, extra=0):
    """The prompt has a token for each frame of sound. Past 200 of them, the network runs on overlapping windows."""
    from comfy.ldm.minimax_music.dit import latent_length

    frames = job.height * job.width // 8 + extra
    latent, prompt = torch.randn(job.batch, 128, latent_length(frames)), torch.randn(1, frames, 8 * 4096)
    return Inputs(latent, prompt, {"conditioning_scale": torch.ones(1, 1, 1)})


def _shape(job):
    return Inputs(_sequence(job, 64), text(job), {})


def _triposplat(job):
    """The prompt is an image's patches, after five other tokens. The latent's length is fixed."""
    from comfy.nested_tensor import NestedTensor

    reference = image(_resized(job, 1 / 2), 128)[:1]
    latent = NestedTensor((torch.randn(job.batch, 128, 16), torch.randn(job.batch, 1, 5)))
    return Inputs(latent, text(job._replace(tokens=reference[0, 0].numel() + 5)), {"reference_latents": [reference]})


def _svd(job):
    """The frames take the batch's axis, and the prompt is one embedding of the image."""
    latent = image(job._replace(batch=job.frames), 4)
    values = {"concat_latent_image": torch.randn_like(latent[:1]), "motion_bucket_id": 127, "fps": 6}
    return Inputs(latent, text(job._replace(tokens=1)), values)


def _build_depth_anything(config):
    from comfy.ldm.depth_anything_3 import model

    with mock.patch.dict(model._BACKBONE_PRESETS["vits"], hidden_size=64, num_attention_heads=2):
        return config.get_model({})


def _views(job, *count):
    return Inputs(torch.randn(1, *count, 3, 14 * (job.height // 4), 14 * (job.width // 4)), text(job), {})


def _estimate_depth(patcher, inputs):
    from comfy import model_management

    model_management.load_model_gpu(patcher)
    network = patcher.model.diffusion_model
    results = network(inputs.latent.to(patcher.load_device, network.dtype))
    results.pop("intrinsics", None)  # random weights give focal lengths that dwarf all else
    return torch.cat([results[name].flatten().float().cpu() for name in sorted(results)])


_PIXEL_DIT = {
    **{"hidden_size": 64, "num_groups": 2, "patch_depth": 2, "txt_embed_dim": TEXT_WIDTH},
    **{"pixel_hidden_size": 8, "pixel_attn_hidden_size": 32, "pixel_num_groups": 2},
}
_STABLE_AUDIO = {"embed_dim": 128, "num_heads": 2, "depth": 2, "cond_token_dim": TEXT_WIDTH}

NETWORKS = {
    "StageC": Network(
        "Stable_Cascade_C",
        {"c_cond": 64, "c_hidden": [64, 64], "nhead": [2, 2], "blocks": [[2, 2], [2, 2]]}
        | {"c_clip_text": TEXT_WIDTH, "c_clip_text_pooled": POOLED_WIDTH},
        {"Stable Cascade, stage C": lambda job: Inputs(image(job, 16), text(job), pooled())},
    ),
    "StageB": Network(
        "Stable_Cascade_B",
        {"c_cond": 64, "c_hidden": [16, 32, 64, 64], "nhead": [-1, -1, 2, 2], "c_clip": POOLED_WIDTH}
        | {"blocks": [[2] * 4, [2] * 4], "block_repeat": [[1] * 4, [2] * 4]},
        {
            "Stable Cascade, stage B": lambda job: Inputs(
                image(_resized(job, 4), 4),
                text(job),
                pooled() | {"stable_cascade_prior": image(_resized(job, 16 / 42), 16)},
            )
        },
    ),
    "HunYuanDiT": Network(
        "HunyuanDiT1",
        {"hidden_size": 64, "num_heads": 2, "depth": 6, "size_cond": True, "use_style_cond": True}
        | {"text_states_dim": TEXT_WIDTH, "text_states_dim_t5": TEXT_WIDTH},
        {"HunyuanDiT": _hunyuan_dit},
    ),
    "PixArtMS": Network(
        "PixArtAlpha",
        {"hidden_size": 48, "num_heads": 2, "depth": 2, "caption_channels": TEXT_WIDTH, "micro_condition": True},
        {"PixArt": _pixart},
    ),
    "PixDiT_T2I": Network("PixelDiTT2I", _PIXEL_DIT, {"PixelDiT": _pixels}),
    "PidNet": Network(
        "PiD",
        _PIXEL_DIT
        | {"patch_depth": 4, "lq_hidden_dim": 32, "lq_num_res_blocks": 2, "lq_conv_padding_mode": "replicate"}
        | {"lq_gate_per_token": True, "pit_lq_inject": True, "rope_ref_h": 2048, "rope_ref_w": 2048},
        {"PiD": lambda job: _pixels(job, lq_latent=image(_resized(job, 1 / 4), 16), degrade_sigma=torch.zeros(1))},
    ),
    "AudioDiffusionTransformer": Network(
        "StableAudio",
        _STABLE_AUDIO | {"global_cond_dim": 2 * TEXT_WIDTH, "timestep_features_type": "learned"},
        {"Stable Audio 1": lambda job: Inputs(_sequence(job, 64), _padded(job, 128)[0], {})},
        build=_build_stable_audio,
    ),
    "AudioDiffusionTransformer, 3": Network(
        "StableAudio3",
        _STABLE_AUDIO
        | {"global_cond_dim": TEXT_WIDTH, "timestep_features_type": "expo", "project_cond_tokens": True}
        | {"io_channels": 256, "local_add_cond_dim": 257, "num_memory_tokens": 8, "norm_type": "rms_norm"}
        | {"global_cond_shared_embed": True, "global_cond_type": "adaLN"}
        | {"attn_kwargs": {"qk_norm": "rms", "differential": True}},
        {"Stable Audio 3": lambda job: Inputs(_sequence(job, 256), text(job), {})},
        build=_build_stable_audio,
    ),
    "ACEStepTransformer2DModel": Network(
        "ACEStep",
        {"num_layers": 2, "num_attention_heads": 2, "attention_head_dim": 32, "mlp_ratio": 2.5}
        | {"text_embedding_dim": TEXT_WIDTH, "lyric_encoder_vocab_size": 100, "lyric_hidden_size": 64}
        | {"ssl_latent_dims": [32, 32]},
        {"ACE-Step": _ace_step},
        build=_build_ace_step,
    ),
    "AceStepConditionGenerationModel": Network(
        "ACEStep15",
        {"hidden_size": 64, "intermediate_size": 128, "num_heads": 4, "num_kv_heads": 2, "head_dim": 16}
        | {"encoder_hidden_size": 64, "encoder_intermediate_size": 128, "encoder_num_heads": 4, "fsq_dim": 64}
        | {"num_dit_layers": 4, "num_lyric_layers": 2, "num_timbre_layers": 2, "sliding_window": 16}
        | {"text_hidden_dim": TEXT_WIDTH},
        {
            "ACE-Step 1.5": lambda job: _ace_step_15(
                job, audio_codes=torch.randint(64000, (1, job.height * job.width // 5)).tolist()
            ),
            "ACE-Step 1.5 without audio codes": _ace_step_15,
            "ACE-Step 1.5 with reference audio": lambda job: _ace_step_15(
                job, reference_audio_timbre_latents=[_sequence(job, 64)[:1]]
            ),
        },
    ),
    "MiniMaxMusic3DiT": Network(
        "MiniMaxMusic3",
        {},
        {"MiniMax Music 3": partial(_minimax_music, extra=200), "MiniMax Music 3, up to 8 seconds": _minimax_music},
        build=_build_minimax_music,
    ),
    "Hunyuan3Dv2": Network(
        "Hunyuan3Dv2",
        {"hidden_size": 64, "num_heads": 2, "depth": 2, "depth_single_blocks": 2, "guidance_embed": True}
        | {"context_in_dim": TEXT_WIDTH},
        {"Hunyuan3D 2": _shape},
    ),
    "HunYuanDiTPlain": Network(
        "Hunyuan3Dv2_1",
        {"hidden_size": 64, "num_heads": 2, "depth": 9, "num_moe_layers": 2, "guidance_cond_proj_dim": None}
        | {"context_dim": TEXT_WIDTH},
        {"Hunyuan3D 2.1": _shape},
    ),
    "LatentSeqMMFlowModel": Network(
        "TripoSplat",
        {"q_token_length": 128, "model_channels": 64, "num_head_channels": 32, "num_blocks": 2}
        | {"cond_channels": TEXT_WIDTH},
        {"TripoSplat": _triposplat},
    ),
    "UNetModel, SVD": Network(
        "SVD_img2vid",
        unet([1, 1], [1, 0], 1, in_channels=8, use_linear_in_transformer=True, num_classes="sequential")
        | {"adm_in_channels": 768, "use_temporal_resblock": True, "use_temporal_attention": True}
        | {"extra_ff_mix_layer": True, "use_spatial_context": True, "video_kernel_size": [3, 1, 1]}
        | {"merge_strategy": "learned_with_images", "merge_factor": 0.0},
        {"Stable Video Diffusion": _svd},
    ),
    "DepthAnything3Net": Network(
        "DepthAnything3",
        {"backbone_name": "vits", "out_layers": [5, 7, 9, 11], "alt_start": 4, "qknorm_start": 4, "rope_start": 4}
        | {"cat_token": True, "has_cam_dec": True, "head_type": "dualdpt", "head_dim_in": 128, "head_output_dim": 2}
        | {"head_features": 16, "head_out_channels": [8, 16, 32, 64]},
        {"Depth Anything 3": _views, "Depth Anything 3, multi-view": lambda job: _views(job, job.frames)},
        sample=_estimate_depth,
        build=_build_depth_anything,
    ),
}
