"""What the slow scalar operations cost. Every operation that is not listed here is one instruction."""

# The instructions for one vector of float32. A slow instruction counts as many as could have run in its time.
SLOW_OPERATIONS = {
    "div": 6,
    "sqrt": 8,
    # These are the polynomials of `elementary`.
    "exp": 14,
    "expm1": 16,
    "log": 22,
    "log1p": 34,
    "tanh": 22,
    "logistic": 20,
    "erf": 24,
    "sin": 22,
    "cos": 22,
    "atan2": 34,
    "pow": 80,
    "rem": 20,
}
