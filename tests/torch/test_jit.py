"""A compiled PyTorch step leaves what the eager one leaves."""

import collections
import copy
import dataclasses
import math
import pickle
import types
import weakref

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.optim import lr_scheduler
from torch.utils.checkpoint import checkpoint

import wholestep as ws
import wholestep.torch
from tests.torch.twins import Twins


def batch(rows=5):
    return torch.randn(rows, 4), torch.randint(3, (rows,))


def network():
    return nn.Sequential(nn.Linear(4, 8), nn.BatchNorm1d(8), nn.Tanh(), nn.Linear(8, 3))


def training(loss_of=lambda model, x, y: F.cross_entropy(model(x), y), make_model=network, after=None):
    def make():
        model = make_model()
        optimizer = torch.optim.SGD(model.parameters(), 0.1, momentum=0.9)

        def step(x, y):
            optimizer.zero_grad()
            loss = loss_of(model, x, y)
            loss.backward()
            nn.utils.clip_grad_norm_(model.parameters(), 1.0)
            optimizer.step()
            if after:
                after(model)
            return loss.item()

        return step, model, optimizer

    return make


def run(twins, calls=4):
    for _ in range(calls):
        twins(*batch())
    return twins


def test_a_step_is_compiled_by_its_second_call_and_updates_tensors_in_place(device):
    twins = Twins(training(), device=device)
    model = twins.actual[0]
    addresses = [p.data_ptr() for p in model.parameters()]
    assert run(twins, 2).compiles == 1
    version = model[0].weight._version
    assert (run(twins).compiles, twins.compiled_calls) == (1, 4)
    assert [p.data_ptr() for p in model.parameters()] == addresses
    assert model[0].weight._version > version


def test_eager_steps_may_come_between_and_old_gradients_keep_their_values():
    twins = run(Twins(training()))
    kept = twins.actual[0][0].weight.grad
    before, data = kept.clone(), batch()
    twins.eager(*data), twins.compiled.__wrapped__(*data)
    assert run(twins).compiles == 1
    assert torch.equal(kept, before)


def replace_layer(model, optimizer):
    model[3] = nn.Linear(8, 3)
    optimizer.add_param_group({"params": model[3].parameters()})


def reload(model, optimizer):
    model.load_state_dict(network().state_dict())
    optimizer.load_state_dict(copy.deepcopy(optimizer.state_dict()))


def apply_masks(model):
    for p in model.parameters():
        if hasattr(p, "mask"):
            p.data.mul_(p.mask)


CHANGES = {
    "eval": lambda model, _: model.eval(),
    "frozen": lambda model, _: model[0].requires_grad_(False),
    "reloaded": reload,
    "assigned": lambda model, _: model.load_state_dict(network().state_dict(), assign=True),
    "replaced layer": replace_layer,
    "replaced activation": lambda model, _: model.__setitem__(2, nn.ReLU()),
    "appended": lambda model, _: model.append(nn.Tanh()),
    "new data": lambda model, _: setattr(model[0].weight, "data", torch.randn(8, 4)),
    "attribute": lambda model, _: setattr(model[1], "momentum", 0.5),
    "forward hook": lambda model, _: model[0].register_forward_hook(lambda m, x, y: y * 2),
    "tensor hook": lambda model, _: model[0].bias.register_hook(lambda g: g + 1),
    "patched forward": lambda model, _: setattr(model[2], "forward", torch.sigmoid),
    "tensor attribute": lambda model, _: setattr(model[0].weight, "mask", torch.eye(8, 4)),
    "class": lambda model, _: setattr(model[2], "__class__", nn.Sigmoid),
    "nesterov": lambda _, optimizer: optimizer.param_groups[0].update(nesterov=True),
    "decay": lambda _, optimizer: optimizer.param_groups[0].update(weight_decay=0.1),
    "cleared state": lambda _, optimizer: optimizer.state.clear(),
}


@pytest.mark.parametrize("change", CHANGES)
def test_a_change_between_steps_is_noticed(change):
    twins = run(Twins(training(after=apply_masks)), 3)
    twins.both(CHANGES[change])
    before = run(twins, 3).compiled_calls
    assert run(twins, 1).compiled_calls == before + 1


@pytest.mark.filterwarnings("ignore:.*torch.jit.script")
def test_the_mode_of_a_scripted_model_is_noticed():
    twins = run(Twins(training(make_model=lambda: torch.jit.script(network()))), 3)
    twins.both(CHANGES["eval"])
    assert run(twins, 3).compiled_calls == 3


@pytest.mark.parametrize("assign", [lambda *args: setattr(*args), object.__setattr__])
def test_a_field_may_be_assigned_by_its_name(assign):
    def make():
        kept = types.SimpleNamespace()
        return lambda x, y: assign(kept, "total", x.sum()), vars(kept)

    assert run(Twins(make)).compiled_calls == 2


def test_a_change_behind_a_weak_proxy_is_noticed():
    owner = Sample(torch.ones(3), 1.0)
    proxy = weakref.proxy(owner)
    twins = Twins(lambda: (lambda x: x * proxy.scale,))
    for owner.scale in (1.0, 1.0, 1.0, 2.0):
        twins(torch.randn(3))
    assert twins.compiled_calls == 1


def test_a_flag_that_is_set_by_its_name_is_set_again():
    kept = types.SimpleNamespace()
    compiled = wholestep.torch.jit(lambda: setattr(kept, "seen", True), strict=True, device="interpreter")
    compiled(), compiled()
    kept.seen = False
    compiled()
    assert kept.seen


def test_a_batch_may_be_kept_in_an_attribute():
    kept = types.SimpleNamespace()
    twins = Twins(training(lambda model, x, y: F.cross_entropy(model(kept.x), kept.y)))
    for _ in range(6):
        kept.x, kept.y = batch()
        twins(None, None)
    assert twins.compiled_calls == 3


def test_the_type_of_a_number_and_the_attributes_of_a_tensor_are_seen():
    twins = Twins(lambda: (lambda x, k: x * x.scale if type(k) is int else x,))
    for scale in (2, 2, 2, 3, 3, 3):
        (x := torch.ones(3)).scale = scale
        twins(x, 1)
    assert twins.compiled_calls == 2


def test_a_patch_to_one_of_pytorchs_functions_is_noticed(monkeypatch):
    twins = run(Twins(training(make_model=lambda: nn.Sequential(nn.Linear(4, 3), nn.ReLU()))), 3)
    with monkeypatch.context() as patches:
        patches.setattr(F, "relu", lambda x, inplace: x * 2)
        run(twins, 2)
    assert run(twins, 2).compiled_calls == 3


def test_autocast_is_noticed_by_a_function_without_arguments():
    x = torch.randn(3, 3)
    twins = Twins(lambda: (lambda: x @ x,))
    assert [twins().dtype for _ in range(3)][-1] == torch.float32
    with torch.autocast("cpu"):
        assert twins().dtype == torch.bfloat16


def test_a_tensor_can_still_be_resized():
    def make():
        table = torch.ones(2)
        return lambda x, y: x * table.sum(), table

    twins = run(Twins(make), 3)
    twins.both(lambda table: table.resize_(500).fill_(2))
    assert run(twins, 2).compiled_calls == 2


def test_gradients_add_up_in_parameters_that_are_frozen_between_calls():
    def make():
        model = smooth().requires_grad_(False)

        def step(x, y):
            F.cross_entropy(model.requires_grad_(True)(x), y).backward()
            model.requires_grad_(False)

        return step, model

    twins = Twins(make)
    for _ in range(3):
        twins.both(nn.Module.zero_grad)
        run(twins, 1)
    assert run(twins, 3).compiled_calls == 3


USES_OF_NUMBERS = [
    lambda x, n: x.new_tensor([n, 1]),
    lambda x, n: torch.tensor(data=n),
    lambda x, n: torch.distributions.Normal(x, n / 2).entropy(),
    lambda x, n: x.roll(n),
]


@pytest.mark.parametrize("use", USES_OF_NUMBERS)
def test_a_number_may_go_to_any_function(use):
    twins = Twins(lambda: (use,))
    for n in (1, 1, 1, 1, 2, 2):
        twins(torch.randn(5), n)
    assert twins.compiled_calls >= 2


def test_a_global_hook_is_noticed():
    twins = run(Twins(training()), 3)
    with nn.modules.module.register_module_forward_hook(lambda m, x, y: y * 0.5):
        run(twins, 2)


def test_a_number_that_keeps_changing_is_compiled_for_once_more():
    cfg = types.SimpleNamespace(beta=0.0)
    twins = Twins(training(lambda model, x, y: F.cross_entropy(model(x), y) + cfg.beta * model(x).square().mean()))
    for cfg.beta in np.linspace(0, 1, 8).tolist():
        twins(*batch())
    assert (twins.compiles, twins.compiled_calls) == (2, 5)


SCHEDULERS = {
    "step": lambda optimizer: lr_scheduler.StepLR(optimizer, 3, 0.5),
    "one cycle": lambda optimizer: lr_scheduler.OneCycleLR(optimizer, 0.1, 20),
    "lambda": lambda optimizer: lr_scheduler.LambdaLR(optimizer, lambda i: 1 / (1 + i)),
    "plateau": lambda optimizer: lr_scheduler.ReduceLROnPlateau(optimizer, "max", patience=0),
    "sequential": lambda optimizer: lr_scheduler.SequentialLR(
        optimizer, [lr_scheduler.LinearLR(optimizer), lr_scheduler.CosineAnnealingLR(optimizer, 9)], [4]
    ),
}


@pytest.mark.parametrize("inside", [True, False])
@pytest.mark.parametrize("kind", SCHEDULERS)
def test_a_scheduler_compiles_nothing(kind, inside):
    def make():
        model = nn.Linear(4, 3)
        optimizer = torch.optim.AdamW(model.parameters(), 0.01)
        scheduler = SCHEDULERS[kind](optimizer)

        def advance(loss):
            scheduler.step(loss) if kind == "plateau" else scheduler.step()

        def step(x, y):
            optimizer.zero_grad()
            (loss := F.cross_entropy(model(x), y)).backward()
            optimizer.step()
            if inside:
                advance(loss.item())
            return loss.item()

        advances.append(advance)
        return step, model, optimizer

    advances = []
    twins = Twins(make)
    for _ in range(8):
        loss = twins(*batch())
        for advance in [] if inside else advances:
            advance(loss)
    assert (twins.compiles, twins.compiled_calls) == (1, 6)


def test_a_model_may_use_names_that_its_scheduler_has_too():
    class Scaled(nn.Linear):
        gamma = 2.0

        def forward(self, x):
            assert self.__class__ is Scaled and "bias" in self.state_dict()
            return super().forward(x) * self.gamma

    def make():
        step, model, optimizer = training(make_model=lambda: Scaled(4, 3), after=lambda _: scheduler.step())()
        scheduler = lr_scheduler.ExponentialLR(optimizer, 0.5)
        return step, model, optimizer

    assert run(Twins(make), 5).compiled_calls == 3


@pytest.mark.parametrize("route", ["optimiser", "group"])
def test_a_step_may_set_its_own_rate_and_momentum(route):
    def make():
        model = nn.Linear(4, 3)
        optimizer = torch.optim.Adam(model.parameters(), 0.01)
        only_group = optimizer.param_groups[0]

        def update(x, y):
            optimizer.zero_grad()
            F.cross_entropy(model(x), y).backward()
            optimizer.step()

        def through_optimiser(x, y, number):
            for group in optimizer.param_groups:
                group["lr"] = 0.05 * (1 + math.cos(number / 3))
                group["betas"] = (0.9 - number / 100, 0.99)
            update(x, y)

        def through_group(x, y, number):
            only_group["lr"] *= 0.9
            update(x, y)

        return through_optimiser if route == "optimiser" else through_group, model, optimizer

    twins = Twins(make)
    for number in range(6):
        twins(*batch(), number)
    assert (twins.compiles, twins.compiled_calls) == (1, 4)


def test_a_step_may_return_the_rate_from_before_and_after_its_scheduler():
    def make():
        optimizer = torch.optim.SGD([nn.Parameter(torch.ones(3))], 1.0)
        scheduler = lr_scheduler.ExponentialLR(optimizer, 0.5)

        def step():
            before = optimizer.param_groups[0]["lr"]
            optimizer.step(), scheduler.step()
            return before, 100 * optimizer.param_groups[0]["lr"]

        return (step,)

    twins = Twins(make)
    assert [twins() for _ in range(4)][-1] == (0.125, 6.25) and twins.compiled_calls == 2


@pytest.mark.parametrize("inside", [True, False])
def test_a_step_may_ask_its_scheduler_for_the_rate_and_the_count(inside):
    def report(scheduler):
        return scheduler.get_last_lr(), scheduler.last_epoch, scheduler.base_lrs[0]

    def make():
        optimizer = torch.optim.SGD([nn.Parameter(torch.ones(3))], 1.0)
        schedulers.append(scheduler := lr_scheduler.ExponentialLR(optimizer, 0.5))

        def step(x):
            scaled = x * scheduler.last_epoch
            optimizer.step()
            if inside:
                scheduler.step()
            return scaled, report(scheduler)

        return (step,)

    schedulers = []
    twins = Twins(make)
    for _ in range(5):
        _, last = twins(torch.randn(3))
        for scheduler in [] if inside else schedulers:
            scheduler.step()
    assert last == (([1 / 32], 5, 1) if inside else ([1 / 16], 4, 1))
    assert (twins.compiles, twins.compiled_calls) == (1, 3)


def test_optimisers_may_step_in_hooks_of_the_backward_pass():
    def make():
        model = nn.Linear(4, 3)
        optimizers = {p: torch.optim.Adam([p]) for p in model.parameters()}

        def update(p):
            optimizers[p].step()
            optimizers[p].zero_grad()

        for p in model.parameters():
            p.register_post_accumulate_grad_hook(update)
        return lambda x, y: F.cross_entropy(model(x), y).backward(), model, *optimizers.values()

    assert run(Twins(make), 5).compiled_calls == 3


def test_two_optimisers_train_a_gan():
    def make():
        generator, critic = nn.Linear(4, 4), nn.Sequential(nn.Linear(4, 8), nn.LeakyReLU(), nn.Linear(8, 1))
        g, d = torch.optim.Adam(generator.parameters()), torch.optim.RMSprop(critic.parameters())

        def step(noise, real):
            fake = generator(noise)
            critic.requires_grad_(True)
            d.zero_grad()
            critic_loss = F.softplus(critic(fake.detach())).mean() + F.softplus(-critic(real)).mean()
            critic_loss.backward()
            d.step()
            critic.requires_grad_(False)
            g.zero_grad()
            F.softplus(-critic(fake)).mean().backward()
            g.step()
            return {"critic": critic_loss.detach(), "fake": fake.detach()}

        return step, generator, critic, g, d

    twins = Twins(make)
    for _ in range(5):
        twins(torch.randn(5, 4), torch.randn(5, 4))
    assert twins.compiled_calls == 3 and not twins.actual[1][0].weight.requires_grad


@pytest.mark.parametrize("set_to_none", [True, False])
def test_gradients_accumulate_over_calls(set_to_none):
    def make():
        model = network()
        optimizer = torch.optim.Adam(model.parameters(), eps=1e-3)

        def step(x, y, number):
            (F.cross_entropy(model(x), y) / 3).backward()
            if number % 3 == 2:
                optimizer.step()
                optimizer.zero_grad(set_to_none)

        return step, model, optimizer

    twins = Twins(make)
    for number in range(15):
        twins(*batch(), number)
    assert twins.compiled_calls >= 7


class Reverse(torch.autograd.Function):
    @staticmethod
    def forward(context, x, scale):
        context.scale = scale
        return x.view_as(x)

    @staticmethod
    def backward(context, gradient):
        return -context.scale * gradient, None


def hooked(model, x, y):
    logits = model(x)
    logits.register_hook(lambda gradient: gradient.clamp(-0.01, 0.01))
    return F.cross_entropy(logits, y)


def with_target(model, x, y):
    with torch.no_grad():
        target = model(x.flip(0))
    return F.mse_loss(model(x), target) + (model(x).detach() * model(x)).mean()


def with_penalty(model, x, y):
    x = x.clone().requires_grad_()
    (slope,) = torch.autograd.grad(model(x).sum(), x, create_graph=True)
    return slope.square().mean()


def in_place(model, x, y):
    logits = model(x) * 1
    logits[:, 0] += logits[:, 1].clone()
    logits.t()[2, ::2].mul_(3)
    logits.view(-1)[1:4] = 0.5
    return logits.relu_().unfold(1, 2, 1).sum()


def distributions(model, x, y):
    logits = model(x)
    normal = torch.distributions.Normal(logits, logits.exp())
    return -torch.distributions.Categorical(logits=logits).log_prob(y).mean() - normal.log_prob(x[:, :3]).mean()


class Tied(nn.Module):
    def __init__(self):
        super().__init__()
        self.a, self.b = nn.Linear(4, 4), nn.Linear(4, 4)
        self.b.weight = self.a.weight
        self.a.bias.requires_grad = False

    def forward(self, x):
        self.seen = self.a(x)  # for a caller to look at
        return self.b(self.seen.tanh())


def clamp_weights(model):
    for p in model.parameters():
        p.data.clamp_(-0.3, 0.3)


def replace_weights(model):
    for p in model.parameters():
        p.data = p.data * 0.9


def smooth():
    return nn.Sequential(nn.Linear(4, 8), nn.Tanh(), nn.Linear(8, 3))


STEPS = {
    "custom function": training(lambda model, x, y: F.cross_entropy(Reverse.apply(model(x), 2.0), y)),
    "hook": training(hooked),
    "no_grad and detach": training(with_target),
    "second derivative": training(with_penalty, smooth),
    "in place and views": training(in_place),
    "distributions": training(distributions),
    "checkpoint": training(lambda model, x, y: checkpoint(model, x, use_reentrant=False).sum(), smooth),
    "recurrent checkpoint": training(
        lambda model, x, y: checkpoint(lambda x: model(x)[0], x, use_reentrant=False).sum(), lambda: nn.GRU(4, 3)
    ),
    "listed tensors": training(
        lambda model, x, y: (model(x) * torch.tensor([x[0, 0], 2, x[1, 1]]) * x.new_tensor([[y.sum()]])).sum()
    ),
    "tied and frozen": training(make_model=Tied),
    "spectral norm": training(make_model=lambda: nn.utils.spectral_norm(nn.Linear(4, 3))),
    "weight norm": training(make_model=lambda: nn.utils.parametrizations.weight_norm(nn.Linear(4, 3))),
    "lazy": training(make_model=lambda: nn.Sequential(nn.Linear(4, 4), nn.LazyBatchNorm1d())),
    "data in place": training(after=clamp_weights),
    "data replaced": training(after=replace_weights),
    "float64": training(lambda model, x, y: F.cross_entropy(model(x.double()), y), lambda: network().double()),
    "constants": training(
        lambda model, x, y: (model(x) * torch.tensor([1.0, 2, 3]) * torch.from_numpy(np.ones(3))).sum()
    ),
}


@pytest.mark.parametrize("kind", STEPS)
def test_a_step_agrees_with_eager(kind):
    assert run(Twins(STEPS[kind]), 5).compiled_calls == 3


def test_a_tensor_that_a_module_keeps_is_the_latest():
    twins = run(Twins(STEPS["tied and frozen"]))
    torch.testing.assert_close(twins.actual[0].seen, twins.expected[0].seen)


def test_channels_last_tensors_keep_their_layout():
    def make():
        model = nn.Conv2d(3, 4, 3).to(memory_format=torch.channels_last)
        return training(lambda model, x, y: model(x).square().mean(), lambda: model)()

    twins = Twins(make)
    for _ in range(4):
        twins(torch.randn(2, 3, 5, 5).contiguous(memory_format=torch.channels_last), None)
    assert twins.actual[0].weight.grad.stride() == twins.expected[0].weight.grad.stride()


def test_state_that_is_kept_between_calls_is_carried():
    def make():
        cell = types.SimpleNamespace(h=torch.zeros(5, 4))

        def step(x):
            cell.h = torch.tanh(cell.h + x)
            return cell.h

        return (step,)

    twins = Twins(make)
    for _ in range(5):
        twins(torch.randn(5, 4))
    assert twins.compiled_calls == 3


def test_a_recurrent_state_may_be_a_tuple():
    def make():
        lstm, kept = nn.LSTM(4, 3), types.SimpleNamespace(state=None)

        @torch.no_grad()
        def step(x):
            y, kept.state = lstm(x, kept.state)
            return y

        return step, vars(kept)

    twins = Twins(make)
    for number in range(8):
        twins(torch.randn(5, 4))
        if number == 4:
            twins.both(lambda kept: kept.update(state=None))
    assert twins.compiled_calls == 5


@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpointing_repeats_the_dropout_masks(reentrant):
    def step(x):
        inner = checkpoint(lambda x: F.dropout(x) * x, x, use_reentrant=reentrant)
        outer = checkpoint(lambda x: F.dropout(x) * x, inner / 2, use_reentrant=reentrant)
        outer.sum().backward()
        return outer.detach()

    compiled, results = wholestep.torch.jit(step, device="interpreter", strict=True), []
    for _ in range(4):
        results.append(compiled(x := torch.ones(1000, requires_grad=True)))
        assert torch.equal(x.grad, 4 * results[-1]) and 200 < results[-1].count_nonzero() < 300
    assert compiled._economy.compiled_calls == 2 and not torch.equal(*results[2:])


def test_an_argument_gets_its_gradient_and_its_changes():
    def step(x, z):
        x.requires_grad_(True)
        x.square().sum().backward()
        z[0] += 1
        return z

    compiled = wholestep.torch.jit(step, device="interpreter", strict=True)
    for _ in range(4):
        x, z = torch.randn(3), torch.zeros(2)
        assert compiled(x, z) is z
        assert torch.equal(x.grad, 2 * x) and z.tolist() == [1, 0]


def test_arguments_may_overlap_or_have_gaps_or_share_memory_with_what_is_updated():
    def make():
        weight = torch.ones(4)

        def step(x, y):
            weight.mul_(2)
            return x - y

        return step, weight

    twins, text = Twins(make), torch.randn(20)
    for x, y in 2 * [(text[:4], text[1:5]), (text[4:8], text[:4]), (text[::5], text[:4]), (text[:4], text[:4])]:
        twins(x, y)
    weight = twins.actual[0]
    assert torch.equal(twins.compiled(weight.detach(), torch.zeros(4)), weight)


@dataclasses.dataclass
class Sample:
    x: torch.Tensor
    scale: float


@pytest.mark.parametrize("base", [dict, list, collections.UserDict, Sample])
def test_the_attributes_of_a_container_are_inputs_too(base):
    Batch, twins = type("Batch", (base,), {}), Twins(lambda: (lambda batch: batch.mask * batch.factor,))
    for factor in (1, 1, 1, 1, 2):
        batch = Batch(torch.ones(1), 1.0) if base is Sample else Batch()
        batch.mask, batch.factor, batch._cache = torch.randn(3), factor, None if base is Sample else object()
        twins(batch)
    assert twins.compiled_calls == 2


def test_a_returned_dataclass_has_all_its_attributes():
    def step(x):
        (sample := Sample(x + 1, 1.0)).total = x.sum()
        return sample

    compiled = wholestep.torch.jit(step, device="interpreter", strict=True)
    assert [compiled(torch.full((2,), number)).total for number in range(4)] == [0, 2, 4, 6]


def test_any_tree_goes_in_and_out_of_a_method():
    Pair = collections.namedtuple("Pair", "total rows")

    class Scorer:
        offset = torch.ones(4)

        @wholestep.torch.jit(device="interpreter", strict=True)
        def score(self, data, *, power):
            y = (data["sample"].x * data["sample"].scale + self.offset + data["rest"][0]) ** 2 * power
            return Pair(y.sum().item() / 2, [len(y), Sample(y, 1.0), None])

    scorer = Scorer()
    for power in (1, 2, 3, 4):
        data = collections.UserDict(sample=Sample(torch.randn(2, 4), 0.5), rest=(torch.randn(4),))
        got, wanted = scorer.score(data, power=power), Scorer.score.__wrapped__(scorer, data, power=power)
        assert type(got) is Pair and type(got.total) is float and got.total == pytest.approx(wanted.total)
        torch.testing.assert_close(got.rows[1].x, wanted.rows[1].x)
    assert Scorer.score._economy.compiled_calls == 2


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_a_function_may_only_infer(mode):
    twins = Twins(lambda: (model := network().eval(), model))
    with mode():
        for _ in range(4):
            twins(torch.randn(5, 4))
    assert twins.compiled_calls == 2


def test_dropout_follows_the_seed():
    compiled, x = wholestep.torch.jit(lambda x: F.dropout(x, 0.25), strict=True), torch.ones(4000)
    compiled(x), compiled(x)

    def draws(seed):
        torch.manual_seed(seed)
        return torch.stack([compiled(x), compiled(x)])

    first = draws(1)
    assert torch.equal(first, draws(1)) and not torch.equal(first, draws(2)) and not torch.equal(*first)
    assert (first == 0).float().mean().item() == pytest.approx(0.25, abs=0.02)


def test_explain_and_profile_give_the_users_lines_and_change_nothing():
    twins = Twins(training(with_target), device="cpu")
    twins(*batch())
    lines = [with_target.__code__.co_firstlineno + offset for offset in (2, 3)]
    report = str(ws.explain(twins.compiled, *batch()))
    assert all(f"test_jit.py:{line}" in report for line in lines) and "backward" in report
    assert "test_jit.py" in str(ws.profile(twins.compiled, *batch()))
    run(twins)


READS = [
    lambda x: float(x.sum()),
    lambda x: int((x > 0).sum()),
    lambda x: (x[0] > 0).item(),
    lambda x: x.max().item() * 2,
    lambda x: (round(x.max().item(), 1), math.exp(x[0].item())),
    torch.no_grad()(lambda x: [float(x[0]), {"count": int((x > 0).sum()), "rest": (len(x), float(x.max()), x + 1)}]),
]


@pytest.mark.parametrize("read", READS)
def test_a_number_may_be_returned(read):
    twins = Twins(lambda: (read,))
    for _ in range(5):
        twins(torch.randn(9))
    assert twins.compiled_calls == 3


def test_it_can_be_pickled_and_nested():
    inner = pickle.loads(pickle.dumps(wholestep.torch.jit(torch.tanh, strict=True)))
    twins = Twins(lambda: (lambda x: inner(x) + 1,))
    for _ in range(3):
        twins(torch.randn(3))
    assert twins.compiled_calls == 1
