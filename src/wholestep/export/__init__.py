"""Taking a model or a function out of Python: as an ONNX file, or as an object file for a C program."""

import lazy_loader as _lazy_loader

__getattr__, __dir__, __all__ = _lazy_loader.attach_stub(__name__, __file__)
