// Finds the functions of the real library.

#include "shim.h"

#include <dlfcn.h>
#include <stdio.h>

void die(const char *problem, const char *subject)
{
    fprintf(stderr, "verbs shim: %s: %s\n", problem, subject);
    abort();
}

void *real_symbol(const char *name)
{
    int saved = errno;
    void *library = dlopen(REAL_LIBRARY, RTLD_NOW);
    void *address = library ? dlsym(library, name) : NULL;
    if (!address)
        die(REAL_LIBRARY " lacks a function", name);
    errno = saved;
    return address;
}
