"""The session: the one object that a user holds."""

import contextlib
import numbers
from collections.abc import Callable, Iterable
from typing import Any, TypeAlias

import numpy as np

import wholestep as ws
from wholestep import nn, optim
from wholestep._array.array import ArrayLike
from wholestep._array.dtypes import DTypeLike
from wholestep._base.errors import ArgumentError, DTypeError, ShapeError
from wholestep._base.options import as_bool, check_bools
from wholestep._base.settings import _thread_count, default_device
from wholestep._graph.core import DType, caller
from wholestep.optim._core import require_optimizer
from wholestep.session import _display
from wholestep.session._axes import Axes, Spec, fitted, parse
from wholestep.session._memory import Memory, converted, example_axes
from wholestep.session._node import HOSTED, Node
from wholestep.session._operations import Einsum
from wholestep.session._refresh import Refresher, as_rate
from wholestep.session._registry import Registry, as_label
from wholestep.session._routine import require_outside, user_routine
from wholestep.session._tensor import Operand, Tensor, constant, formula, handle, node_of

Key: TypeAlias = Tensor | int | str  # a tensor, its id or its label
Keys: TypeAlias = Key | Iterable[Key]


class Session:
    """Formulas over named tensors whose sizes are inferred, and one compiled routine that computes and trains them.

    Each argument but `seed`, which the parameters are drawn from, is also an attribute that may be changed later.
    """

    __slots__ = ("_closed_at", "_memory", "_refresher", "_registry")

    def __init__(
        self,
        *,
        device: str | None = None,
        threads: int | None = None,
        dtype: DTypeLike = ws.float32,
        grad_dtype: DTypeLike | None = None,
        optimizer: optim.Optimizer | None = None,
        rate: float | None = None,
        decimals: int = 4,
        seed: int = 0,
    ) -> None:
        self._registry = Registry(_floating(dtype), None if grad_dtype is None else _floating(grad_dtype))
        self._memory = Memory(self._registry, default_device() if device is None else device, seed)
        self._refresher = Refresher(self._memory)
        self._closed_at = 0  # the step count at the last close
        self.threads, self.optimizer, self.rate, self.decimals = threads, optimizer, rate, decimals

    def parameter(
        self, label: str, axes: Spec | None = None, *, init: nn.init.Initializer | ArrayLike | None = None
    ) -> Tensor:
        """A tensor to train. A weight states only its output axes, and a bias nothing: the rest is inferred.

        `init` is an array, a number or one of `nn.init`. By default a bias is zero, and anything else Glorot uniform.
        """
        declared, owner = parse(axes, Axes((), None, None)), f"The parameter {as_label(label)}"
        if not (init is None or callable(init) or isinstance(init, numbers.Real)):
            init = converted(init, self.dtype, owner)
            declared = fitted(declared, init.shape, owner)
        return self._handle(self._registry.add("parameter", label, declared=declared, initial=init, varies=True))

    def input(
        self,
        label: str,
        data: ArrayLike | None = None,
        axes: Spec | None = None,
        *,
        batch: int | None = None,
        requires_grad: bool = False,
    ) -> Tensor:
        """Data, with the examples along its first axis. Without `data` it is zero until its value is assigned.

        With `batch`, each step takes the next so many examples, and goes round to the first after the last.
        """
        owner, array = f"The input {as_label(label)}", None
        declared = parse(axes, Axes(None, None, ()))
        if data is not None:
            array = converted(data, self.dtype, owner)
            shape = array.shape
            if batch is not None:
                if (
                    isinstance(batch, bool)
                    or not isinstance(batch, numbers.Integral)
                    or not 1 <= batch <= (*shape, 0)[0]
                ):
                    raise ArgumentError(
                        f"{owner} needs a batch from 1 to the length of its data, {shape}. Got {batch!r}."
                    )
                batch, shape = int(batch), (int(batch), *shape[1:])
            declared = example_axes(declared, shape, owner)
            if batch and not declared.batch:
                raise ShapeError(f"{owner} is taken in batches, so its axes {axes!r} need a batch axis before the |.")
        elif batch is not None:
            raise ArgumentError(
                f'{owner} has a batch but no data to take it from. Pass data, or axes such as "{batch}|2".'
            )
        varies = as_bool("input", "requires_grad", requires_grad)
        fields = {"declared": declared, "initial": array, "batch": batch, "varies": varies}
        return self._handle(self._registry.add("input", label, **fields))

    def constant(
        self, values: ArrayLike, axes: Spec | None = None, *, label: str | None = None, requires_grad: bool = False
    ) -> Tensor:
        """A tensor that no update changes. Without `axes`, a vector is outputs, and a matrix outputs by inputs."""
        label = None if label is None else as_label(label)
        varies = as_bool("constant", "requires_grad", requires_grad)
        return self._handle(constant(self._memory, values, axes, label, varies))

    def einsum(self, spec: str, /, *operands: Operand) -> Tensor:
        """The sum of products that `spec` describes, such as "i->o; i => o", with each term written as axes are.

        `...` stands for the leading axes of its kind. A spec without `|` is pointwise over the batch axes.
        """
        return formula(self._memory, Einsum(spec, len(operands)), *operands)

    @property
    def step(self) -> Tensor:
        """The number of steps run so far. It picks each batch, and may be used in formulas."""
        return self._handle(self._registry.step)

    @property
    def nodes(self) -> tuple[Tensor, ...]:
        return tuple(map(self._handle, self._registry.live.values()))

    @property
    def roots(self) -> tuple[Tensor, ...]:
        """The formulas made since the last `close` that nothing consumes."""
        return tuple(map(self._handle, self._registry.roots))

    @property
    def parameters(self) -> tuple[Tensor, ...]:
        """Those that are not frozen."""
        return tuple(self._handle(x) for x in self._registry.live.values() if x.kind == "parameter" and x.varies)

    def __getitem__(self, key: Key) -> Tensor:
        """The node with this id or label. NotFoundError says whether it is not yet made, or was dropped."""
        return self._handle(self._node(key))

    __iter__ = None  # ids have gaps, so Python must not loop by counting; use `nodes`

    def root(self, key: Key) -> Tensor:
        """The root with this id or label. NotFoundError says what the node is instead."""
        return self._handle(self._registry.require_root(self._node(key)))

    def refresh(
        self,
        *,
        with_backprop: bool = True,
        update_params: bool | Keys | None = None,
        steps: int = 1,
        run: bool = True,
        recompile: bool = False,
        reset: bool = False,
    ) -> Any:
        """Run `steps` times, in native code: fetch a batch, compute the roots, go backward, update, `post_process`.

        Parameters are updated whenever there is a backward pass, unless `update_params` is False or lists only some.
        The routine is compiled again only if the roots or these options are new, or with `recompile`. `reset` also
        infers axes again and initialises every tensor that is not closed. With `run=False` it is only compiled.

        Returns what `post_process` returned, stacked along a first axis of `steps`. A failure changes no value.
        """
        require_outside("refresh")
        check_bools("refresh", with_backprop=with_backprop, run=run, recompile=recompile, reset=reset)
        step = self._refresher.step(bool(with_backprop), self._chosen(update_params), steps)
        with self._refresher.undone_on_failure() if reset else contextlib.nullcontext():
            if reset:
                self._memory.reset()
                self._restart()
            if recompile:
                self._refresher.forget_code()
            routine, rate = self._refresher.routine(step)
            if run:
                return routine(rate)
            jitted, arguments, _ = routine._stage(rate)
            jitted._precompile(*arguments)
        return None

    def compile_routine(self, function: Callable[..., Any]) -> Callable[..., Any]:
        """A side computation over the session's nodes, compiled at its first call. It may be used as a decorator.

        In it, `value` and `grad` are traced arrays that may be assigned, and a formula is computed from the present
        values of what it uses. A function that returns a result may give an input a batch of any size, which lasts
        only for the call. Other assignments are kept, as is one to an input whose `value` the function has read.
        """
        if not callable(function):
            raise DTypeError(
                f"compile_routine takes a function, such as lambda: loss.value. Got {type(function).__name__}."
            )
        return user_routine(self._memory, function)

    def host(self, *nodes: Keys) -> None:
        """Keep these nodes, or all so far, where they can be read. A virtual one has a value from the next refresh."""
        for node in self._nodes(*nodes) if nodes else self._registry.live.values():
            self._handle(node).storage = HOSTED

    @property
    def host_bytes(self) -> int:
        """The size of the values and gradients of the hosted nodes."""
        return self._memory.host_bytes()

    def close(self) -> None:
        """Drop the compiled code and the roots, and keep the values. The parameters so far are frozen from now on."""
        require_outside("close")
        self._memory.prepare()
        self._registry.close()
        self._closed_at = int(self.step.value)
        self._refresher.forget_state()
        self._discard([])

    def drop(self, *, since: Key | None = None) -> None:
        """Discard what was made since the last `close`, and the steps run since. Or only the nodes from `since` on."""
        require_outside("drop")
        first = None if since is None else self._node(since)
        if first and (first.is_closed or not first.id):
            raise ArgumentError(f"drop cannot discard {first}, which is closed or the step count. Use drop_all().")
        self._discard(
            [x for x in self._registry.live.values() if x.id >= (first.id if first else 1) and not x.is_closed]
        )
        if first is None:
            self._restart()

    def drop_all(self) -> None:
        """Discard every node, closed or not, with the post-processing and a rate that is a formula."""
        require_outside("drop_all")
        self._discard([node for node in self._registry.live.values() if node.id])
        self._closed_at, self.post_process = 0, None
        self._restart()
        if isinstance(self._refresher.rate, Node):
            self.rate = None

    def render(
        self, *nodes: Keys, inline: bool = False, grad: bool = False, code: bool = False, low_level: bool = False
    ) -> _display.Display:
        """These nodes, or all the roots, as `Tensor.render` shows them. Printing the session itself lists its nodes."""
        chosen = self._nodes(*nodes) if nodes else self._registry.roots
        return _display.tensors(self._memory, chosen, inline=inline, grad=grad, code=code, low_level=low_level)

    @property
    def device(self) -> str:
        """The executor. Changing it moves the values."""
        return self._memory.device

    @device.setter
    def device(self, device: str | None) -> None:
        require_outside("Setting the device")
        self._memory.move(default_device() if device is None else device)

    @property
    def threads(self) -> int | None:
        """How many parallel tasks the CPU runs. None is `ws.get_num_threads()`."""
        return self._memory.threads

    @threads.setter
    def threads(self, count: int | None) -> None:
        self._memory.threads = None if count is None else _thread_count(count, "Session.threads")

    @property
    def dtype(self) -> DType:
        """The precision of the values of the nodes that are made from now on."""
        return self._registry.dtype

    @dtype.setter
    def dtype(self, dtype: DTypeLike) -> None:
        self._registry.dtype = _floating(dtype)

    @property
    def grad_dtype(self) -> DType | None:
        """As `dtype`, for gradients. None is the precision of the values."""
        return self._registry.grad_dtype

    @grad_dtype.setter
    def grad_dtype(self, dtype: DTypeLike | None) -> None:
        self._registry.grad_dtype = None if dtype is None else _floating(dtype)

    @property
    def optimizer(self) -> optim.Optimizer | None:
        """One of `ws.optim`. None is plain SGD."""
        return self._refresher.optimizer

    @optimizer.setter
    def optimizer(self, optimizer: optim.Optimizer | None) -> None:
        if optimizer is not None:
            require_optimizer("Session", optimizer)
        self._refresher.optimizer, self._refresher.optimizer_origin = optimizer, caller()

    @property
    def rate(self) -> float | Tensor | None:
        """A number, or a formula of `step`, where less than 0 counts as 0. None is the optimiser's own, or 0.01."""
        rate = self._refresher.rate
        return self._handle(rate) if isinstance(rate, Node) else rate

    @rate.setter
    def rate(self, rate: float | Tensor | None) -> None:
        if not isinstance(rate, Tensor):
            self._refresher.rate = None if rate is None else as_rate(rate)
        elif (node := self._node(rate)).varies:
            raise ArgumentError(f"The rate {node} has a gradient, so it would be trained as a loss. Use its detach().")
        else:
            self._refresher.rate = node

    @property
    def post_process(self) -> Callable[[], Any] | None:
        """A function without arguments that is compiled into the end of every step, as in `compile_routine`.

        It reads the formulas and gradients of that step, and the parameters after their update.
        """
        return self._refresher.post_process

    @post_process.setter
    def post_process(self, function: Callable[[], Any] | None) -> None:
        if not (function is None or callable(function)):
            raise DTypeError(f"post_process is a function, such as lambda: loss.value. Got {type(function).__name__}.")
        self._refresher.post_process = function

    @property
    def decimals(self) -> int:
        """How many are printed."""
        return self._memory.decimals

    @decimals.setter
    def decimals(self, count: int) -> None:
        if isinstance(count, bool) or not isinstance(count, numbers.Integral) or not 0 <= count <= 17:
            raise ArgumentError(f"Session.decimals is a whole number from 0 to 17, got {count!r}.")
        self._memory.decimals = int(count)

    def __repr__(self) -> str:
        return repr(self._table())

    def _repr_html_(self) -> str:
        return self._table()._repr_html_()

    def _table(self) -> _display.Display:
        step = self._memory.slots[self._registry.step.value_slot]
        return _display.table(self._memory, f"Session on {self.device}, at step {step}, {self.host_bytes:,} host bytes")

    def _stage(
        self, *args: Any, with_backprop: bool = True, update_params: Any = None, steps: int = 1, **rest: Any
    ) -> Any:
        """For `ws.explain` and `ws.profile`: what `refresh` would run."""
        if args or rest:
            given = ", ".join([*map(repr, args), *rest])
            raise ArgumentError(f"Only with_backprop=, update_params= and steps= may follow a session. Got {given}.")
        with_backprop = as_bool("A session's step", "with_backprop", with_backprop)
        routine, rate = self._refresher.routine(self._refresher.step(with_backprop, self._chosen(update_params), steps))
        return routine._stage(rate)

    def _handle(self, node: Node) -> Tensor:
        return handle(self._memory, node)

    def _node(self, key: Key) -> Node:
        return node_of(self._memory, key) if isinstance(key, Tensor) else self._registry.find(key)

    def _nodes(self, *groups: Keys) -> list[Node]:
        lists = (keys if isinstance(keys, Iterable) and not isinstance(keys, str) else [keys] for keys in groups)
        return [self._node(key) for keys in lists for key in keys]

    def _chosen(self, keys: bool | Keys | None) -> bool | list[Node] | None:
        return None if keys is None else bool(keys) if isinstance(keys, bool | np.bool_) else self._nodes(keys)

    def _discard(self, nodes: list[Node]) -> None:
        self._registry.drop(nodes)
        for node in nodes:
            self._memory.forget(node)
        self._memory.generation += 1
        self._refresher.forget_code()

    def _restart(self) -> None:
        self._memory.set_step(self._closed_at)
        self._refresher.forget_state()


def _floating(dtype: DTypeLike) -> DType:
    found = ws.zeros((), dtype=dtype).dtype
    if not ws.isdtype(found, "real floating"):
        raise DTypeError(f"A session computes in float16, bfloat16, float32 or float64, not in {np.dtype(found).name}.")
    return found
