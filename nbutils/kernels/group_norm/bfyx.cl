// Planar: x is [batch * channels, positions]. A work-group takes one piece of one channel, and neighbouring
// items read neighbouring positions.

kernel void sum_planar(global const stored *x, global float4 *partials, global float *pivots,
                       ulong positions, uint per_group, uint pieces) {
    local float4 shared[ITEMS];
    uint item = get_local_id(0);
    ulong task = get_group_id(0), row = task / pieces, start = task % pieces * ITEMS * DEPTH + item;
    float pivot = LOAD(x, (row - row % per_group) * positions);
    float4 own = moments_of(x, row * positions + start, ITEMS, turns(start, positions, ITEMS), pivot);
    float4 all = reduce(shared, item, own, 1);
    if (item == 0) partials[task] = all;
    if (start == 0) pivots[row] = pivot;
}

kernel void scale_planar(global const stored *x, global stored *out, global const float4 *coefficients,
                         int silu, ulong positions, uint per_group, uint pieces) {
    ulong task = get_group_id(0), row = task / pieces;
    ulong start = task % pieces * ITEMS * DEPTH + get_local_id(0), at = row * positions + start;
    float4 own = coefficients[row];
    for (uint left = turns(start, positions, ITEMS); left > 0; left--, at += ITEMS)
        STORE(out, at, normalized(LOAD(x, at), own, silu));
}
