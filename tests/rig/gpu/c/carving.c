/* Creating and destroying MIG instances, and changing MIG mode, under the hardware's rules. */
#include "state.h"

#include <fcntl.h>
#include <string.h>
#include <sys/file.h>
#include <sys/random.h>
#include <unistd.h>

enum { GPU_SLICES = 7 };

/* By compute instance profile, whose id is its index. */
static const unsigned COMPUTE_SLICES[] = {1, 2, 3, 4, 7};
enum { COMPUTE_PROFILES = sizeof COMPUTE_SLICES / sizeof *COMPUTE_SLICES };

/* A GPU's instances, under the lock that state.py also takes to change them. */
typedef struct { int gpu, lock, count; Instance all[MAX_INSTANCES]; } Layout;

static Layout open_layout(int gpu) {
    Layout layout = {.gpu = gpu, .lock = open_state(gpu, "", O_RDONLY)};
    flock(layout.lock, LOCK_EX);
    layout.count = instances_of(gpu, layout.all);
    return layout;
}

static void close_layout(Layout *layout) { close(layout->lock); }

#define LAYOUT(gpu) Layout layout __attribute__((cleanup(close_layout))) = open_layout(gpu)
#define EACH(row) for (Instance *row = layout.all; row < layout.all + layout.count; row++)

static nvmlReturn_t save(const Layout *layout) {
    int draft = openat(layout->lock, "instances.new", O_WRONLY | O_CREAT | O_TRUNC, 0644);
    if (draft < 0) return NVML_ERROR_OPERATING_SYSTEM;
    for (const Instance *row = layout->all; row < layout->all + layout->count; row++)
        dprintf(draft, "%d %d %d %d %d %d %s\n", row->gi, row->ci, row->profile_id, row->start,
                row->compute_slices, row->through_nvml, row->uuid);
    close(draft);
    return renameat(layout->lock, "instances.new", layout->lock, "instances")
               ? NVML_ERROR_OPERATING_SYSTEM
               : NVML_SUCCESS;
}

static void drop(Layout *layout, Instance *row) {
    memmove(row, row + 1, (layout->all + --layout->count - row) * sizeof *row);
}

static nvmlReturn_t may_change(const char *function, Target target) {
    int calls = open_state(target.gpu, "mig-calls", O_WRONLY | O_APPEND);
    dprintf(calls, "%s\n", function);
    close(calls);
    if (!is_privileged() || !is_root()) return NVML_ERROR_NO_PERMISSION;
    return working(target);
}

static bool has_process(Target target) {
    Process all[MAX_PROCESSES];
    return processes_of(target, all) > 0;
}

nvmlReturn_t nvmlDeviceSetMigMode(nvmlDevice_t device, unsigned mode, nvmlReturn_t *activation) {
    WHOLE_DEVICE(device);
    TRY(may_change(__func__, target));
    if (!number_of(target.gpu, "max-mig-devices", 0)) return NVML_ERROR_NOT_SUPPORTED;
    if (mode > NVML_DEVICE_MIG_ENABLE) return NVML_ERROR_INVALID_ARGUMENT;
    LAYOUT(target.gpu);
    if (mode == (unsigned)setting(target.gpu, "mig-mode")) *activation = NVML_SUCCESS;
    /* Before Hopper it takes a reset, which this node, like a virtual machine, leaves to others. */
    else if (number_of(target.gpu, "architecture", 0) < NVML_DEVICE_ARCH_HOPPER)
        *activation = NVML_ERROR_RESET_REQUIRED;
    else if (layout.count || has_process(target) || number_of(target.gpu, "unseen-client", 0))
        *activation = NVML_ERROR_IN_USE;
    else *activation = change_setting(target.gpu, "mig-mode", mode);
    return change_setting(target.gpu, "mig-mode-pending", *activation != NVML_SUCCESS);
}

static bool has_room(Layout layout, const Profile *wanted, unsigned start) {
    unsigned slices = wanted->info.sliceCount, alike = 0, seen = 0;
    Profile other;
    EACH(row) {
        if (seen >> row->gi & 1) continue;
        seen |= 1 << row->gi;
        profile_by(layout.gpu, true, row->profile_id, &other);
        if (start < row->start + other.size && (unsigned)row->start < start + wanted->size)
            return false;
        slices += other.info.sliceCount;
        alike += other.info.id == wanted->info.id;
    }
    return slices <= GPU_SLICES && alike < wanted->info.instanceCount;
}

nvmlReturn_t nvmlDeviceCreateGpuInstanceWithPlacement(nvmlDevice_t device, unsigned id,
                                                      const nvmlGpuInstancePlacement_t *place,
                                                      nvmlGpuInstance_t *handle) {
    Profile profile;
    WHOLE_DEVICE(device);
    TRY(may_change(__func__, target));
    LAYOUT(target.gpu);
    TRY(in_mig_mode(target));
    if (!profile_by(target.gpu, true, id, &profile) || place->size != profile.size ||
        place->start >= 8 || !(profile.start_mask >> place->start & 1))
        return NVML_ERROR_INVALID_ARGUMENT;
    if (!has_room(layout, &profile, place->start)) return NVML_ERROR_INSUFFICIENT_RESOURCES;
    /* The numbering is that of mig.py. */
    target.gi = 8 / profile.size - 1 + place->start / profile.size;
    layout.all[layout.count++] = (Instance){target.gi, NO_CI, id, place->start, 0, true, "-"};
    *handle = handle_of(target);
    return save(&layout);
}

nvmlReturn_t nvmlDeviceGetGpuInstances(nvmlDevice_t device, unsigned id,
                                       nvmlGpuInstance_t *handles, unsigned *count) {
    unsigned seen = 0;
    WHOLE_DEVICE(device);
    TRY(in_mig_mode(target));
    if (!is_privileged()) return NVML_ERROR_NO_PERMISSION;
    LAYOUT(target.gpu);
    *count = 0;
    EACH(row) {
        if ((unsigned)row->profile_id != id || seen >> row->gi & 1) continue;
        seen |= 1 << row->gi;
        handles[(*count)++] = handle_of((Target){target.gpu, row->gi, WHOLE_GPU});
    }
    return NVML_SUCCESS;
}

nvmlReturn_t nvmlGpuInstanceDestroy(nvmlGpuInstance_t handle) {
    DEVICE(handle);
    TRY(may_change(__func__, target));
    LAYOUT(target.gpu);
    EACH(row) {
        if (row->gi != target.gi) continue;
        if (row->ci != NO_CI) return NVML_ERROR_IN_USE;
        drop(&layout, row);
        return save(&layout);
    }
    return NVML_ERROR_INVALID_ARGUMENT;
}

static nvmlReturn_t compute_profile(Target target, unsigned index, Profile *outer) {
    Instance instance;
    if (index >= NVML_COMPUTE_INSTANCE_PROFILE_COUNT || !instance_at(target, &instance))
        return NVML_ERROR_INVALID_ARGUMENT;
    profile_by(target.gpu, true, instance.profile_id, outer);
    return index < COMPUTE_PROFILES && COMPUTE_SLICES[index] <= outer->info.sliceCount
               ? NVML_SUCCESS
               : NVML_ERROR_NOT_SUPPORTED;
}

nvmlReturn_t nvmlGpuInstanceGetComputeInstanceProfileInfo(nvmlGpuInstance_t handle, unsigned index,
                                                          unsigned engine_profile,
                                                          nvmlComputeInstanceProfileInfo_t *info) {
    Profile outer;
    DEVICE(handle);
    if (engine_profile) return NVML_ERROR_INVALID_ARGUMENT;
    TRY(compute_profile(target, index, &outer));
    const nvmlGpuInstanceProfileInfo_v2_t *all = &outer.info;
    unsigned slices = COMPUTE_SLICES[index];
    *info = (nvmlComputeInstanceProfileInfo_t){
        index, slices, all->sliceCount / slices, all->multiprocessorCount * slices / all->sliceCount,
        all->copyEngineCount, all->decoderCount, all->encoderCount, all->jpegCount, all->ofaCount};
    return NVML_SUCCESS;
}

/* NVML does not promise that an instance that is made again has its old UUID. */
static void new_uuid(char uuid[64]) {
    unsigned short r[8] = {0};
    if (getrandom(r, sizeof r, 0) < 0) r[0] = getpid();
    sprintf(uuid, "MIG-%04x%04x-%04x-%04x-%04x-%04x%04x%04x", r[0], r[1], r[2], r[3], r[4], r[5],
            r[6], r[7]);
}

nvmlReturn_t nvmlGpuInstanceCreateComputeInstance(nvmlGpuInstance_t handle, unsigned id,
                                                  nvmlComputeInstance_t *created) {
    Profile outer;
    Instance made;
    unsigned used = 0, ids = 0;
    DEVICE(handle);
    TRY(may_change(__func__, target));
    LAYOUT(target.gpu);
    TRY(compute_profile(target, id, &outer));
    instance_at(target, &made);
    EACH(row) {
        if (row->gi != target.gi) continue;
        if (row->ci == NO_CI) {
            drop(&layout, row);
            break;
        }
        used += row->compute_slices;
        ids |= 1 << row->ci;
    }
    if (used + COMPUTE_SLICES[id] > outer.info.sliceCount) return NVML_ERROR_INSUFFICIENT_RESOURCES;
    target.ci = made.ci = __builtin_ctz(~ids);
    made.compute_slices = COMPUTE_SLICES[id];
    new_uuid(made.uuid);
    layout.all[layout.count++] = made;
    *created = handle_of(target);
    return save(&layout);
}

nvmlReturn_t nvmlGpuInstanceGetComputeInstances(nvmlGpuInstance_t handle, unsigned id,
                                                nvmlComputeInstance_t *handles, unsigned *count) {
    Profile outer;
    DEVICE(handle);
    if (!is_privileged()) return NVML_ERROR_NO_PERMISSION;
    LAYOUT(target.gpu);
    TRY(compute_profile(target, id, &outer));
    *count = 0;
    EACH(row) {
        if (row->gi == target.gi && (unsigned)row->compute_slices == COMPUTE_SLICES[id])
            handles[(*count)++] = handle_of((Target){target.gpu, row->gi, row->ci});
    }
    return NVML_SUCCESS;
}

nvmlReturn_t nvmlComputeInstanceDestroy(nvmlComputeInstance_t handle) {
    Instance *doomed = NULL;
    int siblings = 0;
    DEVICE(handle);
    TRY(may_change(__func__, target));
    LAYOUT(target.gpu);
    EACH(row) {
        if (row->gi == target.gi && row->ci == target.ci) doomed = row;
        else siblings += row->gi == target.gi;
    }
    if (!doomed || target.ci == NO_CI) return NVML_ERROR_INVALID_ARGUMENT;
    if (has_process(target)) return NVML_ERROR_IN_USE;
    if (siblings) drop(&layout, doomed);
    else {
        doomed->ci = NO_CI;
        doomed->compute_slices = 0;
        strcpy(doomed->uuid, "-");
    }
    return save(&layout);
}
