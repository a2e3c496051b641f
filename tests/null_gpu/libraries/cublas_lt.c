/* libcublasLt: every product has an algorithm, and is counted. */
#include <string.h>

#include "null_gpu.h"

#define HEURISTIC_RESULT_BYTES 96

int cublasLtCreate(void **handle) {
    *handle = new_handle();
    return 0;
}

size_t cublasLtGetVersion(void) { return 130100; }

int cublasLtMatmulAlgoGetHeuristic(void *handle, void *product, void *a, void *b, void *c, void *d, void *preference,
                                   int wanted, void *results, int *found) {
    memset(results, 0, HEURISTIC_RESULT_BYTES);
    *found = 1;
    return 0;
}

int cublasLtMatmul(void *handle, void *product, void *alpha, void *a, void *a_layout, void *b, void *b_layout, void *beta,
                   void *c, void *c_layout, void *d, void *d_layout, void *algorithm, void *workspace,
                   size_t workspace_size, void *stream) {
    return launch(stream);
}
