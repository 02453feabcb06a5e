"""Making a window of `optim.accumulate` give the update of one large batch, and closing the last one of a fit.

For the length of a fit, the state of `accumulate` has one more entry, the flat dict that `optim._averaging.WINDOW`
describes. The trainer keeps its own arrays there too, so that checkpoints hold them.
"""

import json
import zlib
from collections.abc import Callable, Collection, Mapping
from typing import Any, TypeVar

import numpy as np

import wholestep as ws
from wholestep import optim
from wholestep._base.errors import DTypeError, ShapeError, StateError
from wholestep._graph import build
from wholestep.optim._averaging import UNWEIGHTED, WINDOW, accumulations, map_accumulations
from wholestep.optim._core import only, trained
from wholestep.train._formula import Kind, evaluate
from wholestep.train._weighing import Weighed

State = TypeVar("State", bound=Any)

# Each term whose gradient is accumulated apart costs a backward pass and a copy of the parameters.
MAX_TERMS = 4

_RATE = "rate"  # what fit's learning_rate function gave for the latest step
_NO_RATE = -1.0
_TERMS = "terms_"  # what the names of the totals for each term begin with
_REMEDY = (
    f"Give the trainer a loss_fn of at most {MAX_TERMS} terms and no step of your own, or state one denominator for "
    "the whole loss with nn.as_mean(loss, weight)."
)


def is_weighted(state: Any) -> bool:
    return any(WINDOW in link for link in accumulations(state.opt_state).values())


def is_open(state: Any) -> bool:
    """Whether some gradients have been accumulated and not applied."""
    return any(int(link["held"]) for link in accumulations(state.opt_state).values())


def window_layout(state: Any) -> list[list[str]]:
    return [sorted(link.get(WINDOW, ())) for link in accumulations(state.opt_state).values()]


def _with_windows(state: State, change: Callable[[Mapping[str, Any]], Mapping[str, Any] | None]) -> State:
    """`change` takes the state of an `accumulate`, and gives its new window or None."""

    def changed(path: str, link: Mapping[str, Any]) -> Mapping[str, Any]:
        rest = {name: part for name, part in link.items() if name != WINDOW}
        return rest if (window := change(link)) is None else {**rest, WINDOW: window}

    if not accumulations(state.opt_state):
        return state
    result: State = state.replace(opt_state=map_accumulations(state.opt_state, changed))
    return result


def with_weighting(state: State) -> State:
    """The state as a fit needs it. A window that was begun without weights ends as the plain mean."""

    def new_window() -> dict[str, ws.Array]:
        return {"weight": ws.full((), UNWEIGHTED, dtype=ws.float32), _RATE: ws.full((), _NO_RATE, dtype=ws.float32)}

    return _with_windows(state, lambda link: link.get(WINDOW) or new_window())


def without_weighting(state: State) -> State:
    return _with_windows(state, lambda link: None)


def before_step(state: State, weight: ws.Array, is_sum: ws.Array, rate: ws.Array | None) -> State:
    """The state whose next gradient has this weight."""
    rate = ws.asarray(_NO_RATE, dtype=ws.float32) if rate is None else rate
    return _with_windows(state, lambda link: {**link[WINDOW], "next": weight, "sums": is_sum, _RATE: rate})


def after_step(state: State, *, by_term: bool) -> State:
    """The state without what `before_step` added. Unless the step went `by_term`, any totals of terms go too."""

    def kept(link: Mapping[str, Any]) -> dict[str, Any]:
        window = link[WINDOW]
        return {name: x for name, x in window.items() if name in ("weight", _RATE) or (by_term and _is_term(name))}

    return _with_windows(with_weighting(state), kept)


def _is_term(name: str) -> bool:
    return name.startswith(_TERMS)


def require_one_weight(weighed: Weighed) -> None:
    """One gradient of the whole loss can be accumulated only if the loss is a weighted sum of means."""
    formula = weighed.formula
    if len(formula.terms) > 1 and any(term.kind is Kind.SUM for term in formula.terms):
        problem = "adds a sum over the batch to other terms"
    elif not formula.is_linear:
        problem = "is a curved function of a mean over the batch, such as its square root"
    else:
        return
    raise StateError(f"accumulate cannot make one large batch of several, because the loss {problem}. {_REMEDY}")


def out_of_proportion(step: int) -> StateError:
    return StateError(
        f"accumulate cannot make one large batch of several: at step {step:,}, the denominators of the loss's terms "
        f"are not in the ratio that they had before, as happens when one term ignores some labels. {_REMEDY}"
    )


def accumulate_terms(
    state: State, weighed: Weighed, learned: Collection[int], gradient_of: Callable[[Mapping[int, ws.Array]], Any]
) -> tuple[State, Any]:
    """The state with a batch added to each term's totals, and the gradient of the window so far as one batch.

    `learned` has the places of the terms that depend on the model. `gradient_of(factors)` is the gradient of the sum
    of some of them, each times its factor.
    """
    link = next(iter(accumulations(state.opt_state).values()))
    window, code = link[WINDOW], weighed.formula.code
    prefix = f"{_TERMS}{zlib.crc32(json.dumps(code).encode()):08x}"
    goes_on = (link["held"] > 0) & (window["weight"] >= 0) & any(name.startswith(prefix) for name in window)
    totals: dict[str, ws.Array] = {}

    def add(name: str, x: ws.Array, weight: ws.Array) -> ws.Array:
        x = x.astype(ws.result_type(x.dtype, ws.float32))
        earlier = ws.where(goes_on, window[name], 0) if name in window else 0
        totals[name] = earlier + ws.where(weight == 0, 0, x * weight.astype(x.dtype))
        return totals[name]

    values, divisors = [], []
    for place, (term, value, weight) in enumerate(
        zip(weighed.formula.terms, weighed.values, weighed.weights, strict=True)
    ):
        total = add(f"{prefix}.{place}.weight", ws.ones_like(weight), weight)
        divisors.append(1 if term.kind is Kind.SUM else ws.where(total == 0, 1, total))
        values.append(add(f"{prefix}.{place}.value", value, weight) / divisors[-1])
    slopes = ws.grad(lambda terms: evaluate(code, terms, _apply))(values)

    # The model does not change within a window, so neither does the gradient of a term that is the same for any batch.
    grads = gradient_of({place: slopes[place] for place in learned if place not in weighed.varying})
    whole = trained(grads)
    for place in (place for place in weighed.varying if place in learned):
        factor = ws.where(totals[f"{prefix}.{place}.weight"] == 0, 0, slopes[place] / divisors[place])
        for path, x in trained(gradient_of({place: ws.ones(())})).items():
            total = add(f"{prefix}.{place}.gradient.{path}", x, weighed.weights[place])
            whole[path] = whole[path] + total * factor.astype(total.dtype)

    # Earlier gradients of weight 0 make this one the window's.
    earlier = ws.where(goes_on, 0, ws.asarray(UNWEIGHTED, dtype=ws.float32))
    control = {"weight": earlier, "next": ws.ones_like(earlier), "sums": ws.asarray(False), _RATE: window[_RATE]}
    state = _with_windows(
        state, lambda other: {**control, **totals} if other["held"] is link["held"] else other[WINDOW]
    )
    return state, only(grads, whole)


def _apply(op: str, *operands: ws.Array) -> ws.Array:
    if op == "stop_gradient":
        return ws.stop_gradient(operands[0])
    dtype = ws.result_type(*operands)
    return ws.Array(build.apply(op, *(x.astype(dtype)._value for x in operands)))


def closed(state: State, device: str) -> State:
    """The state that a fit returns, in which any gradients that were waiting have been applied. It is no step."""
    if is_open(state):
        state = with_weighting(state)
        rate = float(next(iter(accumulations(state.opt_state).values()))[WINDOW][_RATE])
        state = ws.jit(_close, device=device)(state, None if rate == _NO_RATE else ws.asarray(rate, dtype=ws.float32))
    return without_weighting(state)


def _close(state: Any, rate: ws.Array | None) -> Any:
    def closing(link: Mapping[str, Any]) -> dict[str, Any]:
        weight = ws.where(link[WINDOW]["weight"] > 0, link[WINDOW]["weight"], link["held"].astype(ws.float32))
        return {"weight": weight, "next": ws.zeros_like(weight), "sums": ws.asarray(False), "closes": ws.asarray(True)}

    state = _with_windows(state, closing)
    if rate is not None:
        state = state.replace(opt_state=optim.with_learning_rate(state.opt_state, rate))
    nothing = only(state.model, {path: ws.zeros_like(x) for path, x in trained(state.model).items()})
    state = state.apply_gradients(nothing).replace(step=state.step)
    if rate is not None:
        state = state.replace(opt_state=optim.with_learning_rate(state.opt_state, None))
    return without_weighting(state)


def reopened(given: State, load: Callable[[], State], device: str) -> State:
    """`given`, but if it is what a fit returned after saving inside a window, with that window open again."""
    try:
        saved = load()
    except (ShapeError, DTypeError):  # the caller has changed the model or the optimiser
        return given
    if not is_open(saved):
        return given
    returned = closed(saved, device)
    ours, theirs = (ws.tree.leaves((state.model, state.opt_state)) for state in (without_weighting(given), returned))
    if [np.asarray(x).tobytes() for x in ours] != [np.asarray(x).tobytes() for x in theirs]:
        return given
    result: State = given.replace(model=saved.model, opt_state=saved.opt_state)
    return result


def split_off(tensors: Mapping[str, Any], like: State) -> tuple[dict[str, Any], Callable[[State], State]]:
    """A snapshot's tensors without those of windows, which `like` need not have, and a way to put open ones back."""
    starts = {path: f"opt_state.{path}{WINDOW}." for path in accumulations(like.opt_state)}
    rest = {name: x for name, x in tensors.items() if not name.startswith(tuple(starts.values()))}

    def with_window(path: str, link: Mapping[str, Any]) -> Mapping[str, Any]:
        names = [name for name in tensors if name.startswith(starts[path])]
        window = {name.removeprefix(starts[path]): ws.asarray(tensors[name], copy=True) for name in names}
        return {**link, WINDOW: window} if window and int(link["held"]) else link

    def put_back(state: State) -> State:
        result: State = state.replace(opt_state=map_accumulations(state.opt_state, with_window)) if starts else state
        return result

    return rest, put_back
