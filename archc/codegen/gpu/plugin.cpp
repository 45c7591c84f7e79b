// Runs launch plans on a GPU, for three hosts: TensorRT (IPluginV3), ONNX Runtime (custom operators of its CUDA
// provider) and the `torch` target (the archc_* functions). `library.py` links this file with the plans of one graph.
//
// It includes no header of theirs and links to none of their libraries. The declarations below mirror the binary
// interfaces, so the order of fields and of virtual functions matters and their names do not.

#include <dlfcn.h>

#include <algorithm>
#include <array>
#include <cstdint>
#include <cstdio>
#include <map>
#include <mutex>
#include <stdexcept>
#include <string>
#include <vector>

#define EXPORT extern "C" __attribute__((visibility("default")))

extern "C" const int64_t archc_plans[];  // as `library.encode` writes them

// Not anonymous: the compiler would then assume that it sees every subclass and every caller of a virtual function.
namespace archc {

using std::string, std::to_string, std::vector;

void require(bool holds, const char* complaint) {
    if (!holds) throw std::runtime_error(complaint);
}

// ---- Plans. `launch_plan.py` says what each part means. ----

constexpr int64_t FORMAT = 2, SCRATCH_ALIGNMENT = 256;
enum Variable { BATCH, TOKENS, WANTED, TURN, ROWS, SLOTS, VARIABLES };  // no formula has the last two
enum Operation { NUMBER, VARIABLE, ADD, SUBTRACT, MULTIPLY, DIVIDE, AT_MOST, MIN, MAX };
using Sizes = std::array<int64_t, VARIABLES>;

// Each type below reads its fields from one of these, in the order in which it declares them.
struct Reader {
    const int64_t* at;

    int64_t number() { return *at++; }
    const char* bytes() {
        int64_t words = number();
        at += words;
        return reinterpret_cast<const char*>(at - words);
    }
    template <class T>
    vector<T> list() {
        vector<T> items;
        for (int64_t left = number(); left; --left) items.emplace_back(*this);
        return items;
    }
    vector<int64_t> numbers() {
        int64_t count = number();
        at += count;
        return {at - count, at};
    }
};

struct Formula {
    vector<int64_t> words;  // in prefix order

    explicit Formula(Reader& r) : words(r.numbers()) {}
    int64_t operator()(const Sizes& sizes) const {
        const int64_t* at = words.data();
        return evaluate(at, sizes);
    }
    static int64_t evaluate(const int64_t*& at, const Sizes& sizes) {
        int64_t operation = *at++;
        if (operation == NUMBER) return *at++;
        if (operation == VARIABLE) return sizes[*at++];
        int64_t a = evaluate(at, sizes), b = evaluate(at, sizes);
        switch (operation) {
            case ADD: return a + b;
            case SUBTRACT: return a - b;
            case MULTIPLY: return a * b;
            case DIVIDE: return a / b - (a % b != 0 && (a < 0) != (b < 0));  // rounds down, as Python does
            case AT_MOST: return a <= b;
            case MIN: return std::min(a, b);
            default: return std::max(a, b);
        }
    }
};

struct Axis {
    int64_t variable, rate;

    explicit Axis(Reader& r) : variable(r.number()), rate(r.number()) {}
    int64_t operator()(const Sizes& sizes) const { return (sizes[variable] + rate - 1) / rate; }
};

struct Port {
    int64_t type;  // TensorRT's number for it
    vector<Axis> lead;
    vector<int64_t> shape;
    int64_t row_bytes, alias;

    explicit Port(Reader& r)
        : type(r.number()), lead(r.list<Axis>()), shape(r.numbers()), row_bytes(r.number()), alias(r.number()) {}
};

struct Cubin {
    const char *entry, *image;
    int64_t threads, shared;
    int64_t cuda = 0;  // the major version that a driver needs to load it, which is stored after the plans

    explicit Cubin(Reader& r) : entry(r.bytes()), image(r.bytes()), threads(r.number()), shared(r.number()) {}
};

struct Launch {
    int64_t cubin;
    Formula when;
    vector<Formula> grid;
    vector<int64_t> pointers;
    vector<Formula> integers;

    explicit Launch(Reader& r)
        : cubin(r.number()), when(r), grid(r.list<Formula>()), pointers(r.numbers()), integers(r.list<Formula>()) {}
};

struct Schedule {
    int64_t sm;
    vector<Launch> launches;
    vector<Formula> scratch;
    Formula turns;

    explicit Schedule(Reader& r) : sm(r.number()), launches(r.list<Launch>()), scratch(r.list<Formula>()), turns(r) {}
};

int64_t aligned(int64_t bytes) { return (bytes + SCRATCH_ALIGNMENT - 1) / SCRATCH_ALIGNMENT * SCRATCH_ALIGNMENT; }

struct Plan {
    const char* name;
    vector<Port> inputs, outputs;
    vector<Schedule> schedules;
    int64_t slots_input = -1;

    explicit Plan(Reader& r)
        : name(r.bytes()), inputs(r.list<Port>()), outputs(r.list<Port>()), schedules(r.list<Schedule>()) {
        // State and `slots` are stored with the axis BATCH. In a plan that takes `slots`, each has a length of its own.
        if (std::none_of(inputs.begin(), inputs.end(), [](const Port& port) { return port.row_bytes; })) return;
        slots_input = inputs.size() - 1;
        inputs.back().lead[0].variable = SLOTS;
        for (vector<Port>* ports : {&inputs, &outputs})
            for (Port& port : *ports)
                if (port.row_bytes) port.lead[0].variable = ROWS;
    }

    // Calls `found(variable, input, axis)` for the first axis of the inputs that gives each variable.
    template <class Found>
    void find_variables(Found found) const {
        std::array<bool, VARIABLES> seen{};
        for (size_t input = 0; input < inputs.size(); ++input)
            for (size_t index = 0; index < inputs[input].lead.size(); ++index)
                if (const Axis& axis = inputs[input].lead[index]; axis.rate == 1 && !seen[axis.variable]) {
                    seen[axis.variable] = true;
                    found(axis.variable, input, index);
                }
    }
    // `length(input, axis)` is the length of a leading axis.
    template <class Length>
    Sizes sizes(Length length) const {
        Sizes sizes{1, 1, 1, 0, 1, 0};
        find_variables([&](int64_t variable, size_t input, size_t axis) { sizes[variable] = length(input, axis); });
        return sizes;
    }
    // Kernels stay inside their tensors only if the tensors agree on the sizes.
    template <class Length>
    Sizes checked_sizes(Length length) const {
        Sizes found = sizes(length);
        require(*std::min_element(&found[0], &found[TURN]) > 0 && found[ROWS] > 0, "an input is empty");
        for (size_t input = 0; input < inputs.size(); ++input)
            for (size_t axis = 0; axis < inputs[input].lead.size(); ++axis)
                require(length(input, axis) == inputs[input].lead[axis](found), "the inputs' shapes do not agree");
        return found;
    }
    // Bytes that suffice on each of the plan's GPUs, at these sizes and all smaller ones.
    int64_t workspace(const Sizes& sizes) const {
        int64_t most = 0;
        for (const Schedule& schedule : schedules) {
            int64_t total = 0;
            for (const Formula& bytes : schedule.scratch) total += aligned(bytes(sizes));
            most = std::max(most, total);
        }
        return most;
    }
};

struct Contents {
    const char* version = "";  // differs between any two libraries, so that a host may load several
    vector<Cubin> cubins;
    vector<Plan> plans;

    explicit Contents(Reader r) {
        if (r.number() != FORMAT) {
            std::fputs("archc: this library's launch plans are of another format\n", stderr);
            return;
        }
        version = r.bytes(), cubins = r.list<Cubin>(), plans = r.list<Plan>();
        for (Cubin& cubin : cubins) cubin.cuda = r.number();
    }
};

const Contents contents{Reader{archc_plans}};

// ---- The launcher ----

// One function of the CUDA driver, which is opened at the first launch. A failed call throws.
template <class... Arguments>
struct Cuda {
    const char* name;
    int (*function)(Arguments...);

    explicit Cuda(const char* name) : name(name) {
        void* driver = dlopen("libcuda.so.1", RTLD_NOW);
        require(driver, "there is no NVIDIA driver here");
        function = reinterpret_cast<decltype(function)>(dlsym(driver, name));
        require(function, "the NVIDIA driver is older than CUDA 12");
    }
    void operator()(Arguments... arguments) const {
        if (int status = function(arguments...))
            throw std::runtime_error(string(name) + " failed with CUDA error " + to_string(status));
    }
};

struct Driver {
    using u = unsigned;
    static constexpr int SM_MAJOR = 75, SM_MINOR = 76, MAX_DYNAMIC_SHARED = 8;  // attributes

    Cuda<int*> version{"cuDriverGetVersion"};
    Cuda<void**> current_context{"cuCtxGetCurrent"};
    Cuda<void*> set_context{"cuCtxSetCurrent"};
    Cuda<void*, void**> stream_context{"cuStreamGetCtx"};
    Cuda<void*, unsigned long long*> context_id{"cuCtxGetId"};
    Cuda<int*> device{"cuCtxGetDevice"};
    Cuda<int*, int, int> device_attribute{"cuDeviceGetAttribute"};
    Cuda<void**, const void*> load_module{"cuModuleLoadData"};
    Cuda<void**, void*, const char*> find_function{"cuModuleGetFunction"};
    Cuda<void*, int, int> set_function_attribute{"cuFuncSetAttribute"};
    Cuda<void*, const void*, size_t, void*> copy{"cuMemcpyDtoDAsync_v2"};
    Cuda<void*, u, u, u, u, u, u, u, void*, void**, void**> launch{"cuLaunchKernel"};
};

const Driver& driver() {
    static const Driver opened;
    return opened;
}

const Schedule& schedule_for(const Plan& plan, int sm) {
    string built;
    for (const Schedule& schedule : plan.schedules) {
        if (schedule.sm == sm) return schedule;
        built += (built.empty() ? "" : ", ") + to_string(schedule.sm);
    }
    string here = to_string(sm);
    throw std::runtime_error(
        "the kernels were built for SM " + built + " and this GPU is SM " + here + "; build with --sm " + here);
}

// Both are major versions of CUDA. The driver itself would only call the cubin an invalid image.
void require_driver(int64_t needed, int present) {
    if (present >= needed) return;
    string release = needed == 13 ? " (release 580 or later)" : "";
    throw std::runtime_error("the kernels need an NVIDIA driver for CUDA " + to_string(needed) + release +
                             ", and this one is for CUDA " + to_string(present));
}

// Every kernel of the library, in one CUDA context. Loading them all at once keeps loads out of graph captures.
struct Loaded {
    int sm;
    vector<void*> functions = vector<void*>(contents.cubins.size());

    explicit Loaded(const Driver& cuda) {
        int version, device, major, minor;
        cuda.version(&version);
        cuda.device(&device);
        cuda.device_attribute(&major, Driver::SM_MAJOR, device);
        cuda.device_attribute(&minor, Driver::SM_MINOR, device);
        sm = 10 * major + minor;
        for (const Plan& plan : contents.plans)
            for (const Launch& launch : schedule_for(plan, sm).launches)
                if (void*& function = functions[launch.cubin]; !function) {
                    const Cubin& cubin = contents.cubins[launch.cubin];
                    require_driver(cubin.cuda, version / 1000);
                    void* module;
                    cuda.load_module(&module, cubin.image);
                    cuda.find_function(&function, module, cubin.entry);
                    cuda.set_function_attribute(function, Driver::MAX_DYNAMIC_SHARED, cubin.shared);
                }
    }
};

const Loaded& loaded(void* stream) {
    static std::mutex mutex;
    static std::map<unsigned long long, Loaded> by_context;
    const Driver& cuda = driver();
    void* context;
    cuda.current_context(&context);
    if (!context) {  // a thread that has made no CUDA call yet
        cuda.stream_context(stream, &context);
        cuda.set_context(context);
    }
    unsigned long long id;
    cuda.context_id(context, &id);
    std::lock_guard lock(mutex);
    return by_context.try_emplace(id, cuda).first->second;
}

// Enqueues a plan. Kernels update state in place, so it is copied first if its output is another buffer.
void run(const Plan& plan, Sizes sizes, const void* const* inputs, void* const* outputs, void* workspace, void* stream) {
    const Loaded& kernels = loaded(stream);
    const Schedule& schedule = schedule_for(plan, kernels.sm);
    vector<uint64_t> buffers;
    for (size_t i = 0; i < plan.inputs.size(); ++i) buffers.push_back(reinterpret_cast<uint64_t>(inputs[i]));
    for (size_t i = 0; i < plan.outputs.size(); ++i) buffers.push_back(reinterpret_cast<uint64_t>(outputs[i]));
    uint64_t scratch = reinterpret_cast<uint64_t>(workspace);
    for (const Formula& bytes : schedule.scratch) buffers.push_back(scratch), scratch += aligned(bytes(sizes));
    for (uint64_t address : buffers) require(address % 16 == 0, "every buffer must be aligned to 16 bytes");

    for (size_t i = 0; i < plan.outputs.size(); ++i)
        if (const Port& port = plan.outputs[i]; port.alias >= 0 && outputs[i] != inputs[port.alias])
            driver().copy(outputs[i], inputs[port.alias], port.lead[0](sizes) * port.row_bytes, stream);

    vector<uint64_t> values;  // 8 bytes for each parameter, of which the driver reads an integer's low 4
    vector<void*> parameters;
    for (int64_t turns = schedule.turns(sizes); sizes[TURN] < turns; ++sizes[TURN])
        for (const Launch& launch : schedule.launches) {
            if (!launch.when(sizes)) continue;
            values.clear(), parameters.clear();
            for (int64_t index : launch.pointers) {
                values.push_back(buffers[index]);
                if (index == plan.slots_input) values.push_back(sizes[SLOTS]), values.push_back(sizes[ROWS]);
            }
            for (const Formula& integer : launch.integers) values.push_back(integer(sizes));
            values.insert(values.end(), 2, 0);  // Triton adds two pointers that our kernels never use
            for (uint64_t& value : values) parameters.push_back(&value);
            const Cubin& cubin = contents.cubins[launch.cubin];
            driver().launch(kernels.functions[launch.cubin], launch.grid[0](sizes), launch.grid[1](sizes),
                            launch.grid[2](sizes), cubin.threads, 1, 1, cubin.shared, stream, parameters.data(), nullptr);
        }
}

// No exception may reach a host. Gives null, or a message that lasts until this thread's next failure.
template <class Work>
const char* failure_of(Work work) noexcept {
    static thread_local char message[256];
    try {
        work();
        return nullptr;
    } catch (const std::exception& error) {
        std::snprintf(message, sizeof message, "%s", error.what());
        return message;
    }
}

// ---- TensorRT: a creator for each plan, under the plan's name. A layer has no fields and declares no aliases. ----

namespace trt {

constexpr const char* NAMESPACE = "archc";
constexpr int32_t LINEAR_FORMAT = 0, CEIL_DIV = 8;

template <class T>
struct Dims {
    int32_t count;
    T lengths[8];
};
struct Tensor {
    Dims<int64_t> dims;
    int32_t type, format;
    float scale;
};
struct TensorRange {
    Tensor tensor;
    Dims<int64_t> min, max, usual;
};
struct Fields {
    int32_t count;
    const void* fields;
};
struct Kind {
    const char* name;
    int32_t major, minor;
};
using Expression = const void*;
struct ExpressionBuilder {
    struct Implementation {
        virtual ~Implementation() = default;
        virtual Expression constant(int64_t) = 0;
        virtual Expression operation(int32_t, Expression, Expression) = 0;
    };
    const void* vtable;
    Implementation* implementation;
};
static_assert(sizeof(Tensor) == 88 && sizeof(TensorRange) == 304);

const Fields NO_FIELDS{0, nullptr};

struct Interface {
    const char* kind;
    const Plan& plan;

    Interface(const char* kind, const Plan& plan) : kind(kind), plan(plan) {}
    virtual int32_t getAPILanguage() const { return 0; }
    virtual Kind getInterfaceInfo() const { return {kind, 1, 0}; }
    virtual ~Interface() = default;
};

struct Core : Interface {
    explicit Core(const Plan& plan) : Interface("PLUGIN_V3ONE_CORE", plan) {}
    virtual const char* getPluginName() const { return plan.name; }
    virtual const char* getPluginVersion() const { return contents.version; }
    virtual const char* getPluginNamespace() const { return NAMESPACE; }
};

struct Build : Interface {
    explicit Build(const Plan& plan) : Interface("PLUGIN_V3ONE_BUILD", plan) {}
    virtual int32_t configurePlugin(const TensorRange*, int32_t, const TensorRange*, int32_t) { return 0; }
    virtual int32_t getOutputDataTypes(int32_t* types, int32_t, const int32_t*, int32_t inputs) const {
        for (const Port& port : plan.outputs) *types++ = port.type;
        return size_t(inputs) != plan.inputs.size();
    }
    virtual int32_t getOutputShapes(const Dims<Expression>* inputs, int32_t, const Dims<Expression>*, int32_t,
                                    Dims<Expression>* outputs, int32_t, ExpressionBuilder& builder) {
        auto& make = *builder.implementation;
        std::array<Expression, VARIABLES> sizes{};
        plan.find_variables([&](int64_t variable, size_t input, size_t axis) {
            sizes[variable] = inputs[input].lengths[axis];
        });
        for (const Port& port : plan.outputs) {
            Dims<Expression>& dims = *outputs++;
            dims.count = 0;
            for (auto [variable, rate] : port.lead)
                dims.lengths[dims.count++] =
                    rate == 1 ? sizes[variable] : make.operation(CEIL_DIV, sizes[variable], make.constant(rate));
            for (int64_t length : port.shape) dims.lengths[dims.count++] = make.constant(length);
        }
        return 0;
    }
    virtual bool supportsFormatCombination(int32_t at, const TensorRange* tensors, int32_t inputs, int32_t) {
        const Port& port = at < inputs ? plan.inputs[at] : plan.outputs[at - inputs];
        return tensors[at].tensor.format == LINEAR_FORMAT && tensors[at].tensor.type == port.type;
    }
    virtual int32_t getNbOutputs() const { return plan.outputs.size(); }
    virtual size_t getWorkspaceSize(const TensorRange* inputs, int32_t, const TensorRange*, int32_t) const {
        return plan.workspace(plan.sizes([&](size_t input, size_t axis) {
            return std::max<int64_t>(inputs[input].max.lengths[axis], 1);
        }));
    }
    virtual int32_t getValidTactics(int32_t*, int32_t) { return 0; }
    virtual int32_t getNbTactics() { return 0; }
    virtual const char* getTimingCacheID() { return plan.name; }
    virtual int32_t getFormatCombinationLimit() { return 100; }
    virtual const char* getMetadataString() { return nullptr; }
};

struct Plugin;

struct Runtime : Interface {
    explicit Runtime(const Plan& plan) : Interface("PLUGIN_V3ONE_RUNTIME", plan) {}
    virtual int32_t setTactic(int32_t) { return 0; }
    virtual int32_t onShapeChange(const Tensor*, int32_t, const Tensor*, int32_t) { return 0; }
    virtual int32_t enqueue(const Tensor* given, const Tensor*, const void* const* inputs, void* const* outputs,
                            void* workspace, void* stream) {
        const char* failure = failure_of([&] {
            Sizes sizes = plan.checked_sizes([&](size_t input, size_t axis) { return given[input].dims.lengths[axis]; });
            run(plan, sizes, inputs, outputs, workspace, stream);
        });
        // The interface that leads to TensorRT's logger differs between its versions.
        if (failure) std::fprintf(stderr, "archc: %s: %s\n", plan.name, failure);
        return failure != nullptr;
    }
    virtual Plugin* attachToContext(void*);
    virtual const Fields* getFieldsToSerialize() { return &NO_FIELDS; }
};

struct Plugin : Interface {
    Core core{plan};
    Build build{plan};
    Runtime runtime{plan};

    explicit Plugin(const Plan& plan) : Interface("PLUGIN", plan) {}
    virtual Interface* getCapabilityInterface(int32_t which) {
        Interface* capabilities[] = {&core, &build, &runtime};
        return which >= 0 && which < 3 ? capabilities[which] : nullptr;
    }
    virtual Plugin* clone() { return new Plugin(plan); }
};

Plugin* Runtime::attachToContext(void*) {
    failure_of([] { loaded(nullptr); });  // in case the first enqueue is captured; `enqueue` reports a failure
    return new Plugin(plan);
}

struct Creator : Interface {
    explicit Creator(const Plan& plan) : Interface("PLUGIN CREATOR_V3ONE", plan) {}
    virtual Plugin* createPlugin(const char*, const Fields*, int32_t) { return new Plugin(plan); }
    virtual const Fields* getFieldNames() { return &NO_FIELDS; }
    virtual const char* getPluginName() const { return plan.name; }
    virtual const char* getPluginVersion() const { return contents.version; }
    virtual const char* getPluginNamespace() const { return NAMESPACE; }
};

}  // namespace trt

// ---- ONNX Runtime: an operator for each plan. Its workspace is one more output, which the host allocates. ----

namespace ort {

constexpr uint32_t API_VERSION = 17;
constexpr int FAIL = 1, VARIADIC = 2;
using Status = void*;
enum OrtFunction {  // in OrtApi, a table of functions that only ever grows
    CreateStatus = 0, CreateCustomOpDomain = 26, CustomOpDomain_Add = 27, AddCustomOpDomain = 28,
    GetTensorMutableData = 51, GetDimensions = 62, GetTensorTypeAndShape = 65, KernelContext_GetInputCount = 88,
    KernelContext_GetInput = 90, KernelContext_GetOutput = 91, ReleaseTensorTypeAndShapeInfo = 99,
    KernelContext_GetGPUComputeStream = 193,
};

void* const* api;

template <class Result = Status, class... Arguments>
Result invoke(OrtFunction function, Arguments... arguments) {
    return reinterpret_cast<Result (*)(Arguments...)>(api[function])(arguments...);
}

struct Refusal {
    Status status;
};

template <class... Arguments>
void call(OrtFunction function, Arguments... arguments) {
    if (Status status = invoke(function, arguments...)) throw Refusal{status};
}

template <class Work>
Status status_of(Work work) noexcept {
    Status refused = nullptr;
    const char* failure = failure_of([&] {
        try {
            work();
        } catch (Refusal refusal) {
            refused = refusal.status;
        }
    });
    return failure ? invoke(CreateStatus, FAIL, failure) : refused;
}

void* output(void* context, size_t index, const vector<int64_t>& shape) {
    void *value, *data;
    call(KernelContext_GetOutput, context, index, shape.data(), shape.size(), &value);
    call(GetTensorMutableData, value, &data);
    return data;
}

void compute(const Plan& plan, void* context) {
    size_t count;
    call(KernelContext_GetInputCount, context, &count);
    require(count == plan.inputs.size(), "the graph was not built with this library");
    vector<void*> inputs(count), outputs;
    vector<std::array<int64_t, 2>> leads(count);
    for (size_t i = 0; i < count; ++i) {
        void *value, *about;
        call(KernelContext_GetInput, context, i, &value);
        call(GetTensorMutableData, value, &inputs[i]);
        call(GetTensorTypeAndShape, value, &about);
        call(GetDimensions, about, leads[i].data(), plan.inputs[i].lead.size());
        invoke<void>(ReleaseTensorTypeAndShapeInfo, about);
    }
    Sizes sizes = plan.checked_sizes([&](size_t input, size_t axis) { return leads[input][axis]; });
    for (const Port& port : plan.outputs) {
        vector<int64_t> shape;
        for (const Axis& axis : port.lead) shape.push_back(axis(sizes));
        shape.insert(shape.end(), port.shape.begin(), port.shape.end());
        outputs.push_back(output(context, outputs.size(), shape));
    }
    void *workspace = output(context, outputs.size(), {plan.workspace(sizes)}), *stream;
    call(KernelContext_GetGPUComputeStream, context, &stream);
    run(plan, sizes, inputs.data(), outputs.data(), workspace, stream);
}

template <size_t value>
size_t constant() {
    return value;
}

struct Operator;
Status create_kernel(const Operator* self, const void*, const void*, const Plan** kernel);

// OrtCustomOp, and then the plan. It takes and gives any number of tensors of any types; the graph declares them.
struct Operator {
    using Constant = size_t (*)();

    uint32_t version = API_VERSION;
    void* create_v1 = nullptr;
    const char* (*name)(const Operator*) = [](const Operator* self) { return self->plan->name; };
    const char* (*provider)(const Operator*) = [](const Operator*) { return "CUDAExecutionProvider"; };
    Constant input_type = constant<0>, input_count = constant<1>, output_type = constant<0>, output_count = constant<1>;
    void* compute_v1 = nullptr;
    void (*destroy)(void*) = [](void*) {};
    Constant input_kind = constant<VARIADIC>, output_kind = constant<VARIADIC>, input_memory = constant<0>;
    Constant fewest_inputs = constant<1>, inputs_alike = constant<0>;
    Constant fewest_outputs = constant<1>, outputs_alike = constant<0>;
    decltype(&create_kernel) create = create_kernel;
    Status (*compute)(const Plan*, void*) = [](const Plan* plan, void* context) {
        return status_of([&] { ort::compute(*plan, context); });
    };
    void* infer_shapes = nullptr;
    Constant first_version = constant<1>, last_version = constant<1>;
    void* aliasing[4] = {};
    const Plan* plan;

    explicit Operator(const Plan& plan) : plan(&plan) {}
};

Status create_kernel(const Operator* self, const void*, const void*, const Plan** kernel) {
    *kernel = self->plan;
    return nullptr;
}

struct ApiBase {
    void* const* (*get_api)(uint32_t);
};

}  // namespace ort

}  // namespace archc

using namespace archc;

EXPORT trt::Creator* const* getCreators(int32_t& count) {
    static vector<trt::Creator> creators(contents.plans.begin(), contents.plans.end());
    static const vector<trt::Creator*> pointers = [] {
        vector<trt::Creator*> all;
        for (trt::Creator& creator : creators) all.push_back(&creator);
        return all;
    }();
    count = pointers.size();
    return pointers.data();
}

EXPORT void setLoggerFinder(void*) {}

EXPORT ort::Status RegisterCustomOps(void* options, const ort::ApiBase* base) {
    ort::api = base->get_api(ort::API_VERSION);
    static const vector<ort::Operator> operators(contents.plans.begin(), contents.plans.end());
    return ort::status_of([&] {
        void* domain;
        ort::call(ort::CreateCustomOpDomain, "archc", &domain);
        for (const ort::Operator& op : operators) ort::call(ort::CustomOpDomain_Add, domain, &op);
        ort::call(ort::AddCustomOpDomain, options, domain);
    });
}

// For `codegen/gpu/launcher.py`. `sizes` is as `Sizes`. Those that can fail give null or a message.

EXPORT const char* archc_load() {
    return failure_of([] { loaded(nullptr); });
}

EXPORT int64_t archc_workspace(size_t plan, const int64_t* sizes) {
    return contents.plans[plan].workspace({sizes[BATCH], sizes[TOKENS], sizes[WANTED]});
}

EXPORT const char* archc_run(size_t plan, const int64_t* sizes, const void* const* inputs, void* const* outputs,
                             void* workspace, void* stream) {
    return failure_of([&] {
        Sizes known{sizes[BATCH], sizes[TOKENS], sizes[WANTED], 0, sizes[ROWS], sizes[SLOTS]};
        run(contents.plans[plan], known, inputs, outputs, workspace, stream);
    });
}
