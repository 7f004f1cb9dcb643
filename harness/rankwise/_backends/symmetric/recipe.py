"""How allocator.cpp is compiled for the torch that this Python imports.

Bazel runs this as `recipe.py COMPILER OUTPUT`. It imports nothing of rankwise, so that a change
elsewhere in the harness compiles nothing.
"""

import os
import sys
from pathlib import Path

import torch

SOURCE = Path(__file__).with_name("allocator.cpp")
TORCH_LIBRARY = Path(torch.__file__).with_name("lib") / "libtorch_cpu.so"
# Nearly all the time goes into reading torch's headers, and nothing here is worth optimising.
FLAGS = (
    *("-std=c++20", "-O0", "-w", "-shared", "-fPIC", "-fvisibility=hidden"),
    f"-D_GLIBCXX_USE_CXX11_ABI={int(torch.compiled_with_cxx11_abi())}",
)


def arguments(output: str) -> list[str]:
    # A wheel keeps headers and libraries in the package. conda keeps both in its prefix.
    roots = dict.fromkeys((TORCH_LIBRARY.parents[1], TORCH_LIBRARY.resolve().parents[1]))
    headers = [word for root in roots for word in ("-isystem", str(root / "include"))]
    # No run path: torch has loaded these libraries by the time that it needs this one.
    libraries = [f"-L{TORCH_LIBRARY.parent}", "-ltorch_cpu", "-lc10"]
    # Error messages name their source file. Without its folder, every machine gets the same bytes.
    unplaced = [f"-ffile-prefix-map={folder}=." for folder in (*roots, SOURCE.parent)]
    return [*FLAGS, *unplaced, *headers, str(SOURCE), "-o", output, *libraries]


if __name__ == "__main__":
    os.execv(sys.argv[1], [sys.argv[1], *arguments(sys.argv[2])])
