/* libcublas: products are counted. PyTorch's are computed in aten.py. */
#include "null_gpu.h"

int cublasCreate_v2(void **handle) {
    *handle = new_handle();
    return 0;
}

/* A handle holds its stream. */
int cublasSetStream_v2(void **handle, void *stream) {
    *handle = stream;
    return 0;
}

int cublasGetMathMode(void *handle, int *mode) {
    *mode = 0;
    return 0;
}

int cublasGetPointerMode_v2(void *handle, int *mode) {
    *mode = 0;
    return 0;
}

int cublasGemmEx(void **handle) { return launch(*handle); }
int cublasGemmStridedBatchedEx(void **handle) { return launch(*handle); }
int cublasSgemm_v2(void **handle) { return launch(*handle); }
int cublasSgemmEx(void **handle) { return launch(*handle); }
int cublasSgemmStridedBatched(void **handle) { return launch(*handle); }
int cublasSgemv_v2(void **handle) { return launch(*handle); }
int cublasSdot_v2(void **handle) { return launch(*handle); }
int cublasDotEx(void **handle) { return launch(*handle); }
