/* A stand-in libnvidia-ml with four GPUs.
   GPU n is 10(n+1)% busy and has n+1 GiB in use, but GPU 3 cannot tell how busy it is.
   GPU 0 lists the pid in the file $FAKE_NVML/pid. Utilisation hangs while $FAKE_NVML/hang exists.
   While $FAKE_NVML/mixed exists, GPU 2 is a faster model and GPU 1 is partitioned with MIG.
   It also serves as libcuda, which lists GPU 2 first. */
#include <stdio.h>
#include <string.h>
#include <stdlib.h>
#include <unistd.h>

enum { SUCCESS = 0, NOT_SUPPORTED = 3, NOT_FOUND = 6, INSUFFICIENT_SIZE = 7 };
typedef struct { unsigned gpu, memory; } Rates;
typedef struct { unsigned long long total, free, used; } Memory;
typedef struct { unsigned pid; unsigned long long used; unsigned instance, compute; } User;
enum { MIG = 4 };
static int gpus[5] = {0, 1, 2, 3, MIG};

static const char *file(const char *name) {
    static char path[4096];
    snprintf(path, sizeof path, "%s/%s", getenv("FAKE_NVML"), name);
    return path;
}

static int is_mixed(void) { return access(file("mixed"), F_OK) == 0; }

int nvmlInitWithFlags(unsigned flags) { return SUCCESS; }
int nvmlDeviceGetCount_v2(unsigned *count) { *count = 4; return SUCCESS; }
int nvmlDeviceGetHandleByIndex_v2(unsigned index, int **gpu) { *gpu = &gpus[index]; return SUCCESS; }

int nvmlDeviceGetUUID(int *gpu, char *uuid, unsigned size) {
    const char *rest = is_mixed() ? "-0000-0000-0000-000000000000" : "";
    snprintf(uuid, size, "%s-%d0000000%s", *gpu == MIG ? "MIG" : "GPU", *gpu, rest);
    return SUCCESS;
}

int nvmlDeviceGetName(int *gpu, char *name, unsigned size) {
    snprintf(name, size, is_mixed() && *gpu == 2 ? "Fast" : "Slow");
    return SUCCESS;
}

int nvmlDeviceGetMaxMigDeviceCount(int *gpu, unsigned *count) { *count = 7; return SUCCESS; }

int nvmlDeviceGetMigDeviceHandleByIndex(int *gpu, unsigned index, int **instance) {
    if (!is_mixed() || *gpu != 1 || index != 2) return NOT_FOUND;
    *instance = &gpus[MIG];
    return SUCCESS;
}

int cuInit(unsigned flags) { return SUCCESS; }
int cuDeviceGetCount(int *count) { *count = 4; return SUCCESS; }
int cuDeviceGet(int *gpu, int ordinal) { *gpu = (int[]){2, 0, 1, 3}[ordinal]; return SUCCESS; }
int cuDeviceGetUuid(char *uuid, int gpu) { memset(uuid, 0, 16); *uuid = gpu << 4; return SUCCESS; }

int nvmlDeviceGetHandleByUUID(const char *uuid, int **gpu) {
    if (uuid[4] < '0' || uuid[4] > '4') return NOT_FOUND;
    *gpu = &gpus[uuid[4] - '0'];
    return SUCCESS;
}

int nvmlDeviceGetUtilizationRates(int *gpu, Rates *rates) {
    while (access(file("hang"), F_OK) == 0) usleep(10000);
    if (*gpu >= 3) return NOT_SUPPORTED;
    rates->gpu = 10 * (*gpu + 1);
    return SUCCESS;
}

int nvmlDeviceGetMemoryInfo(int *gpu, Memory *memory) {
    memory->used = (*gpu + 1ULL) << 30;
    return SUCCESS;
}

int nvmlDeviceGetComputeRunningProcesses_v3(int *gpu, unsigned *count, User *users) {
    unsigned pid = 0;
    FILE *named = *gpu == 0 ? fopen(file("pid"), "r") : NULL;
    if (!named) return NOT_FOUND;
    int read = fscanf(named, "%u", &pid);
    fclose(named);
    if (read != 1) return NOT_FOUND;
    *count = 1;
    if (!users) return INSUFFICIENT_SIZE;
    users[0] = (User){pid, 12345, 0, 0};
    return SUCCESS;
}
