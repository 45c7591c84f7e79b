// The ONNX Runtime operator `archc.ranks::Collective`, which hands a tensor to a function of the host.
//
// Its inputs are that function's address, the pair (kind, ranks), the tensor, and optionally one that it only waits for.
// It includes no header of ONNX Runtime. The declarations below mirror its binary interface, whose order matters.

#include <stddef.h>
#include <stdint.h>

enum { API_VERSION = 17, FAIL = 1, FLOAT = 1, INT64 = 7, OPTIONAL = 1, CPU_INPUT = -2, MOST_AXES = 8 };
enum { EXCHANGE, KIND, X, AFTER, INPUTS };
enum { ALL_REDUCE, ALL_GATHER };
enum {  // in OrtApi, a table of functions that only ever grows
    CreateStatus = 0, CreateCustomOpDomain = 26, CustomOpDomain_Add = 27, AddCustomOpDomain = 28,
    GetTensorMutableData = 51, GetDimensionsCount = 61, GetDimensions = 62, GetTensorTypeAndShape = 65,
    KernelContext_GetInput = 90, KernelContext_GetOutput = 91, ReleaseTensorTypeAndShapeInfo = 99,
    KernelContext_GetGPUComputeStream = 193,
};

typedef void* Status;
typedef int (*Exchange)(int64_t kind, const void* x, void* result, int64_t count, void* stream);

static void* const* api;

// Calls a function of the table, whose parameters have these types, and returns its status if it fails.
#define TRY(function, types, ...)                                            \
    do {                                                                     \
        Status status = ((Status(*) types)api[function])(__VA_ARGS__);       \
        if (status) return status;                                           \
    } while (0)

static Status failure(const char* message) {
    return ((Status(*)(int, const char*))api[CreateStatus])(FAIL, message);
}

typedef struct Operator Operator;
struct Operator {  // OrtCustomOp, and then where it runs
    uint32_t version;
    void* create_v1;
    const char *(*name)(void), *(*provider)(const Operator*);
    size_t (*input_type)(const Operator*, size_t), (*input_count)(void), (*output_type)(void), (*output_count)(void);
    void* compute_v1;
    size_t (*destroy)(void), (*input_kind)(const Operator*, size_t), (*output_kind)(void);
    int (*input_memory)(const Operator*, size_t);
    size_t (*variadic[4])(void);
    Status (*create)(const Operator*, const void*, const void*, const Operator**), (*compute)(const Operator*, void*);
    void* infer_shapes;
    size_t (*first_version)(void), (*last_version)(void);
    void* aliasing[4];
    int on_gpu;
};

static Status compute(const Operator* self, void* context) {
    void *value, *data[AFTER], *about, *result, *stream = NULL;
    for (size_t input = 0; input < AFTER; ++input) {
        TRY(KernelContext_GetInput, (void*, size_t, void**), context, input, &value);
        TRY(GetTensorMutableData, (void*, void**), value, &data[input]);
    }
    size_t axes;
    int64_t shape[MOST_AXES], count = 1, kind = ((int64_t*)data[KIND])[0], ranks = ((int64_t*)data[KIND])[1];
    TRY(GetTensorTypeAndShape, (void*, void**), value, &about);
    TRY(GetDimensionsCount, (void*, size_t*), about, &axes);
    TRY(GetDimensions, (void*, int64_t*, size_t), about, shape, MOST_AXES);
    ((void (*)(void*))api[ReleaseTensorTypeAndShapeInfo])(about);
    if (axes < 2 || axes > MOST_AXES) return failure("a collective takes [batch, length, ...]");
    for (size_t axis = 2; axis < axes; ++axis) count *= shape[axis];

    int64_t gathered[] = {ranks, shape[0], shape[1], count};
    int gathers = kind == ALL_GATHER;
    TRY(KernelContext_GetOutput, (void*, size_t, int64_t*, size_t, void**), context, 0, gathers ? gathered : shape,
        gathers ? 4 : axes, &value);
    TRY(GetTensorMutableData, (void*, void**), value, &result);
    if (self->on_gpu) TRY(KernelContext_GetGPUComputeStream, (void*, void**), context, &stream);
    Exchange exchange = *(Exchange*)data[EXCHANGE];
    if (!exchange) return failure("`exchange` must be the address of the function that runs a collective");
    return exchange(kind, data[X], result, shape[0] * shape[1] * count, stream) ? failure("a collective failed") : NULL;
}

static const char* name(void) { return "Collective"; }
static const char* provider(const Operator* self) { return self->on_gpu ? "CUDAExecutionProvider" : NULL; }
static size_t zero(void) { return 0; }
static size_t one(void) { return 1; }
static size_t input_count(void) { return INPUTS; }
static size_t input_type(const Operator* self, size_t input) { return input < X ? INT64 : FLOAT; }
static size_t output_type(void) { return FLOAT; }
static size_t input_kind(const Operator* self, size_t input) { return input == AFTER ? OPTIONAL : 0; }
static int input_memory(const Operator* self, size_t input) { return self->on_gpu && input < X ? CPU_INPUT : 0; }

static Status create(const Operator* self, const void* table, const void* about, const Operator** kernel) {
    *kernel = self;
    return NULL;
}

#define OPERATOR(on_gpu)                                                                                            \
    {API_VERSION, NULL, name, provider, input_type, input_count, output_type, one, NULL, zero, input_kind, zero,    \
     input_memory, {one, zero, one, zero}, create, compute, NULL, one, one, {NULL}, on_gpu}

static const Operator operators[] = {OPERATOR(0), OPERATOR(1)};

Status RegisterCustomOps(void* options, void* const* (*const* get_api)(uint32_t)) {
    void* domain;
    api = (*get_api)(API_VERSION);
    TRY(CreateCustomOpDomain, (const char*, void**), "archc.ranks", &domain);
    for (int on_gpu = 0; on_gpu < 2; ++on_gpu) TRY(CustomOpDomain_Add, (void*, const void*), domain, &operators[on_gpu]);
    TRY(AddCustomOpDomain, (void*, void*), options, domain);
    return NULL;
}
