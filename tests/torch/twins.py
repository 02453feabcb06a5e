"""Running a step compiled and in PyTorch, on two copies of its objects, and comparing all that it leaves."""

import torch

import wholestep.torch


def state_of(things):
    """Every tensor and number that some modules, optimisers and tensors hold."""
    found = {}
    for number, thing in enumerate(things):
        if isinstance(thing, torch.nn.Module):
            found[number] = thing.state_dict(), {name: p.grad for name, p in thing.named_parameters()}
        elif isinstance(thing, torch.optim.Optimizer):
            groups = [{k: v for k, v in g.items() if isinstance(v, float)} for g in thing.param_groups]
            found[number] = thing.state_dict()["state"], groups
        else:
            found[number] = (thing, thing.grad) if isinstance(thing, torch.Tensor) else thing
    return found


class Twins:
    """`make()` returns a step, and then the objects that the step changes."""

    def __init__(self, make, *, device="interpreter", strict=True, **tolerance):
        torch.manual_seed(0)
        self.eager, *self.expected = make()
        torch.manual_seed(0)
        step, *self.actual = make()
        self.compiled = wholestep.torch.jit(step, device=device, strict=strict)
        self.tolerance = tolerance or {"rtol": 1e-4, "atol": 1e-5}

    def __call__(self, *args, **kwargs):
        wanted, got = self.eager(*args, **kwargs), self.compiled(*args, **kwargs)
        assert type(got) is type(wanted)
        torch.testing.assert_close(got, wanted, **self.tolerance)
        torch.testing.assert_close(state_of(self.actual), state_of(self.expected), **self.tolerance)
        return got

    def both(self, change):
        """Do the same to each copy, between steps."""
        for things in (self.expected, self.actual):
            torch.manual_seed(1)
            change(*things)

    @property
    def compiles(self):
        return self.compiled._economy.compiles

    @property
    def compiled_calls(self):
        return self.compiled._economy.compiled_calls
