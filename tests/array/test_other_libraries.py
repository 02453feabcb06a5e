"""einops, array-api-extra, bfloat16 over DLPack, and the types that a checker infers."""

import subprocess
import sys
import types

import array_api_extra as extra
import einops
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import wholestep as ws

X = np.arange(24, dtype=np.float32).reshape(2, 3, 4) - 5
EINOPS = {
    "rearrange": lambda x: einops.rearrange(x, "b h (w c) -> (b c) w h", c=2),
    "stack": lambda x: einops.rearrange([x, x + 1], "n b h w -> b (n h) w"),
    "reduce": lambda x: einops.reduce(x, "b h w -> h", "mean") + einops.reduce(x, "b h w -> h", "max"),
    "repeat": lambda x: einops.repeat(x, "b h w -> b (h 2) w n", n=3),
    "einsum": lambda x: einops.einsum(x, x, "batch i k, batch j k -> batch i j"),
    "pack": lambda x: einops.unpack(*einops.pack([x, x[:, 0]], "b * w"), "b * w")[0],
}
EXTRA = {
    "at set": lambda x: extra.at(x, (0, slice(1, None))).set(7.0, copy=True),
    "at mask": lambda x: extra.at(x)[x > 0].add(1.0, copy=True),
    "at power": lambda x: extra.at(x)[1].power(2, copy=True),
    "apply_where": lambda x: extra.apply_where(x > 0, x, lambda x: x * 2, fill_value=-1.0),
    "cov": lambda x: extra.cov(x[0]),
    "create_diagonal": lambda x: extra.create_diagonal(x[0], offset=1),
    "isclose": lambda x: extra.isclose(x, 2 * x),
    "kron": lambda x: extra.kron(x[0], x[1]),
    "nan_to_num": lambda x: extra.nan_to_num(x),
    "nanmean": lambda x: extra.nanmean(x, axis=1),
    "one_hot": lambda x: extra.one_hot(x.argmax(-1), 4),
    "pad": lambda x: extra.pad(x, 1),
    "sinc": lambda x: extra.sinc(x / 7),
    "isin": lambda x: extra.isin(x, x[0, 0]),
    "setdiff1d": lambda x: extra.setdiff1d(x, x[0]),
    "nunique": lambda x: extra.nunique(x),
}
OF_VARYING_SHAPE = {"apply_where", "isclose", "isin", "nunique", "setdiff1d"}  # as array-api-extra computes them


@pytest.mark.parametrize("name", [*EINOPS, *EXTRA])
def test_a_library_gives_what_it_gives_for_numpy(name):
    function, x = (EINOPS | EXTRA)[name], ws.asarray(X)
    for run in (function, *([] if name in OF_VARYING_SHAPE else [ws.jit(function, device="interpreter")])):
        result = run(x)
        assert isinstance(result, ws.Array)
        assert_allclose(result, function(X), 1e-6, 1e-6)
    assert_array_equal(x, X)


@pytest.mark.slow
@pytest.mark.parametrize("order", ["import einops; x = ws.ones(2)", "x = ws.ones(2); import einops"])
def test_einops_may_be_imported_first_or_last(order):
    code = f"import gc, wholestep as ws; {order}; gc.collect(); assert einops.repeat(x, 'a -> a 3').shape == (2, 3)"
    subprocess.run([sys.executable, "-c", code], check=True)


@pytest.mark.parametrize("version", [None, (1, 0)])
def test_bfloat16_crosses_dlpack_in_either_version(version, torch):
    x = ws.asarray(X / 7).astype(ws.bfloat16)
    for view in (x, x.mT, x[:0]):
        tensor = torch.from_dlpack(view.__dlpack__(max_version=version))
        assert tensor.dtype == torch.bfloat16
        assert_array_equal(tensor.float().numpy(), view.astype(ws.float32))
        source = types.SimpleNamespace(
            __dlpack__=lambda tensor=tensor, **_: tensor.__dlpack__(max_version=version),
            __dlpack_device__=tensor.__dlpack_device__,
        )
        for back in (ws.from_dlpack(source), ws.from_dlpack(tensor), ws.asarray(tensor)):
            assert back.dtype == ws.bfloat16 and back.tolist() == view.tolist()
    assert ws.from_dlpack(torch.ones(2, dtype=torch.uint16)).dtype == ws.uint16
