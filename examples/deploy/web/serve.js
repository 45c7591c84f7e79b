// Serve the page, and a bundle under bundle/, to this machine only.

import { existsSync } from "node:fs";
import { createServer } from "node:http";
import { join } from "node:path";
import { fileURLToPath } from "node:url";

import sirv from "sirv";

const [folder, port = "8080", ...extra] = process.argv.slice(2);

function fail(message) {
  console.error(`error: ${message}`);
  process.exit(2);
}

if (!folder || extra.length || !/^\d+$/.test(port) || port > 65535) fail("usage: node serve.js BUNDLE [PORT]");
if (!existsSync(join(folder, "manifest.json"))) fail(`${folder} is not a bundle: it has no manifest.json`);

const page = sirv(fileURLToPath(new URL(".", import.meta.url)), { dev: true, etag: true });
const bundle = sirv(folder, { dev: true, etag: true });

const server = createServer((request, response) => {
  // Otherwise a web site could point its own name at this address, and read the weights.
  if (!/^(localhost|127\.0\.0\.1)(:\d+)?$/.test(request.headers.host)) return response.writeHead(403).end();
  // A browser gives WebAssembly its threads only with these two headers.
  response.setHeader("Cross-Origin-Opener-Policy", "same-origin");
  response.setHeader("Cross-Origin-Embedder-Policy", "require-corp");
  if (!request.url.startsWith("/bundle/")) return page(request, response);
  request.url = request.url.slice("/bundle".length);
  bundle(request, response);
});
server.on("error", (error) => fail(error.message));
server.listen(port, "127.0.0.1", () => console.log(`http://127.0.0.1:${server.address().port}/`));
