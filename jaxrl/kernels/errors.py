"""The reasons for which XLA runs in place of a kernel."""


class NoKernelError(Exception):
    """The function is left to XLA. The message says why."""


class BuildError(NoKernelError):
    """LLVM has failed. The cause may pass, as a lack of memory does, so no cache keeps it."""
