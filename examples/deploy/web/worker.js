// Runs the model off the page's thread, so that the page stays responsive.

import { Chat } from "./chat.js";

let chat;
let stopped = false;

async function read(name) {
  postMessage({ type: "status", text: `Fetching ${name}…` });
  const response = await fetch(`bundle/${name}`);
  if (!response.ok) throw new Error(`cannot fetch bundle/${name}: the server answered ${response.status}`);
  const content = new Uint8Array(await response.arrayBuffer());
  postMessage({ type: "status", text: "Preparing the model…" });
  return content;
}

const commands = {
  async load({ context }) {
    const threads = crossOriginIsolated ? Math.min(navigator.hardwareConcurrency, 4) : 1;
    chat = await Chat.load(read, { threads, context });
    postMessage({ type: "loaded", name: chat.name, mode: chat.mode, context: chat.model.context, threads });
  },

  async answer({ content, maxTokens }) {
    stopped = false;
    for await (const progress of chat.answer(content, { maxTokens })) {
      postMessage({ type: "token", ...progress });
      await new Promise((resolve) => setTimeout(resolve)); // lets a `stop` command in
      if (stopped) break;
    }
    postMessage({ type: "answered" });
  },

  stop() {
    stopped = true;
  },

  forget() {
    chat.messages = [];
  },
};

onmessage = async ({ data }) => {
  try {
    await commands[data.type](data);
  } catch (error) {
    postMessage({ type: "failed", text: error.message ?? String(error) });
  }
};
