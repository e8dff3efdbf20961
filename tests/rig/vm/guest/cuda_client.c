/* A workload that finds NVIDIA's libraries as a CUDA program does, through the image's loader.
 *
 *   cuda-client load NAME   dlopen NAME, and print the file that the loader chose
 *   cuda-client init        call cuInit, which makes an MPS daemon start its server
 */
#define _GNU_SOURCE
#include <dlfcn.h>
#include <link.h>
#include <stdio.h>
#include <string.h>

int main(int argc, char **argv) {
    int loading = argc == 3 && strcmp(argv[1], "load") == 0;
    if (!loading && !(argc == 2 && strcmp(argv[1], "init") == 0)) {
        fputs("usage: cuda-client load NAME | init\n", stderr);
        return 2;
    }
    void *library = dlopen(loading ? argv[2] : "libcuda.so.1", RTLD_NOW);
    if (!library) {
        fprintf(stderr, "%s\n", dlerror());
        return 1;
    }
    if (loading) {
        struct link_map *map;
        dlinfo(library, RTLD_DI_LINKMAP, &map);
        puts(map->l_name);
    } else {
        int (*cu_init)(unsigned) = dlsym(library, "cuInit");
        printf("cuInit returned %d\n", cu_init(0));
    }
    return 0;
}
