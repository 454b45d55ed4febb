// Blocked: x is [batch, blocks, positions, 16]. A work-group takes one piece of one block, and neighbouring
// items read neighbouring channels. Each of the 16 lanes is reduced by itself, because a block may hold
// several groups, or parts of them. With other strides, the same kernels serve channels_last.

#define LANES 16
#define ROWS (ITEMS / LANES)
#define LAYOUT ulong positions, uint per_group, uint pieces, uint channels, \
               ulong sample_stride, ulong block_stride, ulong position_stride
#define PLACE(channel, position) \
    (sample * sample_stride + (channel) / LANES * block_stride + (position) * position_stride + (channel) % LANES)
#define FIND_TASK \
    uint item = get_local_id(0), blocks = (channels + LANES - 1) / LANES; \
    ulong task = get_group_id(0), piece = task % pieces, sample = task / pieces / blocks; \
    uint channel = task / pieces % blocks * LANES + item % LANES; \
    ulong start = piece * ROWS * DEPTH + item / LANES, row = sample * channels + channel

kernel void sum_blocked(global const stored *x, global float4 *partials, global float *pivots, LAYOUT) {
    local float4 shared[ITEMS];
    FIND_TASK;
    bool padding = channel >= channels;
    float pivot = padding ? 0.0f : LOAD(x, PLACE(channel - channel % per_group, 0));
    uint count = padding ? 0 : turns(start, positions, ROWS);
    float4 own = moments_of(x, PLACE(channel, start), ROWS * position_stride, count, pivot);
    float4 all = reduce(shared, item, own, LANES);
    if (item < LANES && !padding) partials[row * pieces + piece] = all;
    if (start == 0 && !padding) pivots[row] = pivot;
}

kernel void scale_blocked(global const stored *x, global stored *out, global const float4 *coefficients,
                          int silu, LAYOUT) {
    FIND_TASK;
    bool padding = channel >= channels;
    if (padding && position_stride == channels) return;  // channels_last has none
    float4 own = padding ? 0.0f : coefficients[row];
    ulong at = PLACE(channel, start);
    for (uint left = turns(start, positions, ROWS); left > 0; left--, at += ROWS * position_stride)
        STORE(out, at, padding ? 0.0f : normalized(LOAD(x, at), own, silu));
}
