/* The state folder, which state.py describes and writes. Nothing read from it is cached. */
#pragma once
#define NVML_NO_UNVERSIONED_FUNC_DEFS
#include <nvml.h>
#include <stdbool.h>
#include <stdint.h>
#include <stdio.h>

#pragma GCC visibility push(hidden)

enum { MAX_GPUS = 32, MAX_INSTANCES = 8, NO_GPU = -1, WHOLE_GPU = -1, TEXT_SIZE = 128 };
enum { MAX_PROCESSES = 256, NO_CI = -1 };

/* What a device handle stands for. */
typedef struct { int gpu, gi, ci; } Target;

/* One line of gpu<N>/instances. A GPU instance without compute instances has NO_CI. */
typedef struct { int gi, ci, profile_id, start, compute_slices, through_nvml; char uuid[64]; } Instance;

/* One line of gpu<N>/processes. Its kind is C for compute, M for MPS client, G for graphics. */
typedef struct { nvmlProcessInfo_t info; char kind; } Process;

/* One line of gpu<N>/profiles. */
typedef struct {
    nvmlGpuInstanceProfileInfo_v2_t info;
    unsigned index, size, start_mask;
} Profile;

/* With NO_GPU, these name a file of the node rather than of one GPU. */
int open_state(int gpu, const char *name, int flags);
FILE *read_state(int gpu, const char *name);
bool text_of(int gpu, const char *key, char value[TEXT_SIZE]);
long long number_of(int gpu, const char *key, long long otherwise);
int setting(int gpu, const char *name);
nvmlReturn_t change_setting(int gpu, const char *name, int value);
int instances_of(int gpu, Instance found[MAX_INSTANCES]);
bool instance_at(Target target, Instance *found);
bool profile_by(int gpu, bool by_id, unsigned wanted, Profile *found);
int processes_of(Target target, Process found[MAX_PROCESSES]);
nvmlPciInfo_t pci_info(unsigned bus);
nvmlReturn_t in_mig_mode(Target target);
nvmlReturn_t working(Target target);

bool is_privileged(void);
bool is_root(void);
bool sees_gpu(int gpu);
bool sees_instance(int gpu, const Instance *instance);

void *handle_of(Target target);
Target target_of(const void *handle);
nvmlReturn_t copy_text(const char *text, char *buffer, unsigned length);

/* What every call checks first: the driver, injected faults, and that its target exists. */
nvmlReturn_t check_driver(void);
nvmlReturn_t injected(const char *function, int gpu);
nvmlReturn_t enter(const char *function, int gpu);
nvmlReturn_t enter_device(const char *function, Target target);

#pragma GCC visibility pop

#define TRY(call) do { nvmlReturn_t code = (call); if (code) return code; } while (0)
#define DEVICE(handle) Target target = target_of(handle); TRY(enter_device(__func__, target))
#define WHOLE_DEVICE(handle) \
    DEVICE(handle); \
    if (target.gi != WHOLE_GPU) return NVML_ERROR_INVALID_ARGUMENT
