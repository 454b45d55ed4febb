"""The numbers that both repairs work within."""

FLOAT16_MAX = 65504.0
SMALLEST_NORMAL = 2.0**-14  # below it float16 loses digits, and below 2⁻²⁵ it holds only zero
MASK_FILL = -8192  # libraries fill with -10,000, -65,504, -1e9 or the lowest float32
SAME_FUNCTION = 1e-3  # float32's own rounding stays far below this; a wrong rule would not
SAFE_PEAK = 2.0**13  # an eighth of the range, which leaves a margin for other inputs
