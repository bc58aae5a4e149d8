// What data.rs sends, and the libraries that the page has loaded before its own script.

export type Unit =
  { of: "bytes" | "bytes_per_second" | "nanoseconds" } | { of: "count"; noun: string };

export type Tone = "own" | "library" | "kernel" | "group";

export interface Label {
  name: string;
  whole_name: string;
  file: string;
  line: number | null;
  tone: Tone;
}

/** The lists from `rows` on have an entry for each path, or else none at all. */
export interface SentTree {
  title: string;
  unit: Unit;
  row_noun: string;
  label_noun: string | null;
  count_noun: string | null;
  is_compared: boolean;
  has_only_changes: boolean;
  sample: number | null;
  labels: Label[];
  /** For each path: how many labels it shares with the one before, how many follow, and those. */
  steps: number[];
  rows: number[];
  weights: number[];
  befores: number[];
  counts: number[];
  variances: number[];
  /** Pairs of a span and a change. */
  changes: [number, number][][];
}

export interface Chart {
  title: string;
  unit: Unit;
  is_rate: boolean;
  times: number[];
  is_dated: boolean;
  curves: { name: string; values: (number | null)[] }[];
  has_spans: boolean;
}

export interface Data {
  chart: Chart | null;
  trees: SentTree[];
}

export type Measure = "now" | "grew" | "shrank";

/** Indexes in the chart's times. */
export interface Span {
  from: number;
  to: number;
}

export interface Sum {
  amount: number;
  count: number;
  variance: number;
}

export interface FlameNode extends Sum {
  name: string;
  /** The width that is drawn. */
  value: number;
  children: FlameNode[];
  parent: FlameNode | null;
  /** -1 for the root. */
  label: number;
  isAboveZoom: boolean;
}

interface Drawn {
  data: FlameNode;
  /** Its edges, from 0 to 1. */
  x0: number;
  x1: number;
}

interface Flamegraph {
  (selection: unknown): void;
  width(pixels: number): this;
  height(pixels: number): this;
  cellHeight(pixels: number): this;
  inverted(isRootOnTop: boolean): this;
  transitionDuration(milliseconds: number): this;
  label(text: (node: Drawn) => string): this;
  setColorMapper(colour: (node: Drawn) => string): this;
  onClick(handler: (node: Drawn) => void): this;
  onHover(handler: (node: Drawn) => void): this;
}

interface Selection {
  datum(root: FlameNode): this;
  call(chart: Flamegraph): this;
  selectAll(selector: string): this;
  interrupt(): this;
  attr(name: string, value: (node: Drawn) => number): this;
  classed(name: string, test: (node: Drawn) => boolean): this;
}

declare global {
  const d3: { select(element: Element): Selection };
  const flamegraph: { default(): Flamegraph };
}
