"""ComfyUI's networks for video, by the names of their classes."""

from functools import partial
from types import SimpleNamespace

import torch

from ..families import FAMILIES, POOLED_WIDTH, TEXT_WIDTH
from .network import Inputs, Network, pooled, text, video

AUDIO_WIDTH, VISION_WIDTH, FACE_SIZE = 16, 48, 16


def footage(job, channels=16, **sizes):
    """An encoded picture or video, which the whole batch shares."""
    return video(job._replace(batch=1, **sizes), channels)


def plain(job, channels=16, **values):
    return Inputs(video(job, channels), text(job), values)


def padded(job, channels, length):
    """Some T5 tokenisers pad to a least length, so that the prompt's own shows only in the mask."""
    mask = (torch.arange(max(length, job.tokens)) < job.tokens).long()[None]
    return plain(job._replace(tokens=mask.shape[1]), channels, attention_mask=mask)


def later_frames(job):
    mask = torch.ones(1, 1, job.frames, job.height, job.width)
    mask[:, :, 0] = 0
    return mask


def first_frame_kept(workflow):
    return lambda job: workflow(job)._replace(noise_mask=later_frames(job))


def start_image(job, channels=16):
    return {"concat_latent_image": footage(job, channels), "concat_mask": later_frames(job)}


def together(picture, sound):
    from comfy.nested_tensor import NestedTensor

    return NestedTensor((picture, sound))


def wan(model_class, workflows, **config):
    return Network(model_class, FAMILIES["Wan"].config | config, workflows)


def clip_vision():
    return SimpleNamespace(penultimate_hidden_states=torch.randn(1, 257, 1280))


def wan_from_image(job, **values):
    return plain(job, **start_image(job), clip_vision_output=clip_vision(), **values)


def vace(job):
    return plain(job, vace_frames=[footage(job, 32)], vace_mask=[footage(job, 64).sigmoid()], vace_strength=[0.8])


def camera(job):
    return wan_from_image(job, camera_conditions=footage(job, 24, height=8 * job.height, width=8 * job.width))


def humo(job):
    audio = torch.randn(1, job.frames, 8, 5, AUDIO_WIDTH)
    return plain(job, audio_embed=audio, reference_latents=[footage(job, frames=1)])


def narrow_audio_projection(model):
    """HuMo's has 39 million weights whatever the configuration."""
    from comfy.ops import disable_weight_init

    options = {"dtype": model.dtype, "operations": disable_weight_init}
    model.audio_proj = type(model.audio_proj)(seq_len=8, blocks=5, channels=AUDIO_WIDTH, intermediate_dim=16, **options)


def animate(job, **values):
    """The reference picture takes one more frame, in front."""
    return wan_from_image(job._replace(frames=job.frames + 1), pose_video_latent=footage(job), **values)


def animate_with_face(job):
    return animate(job, face_video_pixels=footage(job, 3, frames=4 * job.frames - 3, height=FACE_SIZE, width=FACE_SIZE))


def narrow_face_encoder(model):
    """Wan Animate's takes only faces of 512 pixels a side, and some 30 GFLOP for each."""
    from comfy.ldm.wan.model_animate import ConvLayer, EqualConv2d, ResBlock
    from comfy.ops import disable_weight_init

    options = {"dtype": model.dtype, "operations": disable_weight_init}
    layers = [ConvLayer(3, 8, 1, **options), ResBlock(8, 16, **options), ResBlock(16, 16, **options)]
    layers.append(EqualConv2d(16, 512, FACE_SIZE // 4, bias=False, **options))
    model.motion_encoder.enc.net_app.convs = torch.nn.ModuleList(layers)


def speech(job, **values):
    values["audio_embed"] = torch.randn(1, 25, AUDIO_WIDTH, 4 * job.frames)
    return plain(job, reference_latents=[footage(job, frames=1)], control_video=footage(job), **values)


def scail(job, **values):
    values["pose_video_latent"] = footage(job, height=job.height // 2, width=job.width // 2)
    values["reference_latents"] = [footage(job, frames=1)]
    return plain(job, clip_vision_output=clip_vision(), ref_mask_flag=True, **values)


def scail_with_masks(job):
    driving = footage(job, 28, height=job.height // 2, width=job.width // 2)
    reference = footage(job, 28, frames=job.frames + 1)
    return scail(job, driving_mask_28ch=driving.movedim(1, 2), ref_mask_28ch=reference.movedim(1, 2))


def dancer(job):
    """The network splits each frame's patches into eight equal parts, so the sizes are rounded up."""
    job = job._replace(height=job.height + -job.height % 4, width=job.width + -job.width % 8)
    music = {"audio_embed": torch.randn(1, 4 * job.frames - 3, 35), "fps": 30.0, "audio_inject_scale": 1.0}
    return wan_from_image(job, clip_vision_output_ref=clip_vision(), **music)


def frame_by_frame(patcher, inputs):
    """Only this sampler fills the key and value caches, and they have no room for a negative prompt."""
    from comfy import sample, samplers

    noise, prompt = sample.prepare_noise(inputs.latent, 0), [[inputs.text, inputs.values]]
    sampler, sigmas = samplers.ksampler("ar_video"), torch.tensor([1.0, 0.5, 0.0])
    return sample.sample_custom(patcher, noise, 1.0, sampler, sigmas, prompt, [], inputs.latent, None, None, True, 0)


def ltxv(job):
    return padded(job, 128, 128)


def ltx2(job, width=48, **values):
    latent = together(video(job, 128), torch.randn(job.batch, 8, 8 * job.frames - 6, 16))
    return Inputs(latent, text(job, width), {"unprocessed_ltxav_embeds": True, "frame_rate": 24.0, **values})


def ltx2_with_guide(job, strength=0.7):
    """A picture for the video's end, appended as one more frame. Below full strength it masks the attention."""
    from comfy.ldm.lightricks.symmetric_patchifier import SymmetricPatchifier, latent_to_pixel_coords

    _, corners = SymmetricPatchifier(1, start_end=True).patchify(footage(job, frames=1))
    positions = latent_to_pixel_coords(corners, (8, 32, 32), causal_fix=True)
    positions[:, 0] += 8 * (job.frames - 1)
    guide = {"pre_filter_count": job.height * job.width, "latent_shape": [1, job.height, job.width]}
    guide |= {"strength": strength, "pixel_mask": None}
    job = job._replace(frames=job.frames + 1)
    inputs = ltx2(job, keyframe_idxs=positions, guide_attention_entries=[guide])
    return inputs._replace(noise_mask=later_frames(job).flip(2).clamp(min=1 - strength))


def minimax(job, pictures=0, **values):
    """It refuses batches. Each picture also shows in the prompt, as a run of tokens with the tag 0."""
    tags = torch.tensor(([1, 1] + [0] * (job.width // 4)) * pictures + [1] * job.tokens)
    latent = together(footage(job, 24), torch.randn(1, 32, 2, 5 * job.frames))
    return Inputs(latent, text(job._replace(tokens=len(tags))), {"minimax_token_tags": tags, **values})


def minimax_from_frame(job):
    return minimax(job, 1, minimax_keyframes=[{"resolved_frame_index": 0, "latent": footage(job, 24, frames=1)}])


def minimax_with_references(job):
    height, width = job.width // 4 * 2, job.height // 4 * 2

    def seen(frames):
        latent = footage(job, 24, frames=frames, height=height, width=width)
        return {"latent": latent, "latent_t": frames, "latent_h": height, "latent_w": width}

    def heard(length):
        return {"audio_latent": torch.randn(1, 32, 2, length), "ref_audio_t": length}

    clip = {"kind": "video_audio", **seen(job.frames), **heard(5 * job.frames)}
    return minimax(job, 2, minimax_refs=[{"kind": "image", **seen(1)}, clip, {"kind": "audio", **heard(job.tokens)}])


def with_frequencies(config):
    """MiniMax H3 leaves their buffer empty for its checkpoint to fill."""
    model = config.get_model({})
    frequencies = model.diffusion_model.rope.inv_freq
    frequencies.copy_(torch.logspace(0, -3, len(frequencies)))
    return model


def hunyuan_from_image(job):
    """With a guiding frame, the network's guidance embedding does not broadcast over a batch."""
    return plain(job._replace(batch=1), guiding_frame_index=0, **pooled())


def hunyuan15_from_image(job):
    vision = SimpleNamespace(last_hidden_state=torch.randn(1, 27, VISION_WIDTH))
    quoted = torch.randn(1, job.tokens // 2, 1472)
    values = {"pooled_output": None, "clip_vision_output": vision, "conditioning_byt5small": quoted}
    return plain(job, 32, **start_image(job, 32), **values)


def kandinsky_from_image(job):
    return plain(job, time_dim_replace=footage(job, frames=1), concat_mask=later_frames(job), **pooled())


def seedvr(job):
    condition = torch.cat([video(job, 16), torch.ones_like(video(job, 1))], 1)
    return Inputs(video(job, 16), text(job, 48), {"condition": condition})


_LTX2 = {
    **{"num_layers": 2, "num_attention_heads": 2, "attention_head_dim": 32, "cross_attention_dim": 64},
    **{"audio_num_attention_heads": 2, "audio_attention_head_dim": 16, "audio_cross_attention_dim": 32},
    **{"caption_channels": 48, "connector_num_attention_heads": 2, "connector_attention_head_dim": 24},
    **{"rope_type": "split", "frequencies_precision": "float64", "use_middle_indices_grid": True},
    **{"causal_temporal_positioning": True, "av_ca_timestep_scale_multiplier": 1000.0},
}
_COSMOS = {
    **{"max_img_h": 240, "max_img_w": 240, "max_frames": 128, "in_channels": 16, "out_channels": 16},
    **{"patch_spatial": 2, "patch_temporal": 1, "model_channels": 96, "num_blocks": 2, "num_heads": 2},
    **{"crossattn_emb_channels": TEXT_WIDTH, "pos_emb_cls": "rope3d", "use_adaln_lora": True, "adaln_lora_dim": 16},
}
_PREDICT2 = _COSMOS | {"pos_emb_learnable": True, "rope_enable_fps_modulation": False}
_COGVIDEO = {
    **{"num_attention_heads": 2, "attention_head_dim": 48, "num_layers": 2, "time_embed_dim": 32},
    **{"text_embed_dim": TEXT_WIDTH, "use_rotary_positional_embeddings": True},
}
NETWORKS = {
    "WanModel": wan("WAN21_T2V", {"Wan 2.1": plain}),
    "WanModel, from an image": wan("WAN21_I2V", {"Wan 2.1 from an image": wan_from_image}, model_type="i2v", in_dim=36),
    "WanModel, 2.2": wan(
        "WAN22_T2V", {"Wan 2.2 from an image": first_frame_kept(partial(plain, channels=48))}, in_dim=48, out_dim=48
    ),
    "VaceWanModel": wan("WAN21_Vace", {"Wan VACE": vace}, num_layers=6, vace_layers=3, vace_in_dim=96),
    "CameraWanModel": wan("WAN21_Camera", {"Wan Fun Camera": camera}, in_dim=32),
    "HumoWanModel": wan("WAN21_HuMo", {"HuMo": humo}, in_dim=36)._replace(shrink=narrow_audio_projection),
    # It has one face block for every five layers.
    "AnimateWanModel": wan("WAN22_Animate", {"Wan Animate": animate_with_face}, in_dim=36, num_layers=10)._replace(
        shrink=narrow_face_encoder
    ),
    "WanAnimate2Model": wan(
        "WAN_Animate2",
        {"Wan Animate 2": lambda job: animate(job, clip_vision_output_pose=clip_vision(), cross_attn_pose=text(job))},
    ),
    "WanModel_S2V": wan(
        "WAN22_S2V",
        {"Wan S2V": speech, "Wan S2V, extended": lambda job: speech(job, reference_motion=footage(job))},
        **{"num_layers": 3, "audio_inject_layers": [0, 2], "audio_dim": AUDIO_WIDTH},
    ),
    "SCAILWanModel": wan("WAN21_SCAIL", {"SCAIL": scail}),
    "SCAIL2WanModel": wan("WAN21_SCAIL2", {"SCAIL-2": scail_with_masks}),
    "WanDancerModel": wan(
        "WAN22_WanDancer",
        {"WanDancer": dancer},
        **{"in_dim": 36, "num_layers": 3, "audio_inject_layers": [0, 2]},
        **{"music_dim": 32, "music_latent_dim": 32, "music_heads": 2},
    ),
    "CausalWanModel": wan("WAN21_CausalAR_T2V", {"Wan Causal Forcing": plain})._replace(sample=frame_by_frame),
    "LTXVModel": Network("LTXV", FAMILIES["LTXV"].config, {"LTXV": ltxv, "LTXV from an image": first_frame_kept(ltxv)}),
    "LTXAVModel": Network(
        "LTXAV",
        _LTX2,
        {"LTX-2 with sound": ltx2, "LTX-2 from an image": first_frame_kept(ltx2), "LTX-2 with guides": ltx2_with_guide},
    ),
    "LTXAVModel, 2.3": Network(
        "LTXAV",
        _LTX2
        | {"apply_gated_attention": True, "connector_apply_gated_attention": True, "cross_attention_adaln": True}
        | {"caption_proj_before_connector": True, "caption_projection_first_linear": False}
        | {"connector_attention_head_dim": 32, "audio_connector_attention_head_dim": 16},
        {"LTX-2.3 with sound": partial(ltx2, width=64 + 32)},
    ),
    "MiniMaxH3Model": Network(
        "MiniMaxH3",
        {"hidden_size": 96, "num_layers": 2, "num_attention_heads": 4, "attention_head_dim": 32, "ffn_hidden_size": 160}
        | {"text_dim": TEXT_WIDTH, "time_embed_hidden_size": 96, "time_embed_dim": 48, "rope_inv_freq_len": 4},
        {
            "MiniMax H3": minimax,
            "MiniMax H3 from a start frame": minimax_from_frame,
            "MiniMax H3 with references": minimax_with_references,
        },
        build=with_frequencies,
    ),
    "HunyuanVideo": Network(
        "HunyuanVideo",
        FAMILIES["HunyuanVideo"].config,
        {
            "HunyuanVideo": lambda job: plain(job, **pooled()),
            "HunyuanVideo from an image": first_frame_kept(hunyuan_from_image),
        },
    ),
    "HunyuanVideo, 1.5": Network(
        "HunyuanVideo15",
        FAMILIES["HunyuanVideo"].config
        | {"in_channels": 65, "out_channels": 32, "patch_size": [1, 1, 1], "depth_single_blocks": 0}
        | {"vec_in_dim": None, "guidance_embed": False, "byt5": True, "use_cond_type_embedding": True}
        | {"vision_in_dim": VISION_WIDTH, "meanflow_sum": True},
        {
            "HunyuanVideo 1.5": partial(plain, channels=32, pooled_output=None),
            "HunyuanVideo 1.5 from an image": hunyuan15_from_image,
        },
    ),
    "GeneralDIT": Network(
        "CosmosT2V",
        _COSMOS
        | {"block_x_format": "THWBD", "affline_emb_norm": True, "rope_t_extrapolation_ratio": 2.0}
        | {"extra_per_block_abs_pos_emb": True, "extra_per_block_abs_pos_emb_type": "learnable"},
        {"Cosmos": plain},
    ),
    "MiniTrainDIT": Network(
        "CosmosT2IPredict2", _PREDICT2, {"Cosmos Predict2": lambda job: plain(job._replace(frames=1))}
    ),
    "MiniTrainDIT, from an image": Network(
        "CosmosI2VPredict2", _PREDICT2 | {"in_channels": 17}, {"Cosmos Predict2 from an image": first_frame_kept(plain)}
    ),
    # Its blocks assert the real width times ratio, and the last one is of its own kind.
    "AsymmDiTJoint": Network(
        "GenmoMochi",
        {"depth": 3, "num_heads": 2, "hidden_size_x": 32, "hidden_size_y": 16, "mlp_ratio_x": 12288 / 32}
        | {"in_channels": 12, "learn_sigma": False, "qk_norm": True, "qkv_bias": False, "out_bias": True}
        | {"posenc_preserve_area": True, "timestep_scale": 1000.0, "use_t5": True, "t5_feat_dim": TEXT_WIDTH},
        {"Mochi": lambda job: padded(job, 12, 256)},
    ),
    "Kandinsky5": Network(
        "Kandinsky5",
        {"in_text_dim": TEXT_WIDTH, "in_text_dim2": POOLED_WIDTH, "time_dim": 48, "model_dim": 96, "ff_dim": 128}
        | {"num_visual_blocks": 2, "axes_dims": (8, 12, 12)},
        {"Kandinsky 5": lambda job: plain(job, **pooled()), "Kandinsky 5 from an image": kandinsky_from_image},
    ),
    "CogVideoXTransformer3DModel": Network("CogVideoX_T2V", _COGVIDEO, {"CogVideoX": plain}),
    "CogVideoXTransformer3DModel, 1.5": Network(
        "CogVideoX_I2V",
        _COGVIDEO | {"in_channels": 32, "patch_size_t": 2, "ofs_embed_dim": 32},
        {"CogVideoX 1.5 from an image": lambda job: plain(job, concat_latent_image=footage(job, frames=1))},
    ),
    # Plain and shifted windows alternate. Text has its own weights in the first four blocks, and the last one differs.
    "NaDiT": Network(
        "SeedVR2",
        {"vid_dim": 64, "txt_in_dim": 48, "heads": 2, "head_dim": 32, "rope_dim": 32, "num_layers": 10, "mm_layers": 4}
        | {"norm_eps": 1e-5, "mlp_type": "swiglu", "vid_out_norm": True},
        {"SeedVR2": seedvr},
    ),
}
