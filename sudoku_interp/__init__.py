"""Mechanistic interpretability for the Sudoku transformer of Nam et al. (2022).

`__init__.pyi` lists the public names. Each loads on first use, so that importing the package does
not import torch.
"""

import lazy_loader

__version__ = "0.1.0"
__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
