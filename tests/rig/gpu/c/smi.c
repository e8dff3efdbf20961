/* The two uses of nvidia-smi that the driver and its tests have. Like NVIDIA's, it finds NVML
 * through the loader's search path, and exits with NVML's error code. */
#define NVML_NO_UNVERSIONED_FUNC_DEFS
#include <dlfcn.h>
#include <nvml.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

nvmlReturn_t simulatedSetTimeSlice(nvmlDevice_t device, int level);

static void *library;

#define NVML(function) ((__typeof__(function) *)dlsym(library, #function))

static int fail(const char *what, nvmlReturn_t code) {
    printf("%s: %s\n", what, NVML(nvmlErrorString)(code));
    return code > 255 ? 255 : code;
}

static nvmlReturn_t identify(nvmlDevice_t device, char name[96], char uuid[96]) {
    nvmlReturn_t code = NVML(nvmlDeviceGetName)(device, name, 96);
    return code ? code : NVML(nvmlDeviceGetUUID)(device, uuid, 96);
}

static int list(void) {
    unsigned count = 0;
    int status = 0;
    char name[96], uuid[96];
    nvmlDevice_t gpu, mig;
    nvmlReturn_t code = NVML(nvmlDeviceGetCount_v2)(&count);
    if (code) return fail("Unable to count the GPUs", code);
    if (!count) return puts("No devices found."), NVML_ERROR_NOT_FOUND;
    for (unsigned i = 0; i < count; i++) {
        if ((code = NVML(nvmlDeviceGetHandleByIndex_v2)(i, &gpu)) ||
            (code = identify(gpu, name, uuid))) {
            status = fail("Unable to determine the device handle", code);
            continue;
        }
        printf("GPU %u: %s (UUID: %s)\n", i, name, uuid);
        for (unsigned j = 0; !NVML(nvmlDeviceGetMigDeviceHandleByIndex)(gpu, j, &mig); j++)
            if (!identify(mig, name, uuid))
                printf("  %-15s Device %2u: (UUID: %s)\n", strstr(name, "MIG "), j, uuid);
    }
    return status;
}

static int set_time_slice(const char *id, const char *level) {
    nvmlDevice_t device;
    nvmlReturn_t code = strchr(id, '-') ? NVML(nvmlDeviceGetHandleByUUID)(id, &device)
                                        : NVML(nvmlDeviceGetHandleByIndex_v2)(atoi(id), &device);
    if (!code) code = NVML(simulatedSetTimeSlice)(device, atoi(level));
    return code ? fail("Failed to set the timeslice policy", code) : 0;
}

int main(int argc, char **argv) {
    if (!(library = dlopen("libnvidia-ml.so.1", RTLD_NOW))) {
        puts("NVIDIA-SMI couldn't find libnvidia-ml.so library in your system.");
        return NVML_ERROR_LIBRARY_NOT_FOUND;
    }
    nvmlReturn_t code = NVML(nvmlInit_v2)();
    if (code) return fail("Failed to initialize NVML", code);
    if (argc == 1 || (argc == 2 && !strcmp(argv[1], "-L"))) return list();
    if (argc == 6 && !strcmp(argv[1], "compute-policy") && !strcmp(argv[2], "-i") &&
        !strcmp(argv[4], "--set-timeslice"))
        return set_time_slice(argv[3], argv[5]);
    puts("The simulated nvidia-smi takes -L, or compute-policy -i ID --set-timeslice LEVEL.");
    return NVML_ERROR_INVALID_ARGUMENT;
}
