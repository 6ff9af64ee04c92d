"""Each lowered operation against torch, in real machine code, on seeded random tensors."""

import math
import random
import zlib

import pytest
import torch
from torch.nn import functional as F

from a2c_ppo_acktr.engines.cpu.decompositions import DECOMPOSITIONS
from a2c_ppo_acktr.engines.cpu.indexing import INDEXING
from a2c_ppo_acktr.engines.cpu.lower import Lowering
from a2c_ppo_acktr.engines.cpu.primitives import PRIMITIVES
from a2c_ppo_acktr.engines.cpu.products import PRODUCTS
from tests.support.engines import compiled, recorded

FLOATS = [torch.float32, torch.float32, torch.float64]
WHOLE = [torch.int64, torch.int32, torch.int16, torch.int8, torch.uint8]
NUMBERS, ANY = FLOATS + WHOLE, [*FLOATS, *WHOLE, torch.bool]
SINGLE = [torch.float32]
ODD = [math.nan, math.inf, -math.inf, 0.0, -0.0, 1.0, -1.0, 2.0, 1e-12, -88.5, 88.6, 1e7]
TRIALS = 4


class Draw:
    def __init__(self, name):
        self.random = random.Random(name)
        torch.manual_seed(zlib.crc32(name.encode()))

    def shape(self, least=0):
        sizes = [1, 2, 3, 5, 16, 19, 40]
        return [self.random.choice(sizes) for _ in range(self.random.randint(least, 3))]

    def tensor(self, shape, dtypes=SINGLE, odd=True):
        """Its axes lie in memory in any order, with gaps, and after an offset."""
        dtype, order = self.random.choice(dtypes), self.random.sample(range(len(shape)), len(shape))
        steps = [self.random.choice([1, 1, 2]) for _ in shape]
        values = 3 * torch.randn(
            [1 + shape[axis] * steps[axis] for axis in order], dtype=torch.float64
        )
        if odd and dtype.is_floating_point:
            specials = torch.tensor(ODD)[torch.randint(len(ODD), values.shape)]
            values = values.where(torch.rand(values.shape) > 0.15, specials)
        values = (values if dtype.is_floating_point else values.long()).to(dtype)
        values = values.permute([order.index(axis) for axis in range(len(shape))])
        return values[tuple(slice(1, None, step) for step in steps)]

    def smaller(self, shape):
        """A shape that broadcasts to this one."""
        kept = shape[self.random.randint(0, len(shape)) // 2 :]
        return [self.random.choice([size, size, 1]) for size in kept]

    def indices(self, shape, size, low=0):
        return torch.randint(low, size, shape)


def elementwise(function, count=1, dtypes=FLOATS):
    def case(draw):
        shape = draw.shape()
        others = [draw.tensor(draw.smaller(shape), dtypes) for _ in range(count - 1)]
        return function, [draw.tensor(shape, dtypes), *others]

    return case


def along_an_axis(function, dtypes=FLOATS, odd=True):
    def case(draw):
        x = draw.tensor(draw.shape(1), dtypes, odd)
        axis, keep = draw.random.randrange(-x.dim(), x.dim()), draw.random.random() < 0.5
        return lambda x: function(x, axis, keep), [x]

    return case


def with_gradients(function):
    """Also returns the gradient of each float argument."""

    def both(*arguments):
        arguments = [x.detach().requires_grad_(x.is_floating_point()) for x in arguments]
        result = function(*arguments)
        leaves = [each for each in arguments if each.requires_grad]
        return result, torch.autograd.grad(
            result, leaves, torch.arange(result.numel()).view(result.shape).cos()
        )

    return both


def layer(function):
    return lambda draw: (with_gradients(function), [draw.tensor(draw.shape(1), odd=False)])


def product(draw):
    m, n, k = (draw.random.choice([1, 2, 7, 16, 33, 70]) for _ in range(3))
    shapes = [n], [m, k], [k, n]
    function = with_gradients(lambda c, a, b: torch.addmm(c, a, b, beta=0.5, alpha=2))
    return function, [draw.tensor(each, odd=False) for each in shapes]


def batched_product(draw):
    count, m, n, k = (draw.random.choice([1, 3, 18]) for _ in range(4))
    shapes = [count, m, n], [count, m, k], [count, k, n]
    return torch.baddbmm, [draw.tensor(each) for each in shapes]


def convolution(draw):
    choose = draw.random.choice
    channels, filters, kernel = (
        choose([1, 3, 16]),
        choose([1, 5, 32]),
        (choose([1, 3]), choose([2, 3])),
    )
    options = {"stride": choose([1, 2]), "padding": (choose([0, 1]), 1), "dilation": choose([1, 2])}
    shapes = [choose([1, 3]), channels, 9, 7], [filters, channels, *kernel], [filters]
    function = with_gradients(lambda *x: F.conv2d(*x, **options) / 30)
    return function, [draw.tensor(each, odd=False) for each in shapes]


def layer_norm(draw):
    shape = [*draw.shape(), 19]
    function = with_gradients(lambda x, weight, bias: F.layer_norm(x, [19], weight, bias))
    return function, [draw.tensor(each, odd=False) for each in (shape, [19], [19])]


def attention(draw):
    shape = [2, draw.random.choice([1, 3]), draw.random.choice([1, 5, 17]), 8]
    function = with_gradients(lambda *x: F.scaled_dot_product_attention(*x, is_causal=True))
    return function, [draw.tensor(shape, odd=False) / 3 for _ in range(3)]


def lookup(function, like_gather, has_values):
    def case(draw):
        x = draw.tensor(draw.shape(1), ANY, odd=False)
        axis = draw.random.randrange(x.dim())
        count = draw.random.randint(1, x.shape[axis])
        shape = [count if each == axis else size for each, size in enumerate(x.shape)]
        index = torch.rand(x.shape).argsort(axis).narrow(axis, 0, count)  # no two writes collide
        index = index if like_gather else torch.randperm(x.shape[axis])[:count]
        index = index // 2 if "add" in function.__name__ else index
        values = [draw.tensor(shape, [x.dtype], odd=False)] * has_values
        return lambda x, *rest: function(x.clone(), axis, *rest), [x, index, *values]

    return case


def advanced_index(draw):
    x = draw.tensor([5, 3, 19, 2], ANY)
    first, second = draw.indices([4, 1], 5, -5), draw.indices([3], 2, -2)
    return lambda x, i, j: (x[i, j], x[i, :, j], x[:, :, i, j], x[..., j]), [x, first, second]


def index_put(draw):
    def put(x, index, values):
        x, total = x.clone(), x.index_put((index % 3,), values, accumulate=True)
        x[index] = values
        x[x > 2] = -1
        return x, total

    return put, [draw.tensor([19, 5], odd=False), torch.randperm(19)[:7] - 19, draw.tensor([5])]


def in_place(draw):
    def change(x, y):
        x = x.clone()
        x[1:].mul_(y[:-1]).add_(y[1:], alpha=3)
        x[:-1] += x[1:] * 2
        torch.sub(x, y, out=x)
        x[0].fill_(y.flatten()[0]), x[-1].zero_()
        return x

    shape = [7, *draw.shape()[:2]]
    return change, [draw.tensor(shape), draw.tensor(shape)]


def creation(x):
    made = [x.new_zeros(2), x.new_ones(2), x.new_full((2,), 3), torch.full_like(x, 2)]
    made += [torch.zeros_like(x), torch.ones_like(x), torch.zeros(3), torch.ones(3)]
    made += [torch.full((3,), 0.1), torch.arange(3, 20, 2), torch.arange(0.5, 9, 0.7), torch.eye(3)]
    return [*made, torch.tensor([1.0, 2.0]).add_(1), torch.linspace(-5, 5, 21), x.new_empty(0)]


def adam(draw):
    def step(weight, gradient, mean, square):
        state = [[each.contiguous().clone()] for each in (weight, gradient, mean, square.abs())]
        options = {"beta1": 0.9, "beta2": 0.999, "eps": 1e-5, "weight_decay": 0.0}
        options |= {"lr": torch.tensor(0.1), "amsgrad": False, "maximize": False}
        torch._fused_adam_(*state, [], [torch.tensor(count)], **options)
        return state

    shape, count = draw.shape(1), draw.random.choice([1.0, 30.0, 1e5])
    return step, [draw.tensor(shape, odd=False) for _ in range(4)]


def foreach(*tensors):
    sums = torch._foreach_add(tensors, [1.0, 2.0])
    torch._foreach_addcdiv_(sums, tensors, torch._foreach_exp(tensors), 0.5)
    return sums, torch._foreach_norm(tensors)


def nonzero(x):
    return x.masked_fill(x == 0, 1)


CASES = {
    **{
        name: elementwise(getattr(torch, name))
        for name in [
            "sqrt",
            "rsqrt",
            "exp",
            "expm1",
            "log",
            "log1p",
            "tanh",
            "sin",
            "cos",
            "sigmoid",
            "reciprocal",
            "isnan",
            "isfinite",
            "nan_to_num",
            "floor",
            "ceil",
            "trunc",
            "round",
            "sgn",
            "relu",
            "square",
        ]
    },
    **{
        name: elementwise(getattr(torch, name), 1, SINGLE)
        for name in [
            "erf",
            "erfc",
            "lgamma",
            "digamma",
            "atan",
            "asin",
            "acos",
            "tan",
            "atanh",
            "log2",
            "log10",
        ]
    },
    **{name: elementwise(getattr(torch, name), 1, NUMBERS) for name in ("neg", "abs", "sign")},
    **{
        name: elementwise(getattr(torch, name), 2, ANY)
        for name in [
            "add",
            "mul",
            "div",
            "maximum",
            "minimum",
            "lt",
            "le",
            "gt",
            "ge",
            "eq",
            "ne",
            "logical_and",
            "logical_or",
            "logical_xor",
        ]
    },
    **{
        name: elementwise(getattr(torch, f"bitwise_{name}"), 2, [*WHOLE, torch.bool])
        for name in ("and", "or", "xor")
    },
    "not": elementwise(lambda x: (~x, x.logical_not()), 1, [*WHOLE, torch.bool]),
    "sub": elementwise(lambda a, b: (a - b, torch.rsub(a, b, alpha=2), 3 - a), 2, NUMBERS),
    "numbers": elementwise(lambda x: (x * 2.5, x + 3, x / 7, x > 1.5, x == 2), 1, ANY),
    "convert": elementwise(lambda x: [x.to(each) for each in ANY], 1, [*WHOLE, torch.bool]),
    "convert floats": elementwise(lambda x: [x.nan_to_num(0, 0, 0).to(t) for t in ANY[1:5]]),
    "fmod": elementwise(lambda a, b: (a.fmod(nonzero(b)), a % nonzero(b), a % 3), 2, NUMBERS),
    "floor_divide": elementwise(
        lambda a, b: (a // nonzero(b), a.div(nonzero(b), rounding_mode="trunc"), a // 3), 2, NUMBERS
    ),
    "pow": elementwise(lambda a, b: (a**b, 1.5**b, *(a**n for n in (0, 3, 0.5, -2, 1.7))), 2),
    "atan2": elementwise(torch.atan2, 2, SINGLE),
    "log_ndtr": elementwise(torch.special.log_ndtr, 1, SINGLE),
    "trigamma": elementwise(lambda x: (x.abs() + 0.1).polygamma(1), 1, SINGLE),
    "clamp": elementwise(
        lambda x, a, b: (x.clamp(a, b), x.clamp_min(1), x.clamp_max(2)), 3, NUMBERS
    ),
    "where": elementwise(
        lambda c, a, b: (torch.where(c > 0, a, b), a.masked_fill(a > 1, 2)), 3, ANY
    ),
    "lerp": elementwise(
        lambda *x: torch.lerp(*(each.nan_to_num(0, 0, 0).clamp(-9, 9) for each in x)), 3, SINGLE
    ),
    "addcmul": elementwise(lambda *x: (torch.addcmul(*x), torch.addcdiv(*x)), 3, SINGLE),
    "creation": elementwise(creation, 1, ANY),
    "sum": along_an_axis(lambda x, *where: (x.sum(*where), x.sum()), ANY, odd=False),
    "sum of odd values": along_an_axis(lambda x, *where: x.clamp(min=0).sum(*where)),
    "mean": along_an_axis(
        lambda x, *where: (
            x.mean(*where),
            x.mean(),
            x.var(None, correction=0),
            x.std(where[0], correction=0),
        ),
        odd=False,
    ),
    "prod": along_an_axis(lambda x, *where: (x / 3).prod(*where), odd=False),
    "amax": along_an_axis(lambda x, *where: (x.amax(*where), x.amin(*where), x.max()), ANY),
    "max": along_an_axis(lambda x, *where: (*x.max(*where), *x.min(*where)), NUMBERS),
    "argmax": along_an_axis(lambda x, *w: (x.argmax(*w), x.argmin(*w), x.argmax()), NUMBERS),
    "any": along_an_axis(
        lambda x, *w: ((x > 4).any(*w), (x > -4).all(*w), x.bool().all()), NUMBERS
    ),
    "norm": along_an_axis(lambda x, *w: [x.norm(p, *w) for p in (0, 1, 2, 3, math.inf)], odd=False),
    "cumsum": along_an_axis(lambda x, axis, _: (x.cumsum(axis), x.flip(axis)), ANY, odd=False),
    "cat": along_an_axis(
        lambda x, i, _: (torch.cat([x, x.float()], i), torch.stack([x, x], i)), ANY
    ),
    "softmax of odd values": along_an_axis(lambda x, i, _: (x.softmax(i), x.log_softmax(i))),
    **{
        name: layer(getattr(F, name))
        for name in [
            "relu",
            "elu",
            "selu",
            "silu",
            "gelu",
            "leaky_relu",
            "softplus",
            "mish",
            "hardtanh",
        ]
        if name != "relu"
    },
    "relu layer": layer(F.relu),
    "tanh layer": layer(lambda x: x.tanh() + x.sigmoid()),
    "softmax": layer(lambda x: x.softmax(-1) + x.log_softmax(0)),
    "slices": layer(lambda x: x[..., ::2].sum() * x[0] + F.pad(x, (1, 2))[0, ...].sum()),
    "huber": layer(lambda x: F.huber_loss(x, x.detach() / 2) + F.mse_loss(x, x.detach() / 3)),
    "addmm": product,
    "baddbmm": batched_product,
    "convolution": convolution,
    "layer_norm": layer_norm,
    "attention": attention,
    "index_select": lookup(torch.index_select, False, False),
    "gather": lookup(torch.gather, True, False),
    **{
        name: lookup(getattr(torch.Tensor, name), "scatter" in name, True)
        for each in ("index_copy", "index_add", "scatter", "scatter_add")
        for name in (each, f"{each}_")
    },
    "index": advanced_index,
    "index_put": index_put,
    "embedding": lambda draw: (
        with_gradients(lambda table, ids: F.embedding(ids, table) + F.one_hot(ids, 7)),
        [draw.tensor([7, 7], odd=False), draw.indices(draw.shape(), 7)],
    ),
    "batch_norm": lambda draw: (
        with_gradients(lambda x, w: F.batch_norm(x, None, None, w, None, training=True)),
        [draw.tensor(each, odd=False) for each in ([19, 5], [5])],
    ),
    "upsample": lambda draw: (
        lambda x: F.interpolate(x, scale_factor=2),
        [draw.tensor([2, 3, 4, 5])],
    ),
    "flip of no axis": elementwise(lambda x: x.flip([]).add_(1) - x),
    "in place": in_place,
    "adam": adam,
    "foreach": elementwise(
        lambda *x: foreach(*(each.nan_to_num(0, 0, 0).clamp(-9, 9) for each in x)), 2
    ),
}


def examples(name):
    draw = Draw(name)
    return [CASES[name](draw) for _ in range(TRIALS)]


@pytest.mark.parametrize("name", CASES)
def test_it_matches_torch(name):
    for function, tensors in examples(name):
        call, program = compiled(lambda function=function, tensors=tensors: function(*tensors))
        assert not program.left_to_torch
        torch.testing.assert_close(
            call(),
            function(*tensors),
            rtol=2e-5,
            atol=2e-4 if name in SUMS else 1e-6,
            equal_nan=True,
        )


SUMS = {
    "sum",
    "mean",
    "cumsum",
    "addmm",
    "baddbmm",
    "convolution",
    "layer_norm",
    "slices",
    "attention",
}


def test_every_operation_in_the_tables_has_a_case(monkeypatch):
    seen, dispatch = set(), Lowering.__torch_dispatch__

    def noting(self, function, *rest):
        seen.add(function.overloadpacket.__name__)
        return dispatch(self, function, *rest)

    monkeypatch.setattr(Lowering, "__torch_dispatch__", noting)
    for name in CASES:
        function, tensors = examples(name)[0]
        Lowering(recorded(lambda: function(*tensors)).tape)  # noqa: B023
    listed = {*PRIMITIVES, *DECOMPOSITIONS, *INDEXING, *PRODUCTS} - {
        "true_divide",
        "prims::div",
        "lift_fresh",
    }
    assert {name for name in listed - seen if "empty" not in name} == set()
