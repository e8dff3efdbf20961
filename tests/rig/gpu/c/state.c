/* Reading the state folder, and deciding what the calling process may see and do. */
#include "state.h"

#include <fcntl.h>
#include <limits.h>
#include <linux/capability.h>
#include <stdlib.h>
#include <string.h>
#include <sys/syscall.h>
#include <unistd.h>

enum { HANG = -1, HANDLE_MARK = 1 << 24 };

int open_state(int gpu, const char *name, int flags) {
    const char *folder = getenv("SIMULATED_GPU_DIR");
    char path[PATH_MAX];
    if (!folder) folder = "/run/simulated-gpu";
    if (gpu == NO_GPU) snprintf(path, sizeof path, "%s/%s", folder, name);
    else snprintf(path, sizeof path, "%s/gpu%d/%s", folder, gpu, name);
    return open(path, flags | O_CLOEXEC);
}

FILE *read_state(int gpu, const char *name) {
    int descriptor = open_state(gpu, name, O_RDONLY);
    return descriptor < 0 ? NULL : fdopen(descriptor, "r");
}

bool text_of(int gpu, const char *key, char value[TEXT_SIZE]) {
    FILE *file = read_state(gpu, "facts");
    char name[64];
    bool found = false;
    if (!file) return false;
    while (!found && fscanf(file, "%63s %127[^\n]", name, value) == 2) found = !strcmp(name, key);
    fclose(file);
    return found;
}

long long number_of(int gpu, const char *key, long long otherwise) {
    char value[TEXT_SIZE];
    return text_of(gpu, key, value) ? atoll(value) : otherwise;
}

/* A setting is one digit, written in place, so that it needs no lock even on a 9p share. */
int setting(int gpu, const char *name) {
    char digit = '0';
    int descriptor = open_state(gpu, name, O_RDONLY);
    if (descriptor < 0) return 0;
    bool was_read = read(descriptor, &digit, 1) == 1;
    close(descriptor);
    return was_read ? digit - '0' : 0;
}

nvmlReturn_t change_setting(int gpu, const char *name, int value) {
    char digit = '0' + value;
    if (!is_root()) return NVML_ERROR_NO_PERMISSION;
    int descriptor = open_state(gpu, name, O_WRONLY);
    if (descriptor < 0) return NVML_ERROR_OPERATING_SYSTEM;
    bool written = write(descriptor, &digit, 1) == 1;
    close(descriptor);
    return written ? NVML_SUCCESS : NVML_ERROR_OPERATING_SYSTEM;
}

int instances_of(int gpu, Instance found[MAX_INSTANCES]) {
    FILE *file = read_state(gpu, "instances");
    int count = 0;
    if (!file) return 0;
    for (Instance *next = found; count < MAX_INSTANCES; next = &found[++count])
        if (fscanf(file, "%d %d %d %d %d %d %63s", &next->gi, &next->ci, &next->profile_id,
                   &next->start, &next->compute_slices, &next->through_nvml, next->uuid) != 7)
            break;
    fclose(file);
    return count;
}

bool instance_at(Target target, Instance *found) {
    Instance all[MAX_INSTANCES];
    for (int i = instances_of(target.gpu, all); i--;)
        if (all[i].gi == target.gi && (target.ci == WHOLE_GPU || all[i].ci == target.ci)) {
            *found = all[i];
            return true;
        }
    return false;
}

bool profile_by(int gpu, bool by_id, unsigned wanted, Profile *found) {
    FILE *file = read_state(gpu, "profiles");
    nvmlGpuInstanceProfileInfo_v2_t *info = &found->info;
    bool matched = false;
    if (!file) return false;
    *found = (Profile){.info.version = nvmlGpuInstanceProfileInfo_v2};
    while (!matched && fscanf(file, "%u %u %u %u %u %u %u %u %u %u %llu %u %u %95[^\n]",
                              &found->index, &info->id, &info->sliceCount, &info->instanceCount,
                              &info->multiprocessorCount, &info->copyEngineCount,
                              &info->decoderCount, &info->encoderCount, &info->jpegCount,
                              &info->ofaCount, &info->memorySizeMB, &found->size,
                              &found->start_mask, info->name) == 14)
        matched = (by_id ? info->id : found->index) == wanted;
    fclose(file);
    return matched;
}

bool is_privileged(void) {
    struct __user_cap_header_struct header = {_LINUX_CAPABILITY_VERSION_3, 0};
    struct __user_cap_data_struct capabilities[2];
    if (getenv("SIMULATED_GPU_DIR")) return true;
    return !syscall(SYS_capget, &header, capabilities) &&
           capabilities[0].effective & CAP_TO_MASK(CAP_SYS_ADMIN);
}

/* Whoever made the node counts as its root, so that the tests need no privileges. */
bool is_root(void) { return geteuid() == 0 || geteuid() == number_of(NO_GPU, "owner", 0); }

static bool sees_node(const char *prefix, long long number) {
    char path[64];
    snprintf(path, sizeof path, "%s%lld", prefix, number);
    return is_privileged() || !access(path, F_OK);
}

bool sees_gpu(int gpu) { return sees_node("/dev/nvidia", number_of(gpu, "minor", gpu)); }

/* The numbering is that of mig-minors: see kernel.py. */
bool sees_instance(int gpu, const Instance *instance) {
    const char *prefix = "/dev/nvidia-caps/nvidia-cap";
    long long first = 3 + number_of(gpu, "minor", gpu) * 135 + instance->gi * 9;
    return instance->ci >= 0 && sees_node(prefix, first) &&
           sees_node(prefix, first + 1 + instance->ci);
}

void *handle_of(Target target) {
    return (void *)(uintptr_t)(HANDLE_MARK | target.gpu << 16 | (target.gi + 1) << 8 |
                               (target.ci + 1));
}

Target target_of(const void *handle) {
    uintptr_t bits = (uintptr_t)handle;
    if (bits >> 24 != 1) return (Target){NO_GPU, WHOLE_GPU, WHOLE_GPU};
    return (Target){bits >> 16 & 255, (int)(bits >> 8 & 255) - 1, (int)(bits & 255) - 1};
}

nvmlReturn_t copy_text(const char *text, char *buffer, unsigned length) {
    if (strlen(text) >= length) return NVML_ERROR_INSUFFICIENT_SIZE;
    strcpy(buffer, text);
    return NVML_SUCCESS;
}

nvmlReturn_t check_driver(void) {
    char version[TEXT_SIZE];
    if (!number_of(NO_GPU, "loaded", 0)) return NVML_ERROR_DRIVER_NOT_LOADED;
    if (text_of(NO_GPU, "version", version) && strcmp(version, LIBRARY_VERSION))
        return NVML_ERROR_LIB_RM_VERSION_MISMATCH;
    return NVML_SUCCESS;
}

/* A fault on nvmlDeviceGetCount also applies to nvmlDeviceGetCount_v2. */
static bool names(const char *pattern, const char *function) {
    size_t length = strlen(pattern);
    if (!strcmp(pattern, "*")) return true;
    return !strncmp(pattern, function, length) && (!function[length] || function[length] == '_');
}

static int fault_on(const char *function, int gpu) {
    FILE *file = read_state(NO_GPU, "faults");
    char pattern[TEXT_SIZE];
    int faulty_gpu, code, result = 0;
    if (!file) return 0;
    while (fscanf(file, "%127s %d %d", pattern, &faulty_gpu, &code) == 3)
        if (names(pattern, function) && (faulty_gpu == NO_GPU || faulty_gpu == gpu)) result = code;
    fclose(file);
    return result;
}

nvmlReturn_t injected(const char *function, int gpu) {
    int code;
    while ((code = fault_on(function, gpu)) == HANG) usleep(100000);
    return code;
}

nvmlReturn_t enter_device(const char *function, Target target) {
    Instance instance;
    TRY(enter(function, target.gpu));
    if (target.gpu == NO_GPU) return NVML_ERROR_INVALID_ARGUMENT;
    if (number_of(target.gpu, "lost", 0)) return NVML_ERROR_GPU_IS_LOST;
    if (target.gi != WHOLE_GPU && !instance_at(target, &instance))
        return NVML_ERROR_INVALID_ARGUMENT;
    return NVML_SUCCESS;
}
