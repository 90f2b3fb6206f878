"""Transformer in Transformer for PyTorch. The public names are in __init__.pyi.

Each is imported on first use, so that `tnt --help` need not wait for torch.
"""

import lazy_loader as _lazy

__getattr__, __dir__, __all__ = _lazy.attach_stub(__name__, __file__)
__all__ = [name for name in __all__ if name not in ("analysis", "integrations")]  # `import *` loads no plotting
