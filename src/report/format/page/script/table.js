// The table, which sorts and filters, and opens a row to its stacks.

import {
  amountText,
  byId,
  capitalised,
  element,
  intervalText,
  number,
  percent,
  place,
  plural,
} from "page/text";

/** @import { Tree } from "page/tree" */
/** @import { Sum } from "page/types" */
/** @typedef {Sum & { label: number }} Row */
/**
 * @typedef {object} Column
 * @property {string} title
 * @property {string} kind Its class.
 * @property {(row: Row) => string} text
 * @property {(row: Row) => number} [size] Without it, rows are sorted by their text.
 */

const FIRST_ROWS = 20;
const MORE_ROWS = 200;
const MOST_PATHS = 3;

export class Table {
  /** @param {Tree} tree */
  constructor(tree) {
    this.tree = tree;
    this.table = byId("table", HTMLTableElement);
    this.filter = byId("filter", HTMLInputElement);
    this.grouping = byId("grouping", HTMLSelectElement);
    this.more = byId("more", HTMLButtonElement);
    /** @type {Row[]} */
    this.rows = [];
    this.amountTitle = "";
    this.sortedBy = 0;
    this.isReversed = false;
    this.shown = FIRST_ROWS;

    this.filter.addEventListener("input", () => this.fill());
    this.grouping.addEventListener("change", () => this.regroup());
    this.more.addEventListener("click", () => {
      this.shown += MORE_ROWS;
      this.fill();
    });
  }

  /**
   * @param {Tree} tree
   * @param {string} amountTitle
   */
  show(tree, amountTitle) {
    const { row_noun, label_noun } = tree.sent;
    if (tree !== this.tree || this.grouping.length === 0) {
      const nouns = label_noun ? [row_noun, label_noun] : [row_noun];
      this.grouping.replaceChildren(...nouns.map((it) => new Option(`By ${it}`, it)));
      this.grouping.hidden = !label_noun;
    }
    this.tree = tree;
    this.amountTitle = amountTitle;
    this.regroup();
  }

  regroup() {
    this.rows = this.tree.sums(this.grouping.selectedIndex === 1);
    this.shown = FIRST_ROWS;
    const columns = this.columns();
    if (this.sortedBy >= columns.length) this.sortedBy = 0;
    const headings = columns.map((column, index) => {
      const button = element("button", "", column.title);
      button.addEventListener("click", () => {
        this.isReversed = this.sortedBy === index && !this.isReversed;
        this.sortedBy = index;
        this.fill();
      });
      return element("th", column.kind, button);
    });
    this.table.tHead?.replaceChildren(element("tr", "", ...headings));
    this.fill();
  }

  columns() {
    const { sent, labels, total, isWhole } = this.tree;
    const { sample, count_noun } = sent;
    const size = (/** @type {Row} */ row) => row.amount;
    /** @type {Column[]} */
    const columns = [
      {
        title: this.amountTitle,
        kind: "figure",
        size,
        text: (row) => amountText(row.amount, sent.unit),
      },
      { title: "Share", kind: "figure share", size, text: (row) => percent(row.amount, total) },
      {
        title: capitalised(this.grouping.value),
        kind: "name",
        text: (row) => labels[row.label].name,
      },
    ];
    if (labels.some((label) => label.file)) {
      columns.push({ title: "Where", kind: "place", text: (row) => place(labels[row.label]) });
    }
    if (isWhole && count_noun) {
      const title = capitalised(plural(count_noun));
      const text = (/** @type {Row} */ row) => number(row.count);
      columns.push({ title, kind: "figure", size: (row) => row.count, text });
    }
    if (isWhole && sample !== null) {
      const text = (/** @type {Row} */ row) => intervalText(row, sample);
      columns.push({ title: "95% interval", kind: "figure", size, text });
    }
    return columns;
  }

  fill() {
    const columns = this.columns();
    const { size, text } = columns[this.sortedBy];
    const matches = this.tree.matches(this.filter.value);
    const rows = this.rows.filter((row) => matches[row.label]);
    const { compare } = new Intl.Collator("en", { numeric: true });
    rows.sort((one, other) => (size ? size(other) - size(one) : compare(text(one), text(other))));
    if (this.isReversed) rows.reverse();

    const order = Boolean(size) === this.isReversed ? "ascending" : "descending";
    this.table.querySelectorAll("th").forEach((heading, index) => {
      heading.ariaSort = index === this.sortedBy ? order : "none";
    });
    const lines = rows.slice(0, this.shown).map((row) => this.line(row, columns));
    this.table.tBodies[0].replaceChildren(...lines);
    this.more.hidden = rows.length <= this.shown;
    byId("listed", HTMLElement).textContent = `${number(lines.length)} of ${number(rows.length)}`;
  }

  /**
   * @param {Row} row
   * @param {Column[]} columns
   */
  line(row, columns) {
    const cells = columns.map((column) => element("td", column.kind, column.text(row)));
    const line = element("tr", "", ...cells);
    line.style.setProperty("--share", percent(row.amount, this.tree.total));
    cells[2].title = this.tree.labels[row.label].whole_name;
    if (!this.tree.sent.label_noun) return line;

    const opener = element("button", "", ...cells[2].childNodes);
    opener.ariaExpanded = "false";
    opener.addEventListener("click", () => {
      const wasOpen = opener.ariaExpanded === "true";
      opener.ariaExpanded = String(!wasOpen);
      if (wasOpen) line.nextElementSibling?.remove();
      else line.after(this.paths(row, columns.length));
    });
    cells[2].append(opener);
    return line;
  }

  /**
   * Innermost first, as in the text of a report.
   * @param {Row} row
   * @param {number} width In columns.
   */
  paths(row, width) {
    const { tree } = this;
    const paths = tree.pathsOf(row.label);
    const cell = element("td", "");
    cell.colSpan = width;
    for (const path of paths.slice(0, MOST_PATHS)) {
      const labels = tree.paths[path].map((label) => tree.labels[label]).reverse();
      const items = labels.map((label) =>
        element("li", label.tone, label.name, " ", element("span", "place", place(label))),
      );
      cell.append(element("b", "", amountText(tree.amounts[path], tree.sent.unit)));
      cell.append(element("ol", "", ...items));
    }
    if (paths.length > MOST_PATHS) cell.append(`and ${number(paths.length - MOST_PATHS)} smaller`);
    return element("tr", "paths", cell);
  }
}
