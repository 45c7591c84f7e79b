// ONNX Runtime's WebAssembly module, driven through its C functions.
//
// The package's InferenceSession copies every input into WebAssembly's memory and every output out of it, which for a
// language model is the whole cache at every token. Here a tensor is an address in that memory, so an input and an
// output can be one buffer. These functions are not a stable interface, which is one reason why the version is pinned.

// The path is spelled out because a worker has no import map.
import instantiate from "./node_modules/onnxruntime-web/dist/ort-wasm-simd-threaded.mjs";

// ONNX's number for each element type, and its size in bytes. The `onnx` target holds float8 as uint8.
const TYPES = { float32: [1, 4], float16: [10, 2], bfloat16: [16, 2], float8: [2, 1], int32: [6, 4] };
const OPTIMIZE = 99; // with every graph optimisation
const SEQUENTIAL = 0; // one node at a time
const QUIET = 4; // log only fatal errors, since the others are thrown
const ON_CPU = 1;

const MEMORY = 2 ** 32; // all that a WebAssembly module can address

export function bytesOf({ dtype, shape }) {
  return shape.reduce((product, size) => product * size, TYPES[dtype][1]);
}

export class Runtime {
  #wasm;
  #session;

  /** Each runtime has a memory of its own, and holds one graph. */
  static async start(threads) {
    if (!(Number.isInteger(threads) && threads >= 1)) throw new Error("threads must be a whole number from 1");
    const runtime = new Runtime();
    runtime.#wasm = await instantiate({ numThreads: threads });
    runtime.#check(runtime.#wasm._OrtInit(threads, QUIET) === 0);
    return runtime;
  }

  /** `weights` maps the names of the graph's external files to their bytes. */
  async load(graph, weights) {
    const wasm = this.#wasm;
    // With no arena and no memory pattern, what one call frees can serve a call of another size.
    const [arena, pattern, profiling] = [false, false, false];
    const options = wasm._OrtCreateSessionOptions(OPTIMIZE, arena, pattern, SEQUENTIAL, profiling, 0, 0, QUIET, 0, 0);
    this.#check(options);
    for (const [name, content] of weights) wasm.mountExternalData(name, content);
    const address = this.allocate(graph.length);
    this.bytes(address, graph.length).set(graph);
    this.#session = await wasm._OrtCreateSession(address, graph.length, options);
    this.#check(this.#session);
    wasm.unmountExternalData();
    wasm._OrtReleaseSessionOptions(options);
    this.free(address);
  }

  /** The address of new bytes, or 0 if there is no room. */
  allocate(length) {
    return length < MEMORY ? this.#wasm._malloc(length) >>> 0 : 0;
  }

  free(address) {
    this.#wasm._free(address);
  }

  /** A view of the memory, which is valid until the next allocation or run. */
  bytes(address, length) {
    return this.#wasm.HEAPU8.subarray(address, address + length);
  }

  /** Both arguments map names to tensors `{ dtype, shape, address }`. An input may have `integers` for an address. */
  async run(inputs, outputs) {
    const [wasm, handles] = [this.#wasm, []];
    const stack = wasm.stackSave();
    const handleOf = (tensor) => {
      const { dtype, shape, address = this.#stacked(tensor.integers) } = tensor;
      const axes = this.#stacked(shape);
      handles.push(wasm._OrtCreateTensor(TYPES[dtype][0], address, bytesOf(tensor), axes, shape.length, ON_CPU));
      this.#check(handles.at(-1));
      return handles.at(-1);
    };
    const namesOf = (tensors) => this.#stacked(Object.keys(tensors).map((name) => this.#stackedText(name)));
    const valuesOf = (tensors) => this.#stacked(Object.values(tensors).map(handleOf));
    try {
      const status = await wasm._OrtRun(
        this.#session,
        namesOf(inputs),
        valuesOf(inputs),
        Object.keys(inputs).length,
        namesOf(outputs),
        Object.keys(outputs).length,
        valuesOf(outputs),
        0, // the default options
      );
      this.#check(status === 0);
    } finally {
      for (const handle of handles) wasm._OrtReleaseTensor(handle);
      wasm.stackRestore(stack);
    }
  }

  /** Put 32-bit integers on the module's stack, and return their address. */
  #stacked(integers) {
    const address = this.#wasm.stackAlloc(4 * integers.length);
    integers.forEach((integer, index) => this.#wasm.setValue(address + 4 * index, integer, "i32"));
    return address;
  }

  #stackedText(text) {
    const length = this.#wasm.lengthBytesUTF8(text) + 1;
    const address = this.#wasm.stackAlloc(length);
    this.#wasm.stringToUTF8(text, address, length);
    return address;
  }

  #check(succeeded) {
    if (succeeded) return;
    const [wasm, stack] = [this.#wasm, this.#wasm.stackSave()];
    const address = this.#stacked([0, 0]); // gets the error's code and its message
    wasm._OrtGetLastError(address, address + 4);
    const message = wasm.UTF8ToString(wasm.getValue(address + 4, "*"));
    wasm.stackRestore(stack);
    throw message.includes("bad_alloc") ? outOfMemory() : new Error(`ONNX Runtime failed: ${message}`);
  }
}

export function outOfMemory() {
  return new Error("the model does not fit in WebAssembly's 4 GB; build it with --quantize, or take a smaller one");
}
