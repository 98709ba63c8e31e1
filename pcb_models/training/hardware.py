"""Device, precision and allocator settings, chosen from what the machine has."""

import contextlib
import copy
import re
from collections.abc import Iterator
from dataclasses import dataclass

import torch
from torch.nn.attention import SDPBackend, sdpa_kernel

from pcb_models.cpu import keep_freed_memory
from pcb_models.detector import Detector
from pcb_models.errors import log
from pcb_models.training.distributed import all_gather, world_size
from pcb_models.training.recipe import Recipe

MAX_CPU_PIXELS = 4 * 640 * 640  # in a micro-batch; more would need many gigabytes and be no faster
ACTIVATION_FRACTION = 0.3  # of a GPU's free memory; data, gradients and the loss need the rest
PROBE_SIZE = 256
MIN_PIXELS_TO_COMPILE = 4e10  # per worker; a shorter run does not repay the compile time


def worth_compiling(recipe: Recipe) -> bool:
    return recipe.steps * recipe.batch * recipe.crop**2 / world_size() > MIN_PIXELS_TO_COMPILE


def gpu_problem() -> str | None:
    """Say why torch cannot train on the GPUs of this process, or return None.

    `device_count` also counts those that the driver or the build cannot run.
    """
    build = f"torch {torch.__version__}"
    if not torch.version.cuda:
        return f"{build} is built without CUDA; install its CUDA build"
    if not torch.cuda.is_available():
        advice = "update the driver, or install a build of torch for an older CUDA"
        return f"{build} finds no GPU with a driver for CUDA {torch.version.cuda}; {advice}"
    oldest = min(int(re.sub(r"\D", "", name)) for name in torch.cuda.get_arch_list())
    for index in range(torch.cuda.device_count()):
        major, minor = torch.cuda.get_device_capability(index)
        if 10 * major + minor < oldest:
            card = torch.cuda.get_device_name(index)
            return f"{build} has no code for the {card}; install a build for CUDA 12.6"
    return None


@dataclass(frozen=True)
class Hardware:
    device: torch.device
    dtype: torch.dtype
    graphs: bool = False  # whether to replay the train step from CUDA graphs
    compiled: bool = False

    @classmethod
    def detect(cls, gpu: bool, compiled: bool = False) -> "Hardware":
        """Choose the device, and bfloat16 if it is native on all ranks. Emulated, it is slow."""
        if gpu and (problem := next(filter(None, all_gather([gpu_problem()])), None)):
            log.warning("training on the CPU: %s", problem)
            gpu = False
        if gpu:
            device = torch.device("cuda", torch.cuda.current_device())
            native = torch.cuda.is_bf16_supported(including_emulation=False)
        else:
            device = torch.device("cpu")
            features = torch.cpu.get_capabilities()
            native = features.get("avx512_bf16", False) or features.get("amx_tile", False)
        dtype = torch.bfloat16 if all(all_gather([native])) else torch.float32
        return cls(device, dtype, gpu, gpu and compiled)

    def prepare(self) -> None:
        """Set up the process and this thread. Call it before a model exists."""
        if self.graphs:  # the default stream cannot be recorded
            torch.cuda.synchronize()
            torch.cuda.set_stream(torch.cuda.Stream())
        keep_freed_memory(2**30)

    @contextlib.contextmanager
    def autocast(self) -> Iterator[None]:
        # On the few tokens of a crop, the CPU's fused attention is slower than plain products.
        unfused = self.device.type == "cpu" and torch.is_grad_enabled()
        with (
            torch.autocast(self.device.type, torch.bfloat16, self.dtype == torch.bfloat16),
            sdpa_kernel(SDPBackend.MATH) if unfused else contextlib.nullcontext(),
        ):
            yield

    def micro_batch(self, model: Detector, recipe: Recipe) -> int:
        """Return the most samples that one forward pass has memory for."""
        pixels = MAX_CPU_PIXELS if self.device.type == "cpu" else self._gpu_pixels(model)
        return min(recipe.max_micro_batch, max(2, pixels // recipe.crop**2))

    def _gpu_pixels(self, model: Detector) -> int:
        """Measure the activations' memory on a small input, and return how many pixels fit."""
        probe = copy.deepcopy(model)
        shape = (2, PROBE_SIZE, PROBE_SIZE, model.config.channels)
        with self.autocast():
            levels = probe(torch.zeros(shape, dtype=torch.uint8, device=self.device))
        held = torch.cuda.memory_allocated()
        del levels
        per_pixel = (held - torch.cuda.memory_allocated()) / (2 * PROBE_SIZE**2)
        return int(ACTIVATION_FRACTION * torch.cuda.mem_get_info()[0] / per_pixel)

    def __str__(self) -> str:
        cuda = self.device.type == "cuda"
        name = torch.cuda.get_device_name() if cuda else f"CPU ×{torch.get_num_threads()}"
        text = f"{name}, {str(self.dtype).removeprefix('torch.')}"
        return f"{text}, compiled" if self.compiled else text
