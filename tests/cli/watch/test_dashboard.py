"""`watch` through Textual's pilot, judged by the characters on an 80 x 24 screen."""

import asyncio
import functools
import os
import time

from tests.track.scripts import script
from wholestep import track
from wholestep._cli.watch.dashboard import Dashboard
from wholestep._cli.watch.feed import Feed


def asynchronous(test):
    return functools.wraps(test)(lambda **fixtures: asyncio.run(test(**fixtures)))


def watching(*refs):
    return Dashboard(Feed(refs or ["latest"]), interval=0.2).run_test(size=(80, 24))


async def sees(pilot, *texts, without=()):
    """The screen, once it has all of `texts` and none of `without`."""
    deadline = time.monotonic() + 60
    while True:
        screen = "\n".join(strip.text for strip in pilot.app.screen._compositor.render_strips())
        if all(text in screen for text in texts) and not any(text in screen for text in without):
            return screen
        assert time.monotonic() < deadline, f"expected {texts} and not {without} in:\n{screen}"
        await asyncio.sleep(0.1)


def record(name, *, keys=("train/loss",), scale=1.0, **options):
    with track.start("mnist", name=name, monitor=False, **options) as run:
        for step in range(1, 101):
            run.log(dict.fromkeys(keys, scale * (1 + abs(step - 80))), step=step)
    return run


@asynchronous
async def test_it_waits_for_a_run_follows_it_live_and_moves_to_the_next():
    async with watching() as pilot:
        await sees(pilot, "Waiting for a run")
        with track.start("mnist", name="first", monitor=False) as run:
            await sees(pilot, "first", "running", "No metrics yet")
            for step, loss in ((1, 2.0), (1200, 0.25), (1500, 0.5)):
                run.log({"train/loss": loss}, step=step)
                await sees(pilot, f"step {step:,}")
            screen = await sees(pilot, "train/loss", "0.5 best 0.25 at 1,200")
            assert any("\u2801" <= letter <= "\u28ff" for letter in screen)
        await sees(pilot, "finished")
        record("second")
        await sees(pilot, "second", "21 best 1 at 80", without=["first"])
        await pilot.press("q")
    assert pilot.app.return_code == 0


@asynchronous
async def test_the_large_view_smooths_zooms_and_takes_a_log_scale():
    record("base", keys=["train/loss", "val/loss"])
    async with watching() as pilot:
        await sees(pilot, "train/loss", "val/loss")
        await pilot.press("right", "enter")
        await sees(pilot, "val/loss", "chart 2/2", "points", "40┤", without=["train/loss", " 2┤"])
        await pilot.press("l")
        await sees(pilot, "val/loss · log", " 1┤", "10┤", without=["40┤"])
        await pilot.press("s", "s", "z")
        await sees(pilot, "log · smooth 0.9 · last 50%", "···")
        await pilot.press("escape")
        await sees(pilot, "train/loss ─", "val/loss · log")


@asynchronous
async def test_more_charts_than_fit_come_in_pages_and_a_resize_brings_them_all():
    record("base", keys=[f"key{number}" for number in range(6)])
    async with watching() as pilot:
        await sees(pilot, "key3", "page 1/2", without=["key4"])
        await pilot.press("down", "down")
        await sees(pilot, "key4", "key5", "page 2/2", without=["key3"])
        await pilot.resize_terminal(130, 36)
        await sees(pilot, "key0", "key5", without=["page"])
        await pilot.resize_terminal(20, 6)
        await sees(pilot, "too small")


@asynchronous
async def test_runs_are_overlaid_with_their_parameters_and_provenance():
    record("slow", params={"batch": 32, "lr": 0.01}, scale=0.00123456)
    record("fast", params={"batch": 32, "lr": 0.75}, scale=0.0054321, keys=["train/loss", "a", "b", "c"])
    async with watching("slow", "fast") as pilot:
        await sees(pilot, "● slow", "● fast", "0.0259 ↓0.00123  0.114 ↓0.00543", "s smooth")
        await pilot.press("3")
        screen = await sees(pilot, "0.01", "0.75", "batch")
        assert screen.index(" lr ") < screen.index(" batch ")
        await pilot.press("tab")
        await sees(pilot, "command", f"pid {os.getpid()}")


@asynchronous
async def test_the_system_panel_charts_the_monitor():
    with track.start("mnist", monitor=0.05):
        async with watching() as pilot:
            await pilot.press("2")
            await sees(pilot, "cpu_percent", "memory_percent", "page 1/2 · by seconds")


@asynchronous
async def test_runs_are_picked_from_a_list():
    record("older")
    record("newer")
    async with watching() as pilot:
        await sees(pilot, "● newer", "following")
        for keys, texts, without in (
            (["down", "enter"], ["● older"], ["● newer", "following"]),
            (["space", "enter"], ["● older", "● newer"], []),
            (["f"], ["● newer", "following"], ["● older"]),
        ):
            await pilot.press("r")
            await sees(pilot, "space overlay")
            await pilot.press(*keys)
            await sees(pilot, *texts, without=[*without, "space overlay"])


@asynchronous
async def test_a_run_that_crashes_is_damaged_or_is_deleted_says_so():
    code = "run = track.start('mnist', monitor=False); run.log({'loss': 1}); run.flush(); print(run.id); time.sleep(99)"
    with script(code) as process:
        run = track.get_run(process.stdout.readline().strip())
        async with watching(run.id) as pilot:
            await sees(pilot, "running", "loss")
            process.kill()
            await sees(pilot, "crashed", "loss")
            for path in run.dir.glob("run.db*"):
                path.unlink()
            await sees(pilot, "is damaged")
            track.delete_run(run.id)
            await sees(pilot, "has been deleted")


@asynchronous
async def test_users_text_and_odd_values_are_shown_as_they_are():
    text = "[b]x[/]\x1b[2J"
    with track.start("mnist", name=text, params={text: text}, monitor=False) as run:
        run.log({text: float("nan")})
        run.note(text)
    shown = r"[b]x[/]\x1b[2J"
    async with watching() as pilot:
        for keys, sign_of_the_view, count in (
            ([], "only NaN", 2),
            (["enter"], "at step", 3),
            (["3"], f"{shown}   {shown}", 3),
            (["4"], "notes", 2),
            (["r"], "space overlay", 2),
        ):
            await pilot.press(*keys)
            screen = await sees(pilot, sign_of_the_view)
            assert screen.count(shown) >= count and "\x1b" not in screen
