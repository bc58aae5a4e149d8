// Memory over time, and the choice of a span of that time.

import { amountText, byId, date, number } from "page/text";

/** @import { Chart, Span } from "page/types" */

const HEIGHT_PIXELS = 240;

/** @param {string} name */
function colour(name) {
  return getComputedStyle(document.documentElement).getPropertyValue(`--${name}`);
}

/** Each step is a power of two, so that its amount of bytes is round. */
const BYTE_STEPS = Array.from({ length: 60 }, (_, power) => 2 ** power);

export class TimeChart {
  /**
   * @param {Chart} chart
   * @param {(span: Span | null) => void} onSpan Null stands for all of the time.
   */
  constructor(chart, onSpan) {
    this.chart = chart;
    this.onSpan = onSpan;
    this.area = byId("chart", HTMLElement);
    this.from = byId("from", HTMLInputElement);
    this.to = byId("to", HTMLInputElement);
    this.last = chart.times.length - 1;
    const totals = chart.curves[0].values.map((value) => value ?? 0);
    this.peak = totals.reduce((best, value, index) => (value > totals[best] ? index : best), 0);

    byId("over-time", HTMLElement).hidden = false;
    byId("chart-title", HTMLElement).textContent = chart.title;
    byId("peak", HTMLElement).textContent =
      `Peak: ${this.amount(totals[this.peak])} at ${this.time(chart.times[this.peak])}`;
    this.plot = new uPlot(
      this.options(),
      [chart.times, ...chart.curves.map((it) => it.values)],
      this.area,
    );
    new ResizeObserver(() => this.plot.setSize(this.size())).observe(this.area);
    matchMedia("(prefers-color-scheme: dark)").addEventListener("change", () =>
      this.plot.redraw(false),
    );
    byId("of-stacks", HTMLElement).hidden = chart.is_dated;
    if (chart.has_spans) this.offerSpans();
  }

  size() {
    return { width: this.area.clientWidth, height: HEIGHT_PIXELS };
  }

  /** @param {number} value */
  amount(value) {
    const text = amountText(value, this.chart.unit);
    return this.chart.is_rate ? `${text}/s` : text;
  }

  /** @param {number} seconds */
  time(seconds) {
    return this.chart.is_dated ? date(seconds) : `${seconds.toFixed(1)} s`;
  }

  /** @returns {import("uplot").Options} */
  options() {
    const { chart } = this;
    const line = { stroke: () => colour("rule"), width: 1 };
    const axis = { stroke: () => colour("faint"), grid: line, ticks: line };
    /** @type {import("uplot").Axis} */
    const ofSeconds = { values: (_, ticks) => ticks.map((it) => `${it} s`) };
    const isCount = chart.unit.of === "count";
    return {
      ...this.size(),
      padding: [18, 24, 0, 0],
      tzDate: (seconds) => uPlot.tzDate(new Date(1000 * seconds), "Etc/UTC"),
      scales: {
        x: { time: chart.is_dated },
        y: { range: (_, low, high) => [Math.min(low, 0), Math.max(1.05 * high, 1)] },
      },
      axes: [
        { ...axis, ...(chart.is_dated ? {} : ofSeconds), space: 80 },
        {
          ...axis,
          ...(chart.unit.of === "bytes" ? { incrs: BYTE_STEPS } : {}),
          size: 84,
          values: (_, ticks) =>
            ticks.map((it) => (isCount ? number(it) : this.amount(it).replace(".0", ""))),
        },
      ],
      cursor: { drag: { x: true, setScale: !chart.has_spans } },
      series: [
        { label: "Time", value: (_, seconds) => this.time(seconds ?? chart.times[this.last]) },
        ...chart.curves.map((curve, index) => this.series(curve, index)),
      ],
      hooks: {
        draw: [(plot) => this.markPeak(plot)],
        setSelect: [(plot) => this.takeDrag(plot)],
        setSize: [() => queueMicrotask(() => this.shade())],
      },
    };
  }

  /**
   * @param {Chart["curves"][number]} curve
   * @param {number} index
   * @returns {import("uplot").Series}
   */
  series(curve, index) {
    const isRss = index === 1 && curve.name === "RSS";
    return {
      label: curve.name,
      stroke: () => colour(isRss ? "faint" : `curve-${index}`),
      width: index === 0 ? 2.5 : 1.5,
      dash: isRss ? [6, 4] : [],
      points: { show: false },
      // Away from the cursor, the legend has the last values.
      value: (_, value, __, at) => {
        const shown = at === null ? curve.values[this.last] : value;
        return shown === null ? "–" : this.amount(shown);
      },
    };
  }

  /** @param {import("uplot")} plot */
  markPeak(plot) {
    const x = plot.valToPos(this.chart.times[this.peak], "x", true);
    const y = plot.valToPos(this.chart.curves[0].values[this.peak] ?? 0, "y", true);
    const pen = plot.ctx;
    pen.save();
    pen.fillStyle = colour("curve-0");
    pen.beginPath();
    pen.arc(x, y, 4.5 * devicePixelRatio, 0, 2 * Math.PI);
    pen.fill();
    pen.textAlign = "center";
    pen.textBaseline = "bottom";
    pen.fillText("peak", x, y - 6 * devicePixelRatio);
    pen.restore();
  }

  offerSpans() {
    byId("spans", HTMLElement).hidden = false;
    for (const slider of [this.from, this.to]) slider.max = String(this.last);
    this.from.addEventListener("input", () => {
      const from = Math.min(this.from.valueAsNumber, this.last - 1);
      this.choose(from, Math.max(this.to.valueAsNumber, from + 1));
    });
    this.to.addEventListener("input", () => {
      const to = Math.max(this.to.valueAsNumber, 1);
      this.choose(Math.min(this.from.valueAsNumber, to - 1), to);
    });
    byId("all-time", HTMLButtonElement).addEventListener("click", () => this.choose(0, this.last));
    this.describe(0, this.last);
  }

  /** @param {import("uplot")} plot */
  takeDrag(plot) {
    if (!this.chart.has_spans) return;
    const { left, width } = plot.select;
    const from = plot.posToIdx(left);
    const to = plot.posToIdx(left + width);
    if (from < to) this.choose(from, to);
    else this.choose(0, this.last);
  }

  /**
   * @param {number} from
   * @param {number} to
   */
  choose(from, to) {
    const isAll = this.describe(from, to);
    this.shade();
    this.onSpan(isAll ? null : { from, to });
  }

  /**
   * Returns whether that is all of the time.
   * @param {number} from
   * @param {number} to
   */
  describe(from, to) {
    this.from.valueAsNumber = from;
    this.to.valueAsNumber = to;
    this.from.ariaValueText = this.time(this.chart.times[from]);
    this.to.ariaValueText = this.time(this.chart.times[to]);
    byId("span", HTMLElement).textContent =
      `${this.from.ariaValueText} to ${this.to.ariaValueText}`;
    const isAll = from === 0 && to === this.last;
    byId("all-time", HTMLButtonElement).disabled = isAll;
    return isAll;
  }

  shade() {
    if (!this.chart.has_spans) return;
    const [left, right] = [this.from, this.to].map((slider) =>
      this.plot.valToPos(this.chart.times[slider.valueAsNumber], "x"),
    );
    const width = byId("all-time", HTMLButtonElement).disabled ? 0 : right - left;
    this.plot.setSelect({ left, width, top: 0, height: this.plot.over.clientHeight }, false);
  }
}
