// The copies and reductions of collectives. They give the same bits as those of ../../reduce.
// Target: compute_70

using Size = unsigned long long;

constexpr unsigned MAX_PARTS = 32, MAX_BLOCKS = 32, THREADS = 512;
// The bytes that a thread loads at a time.
constexpr unsigned PACK = 16;

// In the order of `DataType` and `ReduceOp`. A job has only what `ReduceOp::kernel_for` gives.
enum Type : unsigned { I8, U8, I32, U32, I64, U64, F16, BF16, F32, F64, I16, U16 };
enum Op : unsigned { SUM, PRODUCT, MAX, MIN, AVERAGE, MAXIMUM, MINIMUM, AND, OR, XOR };

struct Part {
    Size destination, source, len;
};

// `Job` of ../job.rs.
struct Job {
    unsigned count, reduces;
    Type type;
    Op op;
    Part parts[MAX_PARTS];
};

// `Words` of job_buffer.rs, in pinned host memory.
struct JobBuffer {
    Size posted, closed, padding[14];
    Size arrived[MAX_BLOCKS], finished[MAX_BLOCKS];
    Job job;
};

// Loads are volatile, since others rewrite this memory between two jobs of one `rucx_serve`.
template <typename T>
__device__ T fetch(Size address) {
    return *reinterpret_cast<const volatile T *>(address);
}

__device__ __noinline__ ulonglong2 load_unaligned(Size address, unsigned len) {
    const unsigned step = (address | len) % 4 == 0 ? 4 : 1;
    ulonglong2 pack = {0, 0};
#pragma unroll 1
    for (unsigned at = 0; at < len; at += step) {
        const Size bits = step == 4 ? fetch<unsigned>(address + at) : fetch<unsigned char>(address + at);
        pack.x |= at < 8 ? bits << at % 8 * 8 : 0;
        pack.y |= at < 8 ? 0 : bits << at % 8 * 8;
    }
    return pack;
}

__device__ __noinline__ void store_unaligned(Size address, unsigned len, ulonglong2 pack) {
    const unsigned step = (address | len) % 4 == 0 ? 4 : 1;
#pragma unroll 1
    for (unsigned at = 0; at < len; at += step) {
        const Size bits = (at < 8 ? pack.x : pack.y) >> at % 8 * 8;
        if (step == 4)
            *reinterpret_cast<unsigned *>(address + at) = bits;
        else
            *reinterpret_cast<unsigned char *>(address + at) = bits;
    }
}

// The pack at `address`, from where the buffer has `left` bytes.
__device__ ulonglong2 load(Size address, Size left) {
    if (left < PACK || address % PACK != 0) return load_unaligned(address, left < PACK ? left : PACK);
    ulonglong2 pack;
    asm volatile("ld.volatile.global.v2.u64 {%0, %1}, [%2];" : "=l"(pack.x), "=l"(pack.y) : "l"(address) : "memory");
    return pack;
}

__device__ void store(Size address, Size left, ulonglong2 pack) {
    if (left < PACK || address % PACK != 0) return store_unaligned(address, left < PACK ? left : PACK, pack);
    asm volatile("st.global.v2.u64 [%2], {%0, %1};" ::"l"(pack.x), "l"(pack.y), "l"(address) : "memory");
}

__device__ Size first_offset() { return (Size(blockIdx.x) * THREADS + threadIdx.x) * PACK; }
__device__ Size stride() { return Size(gridDim.x) * THREADS * PACK; }

__device__ void copy(const Part part) {
    // The loads that a thread has in flight.
    constexpr unsigned DEPTH = 4;
#pragma unroll 1
    for (Size first = first_offset(); first < part.len; first += DEPTH * stride()) {
        ulonglong2 packs[DEPTH];
#pragma unroll
        for (unsigned step = 0; step < DEPTH; step++)
            if (const Size at = first + step * stride(); at < part.len) packs[step] = load(part.source + at, part.len - at);
#pragma unroll
        for (unsigned step = 0; step < DEPTH; step++)
            if (const Size at = first + step * stride(); at < part.len) store(part.destination + at, part.len - at, packs[step]);
    }
}

// A number is kept as `Stored`, and accumulates as `Partial`.
template <typename T, typename Wide, typename Unsigned>
struct Integer {
    using Stored = T;
    using Partial = T;
    static constexpr bool HAS_NAN = false;
    static __device__ T widen(T value) { return value; }
    static __device__ T narrow(T value) { return value; }
    static __device__ T divide(T sum, unsigned ranks) { return Wide(sum) / Wide(ranks); }
    static __device__ T apply(Op op, T a, T b) {
        if (op == MAX || op == MIN) return (op == MAX ? b > a : b < a) ? b : a;
        return op == PRODUCT ? Unsigned(a) * Unsigned(b) : Unsigned(a) + Unsigned(b);
    }
};

__device__ float canonical_nan(float) { return __uint_as_float(0x7fc00000); }
__device__ double canonical_nan(double) { return __longlong_as_double(0x7ff8000000000000); }

template <typename T>
struct Float {
    using Stored = T;
    using Partial = T;
    static constexpr bool HAS_NAN = true;
    static __device__ T widen(T value) { return value; }
    static __device__ T narrow(T value) { return value; }
    static __device__ T divide(T sum, unsigned ranks) { return sum != sum ? sum : sum / T(ranks); }
    static __device__ T apply(Op op, T a, T b) {
        if (op == MAX || op == MIN) return a != a || (op == MAX ? b > a : b < a) ? b : a;
        if (op == MAXIMUM || op == MINIMUM) return a != a || b != b ? canonical_nan(a) : (op == MAXIMUM ? b > a : b < a) ? b : a;
        const T result = op == PRODUCT ? a * b : a + b;
        return result != result ? canonical_nan(result) : result;
    }
};

// The GPU's conversions drop the payload of a NaN, which the CPU's keep.
struct Half : Float<float> {
    using Stored = unsigned short;
    static __device__ float widen(Stored bits) {
        float value;
        asm("cvt.f32.f16 %0, %1;" : "=f"(value) : "h"(bits));
        return value != value ? __uint_as_float((bits & 0x8000u) << 16 | (bits & 0x3ffu) << 13 | 0x7fc00000) : value;
    }
    static __device__ Stored narrow(float value) {
        Stored bits;
        asm("cvt.rn.f16.f32 %0, %1;" : "=h"(bits) : "f"(value));
        const unsigned wide = __float_as_uint(value);
        return value != value ? (wide >> 16 & 0x8000) | 0x7e00 | (wide >> 13 & 0x3ff) : bits;
    }
};

struct BFloat : Float<float> {
    using Stored = unsigned short;
    static __device__ float widen(Stored bits) { return __uint_as_float(unsigned(bits) << 16); }
    static __device__ Stored narrow(float value) {
        const unsigned bits = __float_as_uint(value);
        return (value != value ? bits | 0x00400000 : bits + 0x7fff + (bits >> 16 & 1)) >> 16;
    }
};

template <typename Number>
struct Lanes {
    static constexpr unsigned COUNT = PACK / sizeof(typename Number::Stored);
    typename Number::Partial values[COUNT];

    __device__ explicit Lanes(ulonglong2 pack) {
        typename Number::Stored stored[COUNT];
        memcpy(stored, &pack, PACK);
#pragma unroll
        for (unsigned lane = 0; lane < COUNT; lane++) values[lane] = Number::widen(stored[lane]);
    }

    template <Op OP>
    __device__ void apply(const Lanes &other) {
#pragma unroll
        for (unsigned lane = 0; lane < COUNT; lane++) values[lane] = Number::apply(OP, values[lane], other.values[lane]);
    }

    __device__ void divide(unsigned ranks) {
#pragma unroll
        for (unsigned lane = 0; lane < COUNT; lane++) values[lane] = Number::divide(values[lane], ranks);
    }

    __device__ ulonglong2 pack() const {
        typename Number::Stored stored[COUNT];
#pragma unroll
        for (unsigned lane = 0; lane < COUNT; lane++) stored[lane] = Number::narrow(values[lane]);
        ulonglong2 pack;
        memcpy(&pack, stored, PACK);
        return pack;
    }
};

// Folds the sources from first to last. A thread reads its pack of each before it writes, so the
// destination may be one of them.
template <typename Number>
__device__ void reduce(const Job &job) {
    const Size len = job.parts[0].len;
#pragma unroll 1
    for (Size at = first_offset(); at < len; at += stride()) {
        ulonglong2 next = load(job.parts[0].source + at, len - at);
        const ulonglong2 first = next;
        if (job.count > 1) next = load(job.parts[1].source + at, len - at);
        Lanes<Number> total(first);
#pragma unroll 1
        for (unsigned index = 1; index < job.count; index++) {
            const ulonglong2 current = next;
            if (index + 1 < job.count) next = load(job.parts[index + 1].source + at, len - at);
            const Lanes<Number> other(current);
            switch (job.op) {
            case PRODUCT: total.template apply<PRODUCT>(other); break;
            case MAX: total.template apply<MAX>(other); break;
            case MIN: total.template apply<MIN>(other); break;
            case MAXIMUM: total.template apply<Number::HAS_NAN ? MAXIMUM : MAX>(other); break;
            case MINIMUM: total.template apply<Number::HAS_NAN ? MINIMUM : MIN>(other); break;
            default: total.template apply<SUM>(other);
            }
        }
        if (job.op == AVERAGE) total.divide(job.count);
        store(job.parts[0].destination + at, len - at, total.pack());
    }
}

// `reduce` for the bitwise operations, which need no lanes.
__device__ void reduce_bits(const Job &job) {
    const Size len = job.parts[0].len;
    const auto apply = [op = job.op](Size a, Size b) { return op == AND ? a & b : op == OR ? a | b : a ^ b; };
#pragma unroll 1
    for (Size at = first_offset(); at < len; at += stride()) {
        ulonglong2 total = load(job.parts[0].source + at, len - at);
#pragma unroll 1
        for (unsigned index = 1; index < job.count; index++) {
            const ulonglong2 other = load(job.parts[index].source + at, len - at);
            total = {apply(total.x, other.x), apply(total.y, other.y)};
        }
        store(job.parts[0].destination + at, len - at, total);
    }
}

__shared__ Job current;

template <typename Word>
__device__ void make_current(Word *job) {
    if (threadIdx.x < sizeof(Job) / sizeof(Size)) reinterpret_cast<Size *>(&current)[threadIdx.x] = job[threadIdx.x];
    __syncthreads();
}

// Does this block's share of the current job.
__device__ __noinline__ void run() {
    if (!current.reduces) {
#pragma unroll 1
        for (unsigned index = 0; index < current.count; index++) copy(current.parts[index]);
        return;
    }
    if (current.op >= AND) return reduce_bits(current);
    switch (current.type) {
    case I8: return reduce<Integer<signed char, int, unsigned>>(current);
    case U8: return reduce<Integer<unsigned char, unsigned, unsigned>>(current);
    case I16: return reduce<Integer<short, int, unsigned>>(current);
    case U16: return reduce<Integer<unsigned short, unsigned, unsigned>>(current);
    case I32: return reduce<Integer<int, int, unsigned>>(current);
    case U32: return reduce<Integer<unsigned, unsigned, unsigned>>(current);
    case I64: return reduce<Integer<long long, long long, Size>>(current);
    case U64: return reduce<Integer<Size, Size, Size>>(current);
    case F16: return reduce<Half>(current);
    case BF16: return reduce<BFloat>(current);
    case F32: return reduce<Float<float>>(current);
    case F64: return reduce<Float<double>>(current);
    }
}

// Runs one job.
extern "C" __global__ void __launch_bounds__(THREADS, 2) rucx_run(const __grid_constant__ Job job) {
    make_current(reinterpret_cast<const Size *>(&job));
    run();
}

// Stands in the program's stream for one session, and runs the jobs that the host posts until that
// is closed. The host posts only once every block has arrived, and has finished the job before.
extern "C" __global__ void __launch_bounds__(THREADS, 2) rucx_serve(JobBuffer *job_buffer, Size session) {
    volatile JobBuffer &shared = *job_buffer;
    Size seen = 0;
    if (threadIdx.x == 0) {
        seen = shared.posted;
        __threadfence_system();
        shared.arrived[blockIdx.x] = session;
    }
    for (;;) {
        bool has_job = false;
        while (threadIdx.x == 0) {
            const bool is_closed = shared.closed >= session;
            // A job that was posted before the close is still done, so the host can wait for it.
            if (is_closed) __threadfence_system();
            const Size posted = shared.posted;
            has_job = posted != seen;
            seen = posted;
            if (has_job) __threadfence_system();
            if (has_job || is_closed) break;
            __nanosleep(200);
        }
        if (!__syncthreads_or(has_job)) return;
        make_current(reinterpret_cast<volatile Size *>(&shared.job));
        run();
        __threadfence_system();
        __syncthreads();
        if (threadIdx.x == 0) {
            __threadfence_system();
            shared.finished[blockIdx.x] = seen;
        }
    }
}
