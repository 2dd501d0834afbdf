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
constexpr u32 WORST = 0xFFFF;  // The rank of NaN, and of the padding after a row's keys.
constexpr u32 DIGITS = 256;

// `schedule.rs` and `mod.rs` repeat and explain these constants and structures.
constexpr u32 SCORE_WARPS = 8;
constexpr u32 TILE = 16;
constexpr u32 GROUP = 8;
constexpr u32 ROW_UNIT = GROUP * GROUP;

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

// The quarter of a head that one lane holds. Queries and keys are dealt to the lanes alike, so the
// order of the elements does not matter.
struct Quarter {
    uint4 low, high;

    __device__ static Quarter load(const u8 *head) {
        const uint4 *vectors = (const uint4 *)head + threadIdx.x % 4;
        return {__ldg(vectors), __ldg(vectors + 4)};
    }

    // Exact. Hopper's FP8 products are summed with too few bits for the contract's error bound.
    __device__ void to_f16(uint2 (&out)[8]) const {
        const u32 words[8] = {low.x, low.y, low.z, low.w, high.x, high.y, high.z, high.w};
#pragma unroll
        for (int i = 0; i < 8; i++) {
            asm("{ .reg .b16 a, b; mov.b32 {a, b}, %2; "
                "cvt.rn.f16x2.e4m3x2 %0, a; cvt.rn.f16x2.e4m3x2 %1, b; }"
                : "=r"(out[i].x), "=r"(out[i].y)
                : "r"(words[i]));
        }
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
    uint2 query[HEADS / 8][8];
    float weights[HEADS / 8][2];
    const auto index = [&](u32 head) { return number * a.heads + min(head, a.heads - 1); };
#pragma unroll
    for (int n = 0; n < HEADS / 8; n++) {
        Quarter::load(a.q + index(8 * n + g) * HEAD_DIM).to_f16(query[n]);
#pragma unroll
        for (int i = 0; i < 2; i++) {
            const u32 head = 8 * n + 2 * t + i;
            const float w = __ldg(a.w + index(head)), scale = __ldg(a.q_descale + index(head));
            weights[n][i] = nan_if_infinite(w) * nan_if_infinite(scale) * (head < a.heads);
        }
    }

    // Each turn loads and converts the next turn's keys.
    uint2 upper[8], lower[8];
    tile.upper.to_f16(upper), tile.lower.to_f16(lower);
#pragma unroll 1
    for (; first < end; first += stride) {
        const float scale = nan_if_infinite(tile.scale);
        // The branch also stops the compiler from moving the loads after the multiplications.
        if (first + stride < end) {
            tile = load_tile(a, row, next);
            next = locate(a, row, first + 2 * stride);
        }

        // Four independent sums at a time keep the tensor core busy, and still fit the registers.
        float upper_sum = 0, lower_sum = 0;
#pragma unroll
        for (int base = 0; base < HEADS / 8; base += 4) {
            float4 dots[4] = {};
#pragma unroll
            for (int i = 0; i < 32; i++) {
                multiply(dots[i % 4], upper[i / 4], lower[i / 4], query[base + i % 4][i / 4]);
            }
#pragma unroll
            for (int n = 0; n < 4; n++) {
                const float even = weights[base + n][0], odd = weights[base + n][1];
                upper_sum = fmaf(odd, rectify(dots[n].y), fmaf(even, rectify(dots[n].x), upper_sum));
                lower_sum = fmaf(odd, rectify(dots[n].w), fmaf(even, rectify(dots[n].z), lower_sum));
            }
        }

        // Even lanes finish the upper key and odd lanes the lower, adding in the same order.
        const bool is_lower = t % 2;
        float sum = is_lower ? lower_sum : upper_sum;
        sum += __shfl_xor_sync(ALL_LANES, is_lower ? upper_sum : lower_sum, 1);
        sum += __shfl_xor_sync(ALL_LANES, sum, 2);
        const u32 position = first + g + 8 * is_lower;
        const u32 rank = rank_of(sum * scale) | (position < row.keys ? 0 : WORST);
        const u32 upper_best = __reduce_min_sync(ALL_LANES, is_lower ? WORST : rank);
        const u32 lower_best = __reduce_min_sync(ALL_LANES, is_lower ? rank : WORST);
        const u32 at = row.first_rank + position;
        a.ranks[at] = rank;
        a.group_ranks[at / GROUP] = is_lower ? lower_best : upper_best;
        tile.upper.to_f16(upper), tile.lower.to_f16(lower);
    }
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

// The sum of `value` over the block's earlier threads, and over all of them.
struct Sums {
    u32 before, total;
};

__device__ Sums scan(u32 value) {
    __shared__ u32 warp_sums[32];
    const u32 lane = threadIdx.x % 32, warp = threadIdx.x / 32;
    u32 sum = value;
#pragma unroll
    for (u32 distance = 1; distance < 32; distance *= 2) {
        const u32 earlier = __shfl_up_sync(ALL_LANES, sum, distance);
        if (lane >= distance) sum += earlier;
    }
    if (lane == 31) warp_sums[warp] = sum;
    __syncthreads();
    const u32 of_warp = lane < blockDim.x / 32 ? warp_sums[lane] : 0;
    __syncthreads();
    return {sum - value + __reduce_add_sync(ALL_LANES, lane < warp ? of_warp : 0),
            __reduce_add_sync(ALL_LANES, of_warp)};
}

template <class Visit>
__device__ void for_each_rank(uint4 group, Visit visit) {
    const u32 words[4] = {group.x, group.y, group.z, group.w};
#pragma unroll
    for (u32 i = 0; i < GROUP; i++) visit(i % 2 ? words[i / 2] >> 16 : words[i / 2] & 0xFFFF, i);
}

// Radix selection. Looks at `ranks` in the groups `group(0)` to `group(groups - 1)`, which must
// rise, and lists the best `wanted` by rising position. Earlier positions win ties.
template <class Group>
__device__ void keep_best(const u16 *ranks, u32 groups, Group group, u32 wanted, u16 *kept_ranks,
                          u32 *kept_positions) {
    __shared__ u32 histogram[DIGITS], last_digit, still_wanted;
    const auto load = [&](u32 at) { return __ldg((const uint4 *)ranks + group(at)); };

    // Finds the worst rank that is kept, a byte at a time. `wanted` ends as how many have that rank.
    u32 limit = 0;
#pragma unroll
    for (int shift = 8; shift >= 0; shift -= 8) {
        if (threadIdx.x < DIGITS) histogram[threadIdx.x] = 0;
        __syncthreads();
#pragma unroll 2
        for (u32 at = threadIdx.x; at < groups; at += blockDim.x) {
            for_each_rank(load(at), [&](u32 rank, u32) {
                if (rank >> shift >> 8 == limit) atomicAdd(&histogram[(rank >> shift) % DIGITS], 1);
            });
        }
        __syncthreads();
        const u32 count = threadIdx.x < DIGITS ? histogram[threadIdx.x] : 0;
        const u32 before = scan(count).before;
        if (before < wanted && wanted <= before + count) {
            last_digit = threadIdx.x, still_wanted = wanted - before;
        }
        __syncthreads();
        limit = limit << 8 | last_digit, wanted = still_wanted;
    }

    u32 better = 0, ties = 0;
    for (u32 at = threadIdx.x; at - threadIdx.x < groups; at += blockDim.x) {
        const uint4 own = at < groups ? load(at) : uint4{~0u, ~0u, ~0u, ~0u};
        u32 counts = 0;  // Of better ranks in the low half, and of ties in the high half.
        for_each_rank(own, [&](u32 rank, u32) { counts += rank == limit ? 1 << 16 : rank < limit; });
        const Sums sums = scan(counts);
        u32 tie = ties + (sums.before >> 16);
        u32 slot = better + (sums.before & 0xFFFF) + min(tie, wanted);
        const u32 first = at < groups ? GROUP * group(at) : 0;
        for_each_rank(own, [&](u32 rank, u32 i) {
            const bool is_kept = rank < limit + (tie < wanted);
            if (is_kept) kept_ranks[slot] = rank, kept_positions[slot] = first + i;
            slot += is_kept, tie += rank == limit;
        });
        better += sums.total & 0xFFFF, ties += sums.total >> 16;
    }
    __syncthreads();
}

// One pass of a stable radix sort. Lists `slot(0)` to `slot(count - 1)` by a byte of their ranks.
template <class Slot>
__device__ void sort_by_byte(const u16 *ranks, u32 shift, u32 count, Slot slot, u16 *sorted,
                             u16 (*places)[DIGITS]) {
    const u32 lane = threadIdx.x % 32, warp = threadIdx.x / 32, warps = blockDim.x / 32;
    const u32 share = (count + blockDim.x - 1) / blockDim.x * 32;

    // Each warp walks its share in order, and gives each slot the next place of its digit.
    const auto walk = [&](bool writes) {
        for (u32 at = warp * share + lane; at - lane < min(count, (warp + 1) * share); at += 32) {
            const u32 own = slot(min(at, count - 1)), digit = (ranks[own] >> shift) % DIGITS;
            u32 peers = __ballot_sync(ALL_LANES, at < count);
#pragma unroll
            for (u32 bit = 1; bit < DIGITS; bit *= 2) {
                const u32 set = __ballot_sync(ALL_LANES, digit & bit);
                peers &= digit & bit ? set : ~set;
            }
            const u32 place = places[warp][digit] + __popc(peers & ((1u << lane) - 1));
            if (writes && at < count) sorted[place] = own;
            __syncwarp();
            if (peers >> lane == 1) places[warp][digit] = place + 1;
            __syncwarp();
        }
        __syncthreads();
    };

    for (u32 digit = lane; digit < DIGITS; digit += 32) places[warp][digit] = 0;
    __syncwarp();
    walk(false);
    const u32 rows = threadIdx.x < DIGITS ? warps : 0;
    u32 total = 0;
#pragma unroll 8
    for (u32 i = 0; i < rows; i++) total += places[i][threadIdx.x];
    u32 place = scan(total).before;
#pragma unroll 8
    for (u32 i = 0; i < rows; i++) {
        const u32 taken = places[i][threadIdx.x];
        places[i][threadIdx.x] = place;
        place += taken;
    }
    __syncthreads();
    walk(true);
}

// A block of at least 256 threads for each row, with 10 bytes of shared memory for each of `topk`.
extern "C" __global__ __launch_bounds__(1024, 1) void select_best(Arguments a) {
    extern __shared__ u32 positions[];
    __shared__ u16 places[32][DIGITS];
    u32 *const best_groups = positions + a.topk;
    u16 *const ranks = (u16 *)(best_groups + a.topk);
    // The sort reuses the memory of `best_groups`.
    u16 *const by_low_byte = (u16 *)best_groups, *const order = by_low_byte + a.topk;

    const u64 number = a.first_row + blockIdx.x;
    const Row row = a.rows[number];
    const u32 count = min(row.keys, a.topk);
    if (count > 0) {
        const auto same = [](u32 at) { return at; };
        const u32 groups = (row.keys + GROUP - 1) / GROUP;
        // The best `count` keys are in the `count` groups whose own best keys are best.
        const bool is_long = groups > 2 * count;
        if (is_long) {
            keep_best(a.group_ranks + row.first_rank / GROUP, (groups + GROUP - 1) / GROUP, same,
                      count, ranks, best_groups);
        }
        keep_best(a.ranks + row.first_rank, is_long ? count : groups,
                  [&](u32 at) { return is_long ? best_groups[at] : at; }, count, ranks, positions);
        sort_by_byte(ranks, 0, count, same, by_low_byte, places);
        sort_by_byte(ranks, 8, count, [&](u32 at) { return by_low_byte[at]; }, order, places);
    }
    for (u32 at = threadIdx.x; at < a.topk; at += blockDim.x) {
        u32 index = -1, value = 0xFF80;
        if (at < count) {
            const u32 rank = ranks[order[at]];
            index = positions[order[at]] + row.offset;
            value = rank == WORST ? 0x7FC0 : reverse_if_positive(rank);
        }
        a.indices[number * a.topk + at] = index;
        if (a.values) a.values[number * a.topk + at] = value;
    }
}
