// Times collectives through any MPI, as `rucx perftest` times rucx's, and checks their results.
//
//   mpicc -O2 mpi_peer.c -o mpi_peer && mpirun -n 2 ./mpi_peer allreduce 65536 500
//
// The arguments are the collective, the bytes of f32 in one block, and the milliseconds to run for.
// Every iteration writes its input first, as an application does, so no cache line is warm by accident.
#include <mpi.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

enum { FEWEST_ITERATIONS = 6, MOST_ITERATIONS = 2000 };
enum collective { ALLREDUCE, REDUCE_SCATTER, ALLGATHER, ALLTOALL, BROADCAST, COLLECTIVES };
static const char *const NAMES[] = {"allreduce", "reduce_scatter", "allgather", "alltoall", "broadcast"};

static int rank, ranks;

static void fail(const char *problem) {
    fprintf(stderr, "rank %d: %s\n", rank, problem);
    MPI_Abort(MPI_COMM_WORLD, 1);
}

static void run(enum collective collective, float *in, float *out, int count) {
    MPI_Comm world = MPI_COMM_WORLD;
    switch (collective) {
    case ALLREDUCE: MPI_Allreduce(in, out, count, MPI_FLOAT, MPI_SUM, world); break;
    case REDUCE_SCATTER: MPI_Reduce_scatter_block(in, out, count, MPI_FLOAT, MPI_SUM, world); break;
    case ALLGATHER: MPI_Allgather(in, count, MPI_FLOAT, out, count, MPI_FLOAT, world); break;
    case ALLTOALL: MPI_Alltoall(in, count, MPI_FLOAT, out, count, MPI_FLOAT, world); break;
    default: MPI_Bcast(rank ? out : in, count, MPI_FLOAT, 0, world);
    }
}

// Looks at both ends of each block, given that every input was its rank plus `salt`.
static void check(enum collective collective, const float *out, size_t count, int blocks, float salt) {
    for (int sender = 0; sender < blocks; sender++, out += count) {
        int reduces = collective == ALLREDUCE || collective == REDUCE_SCATTER;
        float expected = reduces ? ranks * salt + ranks * (ranks - 1) / 2 : sender + salt;
        if (out[0] != expected || out[count - 1] != expected) fail("the result is wrong");
    }
}

static int ascending(const void *a, const void *b) {
    double left = *(const double *)a, right = *(const double *)b;
    return (left > right) - (left < right);
}

static double median_seconds(enum collective collective, size_t count, double limit) {
    static double times[MOST_ITERATIONS];
    size_t inputs = count * (collective == ALLTOALL || collective == REDUCE_SCATTER ? ranks : 1);
    int blocks = collective == ALLTOALL || collective == ALLGATHER ? ranks : 1, done = 0, goes_on = 1;
    float *in = malloc(inputs * sizeof *in), *out = calloc(count * blocks, sizeof *out);
    if (!in || !out) fail("out of memory");
    for (double began = MPI_Wtime(); goes_on;) {
        float salt = done % 64;
        for (size_t i = 0; i < inputs; i++) in[i] = rank + salt;
        MPI_Barrier(MPI_COMM_WORLD);
        double start = MPI_Wtime();
        run(collective, in, out, count);
        times[done++] = MPI_Wtime() - start;
        if (collective != BROADCAST || rank) check(collective, out, count, blocks, salt);
        goes_on = done < FEWEST_ITERATIONS || (done < MOST_ITERATIONS && MPI_Wtime() - began < limit);
        MPI_Bcast(&goes_on, 1, MPI_INT, 0, MPI_COMM_WORLD);
    }
    // An iteration takes as long as its slowest rank.
    MPI_Allreduce(MPI_IN_PLACE, times, done, MPI_DOUBLE, MPI_MAX, MPI_COMM_WORLD);
    qsort(times, done, sizeof *times, ascending);
    free(in);
    free(out);
    return times[done / 2];
}

int main(int argc, char **argv) {
    MPI_Init(&argc, &argv);
    MPI_Comm_rank(MPI_COMM_WORLD, &rank);
    MPI_Comm_size(MPI_COMM_WORLD, &ranks);
    if (argc != 4 || atol(argv[2]) < (long)sizeof(float)) fail("usage: mpi_peer COLLECTIVE BYTES MILLISECONDS");
    enum collective collective = 0;
    while (collective < COLLECTIVES && strcmp(argv[1], NAMES[collective])) collective++;
    if (collective == COLLECTIVES) fail("there is no such collective");
    long bytes = atol(argv[2]);
    double median = median_seconds(collective, bytes / sizeof(float), atof(argv[3]) / 1e3);
    if (!rank)
        printf("{\"test\": \"%s\", \"ranks\": %d, \"bytes\": %ld, \"median_us\": %.3f}\n", argv[1], ranks, bytes,
               median * 1e6);
    return MPI_Finalize();
}
