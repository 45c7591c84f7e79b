// One row of state, which stays in the runtime's memory from call to call.
//
// A cache is [heads, capacity, width], and its capacity is fixed when the bundle is built. At the default of 32K tokens
// the caches alone can exceed WebAssembly's 4 GB. But the graph touches only the first entries of each head, as far as
// the row has reached. So for a shorter context, caches of one type and shape lie in each other's unused entries:
//
//     | A head 0 | B head 0 | C head 0 | A head 1 | B head 1 | C head 1 |
//     |<-------- the capacity -------->|

import { bytesOf, outOfMemory } from "./runtime.js";

export const CHUNK = 128; // the most tokens in one call

const MOST_BY_DEFAULT = 2 ** 30; // bytes of state
const WORKING_MEMORY = 2 ** 28; // bytes that must remain for the activations of a call

export class State {
  #runtime;
  #blocks;
  #tensors;

  /** With no `context`, the bundle's own is halved until the state fits. */
  static allocate(runtime, manifest, context) {
    const longest = manifest.options.max_context;
    if (context !== undefined && !(Number.isInteger(context) && context >= 1 && context <= longest)) {
      throw new Error(`the context must be a whole number from 1 to the bundle's ${longest}`);
    }
    for (let tokens = context ?? longest; ; tokens >>= 1) {
      const state = new State(runtime, manifest, tokens);
      const lastTry = context !== undefined || tokens <= CHUNK;
      if ((lastTry || state.bytes <= MOST_BY_DEFAULT) && state.#claim()) return state;
      if (context) throw new Error(`a context of ${context} tokens does not fit in WebAssembly's 4 GB`);
      if (lastTry) throw outOfMemory();
    }
  }

  constructor(runtime, { signature, details }, context) {
    this.context = context;
    this.#runtime = runtime;
    this.#blocks = [];
    const newBlock = (bytes) => this.#blocks[this.#blocks.push({ bytes, members: 0 }) - 1];
    const openBlocks = new Map();

    this.#tensors = Object.entries(signature.state).map(([name, state]) => {
      const [tensor, bytes] = [{ name, dtype: state.dtype, shape: [1, ...state.shape], offset: 0 }, bytesOf(state)];
      if (!details.in_place.includes(name)) return { ...tensor, blocks: [newBlock(bytes), newBlock(bytes)] };
      if (state.kind !== "cache") return { ...tensor, blocks: [newBlock(bytes)] };

      // A call may write a few entries past the row's last one back unchanged, so each cache gets a margin.
      const [, capacity, width] = state.shape;
      const entries = Math.min(Math.ceil(context / (state.rate ?? 1)) + CHUNK, capacity); // format 1 has no rates
      const type = `${state.dtype} ${state.shape} ${entries}`;
      let block = openBlocks.get(type);
      if (!block || (block.members + 1) * entries > capacity) openBlocks.set(type, (block = newBlock(bytes)));
      const offset = bytesOf({ dtype: state.dtype, shape: [block.members++ * entries, width] });
      return { ...tensor, offset, blocks: [block] };
    });
  }

  get bytes() {
    return this.#blocks.reduce((sum, block) => sum + block.bytes, 0);
  }

  /** All zeros is the empty state. */
  clear() {
    for (const { address, bytes } of this.#blocks) this.#runtime.bytes(address, bytes).fill(0);
  }

  /** Add the state to the inputs and outputs of one call. A tensor that has two buffers swaps them. */
  bind(inputs, outputs) {
    for (const { name, dtype, shape, offset, blocks } of this.#tensors) {
      inputs[name] = { dtype, shape, address: blocks[0].address + offset };
      outputs[`${name}.next`] = { dtype, shape, address: blocks.at(-1).address + offset };
      blocks.reverse();
    }
  }

  /** Allocate every block, or none. */
  #claim() {
    const spare = { bytes: WORKING_MEMORY };
    const blocks = [...this.#blocks, spare];
    const fits = blocks.every((block) => (block.address = this.#runtime.allocate(block.bytes)));
    for (const { address } of fits ? [spare] : blocks) if (address) this.#runtime.free(address);
    return fits;
  }
}
