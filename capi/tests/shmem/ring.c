/* OpenSHMEM's fixed mappings, fences and atomics: each process fills its neighbour's heap. */
#include <shmem.h>

enum { WORDS = 1 << 17 };
static long arrivals, is_filled;

int main(void) {
    shmem_init();
    int me = shmem_my_pe(), count = shmem_n_pes();
    int next = (me + 1) % count, previous = (me + count - 1) % count, is_wrong = 0;
    long *in = shmem_malloc(WORDS * sizeof(long)), *out = shmem_malloc(WORDS * sizeof(long));
    for (int i = 0; i < WORDS; i++) out[i] = i + me;

    shmem_long_put_nbi(in, out, WORDS, next);
    shmem_fence();
    shmem_long_atomic_set(&is_filled, 1, next);
    shmem_long_wait_until(&is_filled, SHMEM_CMP_EQ, 1);
    for (int i = 0; i < WORDS; i++) is_wrong |= in[i] != i + previous;

    shmem_long_atomic_add(&arrivals, 1, 0);
    shmem_barrier_all();
    is_wrong |= shmem_long_g(&arrivals, 0) != count;
    shmem_finalize();
    return is_wrong;
}
