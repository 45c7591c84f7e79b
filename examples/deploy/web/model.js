// Token ids in, logits or more ids out.

import { Runtime, outOfMemory } from "./runtime.js";
import { CHUNK, State } from "./state.js";

const MOST_WEIGHTS = 2e9; // bytes, which is about the most that a browser or Node reads into one buffer

export class Model {
  #runtime;
  #state;
  #logits;
  #seen = []; // the ids that the state holds

  static async load(bundle, { threads = 1, context } = {}) {
    const { manifest, shards } = bundle;
    if (shards.reduce((sum, name) => sum + manifest.files[name].bytes, 0) > MOST_WEIGHTS) {
      throw new Error("the weights are over the limit of 2 GB; build with --quantize, or take a smaller model");
    }
    const runtime = await Runtime.start(threads);
    const weights = await Promise.all(shards.map(async (name) => [name, await bundle.file(name)]));
    await runtime.load(await bundle.file("model.onnx"), weights);
    return new Model(runtime, manifest, context);
  }

  constructor(runtime, manifest, context) {
    this.vocab = manifest.signature.outputs.logits.shape[0];
    this.stopIds = manifest.text?.stop_ids ?? [];
    this.#runtime = runtime;
    this.#logits = runtime.allocate(4 * this.vocab);
    if (!this.#logits) throw outOfMemory();
    this.#state = State.allocate(runtime, manifest, context);
    this.context = this.#state.context;
  }

  /** The logits of the token after `ids`. If they begin with the last call's ids, only the rest is computed. */
  async logits(ids) {
    if (!ids.length || !ids.every((id) => Number.isInteger(id) && id >= 0 && id < this.vocab)) {
      throw new Error(`a prompt needs one or more token ids, each from 0 to ${this.vocab - 1}`);
    }
    if (ids.length > this.context) {
      throw new Error(`the prompt has ${ids.length} tokens, and the context holds ${this.context}`);
    }
    let past = this.#seen.every((id, index) => id === ids[index]) ? this.#seen.length : 0;
    if (!past) this.#state.clear();
    for (; past < ids.length; past += CHUNK) await this.call(ids.slice(past, past + CHUNK), past);
    this.#seen = [...ids];
    return new Float32Array(this.#runtime.bytes(this.#logits, 4 * this.vocab).slice().buffer);
  }

  /** Yield the likeliest tokens as `{ id, finish }`. The last one's `finish` is "stop", "context" or "length". */
  async *generate(prompt, maxTokens) {
    if (!(Number.isInteger(maxTokens) && maxTokens >= 1)) throw new Error("max-tokens must be a whole number from 1");
    const ids = [...prompt];
    for (let finish; !finish;) {
      const logits = await this.logits(ids);
      if (logits.some(Number.isNaN)) throw new Error("the model's logits are not numbers");
      const id = logits.reduce((best, logit, index) => (logit > logits[best] ? index : best), 0);
      ids.push(id);
      if (this.stopIds.includes(id)) finish = "stop";
      else if (ids.length > this.context) finish = "context";
      else if (ids.length === prompt.length + maxTokens) finish = "length";
      yield { id, finish };
    }
  }

  /** One call of the graph, on at most `CHUNK` ids that follow `past` tokens. */
  async call(ids, past) {
    this.#seen = []; // the state is unknown until every call has succeeded
    const integers = (shape, values) => ({ dtype: "int32", shape, integers: values });
    const inputs = {
      input_ids: integers([1, ids.length], ids),
      lengths: integers([1], [ids.length]),
      past: integers([1], [past]),
      wanted: integers([1, 1], [ids.length - 1]),
    };
    const outputs = { logits: { dtype: "float32", shape: [1, 1, this.vocab], address: this.#logits } };
    this.#state.bind(inputs, outputs);
    await this.#runtime.run(inputs, outputs);
  }
}
