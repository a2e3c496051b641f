/* Which cards a process sees, which one each thread has selected, and what an H100 says of itself. */
#include <cuda.h>
#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "null_gpu.h"

static int visible[CARDS];
static int visible_count;
static bool contexts[CARDS];
static __thread int selected;

/* The card that an index or the start of a UUID names, or -1. */
static int named_card(const char *name) {
    char *end;
    long index = strtol(name, &end, 10);
    if (end != name && !*end) return index >= 0 && index < CARDS ? index : -1;
    for (int card = 0; card < CARDS; card++) {
        char uuid[64];
        sprintf(uuid, UUID_FORMAT, card);
        if (strlen(name) >= strlen("GPU-00") && !strncmp(uuid, name, strlen(name))) return card;
    }
    return -1;
}

/* Like the driver, this reads the variable once and stops at the first name that is no card's. */
static void read_visibility(void) {
    char *names = strdup(getenv("CUDA_VISIBLE_DEVICES") ?: "0,1,2,3,4,5,6,7");
    char *rest = names;
    while (rest && visible_count < CARDS) {
        int card = named_card(strsep(&rest, ","));
        if (card < 0) break;
        visible[visible_count++] = card;
    }
    free(names);
}

int visible_devices(void) {
    static pthread_once_t once = PTHREAD_ONCE_INIT;
    pthread_once(&once, read_visibility);
    return visible_count;
}

int card_of(int device) { return device >= 0 && device < visible_devices() ? visible[device] : -1; }

int current_device(void) { return selected; }

void select_device(int device) {
    selected = device;
    open_context(device);
}

void open_context(int device) {
    if (!__atomic_exchange_n(&contexts[device], true, __ATOMIC_RELAXED)) COUNT(contexts, 1);
}

bool has_context(int device) { return contexts[device]; }

/* Streams, events, modules and the like hold no state here, but callers tell them apart by address. */
void *new_handle(void) {
    open_context(selected);
    return calloc(1, 64);
}

/* The runtime numbers its attributes as the driver does. */
int device_attribute(int attribute) {
    switch (attribute) {
        case CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR: return 9;
        case CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT: return 132;
        case CU_DEVICE_ATTRIBUTE_WARP_SIZE: return 32;
        case CU_DEVICE_ATTRIBUTE_MAX_THREADS_PER_BLOCK: return 1024;
        case CU_DEVICE_ATTRIBUTE_MAX_THREADS_PER_MULTIPROCESSOR: return 2048;
        case CU_DEVICE_ATTRIBUTE_MAX_BLOCKS_PER_MULTIPROCESSOR: return 32;
        case CU_DEVICE_ATTRIBUTE_MAX_BLOCK_DIM_X: return 1024;
        case CU_DEVICE_ATTRIBUTE_MAX_BLOCK_DIM_Y: return 1024;
        case CU_DEVICE_ATTRIBUTE_MAX_BLOCK_DIM_Z: return 64;
        case CU_DEVICE_ATTRIBUTE_MAX_GRID_DIM_X: return 2147483647;
        case CU_DEVICE_ATTRIBUTE_MAX_GRID_DIM_Y: return 65535;
        case CU_DEVICE_ATTRIBUTE_MAX_GRID_DIM_Z: return 65535;
        case CU_DEVICE_ATTRIBUTE_MAX_REGISTERS_PER_BLOCK: return 65536;
        case CU_DEVICE_ATTRIBUTE_MAX_REGISTERS_PER_MULTIPROCESSOR: return 65536;
        case CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_BLOCK: return 48 << 10;
        case CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_BLOCK_OPTIN: return 227 << 10;
        case CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_MULTIPROCESSOR: return 228 << 10;
        case CU_DEVICE_ATTRIBUTE_L2_CACHE_SIZE: return 50 << 20;
        case CU_DEVICE_ATTRIBUTE_CLOCK_RATE: return 1980000;
        case CU_DEVICE_ATTRIBUTE_MEMORY_CLOCK_RATE: return 2619000;
        case CU_DEVICE_ATTRIBUTE_GLOBAL_MEMORY_BUS_WIDTH: return 5120;
        case CU_DEVICE_ATTRIBUTE_UNIFIED_ADDRESSING:
        case CU_DEVICE_ATTRIBUTE_COOPERATIVE_LAUNCH:
        case CU_DEVICE_ATTRIBUTE_CLUSTER_LAUNCH:
        case CU_DEVICE_ATTRIBUTE_MEMORY_POOLS_SUPPORTED:
        case CU_DEVICE_ATTRIBUTE_VIRTUAL_MEMORY_MANAGEMENT_SUPPORTED:
        case CU_DEVICE_ATTRIBUTE_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR_SUPPORTED: return 1;
        default: return 0;
    }
}
