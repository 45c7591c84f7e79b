// Stands in for the CUDA driver and runtime, on host memory. Every function of theirs that is not here does nothing.
// `stand_in.py` sets the two hooks.

#include <stdint.h>
#include <stdlib.h>
#include <string.h>

enum { SM_MAJOR = 8, SM_MINOR = 9, DEVICE_TO_HOST = 2 };

int (*on_launch)(intptr_t kernel, unsigned x, unsigned y, unsigned z, unsigned threads, void **parameters);
void (*on_download)(size_t bytes);

#define HANDLE(name, ...) \
    int name(void **handle, ##__VA_ARGS__) { return *handle = (void *)16, 0; }
#define NUMBER(name, value) \
    int name(int *number) { return *number = value, 0; }

// The driver. A stand-in cubin is only its entry's name, which is its kernel's number.
HANDLE(cuCtxGetCurrent)
NUMBER(cuCtxGetDevice, 0)
NUMBER(cuDriverGetVersion, 12080)
int cuStreamGetCtx(void *stream, void **context) { return cuCtxGetCurrent(context); }
int cuCtxSetCurrent(void *context) { return 0; }
int cuCtxGetId(void *context, unsigned long long *id) { return *id = 1, 0; }
int cuDeviceGetAttribute(int *value, int attribute, int device) {
    return *value = attribute == 75 ? SM_MAJOR : attribute == 76 ? SM_MINOR : 1024, 0;
}
int cuModuleLoadData(const void **module, const void *image) { return *module = image, 0; }
int cuModuleGetFunction(intptr_t *function, const char *module, const char *entry) {
    return *function = atoi(entry), strcmp(module, entry) != 0;
}
int cuFuncSetAttribute(void *function, int attribute, int value) { return attribute != 8; }
int cuMemcpyDtoDAsync_v2(void *to, const void *from, size_t bytes, void *stream) { return memcpy(to, from, bytes), 0; }
int cuLaunchKernel(intptr_t function, unsigned x, unsigned y, unsigned z, unsigned threads, unsigned one, unsigned also,
                   unsigned shared, void *stream, void **parameters, void **extra) {
    return one != 1 || also != 1 || extra || on_launch(function, x, y, z, threads, parameters);
}

// What ONNX Runtime's CUDA provider needs of the runtime.
NUMBER(cudaGetDevice, 0)
NUMBER(cudaGetDeviceCount, 1)
NUMBER(cudaDriverGetVersion, 13000)
NUMBER(cudaRuntimeGetVersion, 13000)
HANDLE(cudaStreamCreate)
HANDLE(cudaStreamCreateWithFlags, unsigned flags)
HANDLE(cudaEventCreate)
HANDLE(cudaEventCreateWithFlags, unsigned flags)
HANDLE(cublasCreate_v2)
HANDLE(cublasLtCreate)
int cudaDeviceGetAttribute(int *value, int attribute, int device) { return cuDeviceGetAttribute(value, attribute, 0); }
int cudaStreamIsCapturing(void *stream, int *status) { return *status = 0, 0; }
int cudaMemGetInfo(size_t *free, size_t *total) { return *free = *total = (size_t)1 << 34, 0; }
int cudaGetDeviceProperties(int *properties, int device) {
    enum { WARP = 77, THREADS = 80, GRID = 84, MAJOR = 90, MINOR = 91 };  // in CUDA 13's cudaDeviceProp
    memset(properties, 0, 4 * 96);
    properties[WARP] = 32, properties[THREADS] = 1024, properties[MAJOR] = SM_MAJOR, properties[MINOR] = SM_MINOR;
    for (int axis = 0; axis < 3; ++axis) properties[GRID + axis] = 65535;
    return 0;
}
int cudaMalloc(void **memory, size_t bytes) { return posix_memalign(memory, 256, bytes); }
int cudaMallocHost(void **memory, size_t bytes) { return cudaMalloc(memory, bytes); }
int cudaFree(void *memory) { return free(memory), 0; }
int cudaFreeHost(void *memory) { return cudaFree(memory); }
int cudaMemset(void *memory, int value, size_t bytes) { return memset(memory, value, bytes), 0; }
int cudaMemsetAsync(void *memory, int value, size_t bytes, void *stream) { return cudaMemset(memory, value, bytes); }
int cudaMemcpy(void *to, const void *from, size_t bytes, int direction) {
    if (direction == DEVICE_TO_HOST) on_download(bytes);
    return memmove(to, from, bytes), 0;
}
int cudaMemcpyAsync(void *to, const void *from, size_t bytes, int direction, void *stream) {
    return cudaMemcpy(to, from, bytes, direction);
}
