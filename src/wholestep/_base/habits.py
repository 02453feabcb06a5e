"""What to write in place of the spellings of PyTorch, JAX and NumPy. `spelling` turns these rows into errors.

A key may list several spellings that have one remedy. Each remedy is a sentence without its full stop.
"""

from typing import NamedTuple


def _rows(remedies: dict[str, str]) -> dict[str, str]:
    return {name: remedy for names, remedy in remedies.items() for name in names.split()}


def _renamed(prefix: str, names: dict[str, str]) -> dict[str, str]:
    return _rows({theirs: f"Write {prefix}{ours}" for theirs, ours in names.items()})


_GRADIENT = "Write the loss as a function of the weights, and call loss, grads = ws.value_and_grad(loss_fn)(model)"
_DEVICE = "Choose the device with ws.jit(step, device=...), and the dtype with nn.cast(model, dtype)"
_NO_COMPLEX = "There are no complex numbers. Call NumPy through ws.pure_callback"

_FUNCTIONS = _renamed("ws.", {
    "array tensor Tensor as_tensor from_numpy FloatTensor LongTensor": "asarray(data)",
    "ndarray": "Array",
    "concatenate cat hstack vstack append": "concat([a, b], axis=...)",
    "column_stack dstack": "stack([a, b], axis=-1)",
    "chunk array_split tensor_split": "split(x, parts, axis=...)",
    "unbind": "unstack(x, axis=...)",
    "transpose permute": "permute_dims(x, axes)",
    "movedim": "moveaxis(x, source, destination)",
    "unsqueeze": "expand_dims(x, axis=...)",
    "ravel flatten": "reshape(x, -1), or ws.tree.ravel(tree) for a tree",
    "repeat_interleave": "repeat(x, repeats, axis=...)",
    "gather": "take_along_axis(x, indices, axis=...)",
    "index_select": "take(x, indices, axis=...)",
    "dot mm bmm inner vdot": "matmul(a, b), or a @ b",
    "identity": "eye(n)",
    "cumsum": "cumulative_sum(x, axis=...)",
    "cumprod": "cumulative_prod(x, axis=...)",
    "amax": "max(x, axis=...)",
    "amin": "min(x, axis=...)",
    "average": "mean(x, axis=...)",
    "percentile": "quantile(x, percent / 100)",
    "topk": "top_k(x, k)",
    "unique": "unique_values(x)",
    "digitize bucketize": "searchsorted(edges, x)",
    "clamp": "clip(x, min, max)",
    "array_equal": "all(a == b)",
    "power": "pow", "absolute fabs": "abs", "mod": "remainder", "rint": "round", "gammaln": "lgamma",
    "mul": "multiply", "sub": "subtract", "div true_divide": "divide", "neg": "negative",
    "eq": "equal", "ne": "not_equal", "lt": "less", "le": "less_equal", "gt": "greater", "ge": "greater_equal",
    "invert bitwise_not": "bitwise_invert", "left_shift": "bitwise_left_shift", "right_shift": "bitwise_right_shift",
    **{f"arc{name}": f"a{name}" for name in ("sin", "cos", "tan", "tan2", "sinh", "cosh", "tanh")},
    **{name: f"linalg.{name}" for name in ("norm", "trace", "diagonal", "cross", "det", "svd", "cholesky")},
    "inverse": "linalg.inv",
    "float": "float32", "double": "float64", "half": "float16", "int": "int32", "long": "int64", "bool_": "bool",
    "rand rand_like": "random.uniform(key, shape)",
    "randn randn_like normal": "random.normal(key, shape)",
    "randint": "random.randint(key, shape, low, high)",
    "randperm": "random.permutation(key, n)",
    "multinomial": "random.choice(key, n, shape, p=weights)",
    "manual_seed": "random.seed(n)",
    "compile": "jit(step), round the whole step",
    "checkpoint": "remat",
    "tree_map": "tree.map", "tree_util": "tree", "flatten_util": "tree.ravel", "utils": "data.batches(arrays, size)",
})  # fmt: skip

_LOSSES = {
    "CrossEntropyLoss": "cross_entropy", "NLLLoss": "nll_loss", "MSELoss": "mse_loss", "L1Loss": "l1_loss",
    "BCELoss": "binary_cross_entropy", "BCEWithLogitsLoss": "binary_cross_entropy_with_logits",
    "HuberLoss": "huber_loss", "SmoothL1Loss": "smooth_l1_loss", "KLDivLoss": "kl_div", "CTCLoss": "ctc_loss",
    "GaussianNLLLoss": "gaussian_nll_loss", "TripletMarginLoss": "triplet_margin_loss",
    "MultiMarginLoss": "multi_margin_loss", "CosineSimilarity": "cosine_similarity",
    "PairwiseDistance": "pairwise_distance",
}  # fmt: skip

_OPTIMISERS = ("SGD", "Adam", "AdamW", "RMSprop", "Adagrad", "Adadelta", "LBFGS", "Muon")
_SCHEDULE = "Give the optimiser a schedule as its rate, as in optim.adam(optim.cosine_decay_schedule(1e-3, steps))"

# The members that each namespace or class lacks.
MISSING: dict[str, dict[str, str]] = {
    "wholestep": _FUNCTIONS
    | _renamed("nn.", {name: name for name in ("relu", "sigmoid", "softmax", "log_softmax", "one_hot")})
    | _rows({
        "no_grad inference_mode enable_grad": "Leave it out: nothing is recorded outside ws.grad",
        "autograd": _GRADIENT,
        "swapaxes": "Write x.swapaxes(a, b)",
        "numpy lax scipy special": "Those functions are in wholestep itself, as ws.sum, ws.scan and ws.lgamma are",
        "cuda device devices": 'Name the device with ws.jit(step, device="cuda"), or "auto"',
        "fft complex64 complex128": _NO_COMPLEX,
    }),
    "wholestep.linalg": _renamed("ws.linalg.", {
        "cho_factor": "cholesky(a)",
        "cho_solve": "solve_triangular(L, ws.linalg.solve_triangular(L, b, lower=True), trans=1, lower=True)",
        "lstsq": "pinv(a) @ b",
        "lu lu_factor lu_solve": "solve(a, b). Under jit, the calls on one matrix share its factors",
        "eig eigvals": "eigh(a), for a symmetric matrix. There are no complex numbers",
    }),
    "wholestep.random": _renamed("ws.random.", {
        "PRNGKey default_rng RandomState": "key(seed)",
        "manual_seed": "seed(n)",
        "rand random": "uniform(key, shape)",
        "randn standard_normal": "normal(key, shape)",
        "shuffle randperm": "permutation(key, x)",
        "integers": "randint(key, shape, low, high)",
        "multinomial": "choice(key, n, shape, p=weights)",
        "exponential": "gamma(key, 1.0, shape)",
    }),
    "wholestep.nn": {theirs: f"Call the function, nn.{ours}(...)" for theirs, ours in _LOSSES.items()}
    | _rows({
        "Parameter": "Assign the array itself to a field: every array of a module is trained unless it is an nn.Buffer",
        "ModuleList ParameterList": "Use a plain list",
        "ModuleDict ParameterDict": "Use a plain dict",
        "functional": "The functions are in nn itself, as nn.relu is",
        "Dense": "Write nn.Linear(inputs, outputs)",
        "Conv": "Write nn.Conv2d(inputs, outputs, size)",
        "Embed": "Write nn.Embedding(count, width)",
        "LazyLinear LazyConv1d LazyConv2d": "Give None for the input size, as in nn.Linear(None, 10); see nn.build",
        "pad ZeroPad2d ConstantPad2d ReflectionPad2d ReplicationPad2d": "Write ws.pad(x, widths, mode)",
        "DataParallel parallel": "Run the trainer under mpiexec",
        "utils": "Use optim.clip_by_global_norm, nn.weight_norm or nn.spectral_norm",
        "initializers": "Write nn.init",
        "swish": "Write nn.silu",
        "log_sigmoid": "Write nn.logsigmoid",
        "logsumexp": "Write ws.logsumexp",
        "compact": "Make the layers in __init__, and call them in __call__",
    }),
    "wholestep.optim": {
        theirs: f"Write optim.{theirs.lower()}(...), without the parameters, and give it to ws.TrainState.create"
        for theirs in _OPTIMISERS
    }
    | _rows({
        "lr_scheduler": _SCHEDULE,
        "StepLR": "Give the optimiser optim.by_epoch(optim.step_decay(rate, epochs), len(batches)) as its rate",
        "ReduceLROnPlateau reduce_on_plateau": "Give the trainer callbacks=[ws.train.ReduceLROnPlateau()]",
        "multi_transform masked": "Write optim.partition",
        "MultiSteps": "Write optim.accumulate",
        "inject_hyperparams": "Write optim.with_learning_rate",
        "softmax_cross_entropy softmax_cross_entropy_with_integer_labels": "Write nn.cross_entropy",
    }),
    "Array": _rows({
        "view view_as reshape_as unflatten": "Write x.reshape(shape)",
        "permute": "Write x.transpose(*axes)",
        "t": "Write x.T",
        "unsqueeze": "Write x[None], or ws.expand_dims(x, axis=...)",
        "expand expand_as": "Write ws.broadcast_to(x, shape)",
        "repeat_interleave": "Write x.repeat(repeats, axis=...)",
        "masked_fill masked_fill_": "Write x = ws.where(mask, value, x)",
        "scatter scatter_ index_put_ index_copy_ copy_ fill_ zero_": "Write x = x.at[index].set(values)",
        "scatter_add scatter_add_ index_add index_add_": "Write x = x.at[index].add(values)",
        "scatter_reduce scatter_reduce_": "Write x = x.at[index].max(values), or min, add or multiply",
        "add_ sub_ mul_ div_ clamp_": "An array never changes. Bind the result, as in x = x + y",
        "dim ndimension": "Write x.ndim",
        "numel nelement": "Write x.size",
        "float double half bfloat16 int long bool type type_as": "Write x.astype(ws.float32), or another dtype",
        "to cuda": "Write x.astype(dtype) or x.to_device(name). Under ws.jit(step, device=...), arrays move as needed",
        "numpy": "Write np.asarray(x)",
        "detach data": "Write ws.stop_gradient(x)",
        "clone contiguous cpu block_until_ready": "Leave the call out: an array never changes, and is ready to read",
        "backward grad requires_grad requires_grad_ retain_grad grad_fn": _GRADIENT,
        "new_zeros new_ones new_full": "Write ws.zeros(shape, dtype=x.dtype), or ws.ones or ws.full",
    }),
    "at[]": _rows({
        "mul": "Write multiply(values)",
        "subtract": "Write add(-values)",
        "divide": "Write multiply(1 / values)",
        "power apply": "Write x.at[index].set(f(x[index]))",
    }),
    "Module": _rows({
        "training": "Ask nn.is_training()",
        "register_buffer": "Assign one: self.name = nn.Buffer(array)",
        "register_parameter param": "Assign the array to a field",
        "add_module": "Assign the layer to a field, or collect layers in a list for nn.Sequential(*layers)",
        "state_dict": "Use ws.save(path, model), or dict(ws.tree.leaves_with_path(model))",
        "load_state_dict": "Use model = ws.load(path, like=model)",
        "requires_grad_": "Use model = nn.freeze(model), or nn.unfreeze",
        "zero_grad": "Leave the call out: ws.grad returns new gradients each time",
        "apply": "Give layers weight_init= and bias_init=, or change a model with nn.replace or ws.tree.map",
        "train eval": (
            "There is no mode to set: model(x) is inference, and nn.apply(model, x, train=True, key=key) is training"
        ),
        "parameters named_parameters": (
            "Use ws.tree.leaves(model) or ws.tree.leaves_with_path(model); an optimiser takes the model itself"
        ),
        "to cuda cpu half bfloat16 float double": _DEVICE,
    }),
}  # fmt: skip


class Keyword(NamedTuple):
    parameter: (
        str  # The row applies to the functions that have this parameter. With "", it applies to any that is checked.
    )
    remedy: str


def _keywords(parameter: str, remedies: dict[str, str]) -> dict[str, Keyword]:
    return {name: Keyword(parameter, remedy) for name, remedy in _rows(remedies).items()}


# The keyword arguments that a function does not take. Of the rows for one keyword, the first that applies is used.
KEYWORDS: tuple[dict[str, Keyword], ...] = (
    _keywords("axis", {"dim dims dimension": "Write axis="}),
    _keywords("axes", {"dim dims": "Write axes="}),
    _keywords("keepdims", {"keepdim": "Write keepdims="}),
    _keywords("correction", {"ddof unbiased": "Write correction=1 to divide by n - 1"}),
    _keywords("ddof", {"correction unbiased": "Write ddof=1 to divide by n - 1"}),
    _keywords("ord", {"p": "Write ord="}),
    _keywords("method", {"interpolation": "Write method="}),
    _keywords("rtol", {"rcond tol": "Write rtol="}),
    _keywords("lower", {"upper": "Write lower=True for a lower triangle", "unitriangular": "Write unit_diagonal="}),
    _keywords("upper", {"lower": "Write upper=True for the upper triangle"}),
    _keywords("shape", {"size": "Write shape=", "low": "Write minval=", "high": "Write maxval="}),
    _keywords("learning_rate", {"lr": "Write learning_rate=", "params": "Leave it out: ws.TrainState has the model"}),
    _keywords("b1", {"betas": "Write b1= and b2="}),
    _keywords("static", {"static_argnums static_argnames": "Write static=, with positions or names"}),
    _keywords("donate", {"donate_argnums donate_argnames": "Write donate=, with positions or names"}),
    _keywords("in_axes", {"in_dims": "Write in_axes=", "out_dims": "Write out_axes="}),
    _keywords("", {
        "inplace out": "Leave it out: an array never changes, and the compiler decides what is done in place",
        "requires_grad": "Leave it out: ws.grad differentiates with respect to the argument that it is given",
        "device": "Leave it out, and choose the device with ws.jit(step, device=...)",
        "indices_are_sorted unique_indices unroll precision": "Leave it out: it is a hint for another compiler",
    }),
)  # fmt: skip

# The functions in which other libraries mean something else by a further positional argument than our next option.
SURPLUS = _rows({
    "zeros ones empty full": "Give one shape, and the dtype by name, as in ws.zeros((2, 3), dtype=ws.int32)",
    "flatten": "It flattens every axis. For PyTorch's x.flatten(1), write x.reshape(len(x), -1)",
    "concat stack": "Give the arrays as one list and the axis by name, as in ws.concat([a, b], axis=1)",
})  # fmt: skip

SIZE_CALL = (
    "An Array's size is its number of elements, not a method. Write x.shape[0] for x.size(0), and x.shape for x.size()."
)

TORCH_MODULE = (
    "To compile a step that trains PyTorch's own model and optimiser, put @wholestep.torch.jit on it. To use "
    "{operation}, write the model with wholestep.nn, which has the same layers, and load its weights with ws.load"
)
