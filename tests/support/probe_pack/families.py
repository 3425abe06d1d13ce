"""Small versions of the model families: ComfyUI's class for each, and a configuration with the real one's structure."""

from typing import NamedTuple

TEXT_WIDTH, POOLED_WIDTH = 64, 32


class Family(NamedTuple):
    model_class: str  # in comfy.supported_models
    config: dict
    video: bool = False


def unet(widths, depths, middle, **more):
    """Two residual blocks on each level, as in the real ones. `depths` are those of each level's transformers."""
    return {
        **{"image_size": 32, "in_channels": 4, "out_channels": 4, "model_channels": 64, "channel_mult": widths},
        **{"num_res_blocks": [2] * len(widths), "context_dim": TEXT_WIDTH, "use_spatial_transformer": True},
        "transformer_depth": [depth for depth in depths for _ in range(2)],
        "transformer_depth_output": [depth for depth in depths for _ in range(3)],
        **{"transformer_depth_middle": middle, "legacy": False, **more},
    }


_DOUBLE_AND_SINGLE = {
    **{"context_in_dim": TEXT_WIDTH, "vec_in_dim": POOLED_WIDTH, "hidden_size": 64, "num_heads": 2, "mlp_ratio": 4.0},
    **{"depth": 2, "depth_single_blocks": 2, "axes_dim": [8, 12, 12], "theta": 10000, "qkv_bias": True},
    **{"in_channels": 16, "out_channels": 16, "guidance_embed": True},
}
_LUMINA = {
    **{"in_channels": 16, "dim": 128, "n_layers": 2, "n_heads": 4, "multiple_of": 32, "qk_norm": True},
    **{"cap_feat_dim": TEXT_WIDTH, "axes_dims": [8, 12, 12]},
}
FAMILIES = {
    "SD1.5": Family("SD15", unet([1, 2, 4, 4], [1, 1, 1, 0], 1)),
    "SDXL": Family(
        "SDXL",
        unet([1, 2, 4], [0, 2, 10], 10, use_linear_in_transformer=True, num_classes="sequential")
        | {"adm_in_channels": POOLED_WIDTH + 6 * 256},
    ),
    "SD3": Family(
        "SD3",
        {"input_size": None, "in_channels": 16, "depth": 3, "adm_in_channels": POOLED_WIDTH, "qk_norm": "rms"}
        | {"pos_embed_max_size": 48, "num_patches": 48**2}
        | {
            "context_embedder_config": {
                "target": "torch.nn.Linear",
                "params": {"in_features": TEXT_WIDTH, "out_features": 192},
            }
        },
    ),
    "Flux": Family("Flux", _DOUBLE_AND_SINGLE | {"patch_size": 2, "txt_ids_dims": []}),
    "Flux.2": Family(
        "Flux2",
        _DOUBLE_AND_SINGLE
        | {"in_channels": 128, "out_channels": 128, "patch_size": 1, "axes_dim": [8] * 4, "txt_ids_dims": [3]}
        | {"global_modulation": True, "mlp_silu_act": True, "qkv_bias": False, "ops_bias": False, "vec_in_dim": None},
    ),
    "AuraFlow": Family(
        "AuraFlow",
        {
            "dim": 64,
            "global_conddim": 64,
            "n_layers": 4,
            "n_double_layers": 2,
            "n_heads": 2,
            "cond_seq_dim": TEXT_WIDTH,
        },
    ),
    "Wan": Family(
        "WAN21_T2V", {"dim": 96, "ffn_dim": 128, "num_heads": 2, "num_layers": 2, "text_dim": TEXT_WIDTH}, True
    ),
    "LTXV": Family(
        "LTXV",
        {"cross_attention_dim": 96, "attention_head_dim": 48, "num_attention_heads": 2, "num_layers": 2}
        | {"caption_channels": TEXT_WIDTH},
        True,
    ),
    "HunyuanVideo": Family(
        "HunyuanVideo",
        _DOUBLE_AND_SINGLE
        | {"patch_size": [1, 2, 2], "byt5": False, "meanflow": False, "meanflow_sum": False}
        | {"use_cond_type_embedding": False, "vision_in_dim": None},
        True,
    ),
    "Qwen-Image": Family(
        "QwenImage",
        {"num_layers": 2, "attention_head_dim": 32, "num_attention_heads": 2, "axes_dims_rope": (8, 12, 12)}
        | {"joint_attention_dim": TEXT_WIDTH},
    ),
    "Lumina": Family("Lumina2", _LUMINA | {"n_kv_heads": 2}),
    "Z-Image": Family(
        "ZImage", _LUMINA | {"dim": 256, "n_heads": 8, "z_image_modulation": True, "pad_tokens_multiple": 32}
    ),
}
# Each width of a UNet's blocks is a build, and most tests need only a few.
EXTRAS = {
    "one-level UNet": Family("SD15", unet([1], [1], 1)),
    "SD1.5 of one width": Family("SD15", FAMILIES["SD1.5"].config | {"channel_mult": [1, 1, 1, 1]}),
    "SDXL of one width": Family("SDXL", FAMILIES["SDXL"].config | {"channel_mult": [1, 1, 1]}),
    "HiDream": Family(
        "HiDream",
        {"patch_size": 2, "in_channels": 16, "num_layers": 0, "num_single_layers": 2, "llama_layers": [0, 0]}
        | {"attention_head_dim": 32, "num_attention_heads": 8, "axes_dims_rope": [16, 8, 8]}
        | {"caption_channels": [TEXT_WIDTH] * 2, "text_emb_dim": POOLED_WIDTH},
    ),
    # For host time: the real depths, with next to no arithmetic.
    "deep Flux": Family(
        "Flux",
        FAMILIES["Flux"].config | {"hidden_size": 32, "axes_dim": [4, 6, 6], "depth": 19, "depth_single_blocks": 38},
    ),
    "deep Wan": Family("WAN21_T2V", FAMILIES["Wan"].config | {"dim": 48, "ffn_dim": 96, "num_layers": 40}, True),
    # For packed weights, whose rows have a multiple of 256 values.
    "Flux of width 256": Family(
        "Flux", FAMILIES["Flux"].config | {"hidden_size": 256, "axes_dim": [16, 56, 56], "depth": 1}
    ),
    "Flux of width 1024": Family(
        "Flux", FAMILIES["Flux"].config | {"hidden_size": 1024, "num_heads": 8, "axes_dim": [16, 56, 56], "depth": 1}
    ),
    # For memory: the real proportions.
    "narrow Wan": Family("WAN21_T2V", FAMILIES["Wan"].config | {"dim": 256, "ffn_dim": 688}, True),
    # For benchmarks: the real widths and depths, but for the text's.
    "full-size Flux": Family(
        "Flux",
        FAMILIES["Flux"].config
        | {"hidden_size": 3072, "num_heads": 24, "depth": 19, "depth_single_blocks": 38, "axes_dim": [16, 56, 56]},
    ),
    "full-size Wan": Family(
        "WAN21_T2V", FAMILIES["Wan"].config | {"dim": 1536, "ffn_dim": 8960, "num_heads": 12, "num_layers": 30}, True
    ),
    "full-size SDXL": Family("SDXL", FAMILIES["SDXL"].config | {"model_channels": 320}),
    "full-size SD1.5": Family("SD15", FAMILIES["SD1.5"].config | {"model_channels": 320}),
}
