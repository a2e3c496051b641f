/* libcublas: products are counted. PyTorch's are computed in aten.py. */
#include "null_gpu.h"

int cublasCreate_v2(void **handle) {
    *handle = new_handle();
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

int cublasGemmEx(void) { return launch(); }
int cublasGemmStridedBatchedEx(void) { return launch(); }
int cublasSgemm_v2(void) { return launch(); }
int cublasSgemmEx(void) { return launch(); }
int cublasSgemmStridedBatched(void) { return launch(); }
int cublasSgemv_v2(void) { return launch(); }
int cublasSdot_v2(void) { return launch(); }
int cublasDotEx(void) { return launch(); }
