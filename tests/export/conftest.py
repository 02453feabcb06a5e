import os
import shutil
import subprocess

import numpy as np
import pytest

import wholestep as ws
import wholestep.export


class Exported:
    """An ONNX file that has passed the checker. Calling it runs it in onnxruntime."""

    def __init__(self, path, onnx, onnxruntime):
        onnx.checker.check_model(path, full_check=True)
        self.model = onnx.load(path)
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads, options.log_severity_level = 1, 4
        self.session = onnxruntime.InferenceSession(path, options, providers=["CPUExecutionProvider"])

    @property
    def ops(self):
        return [node.op_type for node in self.model.graph.node]

    @property
    def all_ops(self):
        """Those inside loops and branches too."""
        graphs = [self.model.graph]
        for graph in graphs:
            graphs += [part.g for node in graph.node for part in node.attribute if part.HasField("g")]
        return [node.op_type for graph in graphs for node in graph.node]

    def __call__(self, *arguments):
        names = [value.name for value in self.model.graph.input]
        return self.session.run(None, dict(zip(names, map(np.array, ws.tree.leaves(arguments)), strict=True)))


@pytest.fixture
def to_onnx(tmp_path, optional_import):
    packages = optional_import("onnx"), optional_import("onnxruntime")

    def export(function, *examples, **options):
        wholestep.export.onnx(tmp_path / "model.onnx", function, *examples, **options)
        return Exported(tmp_path / "model.onnx", *packages)

    return export


@pytest.fixture
def run_tool(tmp_path):
    """Runs a program in the test's folder and returns what it printed. A missing one is a skip, except in CI."""

    def run(program, *arguments):
        if not shutil.which(program):
            (pytest.fail if os.environ.get("CI") else pytest.skip)(f"needs {program}")
        done = subprocess.run([program, *arguments], cwd=tmp_path, capture_output=True, text=True)
        assert done.returncode == 0, done.stderr
        return done.stdout

    return run
