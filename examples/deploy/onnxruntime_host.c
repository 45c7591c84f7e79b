// Greedy decoding with a bundle of the `onnxruntime` target, on the device that it was built for.
//
//   cc onnxruntime_host.c -lonnxruntime -o onnxruntime_host
//   ./onnxruntime_host cuda build/v4/model.onnx build/v4/*.so 5 6 7    (or cpu)
//
// The ids must be in the vocabulary, and with the 8 new ones must fit the bundle's --max-context.

#include <onnxruntime_c_api.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

static const OrtApi *api;
static OrtMemoryInfo *host;

static void check(OrtStatus *status) {
    if (status) fprintf(stderr, "%s\n", api->GetErrorMessage(status)), exit(1);
}

static void feed(OrtIoBinding *binding, const char *name, int32_t *values, int64_t length, size_t axes) {
    OrtValue *value;
    int64_t shape[] = {1, length};
    check(api->CreateTensorWithDataAsOrtValue(host, values, 4 * length, shape, axes, ONNX_TENSOR_ELEMENT_DATA_TYPE_INT32,
                                              &value));
    check(api->BindInput(binding, name, value));
    api->ReleaseValue(value);
}

// Output `index` for one row and one token, in new memory from `allocator`, or else in zeros on the host.
static OrtValue *tensor_like(OrtSession *session, size_t index, OrtAllocator *allocator, size_t *elements) {
    OrtTypeInfo *about;
    const OrtTensorTypeAndShapeInfo *tensor;
    ONNXTensorElementDataType type;
    OrtValue *value;
    int64_t shape[8];
    size_t axes;
    check(api->SessionGetOutputTypeInfo(session, index, &about));
    check(api->CastTypeInfoToTensorInfo(about, &tensor));
    check(api->GetTensorElementType(tensor, &type));
    check(api->GetDimensionsCount(tensor, &axes));
    check(api->GetDimensions(tensor, shape, axes));
    api->ReleaseTypeInfo(about);
    *elements = 1;
    for (size_t axis = 0; axis < axes; ++axis) *elements *= shape[axis] = shape[axis] < 0 ? 1 : shape[axis];
    check(allocator ? api->CreateTensorAsOrtValue(allocator, shape, axes, type, &value)
                    : api->CreateTensorWithDataAsOrtValue(host, calloc(*elements, 4), 4 * *elements, shape, axes, type,
                                                          &value));
    return value;
}

int main(int count, char **arguments) {
    if (count < 5) return fprintf(stderr, "usage: %s cpu|cuda MODEL LIBRARY ID...\n", arguments[0]), 2;
    int cuda = strcmp(arguments[1], "cuda") == 0;
    int32_t length = count - 4, past = 0, *ids = malloc(4 * length);
    for (int i = 0; i < length; ++i) ids[i] = atoi(arguments[4 + i]);

    OrtEnv *environment;
    OrtSessionOptions *options;
    OrtSession *session;
    OrtIoBinding *binding;
    OrtMemoryInfo *device;
    OrtAllocator *names, *allocator;
    api = OrtGetApiBase()->GetApi(ORT_API_VERSION);
    check(api->CreateEnv(ORT_LOGGING_LEVEL_WARNING, "archc", &environment));
    check(api->CreateSessionOptions(&options));
    check(api->RegisterCustomOpsLibrary_V2(options, arguments[3]));
    if (cuda) {
        OrtCUDAProviderOptionsV2 *provider;
        check(api->CreateCUDAProviderOptions(&provider));
        check(api->SessionOptionsAppendExecutionProvider_CUDA_V2(options, provider));
    }
    check(api->CreateSession(environment, arguments[2], options, &session));
    check(api->CreateIoBinding(session, &binding));
    check(api->CreateCpuMemoryInfo(OrtDeviceAllocator, OrtMemTypeDefault, &host));
    check(api->CreateMemoryInfo(cuda ? "Cuda" : "Cpu", OrtDeviceAllocator, 0, OrtMemTypeDefault, &device));
    check(api->CreateAllocator(session, device, &allocator));
    check(api->GetAllocatorWithDefaultOptions(&names));

    // Each output NAME.next is state. The first call reads zeros, and later ones update the output's buffer in place.
    size_t outputs, elements, vocab = 0;
    float *logits = NULL;
    check(api->SessionGetOutputCount(session, &outputs));
    char **state_names = calloc(outputs, sizeof *state_names);
    OrtValue **states = calloc(outputs, sizeof *states);
    for (size_t i = 0; i < outputs; ++i) {
        char *name;
        check(api->SessionGetOutputName(session, i, names, &name));
        OrtValue *zeros = tensor_like(session, i, NULL, &elements);
        if (strcmp(name, "logits") == 0) {
            vocab = elements;
            check(api->GetTensorMutableData(zeros, (void **)&logits));
            check(api->BindOutput(binding, name, zeros));
        } else {
            check(api->BindOutput(binding, name, states[i] = tensor_like(session, i, allocator, &elements)));
            *strrchr(name, '.') = 0;
            check(api->BindInput(binding, state_names[i] = name, zeros));
        }
        api->ReleaseValue(zeros);
    }

    // The state has one row, so `slots` keeps its default. A server would keep many rows, and name some in each call.
    for (int step = 0; step < 8; ++step) {
        int32_t wanted = length - 1;
        feed(binding, "input_ids", ids, length, 2);
        feed(binding, "lengths", &length, 1, 1);
        feed(binding, "past", &past, 1, 1);
        feed(binding, "wanted", &wanted, 1, 2);
        check(api->SynchronizeBoundInputs(binding));
        check(api->RunWithBinding(session, NULL, binding));
        for (size_t i = 0; i < outputs && step == 0; ++i)
            if (states[i]) check(api->BindInput(binding, state_names[i], states[i]));
        past += length, length = 1, ids[0] = 0;
        for (size_t id = 1; id < vocab; ++id)
            if (logits[id] > logits[ids[0]]) ids[0] = id;
        printf("%d\n", ids[0]);
    }
}
