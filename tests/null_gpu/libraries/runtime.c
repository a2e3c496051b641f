/* libcudart: the calls of the runtime API that have to do more than succeed. */
#include <cuda.h>
#include <cuda_runtime_api.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>

#include "null_gpu.h"

/* The body of a function that hands one value back through a pointer. */
#define ANSWER(pointer, value) { *(pointer) = (value); return cudaSuccess; }
#define ATTRIBUTE(name) device_attribute(CU_DEVICE_ATTRIBUTE_##name)

/* Devices */

cudaError_t cudaDriverGetVersion(int *version) ANSWER(version, CUDA_RELEASE)
cudaError_t cudaRuntimeGetVersion(int *version) ANSWER(version, CUDA_RELEASE)
cudaError_t cudaGetDevice(int *device) ANSWER(device, current_device())
cudaError_t cudaDeviceGetAttribute(int *value, enum cudaDeviceAttr name, int device) ANSWER(value, device_attribute(name))
cudaError_t cudaDeviceCanAccessPeer(int *can, int device, int peer) ANSWER(can, device != peer)

cudaError_t cudaGetDeviceCount(int *count) {
    *count = visible_devices();
    return *count ? cudaSuccess : cudaErrorNoDevice;
}

cudaError_t cudaSetDevice(int device) {
    if (card_of(device) < 0) return cudaErrorInvalidDevice;
    select_device(device);
    return cudaSuccess;
}

cudaError_t cudaDeviceGetPCIBusId(char *text, int length, int device) {
    snprintf(text, length, BUS_FORMAT, card_of(device) + 1);
    return cudaSuccess;
}

cudaError_t cudaGetDeviceProperties(struct cudaDeviceProp *properties, int device) {
    if (card_of(device) < 0) return cudaErrorInvalidDevice;
    *properties = (struct cudaDeviceProp){
        .name = CARD_NAME,
        .uuid = {{card_of(device)}},
        .pciBusID = card_of(device) + 1,
        .totalGlobalMem = CARD_BYTES,
        .major = ATTRIBUTE(COMPUTE_CAPABILITY_MAJOR),
        .multiProcessorCount = ATTRIBUTE(MULTIPROCESSOR_COUNT),
        .warpSize = ATTRIBUTE(WARP_SIZE),
        .maxThreadsPerBlock = ATTRIBUTE(MAX_THREADS_PER_BLOCK),
        .maxThreadsPerMultiProcessor = ATTRIBUTE(MAX_THREADS_PER_MULTIPROCESSOR),
        .maxBlocksPerMultiProcessor = ATTRIBUTE(MAX_BLOCKS_PER_MULTIPROCESSOR),
        .maxThreadsDim = {ATTRIBUTE(MAX_BLOCK_DIM_X), ATTRIBUTE(MAX_BLOCK_DIM_Y), ATTRIBUTE(MAX_BLOCK_DIM_Z)},
        .maxGridSize = {ATTRIBUTE(MAX_GRID_DIM_X), ATTRIBUTE(MAX_GRID_DIM_Y), ATTRIBUTE(MAX_GRID_DIM_Z)},
        .regsPerBlock = ATTRIBUTE(MAX_REGISTERS_PER_BLOCK),
        .regsPerMultiprocessor = ATTRIBUTE(MAX_REGISTERS_PER_MULTIPROCESSOR),
        .sharedMemPerBlock = ATTRIBUTE(MAX_SHARED_MEMORY_PER_BLOCK),
        .sharedMemPerBlockOptin = ATTRIBUTE(MAX_SHARED_MEMORY_PER_BLOCK_OPTIN),
        .sharedMemPerMultiprocessor = ATTRIBUTE(MAX_SHARED_MEMORY_PER_MULTIPROCESSOR),
        .l2CacheSize = ATTRIBUTE(L2_CACHE_SIZE),
        .unifiedAddressing = ATTRIBUTE(UNIFIED_ADDRESSING),
    };
    return cudaSuccess;
}

const char *cudaGetErrorString(cudaError_t error) {
    switch (error) {
        case cudaSuccess: return "no error";
        case cudaErrorMemoryAllocation: return "out of memory";
        case cudaErrorNoDevice: return "no CUDA-capable device is detected";
        case cudaErrorInvalidDevice: return "invalid device ordinal";
        default: return "refused by the null GPU";
    }
}

const char *cudaGetErrorName(cudaError_t error) { return cudaGetErrorString(error); }

cudaError_t cudaGetDriverEntryPointByVersion(const char *name, void **function, unsigned version,
                                             unsigned long long flags, enum cudaDriverEntryPointQueryResult *status) {
    return (cudaError_t)cuGetProcAddress(name, function, version, flags, (CUdriverProcAddressQueryResult *)status);
}

cudaError_t cudaGetDriverEntryPoint(const char *name, void **function, unsigned long long flags,
                                    enum cudaDriverEntryPointQueryResult *status) {
    return cudaGetDriverEntryPointByVersion(name, function, CUDA_RELEASE, flags, status);
}

/* Memory */

cudaError_t cudaMalloc(void **start, size_t size) {
    *start = size ? allocate_device(size) : NULL;
    return *start || !size ? cudaSuccess : cudaErrorMemoryAllocation;
}

/* Unlike an unmapping, this waits for the device. */
cudaError_t cudaFree(void *start) {
    open_context(current_device());
    if (start) finish_device();
    free_device(start);
    return cudaSuccess;
}

cudaError_t cudaMemGetInfo(size_t *free, size_t *total) {
    open_context(current_device());
    *free = free_bytes();
    *total = CARD_BYTES;
    return cudaSuccess;
}

cudaError_t cudaHostAlloc(void **start, size_t size, unsigned flags) {
    size = size ?: 1;
    *start = mmap(NULL, size, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
    if (*start == MAP_FAILED) return cudaErrorMemoryAllocation;
    pin(*start, size);
    return cudaSuccess;
}

cudaError_t cudaMallocHost(void **start, size_t size) { return cudaHostAlloc(start, size, 0); }

cudaError_t cudaFreeHost(void *start) {
    finish_device();
    munmap(start, unpin(start));
    return cudaSuccess;
}

cudaError_t cudaHostRegister(void *start, size_t size, unsigned flags) {
    if (!size) return cudaErrorInvalidValue;
    if (find_block(start).kind != PAGEABLE) return cudaErrorHostMemoryAlreadyRegistered;
    pin(start, size);
    return cudaSuccess;
}

cudaError_t cudaHostUnregister(void *start) {
    finish_device();
    return unpin(start) ? cudaSuccess : cudaErrorHostMemoryNotRegistered;
}

cudaError_t cudaHostGetDevicePointer(void **on_device, void *on_host, unsigned flags) ANSWER(on_device, on_host)

cudaError_t cudaPointerGetAttributes(struct cudaPointerAttributes *attributes, const void *address) {
    static const enum cudaMemoryType types[] = {
        [PAGEABLE] = cudaMemoryTypeUnregistered, [PINNED] = cudaMemoryTypeHost, [DEVICE] = cudaMemoryTypeDevice};
    struct block block = find_block(address);
    attributes->type = types[block.kind];
    attributes->device = block.device;
    attributes->devicePointer = block.kind == PAGEABLE ? NULL : (void *)address;
    attributes->hostPointer = block.kind == DEVICE ? NULL : (void *)address;
    return cudaSuccess;
}

cudaError_t cudaIpcGetMemHandle(cudaIpcMemHandle_t *handle, void *start) {
    return export_block(start, (struct shared_block *)handle) ? cudaSuccess : cudaErrorInvalidValue;
}

cudaError_t cudaIpcOpenMemHandle(void **start, cudaIpcMemHandle_t handle, unsigned flags) {
    *start = import_block((struct shared_block *)&handle);
    return *start ? cudaSuccess : cudaErrorInvalidResourceHandle;
}

cudaError_t cudaIpcCloseMemHandle(void *start) {
    free_device(start);
    return cudaSuccess;
}

/* Copies */

cudaError_t cudaMemcpyAsync(void *to, const void *from, size_t size, enum cudaMemcpyKind kind, cudaStream_t stream) {
    return copy_bytes(to, from, size, stream);
}

cudaError_t cudaMemcpyPeerAsync(void *to, int target, const void *from, int source, size_t size, cudaStream_t stream) {
    return copy_bytes(to, from, size, stream);
}

cudaError_t cudaMemcpy(void *to, const void *from, size_t size, enum cudaMemcpyKind kind) {
    copy_bytes(to, from, size, NULL);
    return wait_for_stream(NULL);
}

cudaError_t cudaMemset(void *to, int value, size_t size) { return set_bytes(to, value, size, NULL); }

cudaError_t cudaMemsetAsync(void *to, int value, size_t size, cudaStream_t stream) {
    return set_bytes(to, value, size, stream);
}

/* Streams and events */

cudaError_t cudaStreamCreate(cudaStream_t *stream) ANSWER(stream, new_handle())
cudaError_t cudaStreamCreateWithFlags(cudaStream_t *stream, unsigned flags) ANSWER(stream, new_handle())
cudaError_t cudaStreamCreateWithPriority(cudaStream_t *stream, unsigned flags, int priority) ANSWER(stream, new_handle())
cudaError_t cudaStreamGetPriority(cudaStream_t stream, int *priority) ANSWER(priority, 0)
cudaError_t cudaEventCreate(cudaEvent_t *event) ANSWER(event, new_event())
cudaError_t cudaEventCreateWithFlags(cudaEvent_t *event, unsigned flags) ANSWER(event, new_event())
cudaError_t cudaIpcOpenEventHandle(cudaEvent_t *event, cudaIpcEventHandle_t handle) ANSWER(event, new_event())
cudaError_t cudaDeviceSynchronize(void) { return wait_for_device(); }
cudaError_t cudaStreamSynchronize(cudaStream_t stream) { return wait_for_stream(stream); }
cudaError_t cudaEventSynchronize(cudaEvent_t event) { return wait_for_event(event); }

cudaError_t cudaEventDestroy(cudaEvent_t event) {
    free(event);
    return cudaSuccess;
}

cudaError_t cudaEventRecord(cudaEvent_t event, cudaStream_t stream) {
    record_event(event, stream);
    return cudaSuccess;
}

cudaError_t cudaEventRecordWithFlags(cudaEvent_t event, cudaStream_t stream, unsigned flags) {
    return cudaEventRecord(event, stream);
}

cudaError_t cudaStreamWaitEvent(cudaStream_t stream, cudaEvent_t event, unsigned flags) {
    queue_behind_event(stream, event);
    return cudaSuccess;
}

/* A question is always answered with "finished", after which the host may rely on that. */

cudaError_t cudaEventQuery(cudaEvent_t event) {
    finish_event(event);
    return cudaSuccess;
}

cudaError_t cudaStreamQuery(cudaStream_t stream) {
    finish_stream(stream);
    return cudaSuccess;
}

/* There is no GPU time to tell. A long one keeps benchmarking loops, which repeat to fill a budget, short. */
cudaError_t cudaEventElapsedTime(float *milliseconds, cudaEvent_t start, cudaEvent_t end) ANSWER(milliseconds, 1000)

cudaError_t cudaDeviceGetStreamPriorityRange(int *least, int *greatest) {
    *least = 0;
    *greatest = -5;
    return cudaSuccess;
}

cudaError_t cudaLaunchHostFunc(cudaStream_t stream, cudaHostFn_t function, void *argument) {
    if (!null_gpu_is_capturing()) function(argument);
    return cudaSuccess;
}

/* Kernels */

static cudaError_t launch_grid(dim3 grid, cudaStream_t stream) {
    bool is_valid = grid.x && grid.y && grid.z && grid.y <= 65535 && grid.z <= 65535;
    return is_valid ? launch(stream) : cudaErrorInvalidConfiguration;
}

cudaError_t cudaLaunchKernel(const void *kernel, dim3 grid, dim3 block, void **arguments, size_t shared,
                             cudaStream_t stream) {
    return launch_grid(grid, stream);
}

cudaError_t cudaLaunchKernelExC(const cudaLaunchConfig_t *config, const void *kernel, void **arguments) {
    return launch_grid(config->gridDim, config->stream);
}

/* nvcc turns a launch with <<<...>>> into these. */

static __thread cudaStream_t configured_stream;

unsigned __cudaPushCallConfiguration(dim3 grid, dim3 block, size_t shared, cudaStream_t stream) {
    configured_stream = stream;
    return 0;
}

cudaError_t __cudaLaunchKernel(void) { return launch(configured_stream); }
cudaError_t __cudaGetKernel(const void **kernel, const void *function) ANSWER(kernel, function)

void **__cudaRegisterFatBinary(void *binary) {
    static void *handle;
    return &handle;
}

cudaError_t cudaFuncGetAttributes(struct cudaFuncAttributes *attributes, const void *kernel) {
    *attributes = (struct cudaFuncAttributes){
        .maxThreadsPerBlock = ATTRIBUTE(MAX_THREADS_PER_BLOCK),
        .maxDynamicSharedSizeBytes = ATTRIBUTE(MAX_SHARED_MEMORY_PER_BLOCK_OPTIN),
        .numRegs = 32,
        .ptxVersion = 90,
        .binaryVersion = 90,
    };
    return cudaSuccess;
}

cudaError_t cudaOccupancyMaxActiveBlocksPerMultiprocessorWithFlags(int *blocks, const void *kernel, int threads,
                                                                   size_t shared, unsigned flags) ANSWER(blocks, 2)
cudaError_t cudaOccupancyMaxActiveBlocksPerMultiprocessor(int *blocks, const void *kernel, int threads, size_t shared)
    ANSWER(blocks, 2)

/* Graphs. What one computes is recorded and replayed in graphs.py. */

static __thread cudaGraph_t captured;

cudaError_t cudaStreamBeginCapture(cudaStream_t stream, enum cudaStreamCaptureMode mode) {
    captured = new_handle();
    set_capturing(true);
    return cudaSuccess;
}

cudaError_t cudaStreamEndCapture(cudaStream_t stream, cudaGraph_t *graph) {
    *graph = captured;
    set_capturing(false);
    return cudaSuccess;
}

cudaError_t cudaStreamIsCapturing(cudaStream_t stream, enum cudaStreamCaptureStatus *status)
    ANSWER(status, null_gpu_is_capturing() ? cudaStreamCaptureStatusActive : cudaStreamCaptureStatusNone)

cudaError_t cudaStreamGetCaptureInfo(cudaStream_t stream, enum cudaStreamCaptureStatus *status, unsigned long long *id,
                                     cudaGraph_t *graph, const cudaGraphNode_t **dependencies,
                                     const cudaGraphEdgeData **edges, size_t *dependency_count) {
    if (id) *id = (unsigned long long)captured;
    if (graph) *graph = captured;
    if (dependency_count) *dependency_count = 0;
    return cudaStreamIsCapturing(stream, status);
}

cudaError_t cudaGraphGetNodes(cudaGraph_t graph, cudaGraphNode_t *nodes, size_t *count) ANSWER(count, 1)
cudaError_t cudaGraphLaunch(cudaGraphExec_t graph, cudaStream_t stream) { return launch(stream); }
cudaError_t cudaGraphInstantiate(cudaGraphExec_t *ready, cudaGraph_t graph, unsigned long long flags)
    ANSWER(ready, new_handle())
cudaError_t cudaGraphInstantiateWithFlags(cudaGraphExec_t *ready, cudaGraph_t graph, unsigned long long flags)
    ANSWER(ready, new_handle())
