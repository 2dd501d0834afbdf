/* Loads each argument as Python does, and calls `report` in the last. */
#include <dlfcn.h>
#include <stdio.h>

int main(int argc, char **argv) {
    void *library = NULL;
    for (int i = 1; i < argc; i++) {
        if (!(library = dlopen(argv[i], RTLD_NOW | RTLD_LOCAL))) {
            fprintf(stderr, "%s\n", dlerror());
            return 1;
        }
    }
    ((void (*)(void))dlsym(library, "report"))();
    return 0;
}
