"""NumPy versions of the operations that NumPy lacks, or defines differently."""

import numpy as np
import scipy.special


def updated(mode, key, drops=False):
    """NumPy's in-place way to write `x.at[key(*indices)].set(values)` and its kin. `drops` is for one index array."""

    def reference(x, values, *indices):
        x, index = x.copy(), key(*indices)
        if drops:
            inside = (index >= -len(x)) & (index < len(x))
            index, values = index[inside], values[inside]
        if mode == "set":
            x[index] = values
        else:
            getattr(np, {"max": "maximum", "min": "minimum"}.get(mode, mode)).at(x, index, values)
        return x

    return reference


def descending(x, axis):
    """The stable order from greatest to least, with NaN first."""
    return x.shape[axis] - 1 - np.flip(np.argsort(np.flip(x, axis), axis, stable=True), axis)


def top(x, k, axis):
    order = np.take(descending(x, axis), range(k), axis)
    return np.take_along_axis(x, order, axis), order


def unique(x):
    _, first, inverse, counts = np.unique(x.reshape(-1), True, True, True, equal_nan=False)
    return x.reshape(-1)[first], first, inverse.reshape(x.shape), counts


def floor_divide(x, y):
    """NumPy follows Python where an operand is infinite, but the standard asks for floor(x / y)."""
    return np.where(np.isinf(x) | np.isinf(y), np.floor(x / y), x // y) if x.dtype.kind == "f" else x // y


def lgamma(x):
    """SciPy gives minus infinity at minus infinity, where C, JAX and PyTorch give infinity."""
    return np.where(np.isinf(x), np.inf, scipy.special.gammaln(x))


def median(x, axes):
    """NumPy cannot take the medians of an empty stack along several axes."""
    return np.median(x, axes) if x.size else x.sum(axes, float)
