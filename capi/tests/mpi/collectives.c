/* Short and long collectives, each checked on every rank, and a window of shared memory. */
#include <mpi.h>
#include <stdio.h>
#include <stdlib.h>

static int rank, size;

static void expect(const char *what, int index, int found, int wanted) {
    if (found == wanted) return;
    fprintf(stderr, "rank %d: %s gave %d at %d, not %d\n", rank, what, found, index, wanted);
    MPI_Abort(MPI_COMM_WORLD, 1);
}

static void collectives(int count) {
    int total = count * size, root = size - 1;
    int *in = malloc(total * sizeof(int)), *out = calloc(total, sizeof(int));
    for (int i = 0; i < total; i++) in[i] = i * size + rank;

    MPI_Allreduce(in, out, count, MPI_INT, MPI_SUM, MPI_COMM_WORLD);
    for (int i = 0; i < count; i++)
        expect("allreduce", i, out[i], i * size * size + size * (size - 1) / 2);

    MPI_Allgather(in, count, MPI_INT, out, count, MPI_INT, MPI_COMM_WORLD);
    for (int i = 0; i < total; i++) expect("allgather", i, out[i], i % count * size + i / count);

    MPI_Alltoall(in, count, MPI_INT, out, count, MPI_INT, MPI_COMM_WORLD);
    for (int i = 0; i < total; i++)
        expect("alltoall", i, out[i], (rank * count + i % count) * size + i / count);

    MPI_Bcast(in, count, MPI_INT, root, MPI_COMM_WORLD);
    for (int i = 0; i < count; i++) expect("bcast", i, in[i], i * size + root);
    free(in);
    free(out);
}

/* Open MPI 4 has no such window if its UCX component is the only one allowed. */
static void shared_window(void) {
    MPI_Comm host;
    MPI_Win window;
    int *word;
    MPI_Comm_split_type(MPI_COMM_WORLD, MPI_COMM_TYPE_SHARED, 0, MPI_INFO_NULL, &host);
    MPI_Win_allocate_shared(sizeof(int), sizeof(int), MPI_INFO_NULL, host, &word, &window);
    *word = rank;
    MPI_Win_free(&window);
    MPI_Comm_free(&host);
}

int main(void) {
    MPI_Init(NULL, NULL);
    MPI_Comm_rank(MPI_COMM_WORLD, &rank);
    MPI_Comm_size(MPI_COMM_WORLD, &size);
    collectives(1);
    collectives(100000);
    shared_window();
    return MPI_Finalize();
}
