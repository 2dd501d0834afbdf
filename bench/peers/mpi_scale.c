// What a job costs as it grows: its start-up time, and each rank's memory and descriptors.
//
//   mpicc -O2 mpi_scale.c -o mpi_scale && mpirun -n 32 ./mpi_scale
//
// Start-up runs from the first rank's `main` until every rank has exchanged a message with every
// other. The rest is read after all-to-alls of 64 KiB, and is the mean over the ranks.
#include <dirent.h>
#include <mpi.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/resource.h>
#include <time.h>

enum { BLOCK = 64 << 10, ROUNDS = 10, USUAL_DESCRIPTOR_LIMIT = 1024 };

static int rank, ranks;

static void fail(const char *problem) {
    fprintf(stderr, "rank %d: %s\n", rank, problem);
    exit(1);
}

static double now(void) {
    struct timespec time;
    clock_gettime(CLOCK_MONOTONIC, &time);
    return time.tv_sec + time.tv_nsec / 1e9;
}

// A page that several processes map is divided among them.
static double resident_mib(const char *field) {
    FILE *file = fopen("/proc/self/smaps_rollup", "r");
    char line[200];
    while (file && fgets(line, sizeof line, file))
        if (!strncmp(line, field, strlen(field))) return fclose(file), atof(line + strlen(field)) / 1024;
    fail("cannot read /proc/self/smaps_rollup");
    return 0;
}

static int descriptors(void) {
    DIR *folder = opendir("/proc/self/fd");
    if (!folder) fail("cannot read /proc/self/fd");
    // Two entries are dots, and one is the folder's own descriptor.
    int count = -3;
    while (readdir(folder)) count++;
    closedir(folder);
    return count;
}

// MPI_Alltoall may relay short blocks, and so spare some connections.
static void greet_everyone(void) {
    MPI_Request *requests = malloc(2 * ranks * sizeof *requests);
    if (!requests) fail("out of memory");
    for (int peer = 0; peer < ranks; peer++) {
        MPI_Irecv(NULL, 0, MPI_BYTE, peer, 0, MPI_COMM_WORLD, &requests[peer]);
        MPI_Isend(NULL, 0, MPI_BYTE, peer, 0, MPI_COMM_WORLD, &requests[ranks + peer]);
    }
    for (int index = 0; index < 2 * ranks; index++) MPI_Wait(&requests[index], MPI_STATUS_IGNORE);
    free(requests);
}

static double combined(double value, MPI_Op operation) {
    MPI_Allreduce(MPI_IN_PLACE, &value, 1, MPI_DOUBLE, operation, MPI_COMM_WORLD);
    return value;
}

int main(int argc, char **argv) {
    double began = now();
    struct rlimit limit;
    getrlimit(RLIMIT_NOFILE, &limit);
    if (limit.rlim_cur > USUAL_DESCRIPTOR_LIMIT) limit.rlim_cur = USUAL_DESCRIPTOR_LIMIT;
    setrlimit(RLIMIT_NOFILE, &limit);

    MPI_Init(&argc, &argv);
    MPI_Comm_rank(MPI_COMM_WORLD, &rank);
    MPI_Comm_size(MPI_COMM_WORLD, &ranks);
    greet_everyone();
    double connected = now();
    double start_up = combined(connected, MPI_MAX) - combined(began, MPI_MIN);

    size_t bytes = (size_t)BLOCK * ranks;
    unsigned char *out = malloc(bytes), *in = malloc(bytes);
    if (!out || !in) fail("out of memory");
    for (int round = 0; round < ROUNDS; round++) {
        memset(out, rank + round, bytes);
        MPI_Alltoall(out, BLOCK, MPI_BYTE, in, BLOCK, MPI_BYTE, MPI_COMM_WORLD);
        for (size_t at = 0; at < bytes; at += 1024)
            if (in[at] != (unsigned char)(at / BLOCK + round)) fail("the result is wrong");
    }
    double shared = resident_mib("Pss_Shmem:"), own = resident_mib("Pss_Anon:") - 2.0 * bytes / (1 << 20);
    double open = descriptors();
    shared = combined(shared, MPI_SUM) / ranks;
    own = combined(own, MPI_SUM) / ranks;
    open = combined(open, MPI_SUM) / ranks;
    if (!rank)
        printf("{\"ranks\": %d, \"start_up_s\": %.3f, \"shared_mib\": %.2f, \"private_mib\": %.2f, \"descriptors\": %.0f}\n",
               ranks, start_up, shared, own, open);
    free(out);
    free(in);
    return MPI_Finalize();
}
