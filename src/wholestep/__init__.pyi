from . import (
    data as data,
    export as export,
    linalg as linalg,
    metrics as metrics,
    nn as nn,
    optim as optim,
    random as random,
    track as track,
    train as train,
    tree as tree,
)
from ._array.arithmetic import (
    abs as abs,
    add as add,
    ceil as ceil,
    conj as conj,
    copysign as copysign,
    divide as divide,
    floor as floor,
    floor_divide as floor_divide,
    imag as imag,
    multiply as multiply,
    negative as negative,
    positive as positive,
    pow as pow,
    real as real,
    reciprocal as reciprocal,
    remainder as remainder,
    round as round,
    rsqrt as rsqrt,
    sign as sign,
    sqrt as sqrt,
    square as square,
    subtract as subtract,
    trunc as trunc,
)
from ._array.array import Array as Array
from ._array.bitwise import (
    bitwise_and as bitwise_and,
    bitwise_invert as bitwise_invert,
    bitwise_left_shift as bitwise_left_shift,
    bitwise_or as bitwise_or,
    bitwise_right_shift as bitwise_right_shift,
    bitwise_xor as bitwise_xor,
    logical_and as logical_and,
    logical_not as logical_not,
    logical_or as logical_or,
    logical_xor as logical_xor,
    nextafter as nextafter,
    signbit as signbit,
)
from ._array.comparison import (
    allclose as allclose,
    clip as clip,
    equal as equal,
    greater as greater,
    greater_equal as greater_equal,
    isclose as isclose,
    isfinite as isfinite,
    isinf as isinf,
    isnan as isnan,
    less as less,
    less_equal as less_equal,
    maximum as maximum,
    minimum as minimum,
    nan_to_num as nan_to_num,
    not_equal as not_equal,
    where as where,
)
from ._array.conversion import result_type as result_type
from ._array.creation import (
    arange as arange,
    asarray as asarray,
    astype as astype,
    empty as empty,
    empty_like as empty_like,
    eye as eye,
    full as full,
    full_like as full_like,
    linspace as linspace,
    meshgrid as meshgrid,
    ones as ones,
    ones_like as ones_like,
    tril as tril,
    triu as triu,
    zeros as zeros,
    zeros_like as zeros_like,
)
from ._array.diagonals import diag as diag
from ._array.dtypes import (
    bfloat16 as bfloat16,
    bool as bool,
    can_cast as can_cast,
    finfo as finfo,
    float16 as float16,
    float32 as float32,
    float64 as float64,
    iinfo as iinfo,
    int8 as int8,
    int16 as int16,
    int32 as int32,
    int64 as int64,
    isdtype as isdtype,
    uint8 as uint8,
    uint16 as uint16,
    uint32 as uint32,
    uint64 as uint64,
)
from ._array.einsum import einsum as einsum
from ._array.indexing import take as take, take_along_axis as take_along_axis
from ._array.interchange import from_dlpack as from_dlpack
from ._array.manipulation import (
    broadcast_arrays as broadcast_arrays,
    broadcast_to as broadcast_to,
    concat as concat,
    expand_dims as expand_dims,
    flip as flip,
    matrix_transpose as matrix_transpose,
    moveaxis as moveaxis,
    permute_dims as permute_dims,
    reshape as reshape,
    split as split,
    squeeze as squeeze,
    stack as stack,
    unstack as unstack,
)
from ._array.namespace import (
    __array_api_version__ as __array_api_version__,
    __array_namespace_info__ as __array_namespace_info__,
    e as e,
    inf as inf,
    nan as nan,
    newaxis as newaxis,
    pi as pi,
)
from ._array.products import matmul as matmul, outer as outer, tensordot as tensordot, vecdot as vecdot
from ._array.quantiles import interp as interp, median as median, quantile as quantile
from ._array.reductions import (
    all as all,
    any as any,
    argmax as argmax,
    argmin as argmin,
    count_nonzero as count_nonzero,
    cumulative_prod as cumulative_prod,
    cumulative_sum as cumulative_sum,
    diff as diff,
    max as max,
    mean as mean,
    min as min,
    prod as prod,
    std as std,
    sum as sum,
    var as var,
)
from ._array.repetition import pad as pad, repeat as repeat, roll as roll, tile as tile
from ._array.sets import (
    nonzero as nonzero,
    unique_all as unique_all,
    unique_counts as unique_counts,
    unique_inverse as unique_inverse,
    unique_values as unique_values,
)
from ._array.sorting import argsort as argsort, searchsorted as searchsorted, sort as sort, top_k as top_k
from ._array.special import digamma as digamma, erfinv as erfinv, lgamma as lgamma, logsumexp as logsumexp
from ._array.transcendental import (
    acos as acos,
    acosh as acosh,
    asin as asin,
    asinh as asinh,
    atan as atan,
    atan2 as atan2,
    atanh as atanh,
    cos as cos,
    cosh as cosh,
    erf as erf,
    exp as exp,
    expm1 as expm1,
    hypot as hypot,
    log as log,
    log1p as log1p,
    log2 as log2,
    log10 as log10,
    logaddexp as logaddexp,
    sin as sin,
    sinh as sinh,
    tan as tan,
    tanh as tanh,
)
from ._base.errors import (
    ArgumentError as ArgumentError,
    BoundsError as BoundsError,
    DeviceError as DeviceError,
    DeviceMemoryError as DeviceMemoryError,
    DonatedError as DonatedError,
    DTypeError as DTypeError,
    Error as Error,
    FormatError as FormatError,
    MissingFileError as MissingFileError,
    NonFiniteError as NonFiniteError,
    NotFoundError as NotFoundError,
    ShapeError as ShapeError,
    StateError as StateError,
    StorageError as StorageError,
    TraceError as TraceError,
)
from ._base.settings import get_num_threads as get_num_threads, set_num_threads as set_num_threads
from ._transforms.associative import associative_scan as associative_scan
from ._transforms.branches import cond as cond, switch as switch
from ._transforms.callbacks import (
    ShapeDtypeStruct as ShapeDtypeStruct,
    debug_print as debug_print,
    pure_callback as pure_callback,
)
from ._transforms.counts import transfer_counts as transfer_counts
from ._transforms.custom import custom_jvp as custom_jvp, custom_vjp as custom_vjp, stop_gradient as stop_gradient
from ._transforms.debug import debug as debug
from ._transforms.forward import jvp as jvp
from ._transforms.inspection import explain as explain, profile as profile
from ._transforms.jacobians import hessian as hessian, jacfwd as jacfwd, jacobian as jacobian, jacrev as jacrev
from ._transforms.jit import jit as jit
from ._transforms.loops import fori_loop as fori_loop, scan as scan, while_loop as while_loop
from ._transforms.placement import device_put as device_put
from ._transforms.remat import remat as remat
from ._transforms.reverse import grad as grad, value_and_grad as value_and_grad, vjp as vjp
from ._transforms.vmap import vmap as vmap
from ._weights import (
    LoadReport as LoadReport,
    load as load,
    load_metadata as load_metadata,
    load_partial as load_partial,
    save as save,
)
from .session import Session as Session
from .train import Checkpoints as Checkpoints, Trainer as Trainer, TrainState as TrainState

__version__: str
