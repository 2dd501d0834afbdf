// Copies a list of ranges in one launch, where a call for each would cost more than the copy.
// Target: compute_60

using Size = unsigned long long;

// `CopyRange` of mod.rs.
struct Range {
    char *destination;
    const char *source;
    Size len;
};

constexpr unsigned WARP = 32;
// The loads that a thread has in flight.
constexpr unsigned DEPTH = 4;

template <typename Word>
__device__ void copy_words(const Range &range, unsigned lane) {
    Word *destination = reinterpret_cast<Word *>(range.destination);
    const Word *source = reinterpret_cast<const Word *>(range.source);
    const unsigned len = range.len, count = len / sizeof(Word);
#pragma unroll 1
    for (unsigned first = lane; first < count; first += DEPTH * WARP) {
        Word words[DEPTH];
#pragma unroll
        for (unsigned step = 0; step < DEPTH; step++)
            if (first + step * WARP < count) words[step] = source[first + step * WARP];
#pragma unroll
        for (unsigned step = 0; step < DEPTH; step++)
            if (first + step * WARP < count) destination[first + step * WARP] = words[step];
    }
    const unsigned last = count * sizeof(Word) + lane;
    if (last < len) range.destination[last] = range.source[last];
}

// Each warp takes one range. The host cuts long ones up, so that all warps finish together.
extern "C" __global__ void rucx_copy(const Range *ranges, unsigned count) {
    const unsigned thread = blockIdx.x * blockDim.x + threadIdx.x, lane = thread % WARP;
    if (thread / WARP >= count) return;
    const Range range = ranges[thread / WARP];
    const Size addresses = Size(range.destination) | Size(range.source);
    if (addresses % 16 == 0)
        copy_words<uint4>(range, lane);
    else if (addresses % 4 == 0)
        copy_words<unsigned>(range, lane);
    else
        copy_words<char>(range, lane);
}
