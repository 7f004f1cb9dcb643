"""The simulator in a dry run, where large tensors have no data.

cuda_driver/csrc/dry_kernels.h skips their kernels, and `values` and `stand_ins` decide what a
script gets in their place. `transport` replaces the pipes between ranks, whose number grows with
the square of the ranks, by `meetings` in files.
"""

import importlib.util
import runpy
from pathlib import Path

from rankwise._settings import UsageError


def require_driver() -> None:
    """Without importing torch, which the runner need not do."""
    spec = importlib.util.find_spec("torch")
    if not (spec and spec.origin):
        return
    build = runpy.run_path(str(Path(spec.origin).with_name("version.py")))
    if not build["cuda"]:
        raise UsageError(
            f"a dry run measures torch's own CUDA allocator, which torch {build['__version__']} "
            "lacks. Install the CUDA build with `pip install torch`. It needs no GPU. "
            "Under Bazel, use --config=dry."
        )


def install() -> None:
    """Call this once the pretend driver is in place."""
    from rankwise._simulator.core import kernels, native, operators
    from rankwise._simulator.dry import fused, saving, stand_ins, timeouts, transport, values

    whole = [*kernels.offer_to_host(), *stand_ins.WHOLE]
    stand_ins.install()
    names, traits = f" {' '.join(whole)} ", operators.traits("cuda")
    native.calls().rankwise_begin_dry_run(names.encode(), traits.encode(), values.on_read)
    for part in (values, saving, fused, timeouts, transport):
        part.install()
    # Optimizers and meta kernels import this, which would take each rank seconds and 100 MB.
    importlib.import_module("torch._dynamo")
