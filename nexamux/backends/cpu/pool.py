"""The worker threads, one pinned to each core."""

from collections.abc import Sequence
from threading import Thread

from nexamux.backends import linux
from nexamux.backends.cpu.kernels import ffi, lib


class Pool:
    """The thread that runs the steps is the worker for the first core."""

    def __init__(self, cores: Sequence[int]) -> None:
        self.cores = cores
        self._memory = ffi.new("char[]", lib.nx_pool_bytes(len(cores)))
        self.handle = lib.nx_pool_init(self._memory, len(cores))
        self._workers = [
            Thread(target=self._serve, args=(index,), name=f"worker-{index}", daemon=True)
            for index in range(1, len(cores))
        ]
        for worker in self._workers:
            worker.start()

    def _serve(self, index: int) -> None:
        linux.pin_thread(self.cores[index])
        lib.nx_pool_serve(self.handle, index)

    def close(self) -> None:
        lib.nx_pool_stop(self.handle)
        for worker in self._workers:
            worker.join()
