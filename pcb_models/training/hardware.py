"""Device, precision and allocator settings, chosen from what the machine has."""

import contextlib
import ctypes
import platform
from collections.abc import Iterator
from dataclasses import dataclass

import torch
from torch.nn.attention import SDPBackend, sdpa_kernel

CPU_PASS_PIXELS = 4 * 640 * 640  # more would need many gigabytes and be no faster


@dataclass(frozen=True)
class Hardware:
    device: torch.device
    dtype: torch.dtype

    @classmethod
    def detect(cls) -> "Hardware":
        """bfloat16 only where it is native: emulated, it is slower than float32."""
        if torch.cuda.is_available():
            device = torch.device("cuda", torch.cuda.current_device())
            native = torch.cuda.is_bf16_supported(including_emulation=False)
        else:
            device = torch.device("cpu")
            native = torch.cpu._is_avx512_bf16_supported() or torch.cpu._is_amx_tile_supported()
        return cls(device, torch.bfloat16 if native else torch.float32)

    @contextlib.contextmanager
    def autocast(self) -> Iterator[None]:
        # On the few tokens of a crop, the CPU's fused attention loses to plain products.
        plain = self.device.type == "cpu" and torch.is_grad_enabled()
        with (
            torch.autocast(self.device.type, torch.bfloat16, self.dtype == torch.bfloat16),
            sdpa_kernel(SDPBackend.MATH) if plain else contextlib.nullcontext(),
        ):
            yield

    def images_per_pass(self, wanted: int, side: int) -> int:
        return (
            wanted
            if self.device.type == "cuda"
            else min(wanted, max(2, CPU_PASS_PIXELS // side**2))
        )

    def __str__(self) -> str:
        cuda = self.device.type == "cuda"
        name = torch.cuda.get_device_name() if cuda else f"CPU ×{torch.get_num_threads()}"
        return f"{name}, {str(self.dtype).removeprefix('torch.')}"


def keep_freed_memory() -> None:
    """glibc returns each large tensor's pages to the kernel, and faults them in again next step."""
    if platform.libc_ver()[0] == "glibc":
        trim_threshold, mmap_threshold = -1, -3
        for option in (trim_threshold, mmap_threshold):
            ctypes.CDLL(None).mallopt(option, 2**30)
