// Chat with a bundle under Node. Each line of standard input is a message.

import { readFile } from "node:fs/promises";
import { availableParallelism } from "node:os";
import { join } from "node:path";
import { createInterface } from "node:readline";
import { parseArgs } from "node:util";

import { Chat } from "./chat.js";

const USAGE = "usage: node cli.js BUNDLE [--max-tokens N] [--context N] [--threads N]";

async function main() {
  const options = Object.fromEntries(["max-tokens", "context", "threads"].map((name) => [name, { type: "string" }]));
  const { values, positionals } = parseArgs({ options, allowPositionals: true });
  if (positionals.length !== 1) throw new Error(USAGE);
  const number = (name) => (name in values ? Number(values[name]) : undefined);

  const chat = await Chat.load((name) => readFile(join(positionals[0], name)), {
    threads: number("threads") ?? Math.min(availableParallelism(), 4),
    context: number("context"),
  });
  console.error(
    `${chat.name} takes ${chat.mode === "chat" ? "messages" : chat.mode}, up to ${chat.model.context} tokens`,
  );
  for await (const line of createInterface({ input: process.stdin })) {
    if (!line.trim()) continue;
    let [text, written] = ["", 0];
    for await ({ text } of chat.answer(line, { maxTokens: number("max-tokens") })) {
      const whole = text.replace(/\ufffd+$/, ""); // the next token may complete this character
      process.stdout.write(whole.slice(written));
      written = Math.max(written, whole.length);
    }
    await new Promise((resolve) => process.stdout.write(`${text.slice(written)}\n`, resolve));
  }
}

// The runtime's threads would keep the process alive.
main().then(
  () => process.exit(0),
  (error) => {
    console.error(`error: ${error.message}`);
    process.exit(2);
  },
);
