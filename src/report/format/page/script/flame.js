// The flame graph. The library is given only the boxes that are wide enough to see, and they are
// worked out again at each zoom, so the size of the report hardly matters.

import { amountText, byId, counted, intervalText, percent, place } from "page/text";

/** @import { Tree } from "page/tree" */
/** @import { FlameNode } from "page/types" */

const ROW_PIXELS = 20;
const NARROWEST_PIXELS = 2;
const MOST_BOXES = 3000;

export class Flame {
  /** @param {Tree} tree */
  constructor(tree) {
    this.tree = tree;
    this.area = byId("flame", HTMLElement);
    this.detail = byId("detail", HTMLElement);
    this.search = byId("search", HTMLInputElement);
    this.upsideDown = byId("upside-down", HTMLInputElement);
    this.reversed = byId("reversed", HTMLInputElement);
    this.reset = byId("reset-zoom", HTMLButtonElement);
    /** @type {number[]} The functions from the root to the box that fills the width. */
    this.zoom = [];
    /** @type {FlameNode | null} The box that the keys are on. */
    this.chosen = null;
    this.width = 0;

    this.search.addEventListener("input", () => this.markMatches());
    this.upsideDown.addEventListener("change", () => this.draw());
    this.reversed.addEventListener("change", () => this.show(this.tree));
    this.reset.addEventListener("click", () => this.zoomTo(null));
    this.area.addEventListener("keydown", (event) => this.press(event));
    new ResizeObserver(() => {
      if (this.area.clientWidth !== this.width) this.draw();
    }).observe(this.area);
  }

  /** @param {Tree} tree */
  show(tree) {
    this.tree = tree;
    this.zoomTo(null);
  }

  /** @param {FlameNode | null} node */
  zoomTo(node) {
    this.zoom = [];
    for (let at = node; at?.parent; at = at.parent) this.zoom.unshift(at.label);
    this.draw();
  }

  /**
   * The paths that go on below this depth, by the function that they have there.
   * @param {number[]} paths
   * @param {number} depth
   */
  split(paths, depth) {
    const isReversed = this.reversed.checked;
    /** @type {Map<number, number[]>} */
    const groups = new Map();
    for (const path of paths) {
      const labels = this.tree.paths[path];
      if (depth >= labels.length) continue;
      const label = this.tree.functions[labels[isReversed ? labels.length - 1 - depth : depth]];
      const group = groups.get(label);
      if (group) group.push(path);
      else groups.set(label, [path]);
    }
    return groups;
  }

  /**
   * @param {FlameNode | null} parent
   * @param {number} label
   * @param {number[]} paths
   * @returns {FlameNode}
   */
  node(parent, label, paths) {
    const sum = this.tree.sum(paths);
    const name = parent ? this.tree.labels[label].name : "all";
    return { ...sum, name, value: sum.amount, children: [], parent, label, isAboveZoom: false };
  }

  build() {
    let paths = this.tree.present;
    const root = this.node(null, -1, paths);
    let focus = root;
    let depth = 0;
    for (const label of this.zoom) {
      const group = this.split(paths, depth).get(label);
      if (!group) break;
      paths = group;
      focus.children = [this.node(focus, label, paths)];
      focus.isAboveZoom = true;
      focus = focus.children[0];
      depth++;
    }
    for (let above = focus.parent; above; above = above.parent) above.value = focus.value;

    let least = (focus.value * NARROWEST_PIXELS) / this.width;
    /** @type {[FlameNode, number[], number][]} */
    let open = [[focus, paths, depth]];
    // This loop meets what is added meanwhile.
    for (const [parent, own, level] of open) {
      for (const [label, group] of this.split(own, level)) {
        const child = this.node(parent, label, group);
        if (child.value >= least) open.push([child, group, level + 1]);
      }
    }
    while (open.length > MOST_BOXES && least < focus.value / 2) {
      least *= 1.5;
      open = open.filter(([node]) => node.value >= least);
    }
    open.sort(([one], [other]) => other.value - one.value);
    for (const [node] of open) {
      if (node !== focus) node.parent?.children.push(node);
    }
    const rows = 1 + open.reduce((deepest, [, , level]) => Math.max(deepest, level), 0);
    return { root, focus, rows };
  }

  draw() {
    this.width = this.area.clientWidth;
    this.area.replaceChildren();
    this.reset.disabled = this.zoom.length === 0;
    const { root, focus, rows } = this.build();
    const graph = flamegraph
      .default()
      .width(this.width)
      .height(rows * ROW_PIXELS)
      .cellHeight(ROW_PIXELS)
      .inverted(!this.upsideDown.checked)
      .transitionDuration(0)
      .label(({ data }) => this.describe(data))
      .setColorMapper(({ data }) => this.colour(data))
      .onHover(({ data }) => this.detail.replaceChildren(this.describe(data)))
      .onClick(({ data }) => this.zoomTo(data));
    if (root.value > 0) d3.select(this.area).datum(root).call(graph);
    else this.area.append("There is nothing to draw.");
    // The library would let each box grow to its width, which only delays the reader.
    const shapes = d3.select(this.area).selectAll("rect").interrupt();
    shapes.attr("width", ({ x0, x1 }) => (x1 - x0) * this.width);
    this.area.scrollTop = this.upsideDown.checked ? this.area.scrollHeight : 0;
    this.boxes().classed("above", ({ data }) => data.isAboveZoom);
    this.markMatches();
    this.choose(focus);
  }

  boxes() {
    return d3.select(this.area).selectAll("g");
  }

  /**
   * Neighbours differ a little, so that they can be told apart.
   * @param {FlameNode} node
   */
  colour(node) {
    const tone = this.tree.labels[node.label]?.tone ?? "group";
    const hash = [...node.name].reduce((sum, c) => (31 * sum + c.charCodeAt(0)) % 101, 0);
    return `color-mix(in oklab, var(--${tone}) ${78 + (hash % 23)}%, var(--paper))`;
  }

  /** @param {FlameNode} node */
  describe(node) {
    const { sent, labels, total, isWhole } = this.tree;
    const label = labels[node.label];
    const facts = [`${amountText(node.amount, sent.unit)} (${percent(node.amount, total)})`];
    if (isWhole && sent.count_noun) facts.push(counted(node.count, sent.count_noun));
    if (isWhole && sent.sample !== null) {
      facts.push(`95% interval ${intervalText(node, sent.sample)}`);
    }
    const name = label ? `${label.whole_name || label.name} ${place(label)}` : node.name;
    return `${facts.join(", ")}: ${name}`.trimEnd();
  }

  markMatches() {
    const { tree } = this;
    const isSearching = this.search.value.trim() !== "";
    const matches = isSearching ? tree.matches(this.search.value) : [];
    tree.functions.forEach((owner, label) => {
      if (matches[label]) matches[owner] = true;
    });
    this.boxes().classed("match", ({ data }) => matches[data.label] === true);
    const isFound = (/** @type {number} */ path) => tree.paths[path].some((it) => matches[it]);
    const { amount } = tree.sum(isSearching ? tree.present.filter(isFound) : []);
    const text = `${amountText(amount, tree.sent.unit)} (${percent(amount, tree.total)}) matches`;
    byId("found", HTMLElement).textContent = isSearching ? text : "";
  }

  /** @param {FlameNode} node */
  choose(node) {
    this.chosen = node;
    this.boxes().classed("chosen", ({ data }) => data === node);
    this.detail.textContent = this.describe(node);
  }

  /** @param {KeyboardEvent} event */
  press(event) {
    const node = this.chosen;
    if (!node) return;
    const siblings = node.parent?.children ?? [];
    const inwards = this.upsideDown.checked ? "ArrowUp" : "ArrowDown";
    const outwards = this.upsideDown.checked ? "ArrowDown" : "ArrowUp";
    /** @type {Record<string, FlameNode | undefined | null>} */
    const neighbours = {
      [inwards]: node.children[0],
      [outwards]: node.parent,
      ArrowLeft: siblings[siblings.indexOf(node) - 1],
      ArrowRight: siblings[siblings.indexOf(node) + 1],
    };
    if (event.key === "Enter") this.zoomTo(node);
    else if (event.key === "Escape") this.zoomTo(null);
    else if (event.key in neighbours) this.choose(neighbours[event.key] ?? node);
    else return;
    event.preventDefault();
    this.area.querySelector(".chosen")?.scrollIntoView({ block: "nearest" });
  }
}
