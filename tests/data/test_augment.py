import numpy as np
import pytest
from numpy.lib.stride_tricks import sliding_window_view
from numpy.testing import assert_array_equal

import wholestep as ws
from wholestep import data

IMAGE = np.arange(2 * 4 * 5, dtype=np.uint8).reshape(2, 4, 5)
BATCH = np.stack([IMAGE] * 300)


@pytest.mark.parametrize("size, padding", [((3, 2), 0), (None, 1)])
def test_crops_are_all_the_windows_of_the_padded_image(device, size, padding):
    crops = np.asarray(
        ws.jit(lambda key, x: data.random_crop(key, x, size, padding=padding), device=device)(ws.random.key(0), BATCH)
    )
    padded = np.pad(IMAGE, ((0, 0), (padding, padding), (padding, padding)), "edge")
    windows = sliding_window_view(padded, crops.shape[1:]).reshape(-1, *crops.shape[1:])
    assert crops.shape[2:] == (size or (4, 5))
    assert {crop.tobytes() for crop in crops} == {window.tobytes() for window in windows}


def test_about_half_the_images_are_mirrored(device):
    flipped = np.asarray(ws.jit(data.random_flip, device=device)(ws.random.key(0), BATCH))
    is_mirrored = flipped[:, 0, 0, 0] != 0
    assert_array_equal(flipped, np.where(is_mirrored[:, None, None, None], BATCH[..., ::-1], BATCH))
    assert 120 < is_mirrored.sum() < 180


def test_one_image_is_taken_and_other_shapes_are_refused():
    key = ws.random.key(0)
    assert data.random_flip(key, data.random_crop(key, IMAGE, 3)).shape == (2, 3, 3)
    with pytest.raises(ws.ShapeError, match="does not fit"):
        data.random_crop(key, IMAGE, 5)
    with pytest.raises(ws.ShapeError, match=r"\(N, C, H, W\)"):
        data.random_flip(key, IMAGE[0])
