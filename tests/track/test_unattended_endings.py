"""Runs that have no `with` block and are never finished, in every kind of process and thread."""

import multiprocessing
import signal
import subprocess
import sys
import textwrap

import pytest

from tests.track.scripts import eventually, run_script, script
from wholestep import track

START_METHODS = multiprocessing.get_all_start_methods()
PRELUDE = """
import multiprocessing, os, sys, threading, time
from concurrent import futures
from multiprocessing.pool import ThreadPool
from wholestep import track

def train(name):
    run = track.start("test", name=name, monitor=False)
    for step in range(100):
        run.log({"x": step})
    if name == "raises":
        raise ValueError("bad shape")
    if name == "exits":
        sys.exit("no data")
    if name == "exits with 0":
        sys.exit(0)
    return run.id

def pool_of_one_worker(method):
    pool = multiprocessing.get_context(method).Pool(1)
    # The pool would replace a worker that died, and the replacement would outlive this process and hold its output.
    multiprocessing.process.BaseProcess.start = lambda process: threading.Event().wait()
    return pool

def kill_the_worker_and_exit():
    for child in multiprocessing.active_children():
        child.kill()
    os._exit(0)  # the worker died holding the pool's queue, so the pool cannot be closed
"""


def run_program(folder, main, definitions=""):
    """Run a program from a file, which is what spawned workers need. Returns each run's status and last point."""
    body = textwrap.indent(textwrap.dedent(main), "    ")
    (folder / "program.py").write_text(f"{PRELUDE}{textwrap.dedent(definitions)}\nif __name__ == '__main__':\n{body}")
    done = subprocess.run([sys.executable, folder / "program.py"], capture_output=True, text=True, timeout=200)
    assert done.returncode == 0, done.stderr
    return {record.name: (record.status, record.summary.get("x")) for record in track.runs()}


@pytest.mark.parametrize(
    "last_lines, exit_status, status, error",
    [
        ("sys.exit('no data')", 1, "failed", "SystemExit: no data"),
        ("raise SystemExit(3)", 3, "failed", "SystemExit: 3"),
        ("early_exit(0.0)", 1, "failed", "SystemExit: 0.0"),
        ("sys.exit(143)", 143, "killed", "SystemExit: 143"),
        ("try: sys.exit(2)\nexcept SystemExit as error: assert error.code == 2", 0, "finished", ""),
        ("try: sys.exit(2)\nfinally: sys.exit()", 0, "finished", ""),
    ],
)
def test_the_exit_status_decides_how_a_run_ends(last_lines, exit_status, status, error):
    done = run_script(f"from sys import exit as early_exit\ntrack.start('test').log({{'x': 1}})\n{last_lines}")
    record = track.get_run("latest")
    assert (done.returncode, record.status, record.summary) == (exit_status, status, {"x": 1})
    assert (record.error or "").endswith(error)


@pytest.mark.parametrize("method", START_METHODS)
def test_a_worker_process_ends_its_run_as_it_ends_itself(tmp_path, method):
    late = """
        def leave_a_thread(name):
            run = track.start("test", name=name, monitor=False)
            threading.Thread(target=lambda: (threading.main_thread().join(), run.log({"x": 99}))).start()
    """
    main = f"""
        for name in ["returns", "raises", "exits", "exits with 0", "late"]:
            target = leave_a_thread if name == "late" else train
            worker = multiprocessing.get_context({method!r}).Process(target=target, args=[name])
            worker.start()
            worker.join()
    """
    expected = {"returns": "finished", "raises": "failed", "exits": "failed", "exits with 0": "finished"}
    expected["late"] = "finished"
    assert run_program(tmp_path, main, late) == {name: (status, 99) for name, status in expected.items()}
    assert track.get_run("raises").error.endswith("ValueError: bad shape")
    assert track.get_run("exits").error.endswith("SystemExit: no data")


@pytest.mark.parametrize(
    "pool",
    [
        *(f"multiprocessing.get_context({method!r}).Pool(1)" for method in START_METHODS),
        pytest.param("multiprocessing.get_context('fork').Pool(1, maxtasksperchild=1)", marks=pytest.mark.posix),
        "futures.ProcessPoolExecutor(1)",
        "futures.ThreadPoolExecutor(1)",
        "ThreadPool(1)",
    ],
)
def test_a_pools_task_ends_its_run_as_it_ends_itself(tmp_path, pool):
    main = f"""
        with {pool} as pool:
            for name in ["first", "raises", "last"]:
                try:
                    list(pool.map(train, [name]))
                except ValueError:
                    pass
    """
    assert run_program(tmp_path, main) == {
        "first": ("finished", 99),
        "raises": ("failed", 99),
        "last": ("finished", 99),
    }
    assert "The task train raised an exception" in track.get_run("raises").error


def test_a_worker_that_is_terminated_without_a_signal_has_stored_the_runs_of_its_ended_tasks(tmp_path):
    as_on_windows = """
        from wholestep._base import system
        system.CAN_CATCH_TERMINATION = False
        shared = []
        def go_on(step):
            shared[:] = shared or [track.start("test", name="shared", monitor=False)]
            shared[0].log({"x": step}, step=step)
            shared[0].flush()
            return track.get_run("shared").status
    """
    main = """
        pool = pool_of_one_worker("spawn")
        pool.apply(train, ["first"])
        assert [pool.apply(go_on, [step]) for step in (1, 2)] == ["running", "running"]
        kill_the_worker_and_exit()
    """
    assert run_program(tmp_path, main, as_on_windows) == {"first": ("finished", 99), "shared": ("finished", 2)}


@pytest.mark.posix
def test_a_pool_that_is_terminated_kills_only_the_run_of_its_current_task(tmp_path):
    hang = """
        began = multiprocessing.get_context("fork").Event()
        def hang(name):
            train(name)
            began.set()
            while True:
                time.sleep(0.01)
    """
    main = """
        with multiprocessing.get_context("fork").Pool(1) as pool:
            pool.apply(train, ["done"])
            pool.apply_async(hang, ["hangs"])
            began.wait()
    """
    assert run_program(tmp_path, main, hang) == {"done": ("finished", 99), "hangs": ("killed", 99)}


def test_a_thread_ends_its_run_as_it_ends_itself(tmp_path):
    main = """
        for name in ["returns", "raises", "exits", "exits with 0"]:
            thread = threading.Thread(target=train, args=[name])
            thread.start()
            thread.join()
        began = threading.Event()
        threading.Thread(target=lambda: (train("daemon"), began.set(), time.sleep(600)), daemon=True).start()
        began.wait()
    """
    expected = {"returns": "finished", "raises": "failed", "exits": "failed", "exits with 0": "finished"}
    expected["daemon"] = "killed"
    assert run_program(tmp_path, main) == {name: (status, 99) for name, status in expected.items()}
    assert track.get_run("raises").error.endswith("ValueError: bad shape")


@pytest.mark.posix
def test_a_signal_ends_a_run_that_another_thread_started():
    code = """
        import threading
        def train():
            run = track.start("test", monitor=False)
            while signal.getsignal(signal.SIGTERM) is signal.SIG_DFL:
                time.sleep(0.01)
            run.log({"x": 1})
            os.kill(os.getpid(), signal.SIGTERM)
            time.sleep(600)
        threading.Thread(target=train).start()
        while True:
            time.sleep(0.01)
    """
    with script(code) as process:
        assert eventually(process.poll) == -signal.SIGTERM
    assert (track.get_run("latest").status, track.get_run("latest").summary) == ("killed", {"x": 1})


def test_a_later_failure_of_the_process_touches_only_the_runs_that_are_still_in_use(tmp_path):
    (tmp_path / "program.py").write_text(f"""{PRELUDE}
pool = futures.ThreadPoolExecutor(1)
handed_on = pool.submit(track.start, "test", name="handed on", monitor=False).result()
handed_on.log({{"x": 0}})
list(pool.map(train, ["first", "raises", "last"]))
""")
    subprocess.run([sys.executable, tmp_path / "program.py"], capture_output=True, timeout=200)
    statuses = {record.name: record.status for record in track.runs()}
    assert statuses.pop("last", "finished") == "finished"  # it may have been cancelled before it began
    assert statuses == {"handed on": "failed", "first": "finished", "raises": "failed"}


@pytest.mark.posix
def test_an_idle_worker_obeys_a_sigterm_that_did_not_interrupt_its_wait(tmp_path):
    # A signal that another thread receives leaves the main thread waiting, as does one that comes just before the wait.
    stop_later = """
        import signal
        def stop_later(name):
            train(name)
            stop = lambda: signal.pthread_kill(threading.get_ident(), signal.SIGTERM)
            threading.Timer(1, stop).start()
    """
    main = """
        pool = pool_of_one_worker("fork")
        pool.apply(stop_later, ["idle"])
        while track.get_run("idle").status == "running":
            time.sleep(0.05)
        kill_the_worker_and_exit()
    """
    assert run_program(tmp_path, main, stop_later)["idle"][1] == 99
