"""Builds the CPU kernels, once per instruction set. Without a compiler the install goes on without them."""

import platform
import sys
from pathlib import Path

from setuptools import Extension, setup
from setuptools.command.build_ext import build_ext

INSTRUCTION_SETS = {"baseline": []}
if platform.machine() == "x86_64":
    INSTRUCTION_SETS |= {"avx2": ["-mavx2", "-mfma"], "avx512": ["-mavx512f", "-mavx512dq", "-mfma"]}

# On Linux this is the OpenMP runtime that torch has loaded, so the two share their threads.
# Elsewhere a second runtime could clash with torch's, so threads.cpp keeps a pool of its own.
THREADS = ["-fopenmp"] if sys.platform == "linux" else ["-pthread"]
KERNELS = Path("tnt/accelerate/cpu")


class BuildEachApart(build_ext):
    """The variants share their sources, so each needs its own folder for object files."""

    def build_extension(self, extension: Extension) -> None:
        shared = self.build_temp
        self.build_temp = str(Path(shared, extension.name))
        try:
            super().build_extension(extension)
        finally:
            self.build_temp = shared


setup(
    cmdclass={"build_ext": BuildEachApart},
    ext_modules=[
        Extension(
            f"tnt.accelerate.cpu._{name}",
            sources=sorted(path.as_posix() for path in KERNELS.glob("*.cpp")),
            depends=sorted(path.as_posix() for path in KERNELS.glob("*.h")),
            extra_compile_args=["-std=c++17", "-O3", "-g0", "-fno-math-errno", *THREADS, *flags],
            extra_link_args=THREADS,
            optional=True,
        )
        for name, flags in INSTRUCTION_SETS.items()
    ],
)
