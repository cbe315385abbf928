// Loads the WebAssembly module, and moves pixels and tensors through its memory. index.d.ts documents the interface.
import { ARRAYS, countOf, predictionAt } from "./answers.js";
import { description } from "./model.js";

const PAGE_BYTES = 65536;
// The C takes addresses as signed words.
const MOST_BYTES = 2 ** 31 - PAGE_BYTES;
const FRAME_WORDS = 16;
// As in netkiln, transparency shows as white, unless all that is drawn on it is paler than this.
const PALE = 0.85 * 255;

export async function load({ wasm = new URL("./model.wasm", import.meta.url) } = {}) {
  const { exports } = await WebAssembly.instantiate(await compile(wasm));
  exports._initialize();
  return new Network(exports);
}

async function compile(wasm) {
  if (wasm instanceof WebAssembly.Module) return wasm;
  if (typeof wasm !== "string" && !(wasm instanceof URL)) return WebAssembly.compile(wasm);
  const response = await fetch(wasm);
  if (!response.ok) throw new Error(`${wasm} cannot be fetched: the server answered ${response.status}`);
  // Streaming lets a browser keep the compiled code for the next visit, but only with this type.
  const streams = response.headers.get("Content-Type") === "application/wasm";
  return streams ? WebAssembly.compileStreaming(response) : WebAssembly.compile(await response.arrayBuffer());
}

const portOf = ({ name, type, shape }) => ({ name, array: ARRAYS[type], shape: [...shape] });

class Network {
  task = description.task;
  labels = [...description.labels];
  sizes = description.sizes.map(({ size, takes_pixels, inputs, outputs }) => ({
    size: size ?? undefined,
    takesPixels: takes_pixels,
    inputs: inputs.map(portOf),
    outputs: outputs.map(portOf),
  }));

  #code;
  // Nothing in the module allocates, so all memory from here on is ours. Each call lays it out anew.
  #start;

  constructor(code) {
    this.#code = code;
    this.#start = code.memory.buffer.byteLength;
  }

  async predict(image, options = {}) {
    const { prefix, takes_pixels } = sizeFor(options.size);
    if (!takes_pixels) throw new TypeError(`${description.name} does not say how to prepare images, so call run()`);
    const { data, width, height } = checkedImage(image);
    const { score, iou, maxBoxes } = checkedLimits(options);
    const call = (name, ...given) => this.#code[`${prefix}_${name}`](...given);
    const needed = [4 * FRAME_WORDS, call("arena_bytes", 1) >>> 0, data.length, width * height];
    const [frame, arena, pixels, mask] = this.#layOut(needed);
    this.#view(Uint8Array, pixels, data.length).set(data);
    flatten(this.#view(Uint8ClampedArray, pixels, data.length));
    this.#view(Int32Array, frame, FRAME_WORDS).fill(0).set([pixels, width, height, 0, description.formats.rgba.number]);
    const answer = this.#layOut([...needed, call("answer_bytes", frame, maxBoxes) || Infinity]).at(-1);
    this.#checked(call("answer", arena, 0, frame, score, iou, maxBoxes, answer));
    return predictionAt(this.#code.memory.buffer, answer, (row) => {
      this.#checked(call("answer_mask", arena, frame, answer, row, mask));
      return this.#view(Uint8Array, mask, width * height);
    });
  }

  async run(inputs, options = {}) {
    const own = sizeFor(options.size);
    const ports = [...own.inputs, ...own.outputs].map(portOf);
    checkInputs(inputs, ports.slice(0, own.inputs.length));
    const [table, arena, ...places] = this.#layOut([
      4 * ports.length,
      this.#code[`${own.prefix}_arena_bytes`](1) >>> 0,
      ...ports.map(({ array, shape }) => array.BYTES_PER_ELEMENT * countOf(shape)),
    ]);
    const views = ports.map(({ array, shape }, index) => this.#view(array, places[index], countOf(shape)));
    inputs.forEach((input, index) => views[index].set(input));
    this.#view(Int32Array, table, ports.length).set(places);
    this.#checked(this.#code[`${own.prefix}_run_steps`](arena, 0, table, table + 4 * inputs.length, 0, own.steps));
    return own.outputs.map(({ shape }, index) => ({ data: views[inputs.length + index].slice(), shape: [...shape] }));
  }

  // The addresses of blocks of these sizes. Growing the memory empties the views that were made before.
  #layOut(sizes) {
    const { memory } = this.#code;
    let end = this.#start;
    const places = sizes.map((bytes) => {
      const place = end;
      end += Math.ceil(bytes / description.alignment) * description.alignment;
      return place;
    });
    if (end > MOST_BYTES) throw new RangeError(`${description.name} would need more than 2 GiB for this input`);
    if (end > memory.buffer.byteLength) memory.grow(Math.ceil((end - memory.buffer.byteLength) / PAGE_BYTES));
    return places;
  }

  #view(array, address, count) {
    return new array(this.#code.memory.buffer, address, count);
  }

  #checked(status) {
    if (status >= 0) return;
    const text = this.#view(Uint8Array, this.#code[`${description.name}_status_text`](status));
    throw new Error(`${description.name}: ${new TextDecoder().decode(text.subarray(0, text.indexOf(0)))}`);
  }
}

function sizeFor(size) {
  const found = description.sizes.find((own) => size === undefined || String(own.size) === String(size));
  if (found) return found;
  const known = description.sizes.map((own) => JSON.stringify(own.size)).join(" and ");
  throw new RangeError(`${description.name} was built for the size ${known}, and not for ${JSON.stringify(size)}`);
}

// By name, since an array from another frame or from a test runner's context is no instance of this one's classes.
const kindOf = (value) => value?.[Symbol.toStringTag];

function checkedImage(image) {
  const { data, width, height, colorSpace = "srgb" } = image ?? {};
  if (kindOf(data) !== "Uint8Array" && kindOf(data) !== "Uint8ClampedArray") {
    throw new TypeError("an image is {data, width, height}, with bytes of RGBA as data: see a canvas's getImageData()");
  }
  if (![width, height].every((side) => Number.isInteger(side) && side > 0)) {
    throw new RangeError(`an image cannot be ${width} by ${height} pixels`);
  }
  if (data.length !== 4 * width * height) {
    throw new RangeError(`${width}x${height} pixels of RGBA take ${4 * width * height} bytes, and not ${data.length}`);
  }
  if (colorSpace !== "srgb") throw new RangeError(`the image's colorSpace is ${colorSpace}, and it must be srgb`);
  return { data, width, height };
}

// Alpha that is the same everywhere draws nothing, and is often mere padding.
function flatten(rgba) {
  let at = 3;
  while (at < rgba.length && rgba[at] === rgba[3]) at += 4;
  if (at >= rgba.length) return;
  let [most, darkest] = [0, 255];
  for (at = 3; at < rgba.length; at += 4) most = Math.max(most, rgba[at]);
  for (at = 0; at < rgba.length; at += 4) {
    if (rgba[at + 3] >= most / 2) darkest = Math.min(darkest, rgba[at], rgba[at + 1], rgba[at + 2]);
  }
  const ground = darkest > PALE ? 0 : 255;
  for (at = 0; at < rgba.length; at++) if (at % 4 < 3) rgba[at] = ground + ((rgba[at] - ground) * rgba[at | 3]) / 255;
}

function checkedLimits(options) {
  const usual = description.limits;
  const { score = usual.score, iou = usual.iou, maxBoxes = usual.max_boxes } = options;
  for (const [name, value] of Object.entries({ score, iou })) {
    if (typeof value !== "number" || !(value >= 0 && value <= 1)) {
      throw new RangeError(`${name} is ${value}, and must be a number from 0 to 1`);
    }
  }
  if (!Number.isInteger(maxBoxes) || maxBoxes < 1 || maxBoxes >= 2 ** 31) {
    throw new RangeError(`maxBoxes is ${maxBoxes}, and must be a whole number, 1 or more`);
  }
  return { score, iou, maxBoxes };
}

function checkInputs(inputs, ports) {
  if (!Array.isArray(inputs) || inputs.length !== ports.length) {
    throw new TypeError(`${description.name} takes a list of typed arrays, of length ${ports.length}`);
  }
  ports.forEach(({ name, array, shape }, index) => {
    if (kindOf(inputs[index]) !== array.name || inputs[index].length !== countOf(shape)) {
      throw new TypeError(`the input ${name} must be a ${array.name} of ${countOf(shape)} values (${shape.join("x")})`);
    }
  });
}
