"""Random changes to a batch of images. They are array operations, so they compile into the training step."""

import wholestep as ws
from wholestep._array.array import ArrayLike
from wholestep._base.errors import ShapeError
from wholestep.data._order import whole_number


def random_crop(
    key: ArrayLike, images: ArrayLike, size: int | tuple[int, int] | None = None, *, padding: int = 0
) -> ws.Array:
    """A window of each image, at a random place of its own.

    `images` is (N, C, H, W) of any dtype, or one image (C, H, W). `size` is the window's side or (height, width), and
    by default the images' own. The window may reach `padding` pixels past each edge, where the edge is repeated.
    Raises ShapeError if the window does not fit.

    >>> ws.data.random_crop(ws.random.key(0), ws.zeros((8, 3, 32, 32)), 28, padding=2).shape
    (8, 3, 28, 28)
    """
    x = _images("random_crop", images)
    padding = whole_number(padding, "random_crop: padding", least=0)
    asked = x.shape[-2:] if size is None else size if isinstance(size, tuple | list) else (size, size)
    sides = [whole_number(side, "random_crop: size", least=1) for side in asked]
    if len(sides) != 2 or any(side > whole + 2 * padding for side, whole in zip(sides, x.shape[-2:], strict=True)):
        raise ShapeError(
            f"random_crop: a window of {tuple(sides)} does not fit images of shape {x.shape} with a padding of "
            f"{padding}. Give a smaller (height, width), or more padding."
        )
    for axis, side, axis_key in zip((-2, -1), sides, ws.random.split(key), strict=True):
        whole = x.shape[axis]
        starts = ws.random.randint(axis_key, (*x.shape[:-3], 1, 1, 1), -padding, whole + padding - side + 1)
        places = starts + ws.arange(side).reshape((side, 1) if axis == -2 else (side,))
        x = ws.take_along_axis(x, ws.clip(places, 0, whole - 1), axis=axis)
    return x


def random_flip(key: ArrayLike, images: ArrayLike) -> ws.Array:
    """Each image, with a chance of one half, mirrored from left to right.

    `images` is (N, C, H, W) of any dtype, or one image (C, H, W); anything else is a ShapeError. Do not mirror digits,
    writing, or anything else whose class depends on its direction.

    >>> flipped = ws.data.random_flip(ws.random.key(0), np.tile([1, 2], (50, 1, 1, 1)))
    >>> sorted({tuple(image[0, 0].tolist()) for image in flipped})
    [(1, 2), (2, 1)]
    """
    x = _images("random_flip", images)
    return ws.where(ws.random.bernoulli(key, 0.5, (*x.shape[:-3], 1, 1, 1)), ws.flip(x, axis=-1), x)


def _images(operation: str, images: ArrayLike) -> ws.Array:
    x = ws.asarray(images)
    if x.ndim not in (3, 4):
        raise ShapeError(f"{operation} takes images of shape (N, C, H, W), or one of (C, H, W), got {x.shape}.")
    return x
