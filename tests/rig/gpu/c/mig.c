/* MIG profiles, and the instances that exist. */
#include "state.h"

nvmlReturn_t in_mig_mode(Target target) {
    return setting(target.gpu, "mig-mode") ? NVML_SUCCESS : NVML_ERROR_NOT_SUPPORTED;
}

static nvmlReturn_t describe(Target target, Instance *instance, Profile *profile) {
    if (!instance_at(target, instance)) return NVML_ERROR_NOT_SUPPORTED;
    return profile_by(target.gpu, true, instance->profile_id, profile) ? NVML_SUCCESS
                                                                       : NVML_ERROR_UNKNOWN;
}

nvmlReturn_t nvmlDeviceGetMigMode(nvmlDevice_t device, unsigned *current, unsigned *pending) {
    WHOLE_DEVICE(device);
    if (!number_of(target.gpu, "max-mig-devices", 0)) return NVML_ERROR_NOT_SUPPORTED;
    *current = setting(target.gpu, "mig-mode");
    *pending = *current ^ setting(target.gpu, "mig-mode-pending");
    return NVML_SUCCESS;
}

nvmlReturn_t nvmlDeviceGetMaxMigDeviceCount(nvmlDevice_t device, unsigned *count) {
    WHOLE_DEVICE(device);
    *count = number_of(target.gpu, "max-mig-devices", 0);
    return NVML_SUCCESS;
}

nvmlReturn_t nvmlDeviceGetMigDeviceHandleByIndex(nvmlDevice_t device, unsigned index,
                                                 nvmlDevice_t *mig) {
    Instance all[MAX_INSTANCES];
    WHOLE_DEVICE(device);
    TRY(in_mig_mode(target));
    if (index >= number_of(target.gpu, "max-mig-devices", 0)) return NVML_ERROR_INVALID_ARGUMENT;
    for (int i = 0, count = instances_of(target.gpu, all); i < count; i++)
        if (sees_instance(target.gpu, &all[i]) && !index--) {
            *mig = handle_of((Target){target.gpu, all[i].gi, all[i].ci});
            return NVML_SUCCESS;
        }
    return NVML_ERROR_NOT_FOUND;
}

nvmlReturn_t nvmlDeviceGetGpuInstanceId(nvmlDevice_t device, unsigned *id) {
    DEVICE(device);
    *id = target.gi;
    return target.gi == WHOLE_GPU ? NVML_ERROR_NOT_SUPPORTED : NVML_SUCCESS;
}

nvmlReturn_t nvmlDeviceGetComputeInstanceId(nvmlDevice_t device, unsigned *id) {
    DEVICE(device);
    *id = target.ci;
    return target.ci == WHOLE_GPU ? NVML_ERROR_NOT_SUPPORTED : NVML_SUCCESS;
}

nvmlReturn_t nvmlDeviceGetAttributes_v2(nvmlDevice_t device, nvmlDeviceAttributes_t *attributes) {
    Instance instance;
    Profile profile;
    DEVICE(device);
    TRY(describe(target, &instance, &profile));
    const nvmlGpuInstanceProfileInfo_v2_t *info = &profile.info;
    *attributes = (nvmlDeviceAttributes_t){
        info->multiprocessorCount * instance.compute_slices / info->sliceCount,
        info->copyEngineCount, info->decoderCount, info->encoderCount, info->jpegCount,
        info->ofaCount, info->sliceCount, instance.compute_slices, info->memorySizeMB};
    return NVML_SUCCESS;
}

nvmlReturn_t nvmlDeviceGetGpuInstanceById(nvmlDevice_t device, unsigned id,
                                          nvmlGpuInstance_t *handle) {
    Instance instance;
    WHOLE_DEVICE(device);
    TRY(in_mig_mode(target));
    if (!is_privileged()) return NVML_ERROR_NO_PERMISSION;
    target.gi = id;
    if (!instance_at(target, &instance)) return NVML_ERROR_NOT_FOUND;
    *handle = handle_of(target);
    return NVML_SUCCESS;
}

nvmlReturn_t nvmlGpuInstanceGetInfo(nvmlGpuInstance_t handle, nvmlGpuInstanceInfo_t *info) {
    Instance instance;
    Profile profile;
    DEVICE(handle);
    TRY(describe(target, &instance, &profile));
    *info = (nvmlGpuInstanceInfo_t){handle_of((Target){target.gpu, WHOLE_GPU, WHOLE_GPU}),
                                    instance.gi, instance.profile_id,
                                    {instance.start, profile.size}};
    return NVML_SUCCESS;
}

nvmlReturn_t nvmlDeviceGetGpuInstanceProfileInfoV(nvmlDevice_t device, unsigned index,
                                                  nvmlGpuInstanceProfileInfo_v2_t *info) {
    Profile profile;
    WHOLE_DEVICE(device);
    if (!number_of(target.gpu, "max-mig-devices", 0)) return NVML_ERROR_NOT_SUPPORTED;
    if (info->version != nvmlGpuInstanceProfileInfo_v2) return NVML_ERROR_ARGUMENT_VERSION_MISMATCH;
    if (index >= NVML_GPU_INSTANCE_PROFILE_COUNT) return NVML_ERROR_INVALID_ARGUMENT;
    if (!profile_by(target.gpu, false, index, &profile)) return NVML_ERROR_NOT_SUPPORTED;
    *info = profile.info;
    return NVML_SUCCESS;
}

nvmlReturn_t nvmlDeviceGetGpuInstancePossiblePlacements_v2(
    nvmlDevice_t device, unsigned id, nvmlGpuInstancePlacement_t *placements, unsigned *count) {
    Profile profile;
    WHOLE_DEVICE(device);
    if (!is_privileged()) return NVML_ERROR_NO_PERMISSION;
    if (!profile_by(target.gpu, true, id, &profile)) return NVML_ERROR_NOT_SUPPORTED;
    *count = 0;
    for (unsigned start = 0; start < 8; start++) {
        if (!(profile.start_mask >> start & 1)) continue;
        if (placements) placements[*count] = (nvmlGpuInstancePlacement_t){start, profile.size};
        ++*count;
    }
    return NVML_SUCCESS;
}
