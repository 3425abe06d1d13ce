"""Things that happen to a job while it runs: a cancel, a lack of memory, other threads, a recording."""

import contextlib
import copy
import itertools
import threading
import time
import traceback
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from unittest import mock

import torch

from .base import Node, around_sampling, module_of_the_pack
from .counting import counts


def _press_cancel():
    import comfy.model_management

    comfy.model_management.interrupt_current_processing()


@contextlib.contextmanager
def _before(owner, name, action):
    """Calls `action` with the arguments of each call of the method."""
    method = getattr(owner, name)
    with mock.patch.object(owner, name, lambda *args, **kwargs: (action(*args), method(*args, **kwargs))[1]):
        yield


class CancelInLayer(Node):
    def run(self, model, strength=1.0):
        model = model.clone()
        key = "diffusion_model.double_blocks.0.img_attn.qkv.weight"
        model.add_weight_wrapper(key, lambda weight: (_press_cancel(), weight)[1])
        return (model,)


class CancelBetweenBlocks(Node):
    def run(self, model, strength=1.0):
        model = model.clone()
        model.set_model_patch_replace(
            lambda arguments, extra: (extra["original_block"](arguments), _press_cancel())[0], "dit", "double_block", 0
        )
        return (model,)


def _wait_for_file(path):
    deadline = time.monotonic() + 300
    while not Path(path).exists() and time.monotonic() < deadline:
        time.sleep(0.05)


class HeldBuild(Node):
    """The server's next build stands still in Inductor until the file `until` exists, and says so beside that."""

    def run(self, model, until="", cancel=False):
        from torch._inductor.graph import GraphLowering

        def held(*args):
            GraphLowering.run = run
            if cancel:
                _press_cancel()
            Path(until).with_suffix(".held").touch()
            _wait_for_file(until)
            return run(*args)

        run, GraphLowering.run = GraphLowering.run, held
        return (model,)


class FullCard(Node):
    """Stands for a model that fills all the VRAM that ComfyUI lets it, or with `greedy` a job that takes the rest too.

    That lasts until `RoomyCard`.
    """

    def run(self, model, greedy=False):
        from comfy import model_management

        schedule = module_of_the_pack("schedule")

        def loaded(_):
            free = 0 if greedy else model_management.extra_reserved_memory()
            schedule.free_bytes = lambda device: free
            return contextlib.nullcontext()

        return (around_sampling(model, loaded),)


class RoomyCard(Node):
    """Ends `FullCard`, and fails unless ComfyUI's reserve is as it was."""

    def run(self, model, nonce=0):
        from comfy import model_management

        schedule = module_of_the_pack("schedule")
        schedule.free_bytes = lambda device: 2**60
        assert model_management.extra_reserved_memory() < 2**30
        return (model,)


def _run_out_of_memory():
    raise torch.OutOfMemoryError("Allocation on device")


class OutOfMemory(Node):
    """In the first `times` calls of Wan's first block's last layer."""

    def run(self, model, times=1):
        def context(patcher):
            layer, calls = patcher.model.diffusion_model.blocks[0].ffn[2], itertools.count()

            def allocate(input, weight, *_):
                if weight is layer.weight and next(calls) < times:
                    _run_out_of_memory()

            return _before(torch.nn.functional, "linear", allocate)

        return (around_sampling(model, context),)


class VAEOutOfMemory(Node):
    """Decodes while a block of the VAE has no room for more than `pixels`."""

    RETURN_TYPES = ("IMAGE",)

    def run(self, vae, samples, pixels=0):
        layer = vae.first_stage_model.decoder.mid.block_1.conv2
        with layer.register_forward_pre_hook(
            lambda _, inputs: _run_out_of_memory() if inputs[0][0, 0].numel() > pixels else None
        ):
            return (vae.decode(samples["samples"]),)


class Threads(Node):
    """Runs each model call on three threads at once, under `no_grad` as the multi-GPU sampler does.

    Two share the model, and the third has modules of its own.
    """

    def run(self, model, strength=1.0):
        def on_threads(apply_model, call):
            shared = apply_model.__self__
            own = copy.copy(shared)
            own._modules = {**shared._modules, "diffusion_model": copy.deepcopy(shared.diffusion_model)}
            start = threading.Barrier(3)

            def work(model, scale):
                conditions = {**call["c"], "transformer_options": dict(call["c"]["transformer_options"])}
                start.wait()
                with torch.no_grad():
                    return model.apply_model(call["input"] * scale, call["timestep"], **conditions)

            with ThreadPoolExecutor(3) as pool:
                return sum(pool.map(work, (shared, shared, own), (1.0, 0.5, 2.0))) / 3

        model = model.clone()
        model.set_model_unet_function_wrapper(on_threads)
        return (model,)


class MultiGPUModel(Node):
    """The copy that ComfyUI makes for a further GPU."""

    def run(self, model):
        clone = model.deepclone_multigpu(new_load_device=model.load_device)
        assert clone.model.diffusion_model is not model.model.diffusion_model
        return (clone,)


class MultiGPUControlNet(Node):
    RETURN_TYPES = ("CONTROL_NET",)

    def run(self, control_net):
        return (control_net.deepclone_multigpu(control_net.load_device),)


class RecordedAllocations(Node):
    """Gives ComfyUI the `pause_malloc_graph` of its later releases, and fails the job if it was not used rightly.

    Outside a pause every model call must run the same layers, and nothing may be traced or built.
    """

    def run(self, model, strength=1.0):
        return (around_sampling(model, self._recording),)

    @contextlib.contextmanager
    def _recording(self, patcher):
        import comfy.model_prefetch

        before, paused, hidden, steps = counts(), [], [], []

        @contextlib.contextmanager
        def pause(sync=False):
            assert not paused
            paused.append(counts())
            try:
                yield
            finally:
                start = paused.pop()
                hidden.append({name: count - start[name] for name, count in counts().items()})

        with (
            mock.patch.object(comfy.model_prefetch, "pause_malloc_graph", pause, create=True),
            _before(patcher.model, "_apply_model", lambda *_: steps.append([])),
            _before(torch.nn.functional, "linear", lambda *_: paused or steps[-1].append("linear")),
        ):
            yield
        assert steps[0]
        assert steps == [steps[0]] * len(steps)
        assert all(count - before[name] == sum(part[name] for part in hidden) for name, count in counts().items())


class Hold(Node):
    """Keeps the job under way until the file `until` exists."""

    RETURN_TYPES = ("LATENT",)

    def run(self, samples, until=""):
        _wait_for_file(until)
        return (samples,)


class Fail(Node):
    RETURN_TYPES = ("LATENT",)

    def run(self, samples):
        raise RuntimeError("a node after the sampler failed")


class FitsOnlyCompiled(Node):
    """Wan's first block runs out of memory in its feed-forward, unless generated code has called that."""

    def run(self, model):
        def context(patcher):
            layer = patcher.model.diffusion_model.blocks[0].ffn[0]

            def allocate(input, weight, *_):
                callers = (frame.f_code.co_filename for frame, _ in traceback.walk_stack(None))
                if weight is layer.weight and input.shape[1] > 600 and "<string>" not in callers:
                    _run_out_of_memory()

            return _before(torch.nn.functional, "linear", allocate)

        return (around_sampling(model, context),)
