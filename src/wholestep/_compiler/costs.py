"""What the slow scalar operations cost. Every operation that is not listed here is one instruction."""

# The C library works on one element at a time, so a vector takes this many instructions for each of its lanes.
LIBRARY_CALL_INSTRUCTIONS = 60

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
    **dict.fromkeys(("sin", "cos", "pow", "atan2", "rem"), LIBRARY_CALL_INSTRUCTIONS),
}
