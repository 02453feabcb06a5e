"""`wholestep.torch.jit`: deciding for each call whether a program runs it, or PyTorch does."""

import contextlib
import dataclasses
import warnings
from collections.abc import Callable, Hashable, Iterator
from typing import Any, ParamSpec, TypeVar, overload

import torch

from wholestep._backends import devices
from wholestep._backends.interface import Backend, Executable
from wholestep._base.collecting import collecting_rarely
from wholestep._base.errors import DeviceError, TraceError
from wholestep._base.forks import new_lock
from wholestep._base.observing import can_observe
from wholestep._base.options import as_bool
from wholestep._base.settings import default_device
from wholestep._graph.text import graph_text
from wholestep._transforms.inspection.calls import TracedCall
from wholestep._transforms.reads.substitutes import can_vary
from wholestep._transforms.reads.watch import is_same
from wholestep._transforms.wrapping import Wrapper
from wholestep.torch import _private, _rules, _updates  # noqa: F401
from wholestep.torch._arguments import Arguments
from wholestep.torch._building import build_step
from wholestep.torch._capture import Capture, capture
from wholestep.torch._economy import Economy, Work, size_of
from wholestep.torch._observers import checked_call, is_observed
from wholestep.torch._outputs import plain_result
from wholestep.torch._step import MISSED, Step, compile_beside_pytorch
from wholestep.torch._tensors import Unsupported

P = ParamSpec("P")
R = TypeVar("R")

_MAX_SIGNATURES = 256  # the oldest goes first
_MAX_STEPS_PER_SIGNATURE = 8  # such as one for training and one for evaluation
_MAX_FRUITLESS_RECORDINGS = 8  # in a row, for one signature
_MAX_PASSING_PROBLEMS = 2  # recordings of one signature that may be spoilt by something like a cache being filled
_CALLS_BEFORE_COUNTING_WORK = 16
_MAX_NOVELTIES = 16  # calls in a row that each have a new signature because of something that is not a tensor
# A steady signature is recorded at once, unless this many of its recordings have not been repaid by so many calls each.
_MAX_UNPAID_RECORDINGS, _CALLS_TO_REPAY_RECORDING = 9, 100
_MAX_UNPAID_UPDATES = 2


@dataclasses.dataclass
class _Signature:
    size: int = 1  # the number of elements in its tensors
    quick_test: Callable[[tuple[Any, ...]], bool] | None = None
    steps: list[Step] = dataclasses.field(default_factory=list)  # the latest to be used comes first
    calls: int = 0
    unpaid: int = 0  # the calls that its steps must still serve, to repay their recordings
    missed: int = 0  # the calls that PyTorch has run since the last recording
    fruitless: int = 0  # the recordings since one was last of use
    problems: int = 0
    is_checked: bool = False  # since the last recording, a call has been seen to have no lasting effect
    is_refused: bool = False
    fixes_numbers: bool = False  # the step has failed on stand-ins, which some native code does not take
    # By position, each int among its arguments that has never changed. Such a number is often a size, and many of
    # PyTorch's functions take no stand-in for one.
    constants: dict[int, int] = dataclasses.field(default_factory=dict)


class TorchJitted(Wrapper[P, R]):
    """A function that `wholestep.torch.jit` made."""

    def __init__(self, fn: Callable[P, R], device: str | None, strict: bool) -> None:
        super().__init__(fn, "wholestep.torch.jit")
        self._device = None if device is None else devices.canonical_name(device)
        self._strict = as_bool("wholestep.torch.jit", "strict", strict)
        self._signatures: dict[Hashable, _Signature] = {}
        self._latest = _Signature()
        self._executables: dict[Hashable, Executable] = {}
        self._economy = Economy()
        self._has_warned = False
        self._novelties = self._novel_call = 0
        self._last_novelty: list[Any] = []
        self._update: _Update | None = None

    def __call__(self, /, *args: P.args, **kwargs: P.kwargs) -> R:
        function = self.__wrapped__
        if _private.is_intercepted() or is_observed():  # as inside another compiled function
            return function(*args, **kwargs)
        signature = self._latest
        if signature.quick_test is not None and not kwargs and signature.quick_test(args):
            arguments = Arguments.of_tensors(args)
        else:
            try:
                arguments = Arguments(args, kwargs)
            except Unsupported as problem:
                self._report(problem)
                return function(*args, **kwargs)
            signature = self._latest = self._signatures.get(arguments.signature) or self._add_signature(arguments)
        economy = self._economy
        signature.calls += 1
        economy.calls += 1
        economy.size += signature.size
        for step in signature.steps:
            if (result := step(arguments, function)) is not MISSED:
                economy.compiled_calls += 1
                economy.compiled_size += signature.size
                signature.fruitless = 0
                signature.unpaid -= 1
                if step is not signature.steps[0]:
                    signature.steps = [step, *(other for other in signature.steps if other is not step)]
                return result
        signature.missed += 1
        signature.constants = {at: x for at, x in signature.constants.items() if arguments.numbers[at] == x}
        if problems := [step.problem for step in signature.steps if step.problem]:
            signature.steps = [step for step in signature.steps if not step.problem]
            self._refuse(signature, problems[0])
        if self._is_due(signature) and can_observe():
            if not (signature.is_checked or self._strict):
                return self._check(signature, Arguments(args, kwargs))
            # The thread that is recording may be waiting for this one, so only a strict step waits for its turn.
            if recording_lock.acquire(blocking=self._strict):
                try:
                    return self._record(signature, Arguments(args, kwargs))
                finally:
                    recording_lock.release()
        with self._around_pytorch(signature):
            return function(*args, **kwargs)

    @contextlib.contextmanager
    def _around_pytorch(self, signature: _Signature) -> Iterator[None]:
        """One call that is not yet due has its work counted. Later ones may get a compiled `optimizer.step`."""
        economy = self._economy
        with contextlib.ExitStack() as stack:
            if signature.is_refused or self._strict or economy.calls <= _CALLS_BEFORE_COUNTING_WORK:
                pass
            elif economy.work is None:
                economy.work = stack.enter_context(Work(signature.size))
            elif self._update is not None or economy.updates_repay():
                self._update = self._update or _Update(_updates.update, self._device, strict=False)
                economy.calls_with_updates = self._update._economy.compiled_calls
                for optimiser in economy.work.updates:
                    stack.enter_context(_updates.diverting(optimiser, self._update))
            yield

    def _options(self) -> tuple[Any, ...]:
        return self._device, self._strict

    def _add_signature(self, arguments: Arguments) -> _Signature:
        if len(self._signatures) >= _MAX_SIGNATURES:
            self._signatures.pop(next(iter(self._signatures)), None)
        self._note_novelty(arguments.others)
        self._economy.signatures += 1
        constants = {position: x for position, x in enumerate(arguments.numbers) if type(x) is int}
        signature = _Signature(size_of(arguments.tensors), arguments.quick_test(), constants=constants)
        return self._signatures.setdefault(arguments.signature, signature)

    def _note_novelty(self, others: list[Any]) -> None:
        """Warn of an argument that keeps any signature from coming twice, and let go of its old values."""
        new = [x for x, old in zip(others, self._last_novelty, strict=False) if not is_same(x, old)]
        is_in_a_row = self._economy.calls == self._novel_call + 1
        self._novelties = self._novelties + 1 if new and is_in_a_row else 0
        self._last_novelty, self._novel_call = others, self._economy.calls
        if self._novelties >= _MAX_NOVELTIES:
            self._novelties = 0
            self._signatures = {key: x for key, x in self._signatures.items() if x.calls > 1}
            remedy = "Pass only tensors in containers, and numbers as arguments of their own"
            self._report(Unsupported(f"is given a new {type(new[0]).__name__} on each call. {remedy}"))

    def _is_due(self, signature: _Signature) -> bool:
        """A signature's first call is never recorded: it makes an optimiser's state, and any lazy module's weights."""
        if signature.calls < 2 or (signature.is_refused and not self._strict):
            return False
        is_trusted = signature.unpaid < _MAX_UNPAID_RECORDINGS * _CALLS_TO_REPAY_RECORDING
        # One that has not been checked is checked now, and recorded on its next call.
        recorded_call = signature.calls if signature.is_checked else signature.calls + 1
        if self._strict or (is_trusted and self._economy.is_steady(recorded_call)):
            return True
        return self._economy.repays(signature.missed, signature.size)

    @collecting_rarely()
    def _check(self, signature: _Signature, arguments: Arguments) -> Any:
        """Run the call in PyTorch, and see whether the next could be undone if its recording failed."""
        result, effect = checked_call(self.__name__, self.__wrapped__, arguments)
        signature.is_checked = effect is None
        if effect is not None:
            effect.may_pass = True  # as a message that is printed only on the first few steps does
            self._refuse(signature, effect)
        return result

    @collecting_rarely()
    def _record(self, signature: _Signature, arguments: Arguments) -> Any:
        """Run the call in PyTorch, and keep a compiled step for the next."""
        signature.is_checked = False
        signature.missed, signature.unpaid = 0, max(signature.unpaid, 0) + _CALLS_TO_REPAY_RECORDING
        self._economy.recordings += 1
        try:
            captured = self._capture(signature, arguments)
        except Exception as error:  # the step has not begun
            failure = error
        else:
            try:
                if captured.error is None:
                    self._compile(signature, captured)
                elif captured.can_undo():
                    captured.undo()
                elif isinstance(problem := captured.error, Unsupported):
                    self._recover_from(signature, captured, problem)
                else:  # to make the call again would repeat what it has done
                    self._refuse(signature, _raised(captured.error, may_pass=True), captured.error)
                    raise captured.error
            finally:
                captured.finish()
            if captured.error is None:
                return plain_result(captured)
            failure = captured.error
        return self._run_again(signature, arguments, failure)

    def _recover_from(self, signature: _Signature, captured: Capture, problem: Unsupported) -> None:
        """The recording has ended the call, so it must be made again, unless that would repeat an effect."""
        if (effect := captured.observer.lasting_effect()) and not effect.may_pass:
            self._refuse(signature, problem)
            raise TraceError(f"This call of {self.__name__} was stopped: it {problem}, and it also {effect}.") from None
        captured.undo()

    def _compile(self, signature: _Signature, captured: Capture) -> None:
        try:
            self._keep(signature, build_step(self.__name__, captured))
        except Unsupported as problem:
            self._refuse(signature, problem)
        except Exception as error:  # the step has run, so its result must not be lost to a fault of ours
            self._refuse(signature, Unsupported(f"could not be translated ({type(error).__name__}: {error})"), error)

    def _run_again(self, signature: _Signature, arguments: Arguments, failure: Exception) -> Any:
        """The recording may be to blame for a failure. If the step is, the error comes again here."""
        result = self.__wrapped__(*arguments.args, **arguments.kwargs)
        if isinstance(failure, Unsupported):
            self._refuse(signature, failure)
        elif (arguments.numbers or signature.steps) and not signature.fixes_numbers:
            signature.fixes_numbers, signature.fruitless = True, signature.fruitless + 1
        else:
            self._refuse(signature, _raised(failure), failure)
        return result

    def _capture(self, signature: _Signature, arguments: Arguments) -> Capture:
        if signature.fixes_numbers:
            return capture(self.__name__, self.__wrapped__, arguments, fixed=range(len(arguments.numbers)))
        latest = signature.steps[:1] or [step for other in self._signatures.values() for step in other.steps][-1:]
        changes = [change for step in latest for change in step.watch.changes()]
        numbers = [
            c.location
            for c in changes
            if c.location and all(can_vary(x) and not hasattr(x, "__len__") for x in (c.old, c.new))
        ]
        # A tensor that is replaced only now and then, as by `load_state_dict`, is cheaper to watch than to look up.
        tensors = [c.location for c in changes if signature.fruitless and c.location and _is_data(c.old, c.new)]
        varying = [*numbers, *tensors, *(place for step in latest for place in step.varying)]
        return capture(self.__name__, self.__wrapped__, arguments, varying, signature.constants)

    def _keep(self, signature: _Signature, step: Step) -> None:
        signature.fruitless += 1
        if signature.fruitless > _MAX_FRUITLESS_RECORDINGS:
            changes = [change for old in signature.steps[:1] for change in old.watch.changes()]
            what = changes[0].name if changes else "a value that Python needs"
            raise Unsupported(f"depends on {what}, which changes on every call. Pass that as a tensor")
        backend = self._backend()
        key = backend, tuple(step.donated.items()), graph_text(step.graph)
        if key not in self._executables:
            try:
                self._executables[key] = compile_beside_pytorch(backend, step.graph, step.donated)
            except DeviceError as error:
                raise Unsupported(f"cannot run on {backend.name} ({error})") from error
            self._economy.compiles += 1
        step.executable = self._executables[key]
        # A step for a flag's other value may be needed again. One for replaced objects only keeps them in memory.
        kept = [old for old in signature.steps if all(map(_is_flag, old.watch.changes()))]
        signature.steps = [step, *kept[: _MAX_STEPS_PER_SIGNATURE - 1]]

    def _backend(self) -> Backend:
        return devices.backend(self._device or default_device())

    def _refuse(self, signature: _Signature, problem: Unsupported, cause: Exception | None = None) -> None:
        signature.problems += 1
        if not problem.may_pass or signature.problems > _MAX_PASSING_PROBLEMS:
            signature.is_refused = True
            self._report(problem, cause)

    def _report(self, problem: Unsupported, cause: Exception | None = None) -> None:
        code = getattr(self.__wrapped__, "__code__", None)
        place = problem.place or (code and (code.co_filename, code.co_firstlineno))
        where = f" ({place[0]}:{place[1]})" if place else ""
        message = f"wholestep.torch.jit cannot compile {self.__name__}{where}: it {problem}."
        if self._strict:
            raise TraceError(message) from cause
        if not self._has_warned:
            self._has_warned = True
            warnings.warn_explicit(f"{message} It runs in PyTorch as written.", UserWarning, *place or ("", 0))

    def _traced_call(self, /, *args: Any, **kwargs: Any) -> TracedCall:
        """The program for a call, for `ws.explain` and `ws.profile`. Nothing is left changed."""
        try:
            arguments = Arguments(args, kwargs)
            steps = self._signatures.get(arguments.signature, _Signature()).steps
            step = next((step for step in steps if step.inputs(arguments)), None) or self._rehearsed(arguments)
        except Unsupported as problem:
            hint = " Call it once first." if problem.may_pass else ""
            raise TraceError(f"wholestep.torch.jit cannot compile {self.__name__}: it {problem}.{hint}") from None
        found = step.inputs(arguments)
        assert found is not None
        return TracedCall(self.__name__, self._backend(), step.graph, step.donated, tuple(found[0]), step.input_names)

    def _rehearsed(self, arguments: Arguments) -> Step:
        with recording_lock:
            captured = capture(self.__name__, self.__wrapped__, arguments)
            try:
                if captured.error is not None:
                    raise captured.error
                return build_step(self.__name__, captured)
            finally:
                captured.undo()
                captured.finish()


class _Update(TorchJitted[[torch.optim.Optimizer], Any]):
    """The compiled update of any optimiser. No one asked for it, so it says nothing if PyTorch must run it."""

    def _around_pytorch(self, signature: _Signature) -> Any:
        return contextlib.nullcontext()

    def _is_due(self, signature: _Signature) -> bool:
        is_trusted = signature.unpaid < _MAX_UNPAID_UPDATES * _CALLS_TO_REPAY_RECORDING
        return signature.calls >= 2 and is_trusted and not signature.is_refused

    def _report(self, problem: Unsupported, cause: Exception | None = None) -> None:
        pass


recording_lock = new_lock()  # a recording puts stand-ins in PyTorch's own modules


def _raised(error: Exception, *, may_pass: bool = False) -> Unsupported:
    return Unsupported(f"raised {type(error).__name__} while it was being recorded ({error})", may_pass=may_pass)


def _is_data(*things: Any) -> bool:
    return all(type(x) is torch.Tensor and not x.requires_grad for x in things)


def _is_flag(change: Any) -> bool:
    return change.location is not None and isinstance(change.old, bool | str | None)


@overload
def jit(fn: Callable[P, R], *, device: str | None = None, strict: bool = False) -> TorchJitted[P, R]: ...
@overload
def jit(
    fn: None = None, *, device: str | None = None, strict: bool = False
) -> Callable[[Callable[P, R]], TorchJitted[P, R]]: ...
def jit(fn: Callable[..., Any] | None = None, *, device: str | None = None, strict: bool = False) -> Any:
    """Compile a PyTorch step, with its `zero_grad`, `backward` and `optimizer.step`, into one native program.

    After each call, the parameters, buffers, gradients and the optimiser's state are as PyTorch would have left them,
    to rounding. The first few calls run in PyTorch. So does any step that cannot be compiled, with one warning that
    gives the cause and your line.

    Args:
        fn: A function, a closure or a method. Its arguments and results may be tensors and numbers, in any tuples,
            lists, mappings and dataclasses.
        device: Where the program runs, as for `ws.jit`. The tensors stay on the CPU, so a GPU copies them on each call.
        strict: Whether to compile each set of shapes by its second call, and to raise an error in place of the warning.

    Returns:
        A function that takes the same arguments as `fn`, and has the same effects.

    Raises:
        TraceError: With `strict`, a call cannot be compiled.

    Example:
        >>> import torch
        >>> import wholestep.torch
        >>> model = torch.nn.Linear(4, 1)
        >>> optimizer = torch.optim.SGD(model.parameters(), lr=0.05)
        >>> @wholestep.torch.jit(strict=True)
        ... def train_step(x, y):
        ...     optimizer.zero_grad()
        ...     loss = torch.nn.functional.mse_loss(model(x), y)
        ...     loss.backward()
        ...     optimizer.step()
        ...     return loss.item()
        >>> losses = [train_step(torch.ones(8, 4), torch.ones(8, 1)) for _ in range(20)]
        >>> losses[-1] < 1e-6
        True
    """
    if fn is None:
        return lambda fn: TorchJitted(fn, device, strict)
    return TorchJitted(fn, device, strict)
