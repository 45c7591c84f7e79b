// A bundle's manifest and files. `read(name)` gives a file's bytes, from a server or from a disk.

const FORMATS = [1, 2];
const INPUTS = ["input_ids", "lengths", "past", "wanted"];

export class Bundle {
  static async open(read) {
    const content = await read("manifest.json");
    let manifest;
    try {
      manifest = parseJson(content);
    } catch (error) {
      throw new Error(`manifest.json is damaged: ${error.message}`);
    }
    const reason = whyRefused(manifest);
    if (reason) throw new Error(`cannot run this bundle: ${reason}`);
    return new Bundle(manifest, read);
  }

  constructor(manifest, read) {
    this.manifest = manifest;
    this.read = read;
  }

  /** The names of the files that hold weights. */
  get shards() {
    return Object.keys(this.manifest.files).filter((name) => name.startsWith("weights-"));
  }

  async file(name) {
    const [content, { bytes }] = [await this.read(name), this.manifest.files[name]];
    if (content.length !== bytes) {
      throw new Error(`the bundle is damaged: ${name} has ${content.length} bytes and should have ${bytes}`);
    }
    return content;
  }
}

export function parseJson(bytes) {
  return JSON.parse(new TextDecoder().decode(bytes));
}

function whyRefused(manifest) {
  if (!manifest?.options || !manifest.signature) return "manifest.json is not archc's";
  const { format, options, details, stages, signature } = manifest;
  if (!FORMATS.includes(format)) return `it has format ${format}, and this example reads ${FORMATS.join(" and ")}`;
  if (options.target !== "onnx") return `its target is ${options.target}; build it with --target onnx`;
  if (details.device) return "it runs only on CUDA; build it without --device cuda";
  if (options.graph_only) return "it has no weights; build it without --graph-only";
  if (Object.keys(stages).length) return "it is cut into stages; build it without --stages";
  const inputs = Object.keys(signature.inputs).sort().join(", ");
  if (inputs !== INPUTS.join(", ") || !signature.outputs.logits) {
    return `it does not predict tokens: it turns ${inputs} into ${Object.keys(signature.outputs).join(", ")}`;
  }
}
