// What `rucx-turns` asks of a contender in C. `bench/src/turns/work.rs` describes the tests.
#pragma once

#include <stddef.h>
#include <stdint.h>

#include "check.h"

enum { WINDOW = 32, ADDRESSES_BYTES = 16 << 10 };

struct setup {
    const char *library, *test, *transport;
    size_t rank, exposed_bytes;
};

struct work {
    size_t size, stride, window;
    uint64_t windows, first;
};

struct contender {
    // Returns the contender's state. It writes what the other rank needs into `addresses`, and sets
    // `exposed` if it has memory for that rank to access.
    void *(*open)(const struct setup *setup, void *addresses, char **exposed);
    void (*connect)(void *state, const void *their_addresses);
    void (*run)(void *state, struct work work, char *outbox, char *inbox);
    void (*progress)(void *state);
};

// The number of each window of a run.
#define EACH_NUMBER(work) (uint64_t number = (work).first; number < (work).first + (work).windows; number++)
