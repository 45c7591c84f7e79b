// Decode and prefill in WebAssembly at several depths: node benchmarks/web.mjs BUNDLE THREADS DEPTH...
// The time of a call does not depend on what the cache holds, so the tokens before it are not computed.

import { readFile } from "node:fs/promises";
import { join } from "node:path";

import { Bundle } from "../examples/deploy/web/bundle.js";
import { Model } from "../examples/deploy/web/model.js";
import { CHUNK } from "../examples/deploy/web/state.js";

const [folder, threads, ...depths] = process.argv.slice(2);
const bundle = await Bundle.open((name) => readFile(join(folder, name)));
const model = await Model.load(bundle, { threads: Number(threads) });
await model.logits([1]); // empties the state

/** Tokens a second in the median call. */
async function speed(tokens, past, calls) {
  const seconds = [];
  while (seconds.length < calls) {
    const start = performance.now();
    await model.call(Array(tokens).fill(1), past);
    seconds.push((performance.now() - start) / 1000);
  }
  return (tokens / seconds.sort((first, second) => first - second)[calls >> 1]).toFixed(1);
}

for (const depth of depths.map(Number)) {
  if (depth + CHUNK > model.context) throw new Error(`a depth of ${depth} does not fit in ${model.context} tokens`);
  console.log(`depth ${depth}: decode ${await speed(1, depth, 21)}, prefill ${await speed(CHUNK, depth, 3)}`);
}
process.exit();
