"""The coefficients of the polynomials in `elementary`, lowest power first, and the constants that go with them.

Those that are written out are fits at Chebyshev nodes on the stated intervals. The others are Taylor series.
"""

import math
from typing import NamedTuple

import numpy as np

from wholestep._graph.core import DType

Coefficients = tuple[float, ...]


class Precision(NamedTuple):
    """What the elementary functions need to know about one floating dtype."""

    integer: DType  # of the same width
    fraction_bits: int
    bias: int  # of the exponent
    ln2: tuple[float, float]  # as a sum, whose first term is so short that its product with an exponent is exact
    half_pi: tuple[float, float, float]  # as a sum
    max_angle: float  # up to which those three terms are enough to reduce an angle
    tanh_limit: float  # beyond which tanh rounds to 1
    exp: Coefficients  # (exp(r) - 1 - r) / r**2, for |r| <= 0.35
    sin: Coefficients  # (sin(r) - r) / r**3 in r**2, for |r| a little beyond pi / 4
    cos: Coefficients  # (cos(r) - 1) / r**2 in r**2, likewise
    atan: Coefficients  # (atan(t) - t) / t**3 in t**2, for |t| <= 1


# fmt: off
PRECISIONS = {
    np.dtype(np.float32): Precision(
        integer=np.dtype(np.int32), fraction_bits=23, bias=127,
        ln2=(0.693359375, math.log(2) - 0.693359375),
        half_pi=(1.5707963705062866, -4.371138828673793e-08, -1.7151245100058819e-15),
        max_angle=2.0**20,
        tanh_limit=10.0,
        exp=(0.49999997, 0.16666539, 0.041667223, 0.00836717337, 0.00138823898),
        sin=(-0.166666642, 0.00833260454, -0.000195585031),
        cos=(-0.5, 0.0416666456, -0.00138872699, 2.44246148e-05),
        atan=(
            -0.333333313, 0.199997395, -0.142785683, 0.110337645, -0.0865688026, 0.0625016913, -0.0358715393,
            0.0135077713, -0.00238699722,
        ),
    ),
    np.dtype(np.float64): Precision(
        integer=np.dtype(np.int64), fraction_bits=52, bias=1023,
        ln2=(0.6931471803691238, 1.9082149292705877e-10),
        half_pi=(1.5707963267948966, 6.123233995736766e-17, -1.4973849048591698e-33),
        max_angle=2.0**40,
        tanh_limit=20.0,
        exp=tuple(1 / math.factorial(power) for power in range(2, 14)),
        sin=(
            -0.16666666666666666, 0.008333333333333331, -0.000198412698412641, 2.7557319218602575e-06,
            -2.5052105981350752e-08, 1.6058492556729892e-10, -7.584436884170301e-13,
        ),
        cos=(
            -0.5, 0.04166666666666663, -0.0013888888888879136, 2.480158729244238e-05, -2.755731513986505e-07,
            2.0875820392919242e-09, -1.1364159788213591e-11,
        ),
        atan=(
            -0.3333333333333333, 0.19999999999999554, -0.14285714285648404, 0.11111111107234799, -0.09090908969557403,
            0.07692305354678655, -0.06666636435777692, 0.05882074956371294, -0.05261265735709454, 0.04752086773576656,
            -0.04308119655330471, 0.03872640214042632, -0.033750132001619734, 0.027567942297344678,
            -0.020238706986393514, 0.012756172907694298, -0.006575683344151699, 0.002622977891906089,
            -0.0007518472526973822, 0.0001368724853148122, -1.1832505417555692e-05,
        ),
    ),
}

# (log(1 + f) - f) / f**2, for -0.293 <= f <= 0.415
LOG_SINGLE = (
    -0.499999911, 0.333339512, -0.250017613, 0.199620217, -0.165702805, 0.14918308, -0.143095076, 0.0873645097,
)
# (2 * atanh(s) - 2 * s) / s**3 in s**2, for |s| <= 0.172
LOG_DOUBLE = tuple(2 / power for power in range(3, 27, 2))

# erf(x) / x as a ratio of polynomials in x**2, for |x| <= 3.92, beyond which it rounds to 1
ERF_ABOVE_SINGLE = (1.12837911, 0.190404743, 0.0527485013, 0.00376554485, 0.000284881447, 2.05010497e-06)
ERF_BELOW_SINGLE = (1.0, 0.50207454, 0.114108406, 0.0149690723, 0.00116251863, 3.80918318e-05)
# erf(x) / x in x**2, for |x| <= 1
ERF_DOUBLE = (
    1.1283791670955126, -0.37612638903183543, 0.11283791670945006, -0.02686617064323777, 0.0052239776071164225,
    -0.0008548325975389692, 0.00012055294904839707, -1.492473690741966e-05, 1.6447424703317362e-06,
    -1.6208483801871705e-07, 1.3720064546777686e-08, -7.795898827002142e-10,
)
# erfc(x) * exp(x**2) in (x - 3) / (x + 3), for 1 <= x <= 6, beyond which erf rounds to 1
ERFC_DOUBLE = (
    0.17900115118138996, -0.3262335600430372, 0.24560380171233487, -0.15011593650077898, 0.07166583719747308,
    -0.024392499318915004, 0.004269136356961225, 0.0007077464666941425, -0.0005970624964924544, 4.525434558991009e-05,
    6.406279226046039e-05, -1.2845780030775907e-05, -8.00978093907608e-06, 2.0135111426447427e-06,
    1.275581894962448e-06, 3.381355142042937e-09,
)

# A power of float32 is computed in float64, where these two are good to 36 bits.
# 2 * atanh(s) / (s * log(2)) in s**2, for |s| <= 0.172
LOG2_FOR_POWERS = (2.8853900817900064, 0.96179667342523, 0.5770835713773625, 0.41167342520224887, 0.3407186665934361)
# (2**r - 1) / r, for |r| <= 0.5
EXP2_FOR_POWERS = (
    0.6931471805568324, 0.24022650695888503, 0.055504109063258665, 0.00961812913523614, 0.0013333478473685416,
    0.00015403475186530786, 1.5303700711365693e-05, 1.325080551750225e-06,
)
# fmt: on
