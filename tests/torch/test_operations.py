"""Each rule agrees with PyTorch, in values and gradients, through the real recording and translation."""

import functools
import math
import re
from pathlib import Path

import pytest
import scipy.special
import torch
from torch.nn import functional as F

import wholestep as ws
import wholestep.torch
from tests.torch import table
from tests.torch.cases import CASES, DISTRIBUTIONS, ERRORS
from tests.torch.samples import check, compiled_call, function_of, noting_rules, op_infos, samples_of
from wholestep.torch._rules.registry import RULES

UNARY = """abs acos acosh asin asinh atan atanh bitwise_not ceil cos cosh digamma erf erfc erfinv exp exp2 expm1 floor
    frac isinf isnan isneginf isposinf lgamma log log10 log1p log2 logical_not logit nan_to_num neg reciprocal round
    rsqrt sgn sigmoid sign signbit sin sinh special.ndtri sqrt square tan tanh trunc
    F.celu F.elu F.hardshrink F.hardsigmoid F.hardtanh F.leaky_relu F.logsigmoid F.relu F.relu6 F.selu F.softplus
    F.softshrink"""
BINARY = """add atan2 bitwise_and bitwise_left_shift bitwise_or bitwise_right_shift bitwise_xor clamp_max clamp_min
    copysign div.floor_rounding div.no_rounding_mode div.trunc_rounding eq floor_divide fmax fmin fmod ge gt hypot le
    logaddexp logical_and logical_or logical_xor lt maximum minimum mul ne nextafter pow remainder rsub
    special.xlog1py sub xlogy"""
OTHERS = """__getitem__ _native_batch_norm_legit _unsafe_masked_index _upsample_bilinear2d_aa addbmm addcdiv addcmul
    addmm addmv all amax amin aminmax any arange argmax argmin baddbmm bincount bmm bucketize cat cdist clamp
    clone constant_pad_nd count_nonzero cummax cummin cumprod cumsum diag diag_embed dot einsum eye fill flip full
    full_like gather grid_sampler_2d index_add index_copy index_fill index_put index_reduce.amax
    index_reduce.mean index_select kthvalue lerp linalg.vector_norm linspace log_softmax logcumsumexp logsumexp long
    masked_fill masked_scatter matmul max.reduction_no_dim max.reduction_with_dim mean median min.reduction_with_dim mm
    mv nansum native_batch_norm new_full new_ones new_zeros norm ones ones_like polygamma.polygamma_n_0 prod put repeat
    roll round.decimals_3 scalar_tensor scatter scatter_add scatter_reduce.amax scatter_reduce.amin scatter_reduce.mean
    scatter_reduce.prod
    scatter_reduce.sum searchsorted select select_scatter slice slice_scatter softmax sort stack std std_mean sum take
    topk torch.ops.aten._safe_softmax.default tril triu unfold var var_mean vdot where zero_ zeros zeros_like
    F.adaptive_avg_pool2d F.adaptive_avg_pool3d F.adaptive_max_pool2d F.adaptive_max_pool3d F.avg_pool1d F.avg_pool2d
    F.avg_pool3d F.batch_norm F.bilinear F.binary_cross_entropy F.binary_cross_entropy_with_logits F.conv1d F.conv2d
    F.conv3d F.conv_transpose1d F.conv_transpose2d F.conv_transpose3d F.cosine_similarity F.cross_entropy F.embedding
    F.embedding_bag F.gelu F.glu F.group_norm F.hardswish F.huber_loss F.instance_norm F.interpolate.bicubic
    F.interpolate.bilinear F.interpolate.linear F.interpolate.nearest F.interpolate.nearest-exact
    F.interpolate.trilinear F.kl_div F.l1_loss F.layer_norm F.linear F.max_pool2d F.max_pool3d
    F.max_unpool2d F.mish F.mse_loss F.nll_loss F.normalize F.one_hot F.pad.circular F.pad.reflect F.pad.replicate
    F.pad.replicate_negative F.pixel_shuffle F.prelu F.rms_norm F.scaled_dot_product_attention F.silu F.smooth_l1_loss
    F.threshold F.unfold"""
UNARY, BINARY, OTHERS = (names.replace("F.", "nn.functional.").split() for names in (UNARY, BINARY, OTHERS))
OPERATIONS = UNARY + BINARY + OTHERS

# The only reasons for which a sample may be left to PyTorch.
REFUSALS = re.compile(
    r"indexes with a mask that may change|without num_classes|mode='bicubic'"
    r"|on integers|interpolates integers|scale_grad_by_freq|aten._unique|sparse|negative eps"
    r"|polygamma of order|recompute_scale_factor"
)


@functools.cache
def check_samples(name, dtype=None, limit=2, device="interpreter"):
    """Returns the rules that were reached. Without a dtype it uses float32, or int64 if the operation has no floats."""
    info, reached = op_infos()[name], set()
    dtype = dtype or (torch.float32 if torch.float32 in info.supported_dtypes("cpu") else torch.int64)
    with noting_rules(reached):
        for sample in samples_of(info, dtype, limit):
            try:
                check(function_of(info), sample.input, *sample.args, on=device, **sample.kwargs)
            except Exception as error:
                if not (isinstance(error, ws.TraceError) and REFUSALS.search(str(error))):
                    error.add_note(f"{name} on {sample.summary()}")
                    raise
    return reached


@functools.cache
def check_case(name):
    torch.manual_seed(0)
    with noting_rules(reached := set()):
        check(*CASES[name]())
    return reached


@functools.cache
def check_distribution(name):
    """The two-sample Kolmogorov-Smirnov test against PyTorch's own draws, at a level of about 1e-7."""
    torch.manual_seed(0)
    with noting_rules(reached := set()):
        ours, _ = compiled_call(DISTRIBUTIONS[name], [like := torch.zeros(4000)])
    theirs = DISTRIBUTIONS[name](like)
    assert (ours.shape, ours.dtype) == (theirs.shape, theirs.dtype) and not torch.equal(ours, theirs)
    ours, theirs = (x.flatten().double().sort().values for x in (ours, theirs))
    below = [torch.searchsorted(x, torch.cat([ours, theirs]), right=True) / len(x) for x in (ours, theirs)]
    assert (below[0] - below[1]).abs().max() < 2.9 * math.sqrt(2 / len(ours))
    return reached


def quick_limit(name):
    return 2 if name in OTHERS else 1


@pytest.mark.parametrize("name", OPERATIONS)
def test_it_agrees_on_a_few_of_pytorchs_samples(name):
    assert check_samples(name, limit=quick_limit(name))


@pytest.mark.parametrize("name", CASES)
def test_it_agrees_where_pytorch_has_no_sample(name):
    assert check_case(name)


@pytest.mark.parametrize("name", DISTRIBUTIONS)
def test_random_numbers_have_pytorchs_distribution(name):
    assert check_distribution(name)


@pytest.mark.slow
def test_ctc_loss_agrees_on_pytorchs_long_samples():
    """In float32 the logarithms of these probabilities, near -150, leave each library's gradient only four digits."""
    assert check_samples("nn.functional.ctc_loss", torch.float64, limit=4)


def test_every_rule_is_checked():
    reached = [check_samples(name, limit=quick_limit(name)) for name in OPERATIONS]
    assert not set(RULES).difference(*reached, *map(check_case, CASES), *map(check_distribution, DISTRIBUTIONS))


@pytest.mark.parametrize("name", ERRORS)
def test_what_pytorch_rejects_is_rejected_by_a_compiled_step(name):
    function, good, bad = ERRORS[name]
    step = wholestep.torch.jit(function, strict=True, device="interpreter")
    for _ in range(3):
        step(torch.tensor(good))
    assert step._economy.compiled_calls == 1
    with pytest.raises((RuntimeError, IndexError)) as expected:
        function(torch.tensor(bad))
    with pytest.raises(expected.type, match=re.escape(str(expected.value)[:30])):
        step(torch.tensor(bad))


def test_a_fixed_mask_may_choose_rows_and_is_noticed_when_it_changes():
    mask, x = torch.tensor([False, False, False]), torch.randn(3, 2)
    step = wholestep.torch.jit(lambda x: x[mask] * 2, strict=True, device="interpreter")
    for place in range(3):
        before = step._economy.compiled_calls
        for _ in range(3):
            assert torch.equal(step(x), x[mask] * 2)
        assert step._economy.compiled_calls > before
        mask[place] = True


def test_sizes_that_pytorch_reads_straight_from_memory_are_not_frozen():
    with pytest.raises(ws.TraceError, match="tensor_split its sizes in a tensor"):
        compiled_call(lambda x, at: x.tensor_split(at)[0].sum(), [torch.ones(4), torch.tensor([1])])


def test_a_factor_that_only_some_of_pytorchs_kernels_use_is_left_to_them():
    with pytest.raises(ws.TraceError, match="recompute_scale_factor"):
        compiled_call(lambda x: F.interpolate(x, scale_factor=2.1), [torch.ones(1, 2, 7, 6)])
    check(F.interpolate, torch.randn(1, 2, 7, 6, requires_grad=True), scale_factor=2.1, recompute_scale_factor=True)


def test_a_permutation_and_a_sample_without_replacement_repeat_nothing():
    def draw(weights):
        return torch.randperm(50), torch.multinomial(weights, 25)

    (order, chosen), _ = compiled_call(draw, [torch.arange(50.0) % 2])
    assert sorted(order.tolist()) == list(range(50)) != order.tolist()
    assert sorted(chosen.tolist()) == list(range(1, 50, 2))


def test_dropout_and_its_gradient_use_one_mask():
    def step(x):
        y = F.dropout(x, 0.25)
        return y.detach(), torch.autograd.grad(y.sum(), x)[0]

    (y, gradient), _ = compiled_call(step, [torch.ones(100, requires_grad=True)])
    assert torch.equal(y, gradient) and y.unique().tolist() == pytest.approx([0, 4 / 3])


def test_the_documented_list_is_current():
    page = Path(__file__).parents[2] / "docs" / "torch-operations.md"
    assert page.read_text().endswith(table.text()), "Run python -m tests.torch.table"


@pytest.mark.slow
@pytest.mark.parametrize("name", OPERATIONS)
def test_it_agrees_on_more_samples_and_dtypes(name):
    check_samples(name, limit=6)
    # Coarse dtypes have ties, which PyTorch breaks in any order. It also finds a grid's positions in bfloat16 itself.
    coarse = (
        () if name in ("sort", "topk", "kthvalue", "grid_sampler_2d") else (torch.bfloat16, torch.int64, torch.bool)
    )
    for dtype in (torch.float64, *coarse):
        check_samples(name, dtype, limit=1)


@pytest.mark.slow
@pytest.mark.parametrize("name", UNARY + BINARY)
def test_it_agrees_at_zeros_infinities_and_nan(name):
    info, values = op_infos()[name], torch.tensor([math.nan, math.inf, -math.inf, 0, -0.0, 1, -1, 0.5, -2.5, 3])
    if torch.float32 not in info.supported_dtypes("cpu"):
        values = torch.tensor([0, 1, -1, 5, 31, 64, -(2**63), 2**63 - 1])
    operands = [values] if name in UNARY else [values[:, None], values]
    mode = {"rounding_mode": name[4:9]} if name.startswith(("div.floor", "div.trunc")) else {}
    check(info.op, *operands, **mode)


@pytest.mark.slow
@pytest.mark.parametrize("name", OTHERS[::4])
def test_machine_code_agrees_on_a_sample(name):
    check_samples(name, limit=1, device="cpu")


def test_a_beta_draw_moves_with_its_quantile():
    grid = torch.tensor([0.2, 1, 7, 3000], dtype=torch.float64)
    a, b, share = (x.numpy() for x in torch.meshgrid(grid, grid, grid.new_tensor([0.1, 0.5, 0.8]), indexing="ij"))
    x, higher, lower = (scipy.special.betaincinv(a * factor, b, share) for factor in (1, 1 + 1e-5, 1 - 1e-5))
    slope, _ = compiled_call(torch._dirichlet_grad, [torch.tensor(part) for part in (x, a, a + b)])
    torch.testing.assert_close(slope, torch.tensor((higher - lower) / (2e-5 * a) / (1 - x)), rtol=1e-4, atol=0)
