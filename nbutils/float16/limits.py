"""float16's range, and the thresholds that both back ends use."""

FLOAT16_MAX = 65504.0
SMALLEST_NORMAL = 2.0**-14  # below it float16 loses digits, and below 2⁻²⁵ it holds only zero
SAME_FUNCTION = 1e-3  # how far a repair may move the float32 outputs; float32's own rounding is far below it
SAFE_PEAK = 2.0**13  # an eighth of the range, which leaves a margin for other inputs
