// What both layouts share. The host defines ITEMS, the work-group size, and the storage type.
// Arithmetic is float32 throughout: many GPUs have no float64, and a float16 sum overflows.

#if defined(STORE_float16)
typedef half stored;
#define LOAD(p, i) vload_half(i, p)
#define STORE(p, i, v) vstore_half_rte(v, i, p)
#elif defined(STORE_bfloat16)
typedef ushort stored;
#define LOAD(p, i) as_float((uint)(p)[i] << 16)
#define STORE(p, i, v) ((p)[i] = to_bfloat16(v))
ushort to_bfloat16(float v) {
    uint bits = as_uint(v);
    return isnan(v) ? 0x7FC0 : (bits + 0x7FFF + (bits >> 16 & 1)) >> 16;
}
#else
typedef float stored;
#define LOAD(p, i) (p)[i]
#define STORE(p, i, v) ((p)[i] = (v))
#endif

// Moments are (count, mean, sum of squared distances from the mean). The mean is counted from the group's
// first value, its pivot, so that a large mean does not use up its digits.
float4 merge(float4 a, float4 b) {
    float count = a.x + b.x, share = b.x / fmax(count, 1.0f), gap = b.y - a.y;
    return (float4)(count, a.y + gap * share, a.z + b.z + gap * (gap * (a.x * share)), 0.0f);
}

// One work-item's values: x[first], x[first + step], ... They are few, so little can cancel.
float4 moments_of(global const stored *x, ulong first, ulong step, uint count, float pivot) {
    if (count == 0) return 0.0f;
    float own_pivot = LOAD(x, first), total = 0.0f, squares = 0.0f;
    for (uint i = 1; i < count; i++) {
        float distance = LOAD(x, first + i * step) - own_pivot;
        total += distance;
        squares += distance * distance;
    }
    float offset = total / count;
    return (float4)(count, (own_pivot - pivot) + offset, squares - total * offset, 0.0f);
}

// A tree over the work-group. Afterwards, item i < lanes holds what items i, i + lanes, ... held.
float4 reduce(local float4 *shared, uint item, float4 own, uint lanes) {
    shared[item] = own;
    for (uint apart = ITEMS / 2; apart >= lanes; apart /= 2) {
        barrier(CLK_LOCAL_MEM_FENCE);
        if (item < apart) shared[item] = merge(shared[item], shared[item + apart]);
    }
    return shared[item];
}

// How many of start, start + step, ... lie before `stop`, up to DEPTH.
uint turns(ulong start, ulong stop, uint step) {
    return start < stop ? min((stop - start + step - 1) / step, (ulong)DEPTH) : 0;
}

// One work-group for each group of each sample. `partials` is [batch, channels, pieces], so a group's are
// adjacent whichever blocks its channels were in. Writes (centre, scale, shift) for each channel.
kernel void combine(global const float4 *partials, global const float *pivots, global const float *weight,
                    global const float *bias, global float4 *coefficients, uint channels, uint per_group,
                    uint pieces, float eps) {
    local float4 shared[ITEMS];
    uint item = get_local_id(0);
    ulong first = get_group_id(0) * (ulong)per_group, count = (ulong)per_group * pieces;
    float4 own = 0.0f;
    for (ulong i = item; i < count; i += ITEMS) own = merge(own, partials[first * pieces + i]);
    reduce(shared, item, own, 1);
    barrier(CLK_LOCAL_MEM_FENCE);
    float4 all = shared[0];
    float pivot = pivots[first], centre = pivot + all.y, remainder = (pivot - centre) + all.y;
    float inverse = 1.0f / sqrt((all.z < 0.0f ? 0.0f : all.z) / all.x + eps);
    for (ulong row = first + item; row < first + per_group; row += ITEMS) {
        float scale = inverse * weight[row % channels];
        coefficients[row] = (float4)(centre, scale, bias[row % channels] - remainder * scale, 0.0f);
    }
}

float normalized(float value, float4 coefficients, int silu) {
    float y = (value - coefficients.x) * coefficients.y + coefficients.z;
    return silu ? y / (1.0f + exp(-y)) : y;
}
