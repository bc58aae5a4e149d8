// Unpacks the data, and keeps the flame graph and the table to what the reader has chosen.

import { TimeChart } from "page/chart";
import { Flame } from "page/flame";
import { Table } from "page/table";
import { amountText, byId, element } from "page/text";
import { Tree } from "page/tree";

/** @import { Data, Measure, Span } from "page/types" */

/** @type {Record<Measure, string>} */
const MEASURES = { grew: "Grew", shrank: "Shrank", now: "Total" };

/** @returns {Promise<Data>} */
function unpack() {
  const text = atob(byId("data", HTMLScriptElement).text);
  const bytes = new Uint8Array(text.length).map((_, index) => text.charCodeAt(index));
  const json = new Blob([bytes]).stream().pipeThrough(new DecompressionStream("gzip"));
  return new Response(json).json();
}

/**
 * @param {string} id
 * @param {string[]} titles
 * @param {(index: number) => void} onChoice
 */
function offer(id, titles, onChoice) {
  const choices = titles.map((title, index) => {
    const radio = element("input", "");
    Object.assign(radio, { type: "radio", name: id, checked: index === 0 });
    radio.addEventListener("change", () => onChoice(index));
    return element("label", "", radio, element("span", "", title));
  });
  const group = byId(id, HTMLElement);
  group.replaceChildren(...choices);
  group.hidden = titles.length < 2;
}

/** @param {Data} data */
function start({ chart, trees: sent }) {
  const trees = sent.map((it) => new Tree(it));
  let tree = trees[0];
  let measure = tree.measures()[0];
  /** @type {Span | null} */
  let span = null;
  byId("explore", HTMLElement).hidden = false;
  const flame = new Flame(tree);
  const table = new Table(tree);

  const update = () => {
    tree.weigh(measure, span);
    const time = span ? `, from ${byId("span", HTMLElement).textContent}` : "";
    byId("tree-title", HTMLElement).textContent = tree.sent.title;
    byId("total", HTMLElement).textContent =
      `${MEASURES[measure]}: ${amountText(tree.total, tree.sent.unit)}${time}`;
    flame.show(tree);
    table.show(tree, MEASURES[measure]);
  };
  /** @param {number} index */
  const chooseTree = (index) => {
    tree = trees[index];
    const measures = tree.measures();
    measure = measures[0];
    offer(
      "measures",
      measures.map((it) => MEASURES[it]),
      (chosen) => {
        measure = measures[chosen];
        update();
      },
    );
    update();
  };
  offer(
    "trees",
    sent.map((it) => it.title),
    chooseTree,
  );
  chooseTree(0);
  if (!chart) return;
  new TimeChart(chart, (chosen) => {
    span = chosen;
    update();
  });
}

const data = await unpack();
if (data.trees.length > 0) start(data);
byId("loading", HTMLElement).remove();
