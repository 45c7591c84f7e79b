// The page. Whatever a user, a model or a manifest wrote is shown through `textContent`, and so stays text.

const MODES = {
  chat: {
    welcome: "Ask anything. The model runs in this tab, and what you write stays here.",
    hint: "Write a message",
  },
  text: { welcome: "This model has no chat template, so it continues what you write.", hint: "Text to continue" },
  ids: { welcome: "This model has no tokenizer, so it continues token ids.", hint: "Token ids, such as 5 6 7" },
};
const CUTS = { length: "cut short at max-tokens", context: "the context is full" };

const { title, facts, log, welcome, form, input, send, stop, forget } = Object.fromEntries(
  [...document.querySelectorAll("[id]")].map((element) => [element.id, element]),
);
const query = new URLSearchParams(location.search);
const number = (name) => (query.has(name) ? Number(query.get(name)) : undefined);
const count = (value) => value.toLocaleString("en");

const worker = new Worker("worker.js", { type: "module" });
let context; // in tokens, once the model has loaded
let turn; // the answer that is being written

/** `phase` is loading, ready, answering or failed. */
function enter(phase) {
  document.body.dataset.phase = phase;
  send.disabled = forget.disabled = phase !== "ready";
  [send.hidden, stop.hidden] = [phase === "answering", phase !== "answering"];
  input.disabled = phase === "failed";
}

function append(className, text = "") {
  const element = Object.assign(document.createElement("p"), { className, textContent: text });
  log.append(element);
  element.scrollIntoView();
  return element;
}

const events = {
  status({ text }) {
    welcome.textContent = text;
  },

  loaded({ name, mode, threads, ...model }) {
    context = model.context;
    document.title = title.textContent = name;
    facts.textContent = `WebAssembly · ${threads} thread${threads > 1 ? "s" : ""} · context of ${count(context)} tokens`;
    [welcome.textContent, input.placeholder] = [MODES[mode].welcome, MODES[mode].hint];
    enter("ready");
  },

  token({ text, tokens, used, finish }) {
    const following = log.scrollHeight - log.scrollTop - log.clientHeight < 40;
    turn.started ??= performance.now();
    const speed = (1000 * (tokens - 1)) / (performance.now() - turn.started);
    turn.answer.textContent = text;
    turn.note.textContent = [
      tokens > 1 ? `${count(tokens)} tokens · ${speed.toFixed(1)} a second` : "1 token",
      ...(finish in CUTS ? [CUTS[finish]] : []),
      `${count(used)} of ${count(context)} used`,
    ].join(" · ");
    if (following) log.scrollTop = log.scrollHeight;
  },

  answered() {
    enter("ready");
  },

  failed({ text }) {
    if (turn && !turn.started) {
      for (const element of [turn.answer, turn.note]) element.remove();
      input.value ||= turn.content; // so that it can be changed and sent again
    }
    append("error", text).role = "alert";
    enter(context ? "ready" : "failed");
  },
};

worker.onmessage = ({ data }) => events[data.type](data);
worker.onerror = ({ message }) => events.failed({ text: message ?? "cannot load the page's modules; run npm ci" });

form.onsubmit = (event) => {
  event.preventDefault();
  const content = input.value;
  if (send.disabled || !content.trim()) return;
  input.value = "";
  append("user", content);
  turn = { content, answer: append("assistant"), note: append("note") };
  enter("answering");
  worker.postMessage({ type: "answer", content, maxTokens: number("max-tokens") });
};

input.onkeydown = (event) => {
  if (event.key !== "Enter" || event.shiftKey || event.isComposing) return;
  event.preventDefault();
  form.requestSubmit();
};

stop.onclick = () => worker.postMessage({ type: "stop" });

forget.onclick = () => {
  worker.postMessage({ type: "forget" });
  log.replaceChildren(welcome);
  input.focus();
};

enter("loading");
worker.postMessage({ type: "load", context: number("context") });
