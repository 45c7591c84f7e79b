// Drives examples/deploy/web for test_web.py. It reads `{ command, ...arguments }` as JSON, and writes the result.

import { readFile } from "node:fs/promises";
import { createRequire } from "node:module";
import { join } from "node:path";
import { json } from "node:stream/consumers";

import { Bundle } from "../../examples/deploy/web/bundle.js";
import { Model } from "../../examples/deploy/web/model.js";
import { Codec } from "../../examples/deploy/web/text.js";

const require = createRequire(new URL("../../examples/deploy/web/", import.meta.url));
const open = (folder) => Bundle.open((name) => readFile(join(folder, name)));

const commands = {
  /** The logits after each prompt, from one model. */
  async logits({ folder, prompts, context }) {
    const [model, logits] = [await Model.load(await open(folder), { context }), []];
    for (const ids of prompts) logits.push([...(await model.logits(ids))]);
    return { logits, context: model.context };
  },

  /** The logits after a prompt, from a package's own InferenceSession. */
  async stock({ folder, runtime, ids }) {
    const [ort, bundle] = [require(runtime), await open(folder)];
    const externalData = await Promise.all(
      bundle.shards.map(async (path) => ({ path, data: await bundle.file(path) })),
    );
    const session = await ort.InferenceSession.create(await bundle.file("model.onnx"), { externalData });
    const feeds = {
      input_ids: new ort.Tensor("int32", ids, [1, ids.length]),
      lengths: new ort.Tensor("int32", [ids.length]),
      past: new ort.Tensor("int32", [0]),
      wanted: new ort.Tensor("int32", [ids.length - 1], [1, 1]),
    };
    for (const [name, { dtype, shape }] of Object.entries(bundle.manifest.signature.state)) {
      const zeros = new Float32Array(shape.reduce((product, size) => product * size));
      feeds[name] = new ort.Tensor(dtype, zeros, [1, ...shape]);
    }
    return [...(await session.run(feeds)).logits.data];
  },

  /** For each tokenizer and template, the ids of each conversation and what they decode to. */
  prompts({ codecs, conversations }) {
    return codecs.map(({ vocabulary, text }) => {
      const codec = new Codec(vocabulary, text);
      const encode = (prompt) => (typeof prompt === "string" ? codec.encode(prompt) : codec.encodeChat(prompt));
      return conversations.map(encode).map((ids) => ({ ids, text: codec.decode(ids) }));
    });
  },

  /** Type messages into the page, and report what it then shows. */
  async page({ chromium, url, messages, screenshot }) {
    const browser = await require("playwright-core").chromium.launch({ executablePath: chromium });
    try {
      const page = await browser.newPage({ viewport: { width: 900, height: 640 } });
      const settled = () => page.waitForSelector('[data-phase="ready"], [data-phase="failed"]', { timeout: 240_000 });
      await page.goto(url);
      await settled();
      for (const message of messages) {
        await page.fill("#input", message);
        await page.press("#input", "Enter");
        await settled();
      }
      if (screenshot) await page.screenshot({ path: screenshot });
      const shown = { markup: await page.locator("#log p *").count() };
      for (const kind of ["user", "assistant", "note", "error"]) {
        shown[kind] = await page.locator(`.${kind}`).allTextContents();
      }
      return shown;
    } finally {
      await browser.close();
    }
  },
};

const { command, ...parameters } = await json(process.stdin);
process.stdout.write(JSON.stringify(await commands[command](parameters)), () => process.exit());
