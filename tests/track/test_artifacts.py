import hashlib
import os

import pytest

import wholestep as ws
from wholestep import track


@pytest.fixture
def run():
    with track.start("test", monitor=False) as run:
        yield run


@pytest.fixture
def store(tmp_path):
    def store(run, content, name="weights", **options):
        (tmp_path / "w.bin").write_text(content)
        return run.log_artifact(tmp_path / "w.bin", name=name, **options)

    return store


def stored_files(run):
    return sorted(path.read_text() for path in (run.dir.parent.parent / "artifacts/objects").iterdir())


def test_versions_count_up_and_aliases_move(run, store):
    first = store(run, "one", kind="model", metadata={"epoch": 1}, aliases="best")
    assert (first.ref, first.kind, first.metadata, first.size) == ("weights:v1", "model", {"epoch": 1}, 3)
    assert first.digest == hashlib.sha256(b"one").hexdigest()
    store(run, "two")
    contents = {"weights": "two", "weights:latest": "two", "weights:v1": "one", "weights:best": "one"}
    assert {ref: track.get_artifact(ref).file().read_text() for ref in contents} == contents
    assert track.set_alias("weights:v2", "best").aliases == ["best", "latest"]
    assert track.get_artifact("weights:v1").aliases == []
    with pytest.raises(ws.NotFoundError, match="v1, v2, best, latest"):
        track.get_artifact("weights:v3")
    with pytest.raises(ws.NotFoundError, match="no artifact called 'w'"):
        track.get_artifact("w")


def test_the_same_content_is_stored_once(run, store):
    versions = [store(run, "one"), store(run, "one"), store(run, "one", metadata={"a": 1}), store(run, "one", "other")]
    assert [artifact.ref for artifact in versions] == ["weights:v1", "weights:v1", "weights:v2", "other:v1"]
    assert stored_files(run) == ["one"]


def test_lineage_says_who_made_and_who_used(run, store):
    store(run, "one")
    store(run, "two", "unused")
    with track.start("test", monitor=False) as user:
        user.use_artifact(user.use_artifact("weights:latest"))
    (artifact,) = track.artifacts(run=user.id)
    assert (artifact.ref, artifact.made_by, artifact.used_by) == ("weights:v1", [run.id], [user.id])
    assert len(track.artifacts(run=run.id)) == 2


def test_a_folder_comes_back_whole_and_replaces_nothing_unasked(run, tmp_path):
    (tmp_path / "data/deep").mkdir(parents=True)
    (tmp_path / "data/a").write_text("A")
    (tmp_path / "data/deep/b").write_text("B")
    artifact = run.log_artifact(tmp_path / "data")
    out = artifact.fetch(tmp_path / "out")
    files = {path.relative_to(out).as_posix(): path.read_text() for path in out.rglob("*") if path.is_file()}
    assert (artifact.name, files) == ("data", {"a": "A", "deep/b": "B"})
    assert artifact.file("deep/b").read_text() == "B"
    with pytest.raises(ws.NotFoundError, match="2 files"):
        artifact.file()
    (out / "a").unlink()
    (out / "deep/b").write_text("mine")
    with pytest.raises(ws.StorageError, match="exists"):
        artifact.fetch(out)
    assert not (out / "a").exists() and (out / "deep/b").read_text() == "mine"
    assert (artifact.fetch(out, overwrite=True) / "deep/b").read_text() == "B"


def test_a_file_is_fetched_as_a_path_or_into_a_folder(run, store, tmp_path):
    artifact = store(run, "one")
    assert artifact.fetch(tmp_path / "new/copy").read_text() == "one"
    assert artifact.fetch(tmp_path / "new") == tmp_path / "new/w.bin"
    assert artifact.fetch(f"{tmp_path}/slash/") == tmp_path / "slash/w.bin"


def test_a_run_can_log_its_own_folder(run):
    run.log({"x": 1})
    run.flush()
    (run.dir / "report.txt").write_text("fine")
    assert list(run.log_artifact(run.dir, name="outputs").files) == ["report.txt"]


def test_what_cannot_be_stored_is_refused(run, store, tmp_path):
    (tmp_path / "empty").mkdir()
    for name, message in [("absent", "not a file"), ("empty", "no files")]:
        with pytest.raises(ws.Error, match=message):
            run.log_artifact(tmp_path / name)
    for options in ({"name": "a:b"}, {"name": "a\x1b"}, {"aliases": ["v2"]}):
        with pytest.raises(ws.ArgumentError):
            store(run, "one", **options)
    assert track.artifacts() == []


@pytest.mark.posix
def test_a_link_is_followed_but_a_loop_of_links_and_a_pipe_are_refused(run, tmp_path):
    (tmp_path / "data/deep").mkdir(parents=True)
    (tmp_path / "data/deep/b").write_text("B")
    (tmp_path / "data/link").symlink_to("deep")
    assert run.log_artifact(tmp_path / "data").file("link/b").read_text() == "B"
    (tmp_path / "data/back").symlink_to(".")
    os.mkfifo(tmp_path / "pipe")
    for name, message in [("pipe", "not a file"), ("data", "link")]:
        with pytest.raises(ws.Error, match=message):
            run.log_artifact(tmp_path / name)


def test_damaged_content_is_never_handed_out_and_logging_it_again_mends_it(run, store, tmp_path):
    artifact = store(run, "one")
    path = artifact.file()
    path.chmod(0o644)
    path.write_text("0ne")
    for use in (artifact.file, lambda: artifact.fetch(tmp_path / "out")):
        with pytest.raises(ws.FormatError, match="does not match"):
            use()
    assert not (tmp_path / "out").exists()
    assert store(run, "one").file().read_text() == "one"


@pytest.mark.parametrize("kept", [0, 5000])
def test_a_damaged_index_hides_no_run_and_gc_removes_nothing(run, store, kept):
    store(run, "one")
    os.truncate(run.dir.parent.parent / "artifacts/index.db", kept)
    with pytest.raises(ws.FormatError, match="index"):
        track.gc()
    assert (stored_files(run), len(track.runs())) == (["one"], 1)


def test_a_deleted_version_gives_up_latest_but_not_its_number(run, store):
    store(run, "one"), store(run, "two")
    track.delete_artifact("weights:latest")
    assert track.get_artifact("weights").version == 1
    assert store(run, "three").version == 3


def test_gc_frees_only_what_nothing_needs(run, store):
    with track.start("old", monitor=False) as old:
        for content in ("orphan", "used", "best", "shared", "newest"):
            store(old, content, aliases=["best"] * (content == "best"))
    run.use_artifact("weights:v2")
    store(run, "shared", "other")
    assert track.gc() == track.Garbage(versions=[], files=0, size=0)
    track.delete_run(old.id)
    expected = track.Garbage(versions=["weights:v1", "weights:v4"], files=1, size=len("orphan"))
    assert track.gc(dry_run=True) == expected and len(stored_files(run)) == 5
    assert track.gc() == expected
    assert stored_files(run) == ["best", "newest", "shared", "used"]
    assert not old.dir.exists()


def test_gc_clears_up_after_an_interrupted_start_but_not_during_one(run):
    old, fresh = run.dir.with_name(".aaaaaaaa.partial"), run.dir.with_name(".bbbbbbbb.partial")
    old.mkdir(), fresh.mkdir()
    os.utime(old, (0, 0))
    track.gc()
    assert (old.exists(), fresh.exists(), len(track.runs())) == (False, True, 1)
