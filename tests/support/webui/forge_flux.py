"""Forge's Flux with small random weights, through the extension's engine. It runs in Forge's Python."""

import json
import sys
import types
from pathlib import Path
from unittest import mock

store = Path(sys.argv[1])
sys.argv[1:] = ["--always-cpu", "--attention-pytorch"]
sys.path[:1] = [".", "packages_3rdparty", str(Path(__file__).parents[3])]

import torch  # noqa: E402
from backend import operations  # noqa: E402
from backend.nn.flux import IntegratedFluxTransformer2DModel  # noqa: E402

from shape_cache.runtime import dispatch  # noqa: E402
from shape_cache.settings import Settings  # noqa: E402
from shape_cache_webui.generations import Generations  # noqa: E402

SIZES = {"in_channels": 16, "vec_in_dim": 32, "context_in_dim": 32, "hidden_size": 64, "mlp_ratio": 2.0, "num_heads": 2}
SIZES |= {"depth": 2, "depth_single_blocks": 2, "axes_dim": [8, 12, 12], "theta": 10000, "qkv_bias": True}


def loaded(stored_as, kind):
    weights = IntegratedFluxTransformer2DModel(**SIZES, guidance_embed=False).state_dict()
    with operations.using_forge_operations(kind, torch.device("cpu"), stored_as, stored_as != torch.float32):
        model = IntegratedFluxTransformer2DModel(**SIZES, guidance_embed=False)
    model.load_state_dict(weights)
    return model


VAE = types.SimpleNamespace(downscale_ratio=8)
generations, results = Generations(store, ""), []
LOADS = [(torch.float32, None), (torch.float8_e4m3fn, None), (torch.float32, operations.ForgeOperationsGGUF)]
for batch, load in enumerate(LOADS, 1):
    model = loaded(*load)
    patcher = types.SimpleNamespace(model=types.SimpleNamespace(diffusion_model=model, apply_model=None))
    inputs = torch.randn(batch, 16, 8, 4 * batch), torch.rand(batch), torch.randn(batch, 5, 32), torch.randn(batch, 32)
    with torch.inference_mode(), mock.patch.object(dispatch, "serve", wraps=dispatch.serve) as long_way:
        generations.sample(
            types.SimpleNamespace(forge_objects=types.SimpleNamespace(unet=patcher, vae=VAE)),
            Settings(background=False),
        )
        result = model(*inputs)
        (run,) = generations.end(succeeded=True)
        expected = model(*inputs)
    error = float((result - expected).norm() / expected.norm())
    results.append(run.to_json() | {"error": error, "the long way": long_way.call_count})
print(json.dumps(results))
