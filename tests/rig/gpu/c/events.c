/* Event sets, which follow the append-only file `events` from the moment of registration. */
#include "state.h"

#include <stdlib.h>
#include <unistd.h>

enum { POLL_MILLISECONDS = 200 };

struct nvmlEventSet_st {
    unsigned long long types[MAX_GPUS];
    long registered_at[MAX_GPUS], offset;
};

static long end_of_events(void) {
    FILE *file = read_state(NO_GPU, "events");
    if (!file) return 0;
    fseek(file, 0, SEEK_END);
    long end = ftell(file);
    fclose(file);
    return end;
}

static unsigned long long supported_types(int gpu) {
    bool has_ecc = number_of(gpu, "ecc-errors", -1) >= 0;
    return nvmlEventTypeXidCriticalError | (has_ecc ? nvmlEventTypeDoubleBitEccError : 0);
}

static bool next_event(nvmlEventSet_t set, nvmlEventData_t *event) {
    FILE *file = read_state(NO_GPU, "events");
    int gpu, gi, ci;
    bool found = false;
    if (!file) return false;
    fseek(file, set->offset, SEEK_SET);
    while (!found &&
           fscanf(file, "%d %llu %llu %d %d", &gpu, &event->eventType, &event->eventData, &gi,
                  &ci) == 5 &&
           fgetc(file) == '\n') {
        set->offset = ftell(file);
        found = set->types[gpu] & event->eventType && set->offset > set->registered_at[gpu];
        event->device = handle_of((Target){gpu, WHOLE_GPU, WHOLE_GPU});
        event->gpuInstanceId = gi;
        event->computeInstanceId = ci;
    }
    fclose(file);
    return found;
}

nvmlReturn_t nvmlEventSetCreate(nvmlEventSet_t *set) {
    TRY(enter(__func__, NO_GPU));
    if (!(*set = calloc(1, sizeof **set))) return NVML_ERROR_MEMORY;
    (*set)->offset = end_of_events();
    return NVML_SUCCESS;
}

nvmlReturn_t nvmlEventSetFree(nvmlEventSet_t set) {
    free(set);
    return NVML_SUCCESS;
}

nvmlReturn_t nvmlDeviceGetSupportedEventTypes(nvmlDevice_t device, unsigned long long *types) {
    WHOLE_DEVICE(device);
    *types = supported_types(target.gpu);
    return NVML_SUCCESS;
}

nvmlReturn_t nvmlDeviceRegisterEvents(nvmlDevice_t device, unsigned long long types,
                                      nvmlEventSet_t set) {
    WHOLE_DEVICE(device);
    if (types & ~supported_types(target.gpu)) return NVML_ERROR_NOT_SUPPORTED;
    if (!set->types[target.gpu]) set->registered_at[target.gpu] = end_of_events();
    set->types[target.gpu] |= types;
    return NVML_SUCCESS;
}

nvmlReturn_t nvmlEventSetWait_v2(nvmlEventSet_t set, nvmlEventData_t *event, unsigned left) {
    TRY(enter(__func__, NO_GPU));
    while (!next_event(set, event)) {
        unsigned pause = left < POLL_MILLISECONDS ? left : POLL_MILLISECONDS;
        if (!pause) return NVML_ERROR_TIMEOUT;
        usleep(pause * 1000);
        left -= pause;
    }
    return NVML_SUCCESS;
}
