// A tree's paths, and their sums under the measure and the span of time that are chosen.

import { place } from "page/text";

/** @import { Label, Measure, SentTree, Span, Sum } from "page/types" */

export class Tree {
  /** @param {SentTree} sent */
  constructor(sent) {
    this.sent = sent;
    /** @type {number[][]} Each has labels, the outermost first. */
    this.paths = [];
    /** @type {number[]} */
    let path = [];
    for (let at = 0; at < sent.steps.length; ) {
      const end = at + 2 + sent.steps[at + 1];
      path = path.slice(0, sent.steps[at]).concat(sent.steps.slice(at + 2, end));
      this.paths.push(path);
      at = end;
    }

    /** @type {Label[]} Those that were sent, and then one for each function. */
    this.labels = [...sent.labels];
    /** @type {Map<string, number>} */
    const functions = new Map();
    /** By label: the label of its function, whichever line it is at. */
    this.functions = sent.labels.map((label) => {
      const key = `${label.whole_name || label.name}\n${label.file}`;
      const known = functions.get(key) ?? this.labels.push({ ...label, line: null }) - 1;
      functions.set(key, known);
      return known;
    });
    this.amounts = new Float64Array(this.paths.length);
    /** @type {number[]} The paths that have an amount. */
    this.present = [];
    this.total = 0;
    /** Whether the amounts are the paths' whole weights, to which counts and intervals belong. */
    this.isWhole = true;
  }

  /** @returns {Measure[]} */
  measures() {
    if (!this.sent.is_compared) return ["now"];
    return this.sent.has_only_changes ? ["grew", "shrank"] : ["grew", "shrank", "now"];
  }

  /**
   * @param {Measure} measure
   * @param {Span | null} span
   */
  weigh(measure, span) {
    const { weights, befores, changes } = this.sent;
    this.present = [];
    this.total = 0;
    this.isWhole = measure === "now" && span === null;
    weights.forEach((weight, index) => {
      let amount = measure === "now" ? weight : weight - (befores[index] ?? 0);
      if (span !== null) {
        amount = 0;
        for (const [at, change] of changes[index] ?? []) {
          if (at >= span.from && at < span.to) amount += change;
        }
      }
      this.amounts[index] = Math.max(measure === "shrank" ? -amount : amount, 0);
      this.total += this.amounts[index];
      if (this.amounts[index] > 0) this.present.push(index);
    });
  }

  /**
   * @param {Sum} sum
   * @param {number} path
   */
  addTo(sum, path) {
    sum.amount += this.amounts[path];
    sum.count += this.sent.counts[path] ?? 0;
    sum.variance += this.sent.variances[path] ?? 0;
  }

  /** @param {number[]} paths */
  sum(paths) {
    const sum = { amount: 0, count: 0, variance: 0 };
    for (const path of paths) this.addTo(sum, path);
    return sum;
  }

  /**
   * By the label of a row, or else of any function. Recursion counts once.
   * @param {boolean} byFunction
   */
  sums(byFunction) {
    const sums = this.labels.map((_, label) => ({ label, amount: 0, count: 0, variance: 0 }));
    const lastPath = new Int32Array(sums.length).fill(-1);
    for (const path of this.present) {
      if (!byFunction) this.addTo(sums[this.sent.rows[path]], path);
      for (const label of byFunction ? this.paths[path] : []) {
        const owner = this.functions[label];
        if (lastPath[owner] !== path) this.addTo(sums[owner], path);
        lastPath[owner] = path;
      }
    }
    return sums.filter((sum) => sum.amount > 0);
  }

  /**
   * The heaviest first.
   * @param {number} label Of a row or of a function.
   */
  pathsOf(label) {
    const isFunction = label >= this.functions.length;
    const paths = this.present.filter((path) =>
      isFunction
        ? this.paths[path].some((it) => this.functions[it] === label)
        : this.sent.rows[path] === label,
    );
    return paths.sort((one, other) => this.amounts[other] - this.amounts[one]);
  }

  /**
   * For each label, whether it has the text, in any case.
   * @param {string} text
   */
  matches(text) {
    const wanted = text.trim().toLowerCase();
    return this.labels.map((label) =>
      `${label.name} ${place(label)}\n${label.whole_name}`.toLowerCase().includes(wanted),
    );
  }
}
