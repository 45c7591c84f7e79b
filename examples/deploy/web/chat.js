// A conversation with a bundle. The page and the command line both use this module.

import { Bundle, parseJson } from "./bundle.js";
import { Model } from "./model.js";
import { Codec } from "./text.js";

export class Chat {
  messages = [];

  /** `read(name)` gives the bytes of one of the bundle's files. The options are `threads` and `context`. */
  static async load(read, options) {
    const bundle = await Bundle.open(read);
    const { name, files, text } = bundle.manifest;
    const codec = "tokenizer.json" in files ? new Codec(parseJson(await bundle.file("tokenizer.json")), text) : null;
    return new Chat(name, await Model.load(bundle, options), codec);
  }

  constructor(name, model, codec) {
    Object.assign(this, { name, model, codec });
    // A bundle with no template continues text, and one with no tokenizer continues token ids.
    this.mode = !codec ? "ids" : codec.hasTemplate ? "chat" : "text";
  }

  /** After each token, yield the answer's `text` and `tokens` so far, the context that is `used`, and any `finish`. */
  async *answer(content, { maxTokens = 256 } = {}) {
    const messages = [...this.messages, { role: "user", content }];
    const [prompt, ids] = [this.#encode(messages), []];
    for await (const { id, finish } of this.model.generate(prompt, maxTokens)) {
      ids.push(id);
      const text = this.codec ? this.codec.decode(finish === "stop" ? ids.slice(0, -1) : ids) : ids.join(" ");
      this.messages = [...messages, { role: "assistant", content: text }];
      yield { text, tokens: ids.length, used: prompt.length + ids.length - 1, finish };
    }
  }

  #encode(messages) {
    const { content } = messages.at(-1);
    if (this.mode === "ids")
      return content
        .split(/[\s,]+/)
        .filter(Boolean)
        .map(Number);
    return this.mode === "chat" ? this.codec.encodeChat(messages) : this.codec.encode(content);
  }
}
