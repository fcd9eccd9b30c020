"""The kinds of operation that the passes tell apart, by the name of their primitive."""


def _names(text: str) -> frozenset[str]:
    return frozenset(text.split())


# Each element of the result comes from the same element of each operand.
ELEMENTWISE = _names(
    """abs add add_any and atan2 cbrt ceil clamp conj convert_element_type cos div eq erf erf_inv
    erfc exp exp2 expm1 floor ge gt imag integer_pow is_finite le log log1p logistic lt max min mul
    ne neg nextafter not or pow real reduce_precision rem round rsqrt select_n shift_left
    shift_right_arithmetic shift_right_logical sign sin sqrt square sub tan tanh xor"""
)
IDENTITIES = _names("copy name reshard stop_gradient")
VIEWS = IDENTITIES | _names("reshape squeeze")
GENERATORS = _names("broadcast_in_dim iota")
REDUCTIONS = _names("argmax argmin reduce_and reduce_max reduce_min reduce_or reduce_sum")
CONTRACTIONS = _names("conv_general_dilated dot_general")
UPDATES = _names("dynamic_update_slice scatter scatter-add")
# The leading axes of the keys are the leading axes of the result.
RANDOM = _names("random_bits random_split random_unwrap random_wrap")
# Code that JAX cannot see into, and so cannot vouch for on operands that were not meant for it.
FOREIGN = _names("ffi_call pallas_call pure_callback")
REARRANGEMENTS = _names(
    "bitcast_convert_type concatenate dynamic_slice gather pad rev slice split stack transpose"
)
