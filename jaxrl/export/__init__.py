"""Policies as files for robots and verifiers: ONNX, and ReachNN's and POLAR's text."""

import lazy_loader

__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
