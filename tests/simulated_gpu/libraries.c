/* The symbols by which NVIDIA's bindings enter libcuda and libcublas. Python does the work. */
#include <stdint.h>

void *(*find)(const char *name);

int cuGetProcAddress_v2(const char *name, void **function, int version, uint64_t flags, int *found) {
    *function = find(name);
    if (found) *found = !*function;
    return 0;
}

int cuDriverGetVersion(int *version) { return *version = 13000, 0; }

#define FORWARD(name, parameters, arguments) \
    int name parameters { return ((int(*) parameters)find(#name))arguments; }

FORWARD(cublasCreate_v2, (void **handle), (handle))
FORWARD(cublasSetStream_v2, (void *handle, void *stream), (handle, stream))
FORWARD(cublasGemmStridedBatchedEx_64,
        (void *handle, int transa, int transb, int64_t m, int64_t n, int64_t k, void *alpha,
         void *a, int atype, int64_t lda, long long stride_a,
         void *b, int btype, int64_t ldb, long long stride_b, void *beta,
         void *c, int ctype, int64_t ldc, long long stride_c, int64_t count, int compute, int algo),
        (handle, transa, transb, m, n, k, alpha, a, atype, lda, stride_a, b, btype, ldb, stride_b,
         beta, c, ctype, ldc, stride_c, count, compute, algo))
