// Messages to token ids, and ids to text, as archc's own runtime has them (docs/text.md).
//
// A user's text must not become the markers of a conversation, such as <|im_end|>. So the tokenizer knows each marker
// only under a secret name, and the markers that the template wrote are renamed just before tokenising. To tell those
// apart, a user's text has a guard after each character that could begin a marker, until the renaming is done.

import { Template } from "./node_modules/@huggingface/jinja/dist/index.js";
import { Tokenizer } from "./node_modules/@huggingface/tokenizers/dist/tokenizers.mjs";

// Digits pass unchanged through a template's filters. They are random, so that no text holds them by itself.
const randomDigits = () => crypto.getRandomValues(new Uint32Array(4)).join("");
const GUARD = randomDigits();
const SECRET = `\u{f0000}${randomDigits()}`; // begins a marker's secret name
const PLAIN = `\0${randomDigits()}\0`; // on both sides of text that a template wants tokenised on its own

const TRUSTED_ROLES = ["system", "developer", "assistant"];

export class Codec {
  #tokenizer;
  #template;
  #variables;
  #markers;
  #markerStarts;

  /** `vocabulary` is the content of tokenizer.json, and `text` is that key of the manifest. */
  constructor(vocabulary, text) {
    const markers = vocabulary.added_tokens.filter((token) => isMarker(token, text));
    const spellings = new Set(markers.map((token) => token.content));
    const renamed = (part) =>
      JSON.parse(JSON.stringify(part), (_, value) => (spellings.has(value) ? SECRET + value : value));
    this.#tokenizer = new Tokenizer(
      {
        ...vocabulary,
        added_tokens: renamed(vocabulary.added_tokens),
        post_processor: renamed(vocabulary.post_processor),
      },
      { clean_up_tokenization_spaces: false },
    );
    const sought = markers.filter((token) => !(token.special && text.split_special_tokens));
    this.#markers = anyOf(sought.map((token) => token.content));
    this.#markerStarts = anyOf(sought.map((token) => [...token.content][0]));
    this.#template = text.chat_template && compile(text.chat_template);
    this.#variables = text.special_tokens;
  }

  get hasTemplate() {
    return Boolean(this.#template);
  }

  /** Text to continue, in which markers become their tokens. */
  encode(text) {
    return this.#ids(text, true);
  }

  /** The prompt for the answer to messages `{ role, content }`. */
  encodeChat(messages) {
    const prompt = this.#template.render({
      ...this.#variables,
      messages: messages.map(({ role, content }) => ({
        role,
        content: TRUSTED_ROLES.includes(role) ? content : this.#guarded(content),
      })),
      tools: null,
      documents: null,
      add_generation_prompt: true,
      plain: (value) => PLAIN + value + PLAIN,
    });
    const pieces = prompt.split(PLAIN);
    return pieces.flatMap((piece, index) => this.#ids(index % 2 ? this.#guarded(piece) : piece, false));
  }

  decode(ids) {
    const known = ids.filter((id) => this.#tokenizer.id_to_token(id) !== undefined); // a vocabulary may be padded
    return known.length ? this.#tokenizer.decode(known).replaceAll(SECRET, "") : "";
  }

  #guarded(text) {
    return text.replace(this.#markerStarts, (character) => character + GUARD);
  }

  #ids(guarded, around) {
    const text = guarded.replace(this.#markers, (marker) => SECRET + marker).replaceAll(GUARD, "");
    return this.#tokenizer.encode(text, { add_special_tokens: around }).ids;
  }
}

/** Many markers are not flagged as special. Their shape tells them from added words, spaces and HTML tags. */
function isMarker({ content, special }, text) {
  if (special) return [...content].length > 1 || text.split_special_tokens;
  const spelled = [text.chat_template, text.tool_template].some((source) => source?.includes(content));
  return /^[<[|｜].*[A-Za-z]/.test(content) && (spelled || /[|｜_]|think/i.test(content));
}

/** A pattern that finds the longest of the words. */
function anyOf(words) {
  const longestFirst = [...new Set(words)].sort((first, second) => second.length - first.length);
  return new RegExp(longestFirst.map((word) => word.replace(/[\\^$.*+?()[\]{}|]/g, "\\$&")).join("|") || "(?!)", "g");
}

/** The library takes no filters of ours, so archc's are rewritten in the template's syntax tree. */
function compile(source) {
  const [orEmpty] = new Template('{{ value | default("") }}').parsed.body;
  const rewrite = (node) => {
    if (typeof node !== "object" || node === null) return node;
    for (const key of Object.keys(node)) node[key] = rewrite(node[key]);
    const filter = node.type === "FilterExpression" && node.filter.value;
    if (filter === "plain") return { type: "CallExpression", callee: node.filter, args: [node.operand] };
    if (filter === "trim") return { ...node, operand: { ...orEmpty, operand: node.operand } }; // as Jinja does
    return filter === "in_call_order" ? node.operand : node; // a chat without tools has no results to put in order
  };
  const template = new Template(source);
  rewrite(template.parsed);
  return template;
}
