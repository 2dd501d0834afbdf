// A libucp as a contender of `rucx-turns`, on host memory.
#include "ucp_tests.h"

static inline char *stamp(char *message, size_t size, uint64_t number) {
    memcpy(message, &number, 8), memcpy(message + size - 8, &number, 8);
    return message;
}

static inline void check(const char *message, size_t size, uint64_t number) {
    CHECK(!memcmp(message, &number, 8) && !memcmp(message + size - 8, &number, 8));
}

static char *allocate(size_t size) { return memset(malloc(size), 1, size); }

const struct contender ucp_contender = {open_library, connect_library, run, progress};
