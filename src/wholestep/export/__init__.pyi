from ._c import c as c
from ._onnx import onnx as onnx
