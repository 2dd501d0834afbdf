// Ends the process where a condition does not hold.
#pragma once

#include <stdio.h>
#include <unistd.h>

#define CHECK(condition) \
    (__builtin_expect(!!(condition), 1) ? (void)0 \
                                        : (fprintf(stderr, "%s:%d: not true: %s\n", __FILE__, __LINE__, #condition), _exit(1)))
