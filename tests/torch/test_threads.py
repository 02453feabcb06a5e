"""Programs run on PyTorch's own threads."""

import concurrent.futures

import pytest
import torch

import wholestep as ws
import wholestep.torch


@pytest.fixture
def set_threads():
    def set_both(ours, theirs):
        ws.set_num_threads(ours), torch.set_num_threads(theirs)

    usual = ws.get_num_threads(), torch.get_num_threads()
    yield set_both
    set_both(*usual)


def layer(x, w):
    return (x @ w).tanh()


def test_pytorchs_threads_give_the_same_bits_as_one_thread(set_threads):
    x, w, outcomes = torch.randn(600, 200), torch.randn(200, 150, requires_grad=True), []
    compiled = torch.compile(layer, backend="wholestep", options={"device": "cpu", "strict": True})
    for counts in ((1, 1), (3, 2), (2, 3)):
        set_threads(*counts)
        outcomes.append((y := compiled(x, w), *torch.autograd.grad(y.sum(), w)))
    torch.testing.assert_close(outcomes[1:], outcomes[:1] * 2, rtol=0, atol=0)
    torch.testing.assert_close(outcomes[0][0], layer(x, w), rtol=0, atol=1e-4)


def test_callers_may_overlap_and_a_failed_check_lets_the_threads_go(set_threads):
    x, w, rows = torch.randn(600, 200), torch.randn(200, 150), torch.arange(600)
    compiled = wholestep.torch.jit(lambda x, w, rows: layer(x[rows], w), device="cpu", strict=True)
    expected = [compiled(x, w, rows) for _ in range(3)][-1]
    set_threads(2, 2)
    with pytest.raises(IndexError):
        compiled(x, w, rows + 1)

    def repeats(_):
        torch.set_num_threads(2)  # OpenMP keeps the count for each thread
        return all(torch.equal(compiled(x, w, rows), expected) for _ in range(30))

    with concurrent.futures.ThreadPoolExecutor(3) as callers:
        assert all(callers.map(repeats, range(3)))
