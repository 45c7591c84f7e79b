// Greedy decoding with an engine that has plugins, which carries its own plugin library.
//
//   c++ -std=c++17 tensorrt_host.cpp -lnvinfer -lcudart -o tensorrt_host    (or -ltensorrt_rtx)
//   ./tensorrt_host build/v4/model.engine 5 6 7
//
// The ids must be in the vocabulary, and with the 8 new ones must fit the bundle's --max-context.

#include <NvInferRuntime.h>
#include <cuda_runtime_api.h>

#include <algorithm>
#include <cstdlib>
#include <fstream>
#include <iostream>
#include <iterator>
#include <memory>
#include <string>
#include <vector>

using namespace nvinfer1;

#define CHECK(condition) \
    if (!(condition)) std::cerr << "failed: " #condition "\n", std::exit(1)

struct Logger : ILogger {
    void log(Severity severity, const char* message) noexcept override {
        if (severity <= Severity::kWARNING) std::cerr << message << "\n";
    }
};

size_t bytes_of(DataType type) {
    return type == DataType::kINT8 ? 1 : type == DataType::kHALF || type == DataType::kBF16 ? 2 : 4;
}

int main(int count, char** arguments) {
    CHECK(count > 2);
    std::ifstream file(arguments[1], std::ios::binary);
    const std::vector<char> stored{std::istreambuf_iterator<char>(file), {}};
    std::vector<int32_t> ids;
    for (int i = 2; i < count; ++i) ids.push_back(std::stoi(arguments[i]));

    Logger logger;
    std::unique_ptr<IRuntime> runtime(createInferRuntime(logger));
    CHECK(runtime);
    runtime->setEngineHostCodeAllowed(true);  // the plugin library is native code
    std::unique_ptr<ICudaEngine> engine(runtime->deserializeCudaEngine(stored.data(), stored.size()));
    CHECK(engine);
    std::unique_ptr<IExecutionContext> context(engine->createExecutionContext());
    CHECK(context);
    cudaStream_t stream;
    CHECK(cudaStreamCreate(&stream) == cudaSuccess);

    auto bind = [&](const char* name, size_t bytes) {
        void* memory;
        CHECK(cudaMalloc(&memory, bytes) == cudaSuccess && cudaMemsetAsync(memory, 0, bytes, stream) == cudaSuccess);
        CHECK(context->setTensorAddress(name, memory));
        return memory;
    };

    // Each output NAME.next is state. It shares one buffer with the input NAME, and zeros are the empty state.
    for (int i = 0; i < engine->getNbIOTensors(); ++i) {
        const std::string next = engine->getIOTensorName(i), name = next.substr(0, next.rfind('.'));
        if (next != name + ".next") continue;
        Dims shape = engine->getTensorShape(name.c_str());
        shape.d[0] = 1;
        size_t bytes = bytes_of(engine->getTensorDataType(name.c_str()));
        for (int axis = 1; axis < shape.nbDims; ++axis) bytes *= shape.d[axis];
        CHECK(context->setInputShape(name.c_str(), shape));
        CHECK(context->setTensorAddress(next.c_str(), bind(name.c_str(), bytes)));
    }
    std::vector<float> logits(engine->getTensorShape("logits").d[2]);
    void* result = bind("logits", 4 * logits.size());
    for (const char* name : {"input_ids", "lengths", "past", "wanted", "slots"}) bind(name, 4 * ids.size());

    auto feed = [&](const char* name, Dims shape, const std::vector<int32_t>& values) {
        void* memory = const_cast<void*>(context->getTensorAddress(name));
        CHECK(context->setInputShape(name, shape));
        CHECK(cudaMemcpyAsync(memory, values.data(), 4 * values.size(), cudaMemcpyHostToDevice, stream) == cudaSuccess);
    };

    // Profile 0 serves every call. A server would keep a second context on profile 1, for decode steps.
    for (int32_t step = 0, past = 0; step < 8; ++step) {
        const int32_t length = ids.size();
        feed("input_ids", Dims{2, {1, length}}, ids);
        feed("lengths", Dims{1, {1}}, {length});
        feed("past", Dims{1, {1}}, {past});
        feed("wanted", Dims{2, {1, 1}}, {length - 1});
        feed("slots", Dims{1, {1}}, {0});  // the state's row. A server would keep many rows, and name some in each call.
        CHECK(context->enqueueV3(stream));
        CHECK(cudaMemcpyAsync(logits.data(), result, 4 * logits.size(), cudaMemcpyDeviceToHost, stream) == cudaSuccess);
        CHECK(cudaStreamSynchronize(stream) == cudaSuccess);
        past += length;
        ids = {int32_t(std::max_element(logits.begin(), logits.end()) - logits.begin())};
        std::cout << ids[0] << "\n";
    }
}
