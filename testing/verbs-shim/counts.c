// The counts, which a test reads by name, and which any program can be made to write as it exits.

#include "shim.h"

#include <inttypes.h>
#include <stdatomic.h>
#include <stdio.h>
#include <unistd.h>

#define MAX_DEVICES 32

struct counts counts;
// By the number that ends the device's name.
static _Atomic uint64_t device_bytes[MAX_DEVICES];

static _Atomic uint64_t *bytes_of(const char *device)
{
    return &device_bytes[atoi(device + strcspn(device, "0123456789")) % MAX_DEVICES];
}

void count_device_bytes(const char *device, uint64_t bytes)
{
    *bytes_of(device) += bytes;
}

EXPORT uint64_t verbs_shim_count(const char *name)
{
#define FIND(field) if (!strcmp(name, #field)) return counts.field;
    COUNTS(FIND)
    const char *prefix = "posted_bytes:";
    if (!strncmp(name, prefix, strlen(prefix)))
        return *bytes_of(name + strlen(prefix));
    die("no such count", name);
}

__attribute__((destructor)) static void write_counts(void)
{
    const char *path = getenv("VERBS_SHIM_COUNTS");
    // A launcher that the shim was preloaded into has made no call, and writes no counts.
    FILE *file = path && counts.completion_queues ? fopen(path, "a") : NULL;
    if (!file)
        return;
    fprintf(file, "pid=%d", getpid());
#define PRINT(field) fprintf(file, " " #field "=%" PRIu64, atomic_load(&counts.field));
    COUNTS(PRINT)
    fprintf(file, "\n");
    fclose(file);
}
