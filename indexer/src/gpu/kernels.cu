// The FP8 indexer: `score` ranks each visible key, and `select_best` keeps and sorts a row's best.
//
// A rank is a bf16 score as a 16-bit integer that rises as the score falls, as in `select.rs`.
//
// Target: compute_89

using u8 = unsigned char;
using u16 = unsigned short;
using u32 = unsigned;
using u64 = unsigned long long;

constexpr u32 ALL_LANES = ~0u;
constexpr u32 HEAD_DIM = 128;
constexpr u32 STEPS = HEAD_DIM / 16;  // The multiplications that make a dot product.
constexpr u32 WORST = 0xFFFF;  // The rank of NaN, and of the padding after a row's keys.
constexpr u32 DIGITS = 256;

// `schedule.rs` and `mod.rs` repeat and explain these constants and structures.
constexpr u32 SCORE_WARPS = 8;
constexpr u32 TILE = 16;
constexpr u32 GROUP = 8;
constexpr u32 ROW_UNIT = GROUP * GROUP;
constexpr u32 MAX_TOPK = 8192;
constexpr u32 MAX_KEYS_PER_THREAD = 8;

struct Row {
    u64 first_key, first_page, first_rank;
    u32 keys, offset;
};

struct Task {
    u32 first_row, rows, first_step, end_step;
};

struct Arguments {
    const u8 *q, *k;
    const float *w, *q_descale;
    const u8 *k_descale;
    int *indices;
    u16 *values;
    const Row *rows;
    const Task *tasks;
    const u32 *first_tasks, *pages;
    u16 *ranks, *group_ranks;
    u64 k_stride, k_descale_stride, pages_per_tile;
    u32 page_size, heads, topk, first_row;
};

// Maps bf16 bits to ranks, and back.
__device__ u32 reverse_if_positive(u32 bits) { return bits & 0x8000 ? bits : bits ^ 0x7FFF; }

__device__ u32 rank_of(float score) {
    u16 bits;
    asm("cvt.rn.bf16.f32 %0, %1;" : "=h"(bits) : "f"(score));
    return score != score ? WORST : reverse_if_positive(bits == 0x8000 ? 0 : bits);
}

__device__ float nan_if_infinite(float x) { return fmaf(x, 0, x); }

// Unlike `fmaxf`, it keeps a NaN.
__device__ float rectify(float x) {
    asm("max.NaN.f32 %0, %0, 0f00000000;" : "+f"(x));
    return x;
}

// It has no branch, across which the compiler would not interleave other work.
__device__ void store_if(bool condition, u16 *place, u16 value) {
    asm volatile("{ .reg .pred p; setp.ne.u32 p, %0, 0; @p st.global.u16 [%1], %2; }" ::"r"(u32(condition)),
                 "l"(place), "h"(value));
}

// The quarter of a head that one lane holds. Queries and keys are dealt to the lanes alike, so the
// order of the elements does not matter.
struct Quarter {
    uint4 low, high;

    __device__ static Quarter load(const u8 *head) {
        const uint4 *vectors = (const uint4 *)head + threadIdx.x % 4;
        return {__ldg(vectors), __ldg(vectors + 4)};
    }

    // Four elements. It is exact. Hopper's FP8 products are summed with too few bits for the
    // contract's error bound.
    __device__ uint2 to_f16(int step) const {
        const u32 words[STEPS] = {low.x, low.y, low.z, low.w, high.x, high.y, high.z, high.w};
        uint2 halves;
        asm("{ .reg .b16 a, b; mov.b32 {a, b}, %2; "
            "cvt.rn.f16x2.e4m3x2 %0, a; cvt.rn.f16x2.e4m3x2 %1, b; }"
            : "=r"(halves.x), "=r"(halves.y)
            : "r"(words[step]));
        return halves;
    }
};

// Adds the products of 16 keys and 8 heads, over 16 elements. Lane 4g + t supplies keys g and
// g + 8 and head g, and receives those keys' sums for heads 2t and 2t + 1.
__device__ void multiply(float4 &sums, uint2 upper_key, uint2 lower_key, uint2 head) {
    asm("mma.sync.aligned.m16n8k16.row.col.f32.f16.f16.f32 "
        "{%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"
        : "+f"(sums.x), "+f"(sums.y), "+f"(sums.z), "+f"(sums.w)
        : "r"(upper_key.x), "r"(lower_key.x), "r"(upper_key.y), "r"(lower_key.y), "r"(head.x),
          "r"(head.y));
}

// A lane's share of a tile of keys.
struct Tile {
    Quarter upper, lower;
    float scale;
};

// Where a tile is. Keys that are not paged are all in page 0.
struct Place {
    u32 page, first_in_page, last_in_tile;
};

// Positions past the row's end read its last tile or key instead.
__device__ Place locate(const Arguments &a, const Row &row, u32 first) {
    const u32 tile = min(first, row.keys - 1) / TILE, entry = tile * a.pages_per_tile >> 33;
    return {__ldg(a.pages + row.first_page + entry), tile * TILE - entry * a.page_size,
            row.keys - 1 - tile * TILE};
}

__device__ Tile load_tile(const Arguments &a, const Row &row, Place place) {
    const u64 page = place.page, start = row.first_key + place.first_in_page;
    const u8 *keys = a.k + page * a.k_stride + start * HEAD_DIM;
    const float *scales = (const float *)(a.k_descale + page * a.k_descale_stride) + start;
    const u32 g = threadIdx.x % 32 / 4;
    const u32 upper = min(g, place.last_in_tile), lower = min(g + 8, place.last_in_tile);
    return {Quarter::load(keys + upper * HEAD_DIM), Quarter::load(keys + lower * HEAD_DIM),
            __ldg(scales + (threadIdx.x % 2 ? lower : upper))};
}

// A lane's share of the sums of its two keys, and the scale of the one that it finishes.
struct Partial {
    float upper, lower, scale;
};

// Even lanes finish the upper key and odd lanes the lower, adding in the same order. It stores
// nothing unless `is_tile`.
__device__ void store_ranks(const Arguments &a, const Row &row, u32 first, Partial sums, bool is_tile) {
    const bool is_lower = threadIdx.x % 2;
    float sum = is_lower ? sums.lower : sums.upper;
    sum += __shfl_xor_sync(ALL_LANES, is_lower ? sums.upper : sums.lower, 1);
    sum += __shfl_xor_sync(ALL_LANES, sum, 2);
    const u32 position = first + threadIdx.x % 32 / 4 + 8 * is_lower;
    const u32 rank = rank_of(sum * nan_if_infinite(sums.scale)) | (position < row.keys ? 0 : WORST);
    const u32 upper_best = __reduce_min_sync(ALL_LANES, is_lower ? WORST : rank);
    const u32 lower_best = __reduce_min_sync(ALL_LANES, is_lower ? rank : WORST);
    const u32 at = row.first_rank + position;
    store_if(is_tile, a.ranks + at, rank);
    store_if(is_tile, a.group_ranks + at / GROUP, is_lower ? lower_best : upper_best);
}

// One warp ranks the tiles at `first`, `first + stride` and so on, with the query in its registers.
template <int HEADS>
__device__ void score_row(const Arguments &a, u64 number, u32 first, u32 end, u32 stride) {
    const Row row = a.rows[number];
    end = min(end, (row.keys + ROW_UNIT - 1) / ROW_UNIT * ROW_UNIT);
    if (first >= end) return;
    const u32 g = threadIdx.x % 32 / 4, t = threadIdx.x % 4;
    Tile tile = load_tile(a, row, locate(a, row, first));
    Place next = locate(a, row, first + stride);

    // Heads that the query lacks repeat its last one, with no weight.
    uint2 query[HEADS / 8][STEPS];
    float weights[HEADS / 8][2];
    const auto index = [&](u32 head) { return number * a.heads + min(head, a.heads - 1); };
#pragma unroll
    for (int n = 0; n < HEADS / 8; n++) {
        const Quarter head = Quarter::load(a.q + index(8 * n + g) * HEAD_DIM);
#pragma unroll
        for (int step = 0; step < STEPS; step++) query[n][step] = head.to_f16(step);
#pragma unroll
        for (int i = 0; i < 2; i++) {
            const u32 head = 8 * n + 2 * t + i;
            const float w = __ldg(a.w + index(head)), scale = __ldg(a.q_descale + index(head));
            weights[n][i] = nan_if_infinite(w) * nan_if_infinite(scale) * (head < a.heads);
        }
    }

    // A turn loads the next tile, multiplies this one, and stores the ranks of the one before. Only
    // two warps share a tensor core, so these steps must hide each other's latency.
    Partial before = {};
    const u32 start = first;
#pragma unroll 1
    for (; first < end; first += stride) {
        const Tile current = tile;
        // The branch also stops the compiler from moving the loads after the multiplications.
        if (first + stride < end) {
            tile = load_tile(a, row, next);
            next = locate(a, row, first + 2 * stride);
        }
        store_ranks(a, row, first - stride, before, first != start);
        float4 dots[HEADS / 8] = {};
#pragma unroll
        for (int step = 0; step < STEPS; step++) {
            const uint2 upper = current.upper.to_f16(step), lower = current.lower.to_f16(step);
#pragma unroll
            for (int n = 0; n < HEADS / 8; n++) multiply(dots[n], upper, lower, query[n][step]);
        }
        before = {0, 0, current.scale};
#pragma unroll
        for (int n = 0; n < HEADS / 8; n++) {
            const float even = weights[n][0], odd = weights[n][1];
            before.upper = fmaf(odd, rectify(dots[n].y), fmaf(even, rectify(dots[n].x), before.upper));
            before.lower = fmaf(odd, rectify(dots[n].w), fmaf(even, rectify(dots[n].z), before.lower));
        }
    }
    store_ranks(a, row, first - stride, before, true);
}

// A task's rows get a warp each, and share their keys through the first-level cache. If the rows
// are few, several warps take a row's tiles in turn.
template <int HEADS>
__device__ void score(const Arguments &a) {
    const u32 warp = __shfl_sync(ALL_LANES, threadIdx.x / 32, 0);
    const u32 end = a.first_tasks[blockIdx.x + 1];
    for (u32 number = a.first_tasks[blockIdx.x]; number < end; number++) {
        const Task task = a.tasks[number];
        const u32 stride = SCORE_WARPS / task.rows * TILE, lead = warp / task.rows * TILE;
        if (lead >= stride) continue;
        score_row<HEADS>(a, task.first_row + warp % task.rows, task.first_step * stride + lead,
                         task.end_step * stride, stride);
    }
}

extern "C" __global__ __launch_bounds__(32 * SCORE_WARPS, 1) void score_32_heads(Arguments a) {
    score<32>(a);
}

extern "C" __global__ __launch_bounds__(32 * SCORE_WARPS, 1) void score_64_heads(Arguments a) {
    score<64>(a);
}

// The sum of `value` over the warp's earlier lanes.
__device__ u32 sum_before(u32 value) {
    u32 sum = value;
#pragma unroll
    for (u32 distance = 1; distance < 32; distance *= 2) {
        const u32 earlier = __shfl_up_sync(ALL_LANES, sum, distance);
        if (threadIdx.x % 32 >= distance) sum += earlier;
    }
    return sum - value;
}

// The sum of `value` over the block's earlier threads, and over all of them.
struct Sums {
    u32 before, total;
};

__device__ Sums scan(u32 value) {
    __shared__ u32 warp_sums[32];
    const u32 lane = threadIdx.x % 32, warp = threadIdx.x / 32, before = sum_before(value);
    if (lane == 31) warp_sums[warp] = before + value;
    __syncthreads();
    const u32 of_warp = lane < blockDim.x / 32 ? warp_sums[lane] : 0;
    __syncthreads();
    return {before + __reduce_add_sync(ALL_LANES, lane < warp ? of_warp : 0),
            __reduce_add_sync(ALL_LANES, of_warp)};
}

// The ranks of two groups, which one thread looks at together.
struct Slice {
    static constexpr u32 LEN = 2 * GROUP;
    uint4 groups[2];

    // Rank `i`, in the high half. Comparing that needs no mask.
    __device__ u32 shifted(u32 i) const {
        const uint4 &group = groups[i / GROUP];
        const u32 words[4] = {group.x, group.y, group.z, group.w}, word = words[i % GROUP / 2];
        return i % 2 ? word : word << 16;
    }

    // A bit for each rank that is at most `limit`.
    __device__ u32 up_to(u32 limit) const {
        u32 bits = 0;
#pragma unroll
        for (u32 i = 0; i < LEN; i++)
            if (shifted(i) <= (limit << 16 | 0xFFFF)) bits |= 1 << i;
        return bits;
    }
};

// One byte of the worst rank that is kept, and how many ranks with that byte are kept.
struct Cut {
    u32 limit, ties;
};

// Finds the digit at which the running sum of `histogram` reaches `wanted`.
__device__ Cut find_cut(const u32 *histogram, u32 wanted) {
    constexpr u32 EACH = DIGITS / 32;
    __shared__ Cut cut;
    __syncthreads();
    if (threadIdx.x < 32) {
        u32 counts[EACH], sum = 0;
#pragma unroll
        for (u32 i = 0; i < EACH; i++) sum += counts[i] = histogram[EACH * threadIdx.x + i];
        u32 before = sum_before(sum);
#pragma unroll
        for (u32 i = 0; i < EACH; before += counts[i++])
            if (before < wanted && wanted <= before + counts[i]) cut = {EACH * threadIdx.x + i, wanted - before};
    }
    __syncthreads();
    return cut;
}

// Stores `value` at this `place` in shared memory, and advances that. C++ takes twice the instructions.
__device__ void append_if(u32 condition, u32 &place, u32 value) {
    asm volatile("{ .reg .pred p; setp.ne.u32 p, %1, 0; @p st.shared.u32 [%0], %2; @p add.u32 %0, %0, 4; }"
                 : "+r"(place) : "r"(condition), "r"(value) : "memory");
}

// Radix selection among the ranks of the groups `group(0)` to `group(groups - 1)`. It lists
// `entry(index, shifted_rank)` for the best `wanted`, by rising index. Lower indices win ties.
template <class Group, class Entry>
__device__ void keep_best(const u16 *ranks, u32 groups, Group group, u32 wanted, u32 *list, Entry entry) {
    __shared__ __align__(16) u32 histograms[2][DIGITS + 4];  // Each has a spare bin, and stays aligned.
    const u32 slices = (groups + 1) / 2;
    const auto load_group = [&](u32 at) {
        return at < groups ? __ldg((const uint4 *)ranks + group(at)) : uint4{~0u, ~0u, ~0u, ~0u};
    };
    const auto load = [&](u32 at) { return Slice{{load_group(2 * at), load_group(2 * at + 1)}}; };
    // Groups may be scattered, so each thread keeps its first slice for all three passes.
    const Slice first = load(threadIdx.x);
    // Counts the digit at `shift` of the ranks that begin with `prefix`. The rest go to a spare bin.
    const auto count = [&](u32 *histogram, u32 shift, u32 prefix) {
        Slice slice = first;
        for (u32 at = threadIdx.x; at < slices;) {
#pragma unroll
            for (u32 i = 0; i < Slice::LEN; i++)
                atomicAdd(&histogram[min((slice.shifted(i) >> shift) - prefix * DIGITS, DIGITS)], 1);
            if ((at += blockDim.x) < slices) slice = load(at);
        }
    };

    if (threadIdx.x < DIGITS) histograms[0][threadIdx.x] = histograms[1][threadIdx.x] = 0;
    __syncthreads();
    count(histograms[0], 24, 0);
    const Cut high = find_cut(histograms[0], wanted);
    count(histograms[1], 16, high.limit);
    const Cut low = find_cut(histograms[1], high.ties);
    const u32 limit = high.limit << 8 | low.limit;

    u32 better_so_far = 0, ties_so_far = 0;
    Slice slice = first;
    for (u32 at = threadIdx.x;;) {
        // `limit` is not 0, which is the rank of bits that no score has.
        const u32 better = slice.up_to(limit - 1);
        u32 ties = slice.up_to(limit) ^ better;
        const Sums sums = scan(__popc(better) | __popc(ties) << 16);
        const u32 ties_kept = min(ties_so_far + (sums.before >> 16), low.ties);
        if (ties_kept == low.ties) ties = 0;
        while (ties_kept + __popc(ties) > low.ties) ties ^= 1 << (31 - __clz(ties));
        u32 place = __cvta_generic_to_shared(list + better_so_far + (sums.before & 0xFFFF) + ties_kept);
#pragma unroll
        for (u32 i = 0; i < Slice::LEN; i++)
            append_if((better | ties) & 1 << i, place, entry(Slice::LEN * at + i, slice.shifted(i)));
        better_so_far += sums.total & 0xFFFF, ties_so_far += sums.total >> 16;
        if ((at += blockDim.x) - threadIdx.x >= slices) break;
        slice = load(at);
    }
    __syncthreads();
}

// The lanes that have the same `digit` as this one. `__match_any_sync` is slower.
__device__ u32 lanes_with(u32 digit) {
    u32 lanes = ALL_LANES;
#pragma unroll
    for (u32 bit = 1; bit < DIGITS; bit *= 2) {
        asm volatile("{ .reg .pred p; .reg .b32 set; setp.ne.u32 p, %1, 0; vote.sync.ballot.b32 set, p, -1; "
                     "@!p not.b32 set, set; and.b32 %0, %0, set; }"
                     : "+r"(lanes) : "r"(digit & bit));
    }
    return lanes;
}

// One pass of a stable radix sort, by the byte at `shift`. Each warp takes a run of the items.
__device__ void sort_by_byte(u32 *items, u32 count, u32 shift) {
    // For each warp and digit, first a count and then a place. The last row has the totals.
    __shared__ union Counts {
        u16 single[DIGITS];
        u32 pairs[DIGITS / 2];
        uint4 of_lane[32];
    } counts[32 + 1];
    const u32 lane = threadIdx.x % 32, warp = threadIdx.x / 32, warps = blockDim.x / 32;
    const u32 rounds = (count + blockDim.x - 1) / blockDim.x;
    Counts &own = counts[warp];

    // An item's place is first counted from the warp's first item with its digit. Padding sorts last.
    u32 held[MAX_KEYS_PER_THREAD], places[MAX_KEYS_PER_THREAD];
    own.of_lane[lane] = {};
#pragma unroll
    for (u32 round = 0; round < MAX_KEYS_PER_THREAD && round < rounds; round++) {
        const u32 at = (warp * rounds + round) * 32 + lane;
        held[round] = at < count ? items[at] : ~0u;
        const u32 digit = (held[round] >> shift) % DIGITS, peers = lanes_with(digit);
        __syncwarp();
        places[round] = own.single[digit] + __popc(peers & ((1u << lane) - 1));
        __syncwarp();
        if (peers >> lane == 1) own.single[digit] = places[round] + 1;
    }
    __syncthreads();

    // Adds the earlier warps' items with the same digit.
    if (threadIdx.x < DIGITS / 2) {
        u32 sum = 0;
#pragma unroll 1
        for (u32 first = 0; first < warps; first += 16) {
            u32 pairs[16];
#pragma unroll
            for (u32 i = 0; i < 16; i++) pairs[i] = counts[first + i].pairs[threadIdx.x];
#pragma unroll
            for (u32 i = 0; i < 16; sum += pairs[i++]) counts[first + i].pairs[threadIdx.x] = sum;
        }
        counts[32].pairs[threadIdx.x] = sum;
    }
    __syncthreads();

    // Adds all items with lower digits.
    const auto both = [](u32 pair) { return (pair & 0xFFFF) + (pair >> 16); };
    const uint4 totals = counts[32].of_lane[lane];
    u32 lower = sum_before(both(totals.x + totals.y + totals.z + totals.w));
    const auto add = [&](u32 &pair, u32 total) { pair += lower * 0x10001 + (total << 16), lower += both(total); };
    uint4 starts = own.of_lane[lane];
    add(starts.x, totals.x), add(starts.y, totals.y), add(starts.z, totals.z), add(starts.w, totals.w);
    own.of_lane[lane] = starts;
    __syncwarp();

#pragma unroll
    for (u32 round = 0; round < MAX_KEYS_PER_THREAD && round < rounds; round++) {
        const u32 place = own.single[(held[round] >> shift) % DIGITS] + places[round];
        if (place < count) items[place] = held[round];
    }
    __syncthreads();
}

// A block of 512 or 1024 threads for each row. It has at least `topk / MAX_KEYS_PER_THREAD` threads,
// and `8 * topk` bytes of shared memory.
extern "C" __global__ __launch_bounds__(1024, 1) void select_best(Arguments a) {
    // An item is a key's rank, above its index among the keys of the groups that are searched.
    extern __shared__ u32 items[];
    u32 *const best_groups = items + a.topk;
    static_assert(GROUP * MAX_TOPK <= 1 << 16, "an index has 16 bits");

    const u64 number = a.first_row + blockIdx.x;
    const Row row = a.rows[number];
    const u32 count = min(row.keys, a.topk), groups = (row.keys + GROUP - 1) / GROUP;
    // The best `count` keys are in the `count` groups whose own best keys are best.
    const bool is_long = groups > count;
    const auto group = [&](u32 at) { return is_long ? best_groups[at] : at; };
    if (is_long) {
        keep_best(a.group_ranks + row.first_rank / GROUP, (groups + GROUP - 1) / GROUP, [](u32 at) { return at; },
                  count, best_groups, [](u32 index, u32) { return index; });
    }
    if (count > 0) {
        keep_best(a.ranks + row.first_rank, min(groups, count), group, count, items,
                  [](u32 index, u32 shifted) { return __byte_perm(index, shifted, 0x7610); });
#pragma unroll 1
        for (u32 shift = 16; shift < 32; shift += 8) sort_by_byte(items, count, shift);
    }
    for (u32 at = threadIdx.x; at < a.topk; at += blockDim.x) {
        u32 position = ~0u, value = 0xFF80;
        if (at < count) {
            const u32 rank = items[at] >> 16, index = items[at] & 0xFFFF;
            position = GROUP * group(index / GROUP) + index % GROUP + row.offset;
            value = rank == WORST ? 0x7FC0 : reverse_if_positive(rank);
        }
        a.indices[number * a.topk + at] = position;
        if (a.values) a.values[number * a.topk + at] = value;
    }
}
