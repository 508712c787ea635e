/* Just enough of libnvidia-ml.so.1 for the real pynvml. NVML_CASE picks what goes wrong. */
#include <stdlib.h>
#include <string.h>

enum { OK, NOT_SUPPORTED = 3, NO_PERMISSION, NOT_FOUND = 6, DRIVER_NOT_LOADED = 9, GPU_IS_LOST = 15, VERSION = 25 };
typedef unsigned long long bytes;
typedef struct { bytes total, free, used; } Memory;
typedef struct { unsigned version; bytes total, reserved, free, used; } MemoryV2;

static const char *uuids[] = {"GPU-first", "GPU-second", "MIG-slice"};
static int reads;
int open_sessions;

static int is(const char *name) { return !strcmp(getenv("NVML_CASE"), name); }

static int failure(void) {
    if (is("unsupported")) return NOT_SUPPORTED;
    if (is("no permission")) return NO_PERMISSION;
    return is("lost") && reads++ ? GPU_IS_LOST : OK;
}

static bytes used_on(const char **device) { return (bytes)(device - uuids + 1) << 30; }

int nvmlInitWithFlags(unsigned flags) { return is("no driver") ? DRIVER_NOT_LOADED : (open_sessions++, OK); }
int nvmlShutdown(void) { return open_sessions--, OK; }
const char *nvmlErrorString(int code) { return "error"; }

int nvmlDeviceGetHandleByUUID(const char *uuid, const char ***device) {
    for (int index = 0; index < 3; index++)
        if (!strcmp(uuid, uuids[index])) return *device = uuids + index, OK;
    return NOT_FOUND;
}

int nvmlDeviceGetMemoryInfo_v2(const char **device, MemoryV2 *memory) {
    if (is("v1")) return VERSION;
    *memory = (MemoryV2){memory->version, 8ULL << 30, 1 << 20, (8ULL << 30) - used_on(device), used_on(device)};
    return failure();
}

/* The first version counts the driver's own reserve as used. */
int nvmlDeviceGetMemoryInfo(const char **device, Memory *memory) {
    *memory = (Memory){8ULL << 30, (8ULL << 30) - used_on(device), used_on(device) + (1 << 20)};
    return failure();
}
