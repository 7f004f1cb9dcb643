"""An MPI process group on mpi4py."""


def install() -> None:
    pass
