/* libcuda: the calls of the driver API that have to do more than succeed. */
#include <cuda.h>
#include <dlfcn.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "null_gpu.h"

/* The body of a function that hands one value back through a pointer. */
#define ANSWER(pointer, value) { *(pointer) = (value); return CUDA_SUCCESS; }

/* Devices and contexts. A context is its device's index plus one. */

CUresult cuInit(unsigned flags) { return visible_devices() ? CUDA_SUCCESS : CUDA_ERROR_NO_DEVICE; }
CUresult cuDriverGetVersion(int *version) ANSWER(version, CUDA_RELEASE)
CUresult cuDeviceGetCount(int *count) ANSWER(count, visible_devices())
CUresult cuDeviceGet(CUdevice *device, int index) ANSWER(device, index)
CUresult cuDeviceTotalMem(size_t *size, CUdevice device) ANSWER(size, CARD_BYTES)
CUresult cuDeviceGetAttribute(int *value, CUdevice_attribute name, CUdevice device) ANSWER(value, device_attribute(name))
CUresult cuCtxGetDevice(CUdevice *device) ANSWER(device, current_device())
CUresult cuGetErrorName(CUresult error, const char **text) ANSWER(text, "CUDA_ERROR_ON_NULL_GPU")
CUresult cuGetErrorString(CUresult error, const char **text) ANSWER(text, "refused by the null GPU")

static CUcontext context_of(int device) { return has_context(device) ? (CUcontext)(intptr_t)(device + 1) : NULL; }

CUresult cuCtxGetCurrent(CUcontext *context) ANSWER(context, context_of(current_device()))

CUresult cuCtxSetCurrent(CUcontext context) {
    if (context) select_device((intptr_t)context - 1);
    return CUDA_SUCCESS;
}

CUresult cuDevicePrimaryCtxRetain(CUcontext *context, CUdevice device) {
    open_context(device);
    *context = context_of(device);
    return CUDA_SUCCESS;
}

CUresult cuDevicePrimaryCtxGetState(CUdevice device, unsigned *flags, int *is_active) {
    *flags = 0;
    *is_active = has_context(device);
    return CUDA_SUCCESS;
}

/* Kernels */

CUresult cuModuleLoadData(CUmodule *module, const void *image) ANSWER(module, new_handle())
CUresult cuModuleGetFunction(CUfunction *function, CUmodule module, const char *name) ANSWER(function, new_handle())
CUresult cuKernelGetFunction(CUfunction *function, CUkernel kernel) ANSWER(function, new_handle())

CUresult cuFuncGetAttribute(int *value, CUfunction_attribute name, CUfunction function)
    ANSWER(value, name == CU_FUNC_ATTRIBUTE_MAX_THREADS_PER_BLOCK ? 1024 : 0)

CUresult cuLaunchKernel(CUfunction function, unsigned grid_x, unsigned grid_y, unsigned grid_z, unsigned block_x,
                        unsigned block_y, unsigned block_z, unsigned shared, CUstream stream, void **arguments,
                        void **extra) {
    return launch(stream);
}

CUresult cuLaunchKernelEx(const CUlaunchConfig *config, CUfunction function, void **arguments, void **extra) {
    return launch(config->hStream);
}

CUresult cuStreamSynchronize(CUstream stream) { return wait_for_stream(stream); }
CUresult cuCtxSynchronize(void) { return wait_for_device(); }

/* Memory */

CUresult cuPointerGetAttribute(void *value, CUpointer_attribute name, CUdeviceptr address) {
    struct block block = find_block((void *)address);
    if (block.kind == PAGEABLE) return CUDA_ERROR_INVALID_VALUE;
    switch (name) {
        case CU_POINTER_ATTRIBUTE_DEVICE_POINTER: ANSWER((CUdeviceptr *)value, address)
        case CU_POINTER_ATTRIBUTE_RANGE_START_ADDR: ANSWER((void **)value, block.start)
        case CU_POINTER_ATTRIBUTE_RANGE_SIZE: ANSWER((size_t *)value, block.size)
        case CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL: ANSWER((int *)value, block.device)
        case CU_POINTER_ATTRIBUTE_MEMORY_TYPE:
            ANSWER((int *)value, block.kind == DEVICE ? CU_MEMORYTYPE_DEVICE : CU_MEMORYTYPE_HOST)
        default: return CUDA_ERROR_NOT_SUPPORTED;
    }
}

CUresult cuMemGetAddressRange(CUdeviceptr *start, size_t *size, CUdeviceptr address) {
    struct block block = find_block((void *)address);
    if (start) *start = (CUdeviceptr)block.start;
    if (size) *size = block.size;
    return block.kind == DEVICE ? CUDA_SUCCESS : CUDA_ERROR_NOT_FOUND;
}

/* Virtual memory, for expandable segments and SGLang's release. A handle only holds a share of the card's capacity. */

struct allocation {
    int device;
    size_t size;
};

CUresult cuMemGetAllocationGranularity(size_t *size, const CUmemAllocationProp *properties,
                                       CUmemAllocationGranularity_flags option) ANSWER(size, 2 << 20)

CUresult cuMemCreate(CUmemGenericAllocationHandle *handle, size_t size, const CUmemAllocationProp *properties,
                     unsigned long long flags) {
    if (properties->requestedHandleTypes & CU_MEM_HANDLE_TYPE_FABRIC) return CUDA_ERROR_NOT_PERMITTED;
    if (!charge(properties->location.id, size)) return CUDA_ERROR_OUT_OF_MEMORY;
    struct allocation *allocation = malloc(sizeof *allocation);
    *allocation = (struct allocation){properties->location.id, size};
    *handle = (uintptr_t)allocation;
    return CUDA_SUCCESS;
}

CUresult cuMemRelease(CUmemGenericAllocationHandle handle) {
    struct allocation *allocation = (struct allocation *)handle;
    charge(allocation->device, -(long)allocation->size);
    free(allocation);
    return CUDA_SUCCESS;
}

CUresult cuMemAddressReserve(CUdeviceptr *start, size_t size, size_t alignment, CUdeviceptr wanted,
                             unsigned long long flags) {
    *start = (CUdeviceptr)reserve_addresses(size);
    return *start ? CUDA_SUCCESS : CUDA_ERROR_OUT_OF_MEMORY;
}

CUresult cuMemAddressFree(CUdeviceptr start, size_t size) {
    free_device((void *)start);
    return CUDA_SUCCESS;
}

CUresult cuMemMap(CUdeviceptr start, size_t size, size_t offset, CUmemGenericAllocationHandle handle,
                  unsigned long long flags) {
    map_pages((void *)start, size);
    return CUDA_SUCCESS;
}

CUresult cuMemUnmap(CUdeviceptr start, size_t size) {
    require_idle_before_unmapping();
    unmap_pages((void *)start, size);
    return CUDA_SUCCESS;
}

/* Sharing an expandable segment needs pidfd_getfd, which containers refuse. This fails as such a host does. */
CUresult cuMemExportToShareableHandle(void *shared, CUmemGenericAllocationHandle handle, CUmemAllocationHandleType type,
                                      unsigned long long flags) {
    return CUDA_ERROR_NOT_PERMITTED;
}

/* Looking calls up by name */

int succeed_in_libcuda(void);

/* A runtime that is linked statically asks for the driver's private tables. Refusing gives it an error, not a crash. */
CUresult cuGetExportTable(const void **table, const CUuuid *id) { return CUDA_ERROR_NOT_SUPPORTED; }

/* A name comes without its version suffix. Of its two versions, the one that is written out here wins. */
CUresult cuGetProcAddress(const char *name, void **function, int version, cuuint64_t flags,
                          CUdriverProcAddressQueryResult *status) {
    void *library = dlopen("libcuda.so.1", RTLD_LAZY);
    char second_name[256];
    snprintf(second_name, sizeof second_name, "%s_v2", name);
    void *first = dlsym(library, name);
    void *second = dlsym(library, second_name);
    *function = second && (second != succeed_in_libcuda || !first) ? second : first;
    if (status) *status = *function ? CU_GET_PROC_ADDRESS_SUCCESS : CU_GET_PROC_ADDRESS_SYMBOL_NOT_FOUND;
    return CUDA_SUCCESS;
}
