/* libnvidia-ml: eight idle cards on NVLink, whatever is visible. A handle is a card's index plus one. */
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "null_gpu.h"

enum { SUCCESS = 0, INVALID_ARGUMENT = 2, NOT_SUPPORTED = 3, NOT_FOUND = 6 };

struct memory {
    unsigned long long total, free, used;
};

int nvmlDeviceGetCount_v2(unsigned *count) {
    *count = CARDS;
    return SUCCESS;
}

int nvmlDeviceGetHandleByIndex_v2(unsigned card, long *handle) {
    *handle = card + 1;
    return card < CARDS ? SUCCESS : INVALID_ARGUMENT;
}

int nvmlDeviceGetHandleByPciBusId_v2(const char *bus, long *handle) {
    unsigned number;
    return sscanf(bus, "%*x:%x", &number) == 1 ? nvmlDeviceGetHandleByIndex_v2(number - 1, handle) : NOT_FOUND;
}

int nvmlDeviceGetHandleByUUID(const char *uuid, long *handle) {
    unsigned card;
    return sscanf(uuid, "GPU-%2x", &card) == 1 && card < CARDS ? nvmlDeviceGetHandleByIndex_v2(card, handle) : NOT_FOUND;
}

int nvmlDeviceGetIndex(long handle, unsigned *card) {
    *card = handle - 1;
    return SUCCESS;
}

int nvmlDeviceGetName(long handle, char *name, unsigned length) {
    snprintf(name, length, CARD_NAME);
    return SUCCESS;
}

int nvmlDeviceGetUUID(long handle, char *uuid, unsigned length) {
    snprintf(uuid, length, UUID_FORMAT, (int)handle - 1);
    return SUCCESS;
}

int nvmlSystemGetDriverVersion(char *version, unsigned length) {
    snprintf(version, length, DRIVER_RELEASE);
    return SUCCESS;
}

int nvmlSystemGetCudaDriverVersion(int *version) {
    *version = CUDA_RELEASE;
    return SUCCESS;
}

int nvmlSystemGetCudaDriverVersion_v2(int *version) { return nvmlSystemGetCudaDriverVersion(version); }

int nvmlDeviceGetCudaComputeCapability(long handle, int *major, int *minor) {
    *major = 9;
    *minor = 0;
    return SUCCESS;
}

int nvmlDeviceGetMemoryInfo(long handle, struct memory *memory) {
    *memory = (struct memory){.total = CARD_BYTES, .free = CARD_BYTES};
    return SUCCESS;
}

int nvmlDeviceGetP2PStatus(long handle, long peer, int capability, int *status) {
    *status = SUCCESS;
    return SUCCESS;
}

int nvmlDeviceGetGpuFabricInfo(void) { return NOT_SUPPORTED; }
int nvmlDeviceGetGpuFabricInfoV(void) { return NOT_SUPPORTED; }
const char *nvmlErrorString(int error) { return "refused by the null GPU"; }
