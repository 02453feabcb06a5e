"""The passes that move steps and rename buffers, on plans written by hand."""

import numpy as np
import pytest

from wholestep._compiler.copies import elide_copies
from wholestep._compiler.expr import Buffer, const, op
from wholestep._compiler.index import Load, Reduction, clamp, constant, new_axis
from wholestep._compiler.order import hoist_invariants, order_in_place
from wholestep._compiler.plan import Branch, Guard, MapReduce, Repeat, RepeatWhile, Scatter, Store
from wholestep._graph.indexing import Check

SIZE, FLOAT = 8, np.dtype(np.float32)
OLD, NEW, OTHER, SPARE, FIRST, SECOND = (Buffer(FLOAT, SIZE) for _ in range(6))
COUNTER, INDEX = (Buffer(np.dtype(np.int32), 1) for _ in range(2))
FLAG = Buffer(np.dtype(bool), 1)
GUARD = Guard(Check(0, SIZE, "{value}"), INDEX, INDEX)


def fill(buffer, element):
    """`buffer[i] = element(i)`"""
    i = new_axis(SIZE)
    return MapReduce((i,), (Store(buffer, i, element(i)),), ())


def copy(source, destination):
    return fill(destination, lambda i: Load(source, i))


def negate(source, destination):
    return fill(destination, lambda i: op("neg", Load(source, i)))


def poke(buffer, value=None):
    """`buffer[3] = value`"""
    return Scatter((), (Store(buffer, constant(3), value or const(1, FLOAT)),), (), None)


def accesses(steps):
    return [(set(step.reads), set(step.writes)) for step in steps]


def test_an_elementwise_result_overwrites_its_target_after_the_other_readers():
    steps = order_in_place([negate(OLD, NEW), negate(OLD, OTHER)], {NEW: OLD})
    assert accesses(steps) == [({OLD}, {OTHER}), ({OLD}, {OLD})]


def total(buffer):
    j = new_axis(SIZE)
    return Reduction("add", Load(buffer, j), (j,))


@pytest.mark.parametrize("element", [lambda i: Load(OLD, i * -1 + (SIZE - 1)), lambda i: total(OLD)])
def test_a_result_that_reads_other_elements_of_its_target_is_copied_at_the_end(element):
    assert accesses(order_in_place([fill(NEW, element)], {NEW: OLD})) == [({OLD}, {NEW}), ({NEW}, {OLD})]


def test_a_target_that_is_read_together_with_its_result_is_not_overwritten_early():
    difference = fill(OTHER, lambda i: op("sub", Load(NEW, i), Load(OLD, i)))
    steps = order_in_place([negate(OLD, NEW), difference], {NEW: OLD})
    assert accesses(steps) == [({OLD}, {NEW}), ({NEW, OLD}, {OTHER}), ({NEW}, {OLD})]


def test_a_swap_needs_one_spare_buffer():
    steps = order_in_place([copy(OTHER, NEW), copy(OLD, SPARE)], {NEW: OLD, SPARE: OTHER})
    assert accesses(steps) == [({OTHER}, {NEW}), ({OLD}, {OTHER}), ({NEW}, {OLD})]


def test_a_copy_onto_itself_disappears():
    assert order_in_place([copy(OLD, NEW)], {NEW: OLD}) == []


@pytest.mark.parametrize("check", [GUARD, Repeat(2, COUNTER, (GUARD,)), Branch(FLAG, (), (GUARD,))])
def test_a_guarded_target_is_written_after_every_guard(check):
    assert order_in_place([negate(OLD, NEW), check], {NEW: OLD})[1] is check
    first, second = order_in_place([negate(OLD, NEW), check], {NEW: OLD}, [OLD])
    assert first is check and second.writes == (OLD,)


def test_a_loop_with_a_guard_does_not_write_a_guarded_target():
    loop = Repeat(2, COUNTER, (negate(OTHER, NEW), GUARD))
    first, last = order_in_place([loop], {NEW: OLD}, [OLD])
    assert first is loop and accesses([last]) == [({NEW}, {OLD})]


def test_a_chain_of_updates_works_in_the_buffer_that_it_replaces():
    chain = [copy(OLD, FIRST), poke(FIRST), copy(FIRST, SECOND), poke(SECOND), copy(SECOND, NEW)]
    steps, in_place = elide_copies(chain, [NEW], {NEW: OLD}, guarded=False)
    assert in_place == {NEW: OLD} and accesses(steps) == [({OLD}, {OLD})] * 2


def test_an_input_that_is_not_replaced_is_copied_once():
    chain = [copy(OLD, FIRST), poke(FIRST), copy(FIRST, NEW), poke(NEW)]
    steps, in_place = elide_copies(chain, [NEW], {}, guarded=False)
    assert not in_place and accesses(steps) == [({OLD}, {NEW}), ({NEW}, {NEW}), ({NEW}, {NEW})]


def test_a_later_reader_of_the_old_value_moves_ahead_of_the_update():
    steps, _ = elide_copies([copy(OLD, NEW), poke(NEW), negate(OLD, OTHER)], [NEW, OTHER], {NEW: OLD}, guarded=False)
    assert accesses(steps) == [({OLD}, {OTHER}), ({OLD}, {OLD})]


def test_a_copy_stays_if_the_update_itself_reads_the_old_value():
    chain = [copy(OLD, NEW), poke(NEW, Load(OLD, constant(2)))]
    assert elide_copies(chain, [NEW], {NEW: OLD}, guarded=False) == (chain, {})


def test_of_two_updates_of_one_value_only_one_is_in_place():
    chain = [negate(OLD, FIRST), copy(FIRST, NEW), poke(NEW), copy(FIRST, OTHER), poke(OTHER)]
    steps, _ = elide_copies(chain, [NEW, OTHER], {}, guarded=False)
    assert accesses(steps) == [({OLD}, {OTHER}), ({OTHER}, {NEW}), ({NEW}, {NEW}), ({OTHER}, {OTHER})]


def test_a_result_is_not_overwritten_to_make_another():
    chain = [negate(OLD, OTHER), copy(OTHER, NEW), poke(NEW)]
    assert elide_copies(chain, [NEW, OTHER], {}, guarded=False) == (chain, {})


def test_an_update_in_place_waits_for_a_guard_unless_it_holds_one():
    steps, in_place = elide_copies([copy(OLD, NEW), poke(NEW), GUARD], [NEW], {NEW: OLD}, guarded=True)
    assert in_place and steps[0] is GUARD
    chain = [copy(OLD, NEW), Repeat(2, COUNTER, (poke(NEW), GUARD))]
    assert elide_copies(chain, [NEW], {NEW: OLD}, guarded=True) == (chain, {})


def test_what_is_the_same_on_every_iteration_leaves_all_the_loops_round_it():
    invariant, counted = (
        negate(OLD, FIRST),
        fill(SECOND, lambda i: Load(FIRST, clamp(Load(COUNTER, constant(0)), SIZE))),
    )
    before, outer = hoist_invariants([Repeat(2, INDEX, (Repeat(2, COUNTER, (invariant, counted)),))])
    assert before is invariant and outer.body[0].body == (counted,)


@pytest.mark.parametrize(
    "body",
    [
        (negate(OLD, OLD),),
        (negate(OLD, FIRST), negate(OTHER, OLD)),  # The first iteration reads what was there before the loop.
        (negate(OTHER, FIRST), poke(FIRST)),
        (Branch(FLAG, (negate(OLD, FIRST),), ()),),
    ],
)
def test_what_changes_or_may_not_run_stays_in_its_loop(body):
    (loop,) = hoist_invariants([Repeat(2, COUNTER, body)])
    assert accesses(loop.body) == accesses(body)


def test_a_while_loop_keeps_the_step_that_ends_it():
    stop, invariant = MapReduce((), (Store(FLAG, constant(0), const(False, FLAG.dtype)),), ()), negate(OLD, FIRST)
    before, loop = hoist_invariants([RepeatWhile(FLAG, (stop, invariant))])
    assert before is invariant and loop.body == (stop,)


def test_a_late_guard_on_an_input_does_not_hold_back_the_updates():
    least = MapReduce((), (Store(INDEX, constant(0), Load(COUNTER, constant(0))),), ())
    summed = fill(FIRST, lambda i: total(OTHER))
    steps = order_in_place([negate(OLD, NEW), summed, least, GUARD], {NEW: OLD}, [OLD])
    assert accesses(steps) == [({COUNTER}, {INDEX}), ({INDEX}, set()), ({OLD}, {OLD}), ({OTHER}, {FIRST})]
