// The locked memory that a real adapter would cost: its rings as well as the registrations.
// Soft-RoCE keeps its rings in the kernel, and root has no limit.

#include "shim.h"

#include <pthread.h>

struct entry {
    void *object;
    size_t bytes;
    struct entry *next;
};

static struct entry *entries;
static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;

static void acquire(void) { pthread_mutex_lock(&lock); }
static void release(void) { pthread_mutex_unlock(&lock); }

__attribute__((constructor)) static void survive_forks(void)
{
    pthread_atfork(acquire, release, release);
}

bool charge(size_t bytes)
{
    const char *limit = getenv("VERBS_SHIM_MEMLOCK");
    if ((counts.locked_bytes += bytes) <= (limit ? strtoull(limit, NULL, 10) : UINT64_MAX))
        return true;
    counts.locked_bytes -= bytes;
    errno = ENOMEM;
    return false;
}

void *settle(void *object, size_t bytes)
{
    if (!object) {
        counts.locked_bytes -= bytes;
        return NULL;
    }
    struct entry *entry = malloc(sizeof *entry);
    acquire();
    *entry = (struct entry){object, bytes, entries};
    entries = entry;
    release();
    return object;
}

void refund(void *object)
{
    acquire();
    // Another thread may have been given the address again, so remove the oldest entry.
    struct entry **oldest = NULL;
    for (struct entry **link = &entries; *link; link = &(*link)->next)
        if ((*link)->object == object)
            oldest = link;
    if (oldest) {
        struct entry *entry = *oldest;
        *oldest = entry->next;
        counts.locked_bytes -= entry->bytes;
        free(entry);
    }
    release();
}
