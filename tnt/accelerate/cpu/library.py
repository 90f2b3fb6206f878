"""Loading the compiled kernels for this processor. They are plain C functions, not linked to torch."""

import ctypes
from contextlib import suppress
from importlib.util import find_spec

import torch

_BEST_FIRST = {"AVX512": ["avx512", "avx2", "baseline"], "AVX2": ["avx2", "baseline"]}


def usable() -> dict[str, ctypes.CDLL]:
    """The builds that exist and that this processor can run, the fastest first."""
    names = _BEST_FIRST.get(torch.backends.cpu.get_cpu_capability(), ["baseline"])
    builds = {}
    for name in names:
        if spec := find_spec(f"tnt.accelerate.cpu._{name}"):
            with suppress(OSError):  # built against system libraries that are not here
                builds[name] = ctypes.CDLL(spec.origin)
    return builds


BUILDS = usable()
instruction_set = next(iter(BUILDS), None)


def takes(dtype: torch.dtype) -> bool:
    """Whether there are kernels for the norms and attention in this dtype."""
    return instruction_set is not None and dtype in (torch.float32, torch.bfloat16)


def call(function: str, *arguments: object) -> int:
    """Calls a kernel. Tensors are passed as pointers to their first element."""
    assert instruction_set is not None
    pointers = [ctypes.c_void_p(a.data_ptr()) if isinstance(a, torch.Tensor) else a for a in arguments]
    return getattr(BUILDS[instruction_set], function)(*pointers)
