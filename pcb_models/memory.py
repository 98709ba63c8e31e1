"""The allocator's settings, for work that frees and takes large arrays all the time."""

import ctypes
import platform

TRIM_THRESHOLD, TOP_PAD, MMAP_THRESHOLD = -1, -2, -3  # the names of glibc's options


def keep_freed_memory(size: int) -> None:
    """glibc would return each large array's pages to the kernel, and fault them in again."""
    if platform.libc_ver()[0] == "glibc":
        for option in (TRIM_THRESHOLD, MMAP_THRESHOLD):
            ctypes.CDLL(None).mallopt(option, size)
        ctypes.CDLL(None).mallopt(TOP_PAD, 2**27)  # the same for each thread's own heaps
