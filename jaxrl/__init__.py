"""Reinforcement learning as one compiled JAX program.

Names load on first use, so importing the package is quick and does not import JAX.
"""

import lazy_loader

# The public names are listed once, in `__init__.pyi`, where type checkers see them too.
__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
