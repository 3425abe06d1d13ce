"""ComfyUI's networks for images, by the names of their classes."""

from types import SimpleNamespace

import torch

from ..families import EXTRAS, FAMILIES, TEXT_WIDTH
from .network import Inputs, Network, image, pooled, text, video


def family(name, workflows, **changes):
    base = (FAMILIES | EXTRAS)[name]
    return Network(base.model_class, base.config | changes, workflows)


def latent(channels):
    return lambda job: image(job, channels)


def frame(job):
    """A latent of Wan's VAE, which has a time axis for images too."""
    return video(job._replace(frames=1), 16)


def pixels(patch):
    """An image with as many patches as the job's latent has at a patch size of 2."""
    return lambda job: image(job._replace(height=job.height // 2 * patch, width=job.width // 2 * patch), 3)


def references(job, make, count):
    """Each has a size of its own, which follows the job's."""
    return [make(job._replace(batch=1, height=job.height + 2 * i, width=job.width - 2)) for i in range(count)]


def workflow(make, *attach, refs=0, width=TEXT_WIDTH, **constants):
    """`make` gives a job's latent, and each of `attach` some of its conditioning's values."""

    def inputs(job):
        values = constants | ({"reference_latents": references(job, make, refs)} if refs else {})
        for more in attach:
            values |= more(job)
        return Inputs(make(job), text(job, width), values)

    return inputs


def clip(_job):
    return pooled()


def mask(job):
    return {"attention_mask": torch.ones(1, job.tokens, dtype=torch.long)}


def llama(job):
    return {"conditioning_llama3": torch.randn(1, 3, job.tokens + 2, TEXT_WIDTH)}


def t5_tokens(job):
    count = job.tokens + 2
    return {"t5xxl_ids": torch.randint(32000, (count,), dtype=torch.int), "t5xxl_weights": torch.ones(count)}


def omni(job):
    """SigLIP's features of two references, and the encoded markers before them."""
    rows, columns = job.height // 2, job.width // 2
    size = 3, 16 * rows, 16 * columns
    seen = [SimpleNamespace(image_sizes=[size], last_hidden_state=torch.randn(1, rows * columns, 32)) for _ in range(2)]
    # The node adds one after the prompt too, with which ComfyUI 0.33 itself fails on any batch above 1.
    markers = [torch.randn(1, length, TEXT_WIDTH) for length in (4, 2)]
    return {"clip_vision_outputs": seen, "reference_latents_text_embeds": markers}


def hidream_o1(refs):
    """The network has the language model in it, so it takes token ids, and references as plain images."""

    def inputs(job):
        from comfy.text_encoders.hidream_o1 import BOI_TOKEN_ID, TMS_TOKEN_ID

        ids = torch.tensor([[*torch.randint(1000, (job.tokens,)).tolist(), BOI_TOKEN_ID, TMS_TOKEN_ID]])
        values = {"text_input_ids": ids}
        if refs:
            values["reference_latents"] = [ref.sigmoid().movedim(1, -1) for ref in references(job, pixels(32), refs)]
        return Inputs(pixels(32)(job), ids[..., None].float(), values)

    return inputs


def narrow_adapter(anima):
    from comfy.ops import disable_weight_init

    widths = dict.fromkeys(["source_dim", "target_dim", "model_dim"], TEXT_WIDTH)
    anima.llm_adapter = type(anima.llm_adapter)(
        **widths, num_layers=2, num_heads=2, dtype=anima.dtype, operations=disable_weight_init
    )


_AXES = [8, 12, 12]
_HEADS = {"num_layers": 2, "num_attention_heads": 2, "attention_head_dim": 32}
_TIMESTEP_ZERO = {"reference_latents_method": "index_timestep_zero"}
_CHROMA = {key: value for key, value in FAMILIES["Flux"].config.items() if key != "guidance_embed"} | {
    **{"in_channels": 64, "out_channels": 64, "vec_in_dim": None},
    **{"in_dim": 64, "out_dim": 64, "hidden_dim": 96, "n_layers": 2},
}
# Z-Image's modulation needs a width of 256, so the feed-forward layers are the ones to be narrow.
_Z_IMAGE = FAMILIES["Z-Image"].config | {"ffn_dim_multiplier": 0.5, "rope_theta": 256.0, "time_scale": 1000.0}
_OMNIGEN = {
    **{"hidden_size": 96, "num_layers": 2, "num_attention_heads": 4, "num_kv_heads": 2, "multiple_of": 32},
    **{"axes_dim_rope": [8, 8, 8], "timestep_scale": 1000.0},
}
NETWORKS = {
    "UNetModel": family("SD1.5 of one width", {"SD1.5": workflow(latent(4))}),
    "UNetModel, 2": family("SDXL of one width", {"SDXL": workflow(latent(4), clip)}),
    "OpenAISignatureMMDITWrapper": family("SD3", {"SD3": workflow(latent(16), clip)}),
    "MMDiT": family("AuraFlow", {"AuraFlow": workflow(latent(4))}),
    "Flux": family("Flux", {"Flux": workflow(latent(16), clip), "Flux Kontext": workflow(latent(16), clip, refs=1)}),
    "Flux, 2": family(
        "Flux.2",
        {"Flux.2": workflow(latent(128)), "Flux.2 with references": workflow(latent(128), refs=2)},
        **{"default_ref_method": "index", "ref_index_scale": 10.0, "mlp_ratio": 3.0, "theta": 2000},
    ),
    "Chroma": Network("Chroma", _CHROMA, {"Chroma": workflow(latent(16))}),
    "ChromaRadiance": Network(
        "ChromaRadiance",
        _CHROMA
        | {"in_channels": 3, "out_channels": 3, "patch_size": 4, "use_x0": True, "use_sequential_txt_ids": False}
        | {"nerf_hidden_size": 16, "nerf_mlp_ratio": 4, "nerf_depth": 2, "nerf_max_freqs": 4, "nerf_tile_size": 32}
        | {"nerf_final_head_type": "conv", "nerf_embedder_dtype": torch.float32},
        {"Chroma Radiance": workflow(pixels(4))},
    ),
    "NextDiT": family("Lumina", {"Lumina": workflow(latent(16), mask)}),
    "NextDiT, 2": Network("ZImage", _Z_IMAGE, {"Z-Image": workflow(latent(16), mask)}),
    "NextDiT, 3": Network(
        "ZImage", _Z_IMAGE | {"siglip_feat_dim": 32}, {"Z-Image Omni": workflow(latent(16), mask, omni, refs=2)}
    ),
    "NextDiTPixelSpace": Network(
        "ZImagePixelSpace",
        _Z_IMAGE
        | {"in_channels": 3, "patch_size": 4, "use_x0": True}
        | {"decoder_hidden_size": 64, "decoder_num_res_blocks": 2},
        {"Z-Image in pixel space": workflow(pixels(4), mask)},
    ),
    "QwenImageTransformer2DModel": family(
        "Qwen-Image",
        {
            "Qwen-Image": workflow(frame),
            "Qwen-Image-Edit": workflow(frame, refs=1),
            "Qwen-Image-Edit 2511": workflow(frame, refs=2, **_TIMESTEP_ZERO),
        },
    ),
    "MageFlowTransformer2DModel": Network(
        "MageFlow",
        FAMILIES["Qwen-Image"].config,
        {"Mage-Flow": workflow(latent(128)), "Mage-Flow with references": workflow(latent(128), refs=1)},
    ),
    "JoyImageTransformer3DModel": Network(
        "JoyImage",
        {"hidden_size": 64, "num_attention_heads": 2, "num_layers": 2, "text_dim": TEXT_WIDTH, "rope_dim_list": _AXES},
        {"JoyImage Edit": workflow(frame, refs=1)},
    ),
    "Ideogram4Transformer2DModel": Network(
        "Ideogram4",
        _HEADS
        | {"intermediate_size": 128, "adaln_dim": 32, "llm_features_dim": TEXT_WIDTH, "mrope_section": [6, 5, 5]},
        {"Ideogram 4": workflow(latent(128), mask)},
    ),
    "SingleStreamDiT": Network(
        "Krea2",
        {"features": 128, "heads": 4, "kvheads": 2, "layers": 2}
        | {"txtdim": TEXT_WIDTH, "txtlayers": 3, "txtheads": 2, "txtkvheads": 2},
        {
            "Krea 2": workflow(frame, width=3 * TEXT_WIDTH),
            "Krea 2 with references": workflow(frame, refs=1, width=3 * TEXT_WIDTH, **_TIMESTEP_ZERO),
        },
    ),
    "Anima": Network(
        "Anima",
        {"model_channels": 64, "num_heads": 2, "num_blocks": 2, "crossattn_emb_channels": TEXT_WIDTH}
        | {"in_channels": 16, "out_channels": 16, "patch_spatial": 2, "patch_temporal": 1}
        | {"max_img_h": 240, "max_img_w": 240, "max_frames": 128, "use_adaln_lora": True, "adaln_lora_dim": 16}
        | {"pos_emb_cls": "rope3d", "pos_emb_learnable": True, "rope_enable_fps_modulation": False}
        | {"rope_h_extrapolation_ratio": 4.0, "rope_w_extrapolation_ratio": 4.0},
        {"Anima": workflow(frame, t5_tokens)},
        shrink=narrow_adapter,
    ),
    "HiDreamImageTransformer2DModel": family(
        "HiDream", {"HiDream-I1": workflow(latent(16), clip, llama)}, **_HEADS, llama_layers=[0, 1, 2, 2]
    ),
    "HiDreamO1Transformer": Network(
        "HiDreamO1",
        {
            "text_config_overrides": {"hidden_size": 32, "intermediate_size": 96, "num_hidden_layers": 2}
            | {"num_attention_heads": 4, "num_key_value_heads": 2, "head_dim": 32, "rope_dims": [6, 5, 5]},
            "vision_config_overrides": {"hidden_size": 32, "num_heads": 2, "intermediate_size": 64, "depth": 2},
        },
        {"HiDream-O1": hidream_o1(0), "HiDream-O1 with references": hidream_o1(1)},
    ),
    "OmniGen2Transformer2DModel": Network(
        "Omnigen2",
        _OMNIGEN | {"text_feat_dim": TEXT_WIDTH},
        {"OmniGen2": workflow(latent(16), mask), "OmniGen2 with references": workflow(latent(16), mask, refs=2)},
    ),
    "BooguTransformer2DModel": Network(
        "Boogu",
        _OMNIGEN | {"instruction_feat_dim": TEXT_WIDTH, "num_double_stream_layers": 2},
        {"Boogu-Image": workflow(latent(16), mask), "Boogu-Image Edit": workflow(latent(16), mask, refs=1)},
    ),
    "LensTransformer2DModel": Network(
        "Lens",
        _HEADS | {"enc_hidden_dim": TEXT_WIDTH, "axes_dims_rope": _AXES},
        {"Lens": workflow(latent(128), mask, width=4 * TEXT_WIDTH)},
    ),
    "ErnieImageModel": Network(
        "ErnieImage",
        {"hidden_size": 96, "num_attention_heads": 3, "num_layers": 2, "ffn_hidden_size": 128}
        | {"text_in_dim": TEXT_WIDTH, "rope_axes_dim": _AXES},
        {"ERNIE-Image": workflow(latent(128))},
    ),
}
