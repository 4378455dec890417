"""From several controllers to one small network: switch, mix, distil and assess."""

import lazy_loader

__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
