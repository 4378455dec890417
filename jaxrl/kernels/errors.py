"""Errors that make a kernel fall back to XLA."""


class NoKernelError(Exception):
    """No kernel can be used, so XLA runs the function. The message gives the reason."""


class BuildError(NoKernelError):
    """LLVM failed. The cause may be transient, such as a lack of memory, so it is never cached."""
