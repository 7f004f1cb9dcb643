"""A script that tries devices and their backend. `proof` runs it in a fresh interpreter.

Usage: trial.py FILE DEVICE_TYPE BACKEND COUNT [MODULE...]. It writes to FILE what does not work.
"""

import importlib
import os
import sys
from pathlib import Path


def _fault(device_type: str, backend: str, need: int, imports: list[str]) -> str:
    import torch
    import torch.distributed as dist

    for name in imports:
        importlib.import_module(name)
    this = f"torch {torch.__version__}"
    module = getattr(torch, device_type, None)
    count = module.device_count() if module and module.is_available() else 0
    if count < need:
        return f"{this} can use {count} of the machine's {device_type} devices, not {need}"
    if not (dist.is_available() and dist.is_backend_available(backend)):
        return f"{this} has no backend {backend}"
    for index in reversed(range(need)):
        device = torch.device(device_type, index)
        ones = torch.ones(2).to(device)
        if (ones + ones).cpu().tolist() != [2, 2]:
            return f"{this} computes wrongly on {device}"
    dist.init_process_group(backend, store=dist.HashStore(), rank=0, world_size=1)
    dist.all_reduce(ones)
    return "" if ones.cpu().tolist() == [1, 1] else f"{backend} reduces wrongly on {device}"


if __name__ == "__main__":
    try:
        fault = _fault(sys.argv[2], sys.argv[3], int(sys.argv[4]), sys.argv[5:])
    except Exception as error:
        said = "".join(str(error).strip().splitlines()[:1])
        fault = f"torch's first use of the device raised {type(error).__name__}: {said}"
    Path(sys.argv[1]).write_text(fault)
    os._exit(0)  # how a backend shuts down is for the tests to find
