/* The processes that a test has planted on a GPU or a MIG device. */
#include "state.h"

int processes_of(Target target, Process found[MAX_PROCESSES]) {
    FILE *file = read_state(target.gpu, "processes");
    int count = 0, gi, ci;
    Process next;
    if (!file) return 0;
    while (count < MAX_PROCESSES && fscanf(file, "%u %c %d %d %llu", &next.info.pid, &next.kind,
                                           &gi, &ci, &next.info.usedGpuMemory) == 5) {
        next.info.gpuInstanceId = gi;
        next.info.computeInstanceId = ci;
        if (target.gi == WHOLE_GPU || (gi == target.gi && ci == target.ci)) found[count++] = next;
    }
    fclose(file);
    return count;
}

static nvmlReturn_t list(Target target, char kind, unsigned *count, nvmlProcessInfo_t *infos) {
    Process all[MAX_PROCESSES];
    unsigned room = *count;
    if (target.gi == WHOLE_GPU && setting(target.gpu, "mig-mode") && !is_privileged())
        return NVML_ERROR_NO_PERMISSION;
    *count = 0;
    for (int i = 0, total = processes_of(target, all); i < total; i++)
        if (all[i].kind == kind && ++*count <= room) infos[*count - 1] = all[i].info;
    return *count > room ? NVML_ERROR_INSUFFICIENT_SIZE : NVML_SUCCESS;
}

#define LISTING(name, kind) \
    nvmlReturn_t name(nvmlDevice_t device, unsigned *count, nvmlProcessInfo_t *infos) { \
        DEVICE(device); \
        return list(target, kind, count, infos); \
    }

LISTING(nvmlDeviceGetComputeRunningProcesses_v3, 'C')
LISTING(nvmlDeviceGetMPSComputeRunningProcesses_v3, 'M')
LISTING(nvmlDeviceGetGraphicsRunningProcesses_v3, 'G')
