"""What the CPU build of torch lacks: an MPI process group, and symmetric memory."""


def install() -> None:
    """Make both available to torch. Neither costs anything until a test uses it."""
    from rankwise._backends import mpi, symmetric  # these import torch

    mpi.install()
    symmetric.install()
