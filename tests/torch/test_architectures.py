"""Ten steps of other people's models agree with eager PyTorch."""

import pytest
import torch

from tests.torch.architectures import ARCHITECTURES, PRETRAINED, without_dropout
from tests.torch.twins import Twins

QUICK = ("bert", "gru")


@pytest.mark.parametrize(
    "name", [pytest.param(name, marks=() if name in QUICK else pytest.mark.slow) for name in ARCHITECTURES | PRETRAINED]
)
def test_ten_steps_agree_with_eager(name, optional_import):
    optional_import("transformers")  # which is installed together with timm
    batches = []

    def make():
        model, make_batch, loss_of = (ARCHITECTURES | PRETRAINED)[name]()
        optimizer = torch.optim.SGD(without_dropout(model).parameters(), 1e-3, momentum=0.9)
        batches[:] = [make_batch() for _ in range(10)]

        def step(*batch):
            optimizer.zero_grad()
            (loss := loss_of(model, *batch)).backward()
            torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
            optimizer.step()
            return loss.item()

        return step, model, optimizer

    tolerance = {"rtol": 1e-7, "atol": 1e-9} if name == "resnet18" else {"rtol": 1e-3, "atol": 1e-4}
    twins = Twins(make, device="cpu", **tolerance)
    for batch in batches:
        twins(*batch)
    assert (twins.compiles, twins.compiled_calls) == (1, 8)
