/* Starting NVML, and finding its devices. */
#include "state.h"

#include <fcntl.h>
#include <pthread.h>
#include <string.h>
#include <sys/file.h>
#include <unistd.h>

static pthread_mutex_t mutex = PTHREAD_MUTEX_INITIALIZER;
static _Atomic int users;
/* NVML numbers the GPUs once, when it starts. */
static int listed[MAX_GPUS], listed_count;
/* A shared lock on `held` stands for an open device file. Slot 0 is the node's. */
static struct { bool taken; int descriptor; } holds[MAX_GPUS + 1];

static void hold(int gpu) {
    pthread_mutex_lock(&mutex);
    if (!holds[gpu + 1].taken) {
        holds[gpu + 1].taken = true;
        holds[gpu + 1].descriptor = open_state(gpu, "held", O_RDONLY);
        flock(holds[gpu + 1].descriptor, LOCK_SH);
    }
    pthread_mutex_unlock(&mutex);
}

static void list_gpus(void) {
    int total = number_of(NO_GPU, "gpus", 0);
    listed_count = 0;
    for (int gpu = 0; gpu < total && gpu < MAX_GPUS; gpu++)
        if (sees_gpu(gpu) && !number_of(gpu, "removed", 0)) listed[listed_count++] = gpu;
}

nvmlReturn_t enter(const char *function, int gpu) {
    if (!users) return NVML_ERROR_UNINITIALIZED;
    TRY(injected(function, gpu));
    return check_driver();
}

nvmlReturn_t nvmlInitWithFlags(unsigned flags) {
    TRY(injected("nvmlInit", NO_GPU));
    if (!is_privileged() && access("/dev/nvidiactl", F_OK)) return NVML_ERROR_DRIVER_NOT_LOADED;
    TRY(check_driver());
    hold(NO_GPU);
    if (!users) list_gpus();
    if (!(flags & NVML_INIT_FLAG_NO_ATTACH))
        for (int i = listed_count; i--;) hold(listed[i]);
    users++;
    return NVML_SUCCESS;
}

nvmlReturn_t nvmlInit_v2(void) { return nvmlInitWithFlags(0); }

nvmlReturn_t nvmlShutdown(void) {
    if (!users) return NVML_ERROR_UNINITIALIZED;
    pthread_mutex_lock(&mutex);
    if (!--users)
        for (int slot = 0; slot <= MAX_GPUS; slot++) {
            if (holds[slot].taken) close(holds[slot].descriptor);
            holds[slot].taken = false;
        }
    pthread_mutex_unlock(&mutex);
    return NVML_SUCCESS;
}

const char *nvmlErrorString(nvmlReturn_t code) {
    switch (code) {
    case NVML_SUCCESS: return "Success";
    case NVML_ERROR_INVALID_ARGUMENT: return "Invalid Argument";
    case NVML_ERROR_NOT_SUPPORTED: return "Not Supported";
    case NVML_ERROR_NO_PERMISSION: return "Insufficient Permissions";
    case NVML_ERROR_NOT_FOUND: return "Not Found";
    case NVML_ERROR_DRIVER_NOT_LOADED: return "Driver Not Loaded";
    case NVML_ERROR_GPU_IS_LOST: return "GPU is lost";
    case NVML_ERROR_RESET_REQUIRED: return "GPU requires reset";
    case NVML_ERROR_LIB_RM_VERSION_MISMATCH: return "Driver/library version mismatch";
    case NVML_ERROR_IN_USE: return "In use by another client";
    case NVML_ERROR_INSUFFICIENT_RESOURCES: return "Insufficient Resources";
    default: return "Unknown Error";
    }
}

nvmlReturn_t nvmlSystemGetDriverVersion(char *version, unsigned length) {
    TRY(enter(__func__, NO_GPU));
    return copy_text(LIBRARY_VERSION, version, length);
}

nvmlReturn_t nvmlSystemGetCudaDriverVersion(int *version) {
    TRY(enter(__func__, NO_GPU));
    *version = number_of(NO_GPU, "cuda", 0);
    return NVML_SUCCESS;
}

nvmlReturn_t nvmlSystemGetCudaDriverVersion_v2(int *version) {
    return nvmlSystemGetCudaDriverVersion(version);
}

nvmlReturn_t nvmlDeviceGetCount_v2(unsigned *count) {
    TRY(enter(__func__, NO_GPU));
    *count = listed_count;
    return NVML_SUCCESS;
}

static nvmlReturn_t attach(const char *function, Target target, nvmlDevice_t *device) {
    TRY(enter_device(function, target));
    hold(target.gpu);
    *device = handle_of(target);
    return NVML_SUCCESS;
}

nvmlReturn_t nvmlDeviceGetHandleByIndex_v2(unsigned index, nvmlDevice_t *device) {
    int gpu = index < (unsigned)listed_count ? listed[index] : NO_GPU;
    return attach(__func__, (Target){gpu, WHOLE_GPU, WHOLE_GPU}, device);
}

nvmlReturn_t nvmlDeviceGetHandleByUUID(const char *uuid, nvmlDevice_t *device) {
    char own[TEXT_SIZE];
    Instance all[MAX_INSTANCES];
    for (int i = 0; i < listed_count; i++) {
        int gpu = listed[i];
        /* nvml.h warns that the search initializes other GPUs on its way. */
        if (users) hold(gpu);
        if (text_of(gpu, "uuid", own) && !strcmp(own, uuid))
            return attach(__func__, (Target){gpu, WHOLE_GPU, WHOLE_GPU}, device);
        for (int j = instances_of(gpu, all); j--;)
            if (!strcmp(all[j].uuid, uuid) && sees_instance(gpu, &all[j]))
                return attach(__func__, (Target){gpu, all[j].gi, all[j].ci}, device);
    }
    TRY(enter(__func__, NO_GPU));
    return NVML_ERROR_NOT_FOUND;
}
