import json

import numpy as np
import pytest
import safetensors
import safetensors.numpy

import wholestep as ws

TREE = {"w": np.arange(3, dtype=np.float32)}
NOTES = {name: f'{name} "猫"\n' for name in "hgfedcba"}


def test_metadata_comes_back_here_and_in_the_safetensors_library(tmp_path):
    ws.save(path := tmp_path / "w", TREE, metadata=NOTES)
    assert ws.load_metadata(path) == NOTES
    assert ws.load(path)["w"].tolist() == [0, 1, 2]
    with safetensors.safe_open(path, "numpy") as file:
        assert (file.metadata(), file.get_tensor("w").tolist()) == ({**NOTES, "wholestep.format": "1"}, [0, 1, 2])


def test_equal_metadata_gives_equal_bytes_in_any_order(tmp_path):
    ws.save(tmp_path / "a", TREE, metadata=NOTES)
    ws.save(tmp_path / "b", TREE, metadata=dict(sorted(NOTES.items())))
    assert (tmp_path / "a").read_bytes() == (tmp_path / "b").read_bytes()


def test_files_from_elsewhere_give_their_own_metadata_or_none(tmp_path):
    for metadata in (None, {"format": "pt"}):
        safetensors.numpy.save_file(TREE, tmp_path / "model.safetensors", metadata)
        assert ws.load_metadata(tmp_path) == (metadata or {})


@pytest.mark.parametrize("metadata", [{"a": 1}, {1: "a"}, "text", {"a": "\udc80"}, {"wholestep.format": "2"}])
def test_metadata_that_cannot_be_stored_leaves_no_file(tmp_path, metadata):
    with pytest.raises((ws.DTypeError, ws.ArgumentError), match="metadata"):
        ws.save(tmp_path / "w", TREE, metadata=metadata)
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("metadata, message", [(["a"], "not text by name"), ({"wholestep.format": "2"}, "Upgrade")])
def test_a_damaged_or_later_header_is_refused(tmp_path, metadata, message):
    header = json.dumps({"__metadata__": metadata}).encode()
    (tmp_path / "w").write_bytes(len(header).to_bytes(8, "little") + header)
    with pytest.raises(ws.FormatError, match=message):
        ws.load_metadata(tmp_path / "w")
