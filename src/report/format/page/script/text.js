// Amounts as text, and the one way in which text gets into the page.

/** @import { Label, Sum, Unit } from "page/types" */

/**
 * A string among the children is always text, whatever it contains.
 * @template {keyof HTMLElementTagNameMap} Tag
 * @param {Tag} tag
 * @param {string} className
 * @param {(Node | string)[]} children
 */
export function element(tag, className, ...children) {
  const made = document.createElement(tag);
  made.className = className;
  made.append(...children);
  return made;
}

/**
 * @template {HTMLElement} Kind
 * @param {string} id
 * @param {new () => Kind} kind
 */
export function byId(id, kind) {
  const found = document.getElementById(id);
  if (!(found instanceof kind)) throw new Error(`the page has no ${id}`);
  return found;
}

/** @param {number} amount */
function bytes(amount) {
  const units = ["B", "KiB", "MiB", "GiB", "TiB", "PiB"];
  let value = amount;
  while (Math.abs(value) >= 1024 && units.length > 1) {
    value /= 1024;
    units.shift();
  }
  return `${value.toFixed(value === amount ? 0 : 1)} ${units[0]}`;
}

/** @param {number} nanoseconds */
function time(nanoseconds) {
  const size = Math.abs(nanoseconds);
  if (size < 1e3) return `${nanoseconds.toFixed(0)} ns`;
  if (size < 1e6) return `${(nanoseconds / 1e3).toFixed(1)} µs`;
  if (size < 1e9) return `${(nanoseconds / 1e6).toFixed(1)} ms`;
  return `${(nanoseconds / 1e9).toFixed(2)} s`;
}

/** @param {number} count */
export function number(count) {
  return count.toLocaleString("en-US", { maximumFractionDigits: 1 });
}

/** @param {string} noun */
export function plural(noun) {
  return noun.endsWith("s") ? `${noun}es` : `${noun}s`;
}

/** @param {string} text */
export function capitalised(text) {
  return text.charAt(0).toUpperCase() + text.slice(1);
}

/**
 * @param {number} count
 * @param {string} noun
 */
export function counted(count, noun) {
  return `${number(count)} ${count === 1 ? noun : plural(noun)}`;
}

/**
 * @param {number} amount
 * @param {Unit} unit
 */
export function amountText(amount, unit) {
  if (unit.of === "count") return counted(amount, unit.noun);
  if (unit.of === "nanoseconds") return time(amount);
  return bytes(amount) + (unit.of === "bytes" ? "" : "/s");
}

/**
 * Rounded down, so that only the whole is 100%.
 * @param {number} part
 * @param {number} whole
 */
export function percent(part, whole) {
  const tenths = whole > 0 ? Math.floor((1000 * part) / whole + 1e-9) : 0;
  return `${(tenths / 10).toFixed(1)}%`;
}

/** @param {Label} label */
export function place(label) {
  return label.line === null ? label.file : `${label.file}:${label.line}`;
}

/**
 * The 95% interval, as src/model/interval.rs has it.
 * @param {Sum} sum
 * @param {number} sample
 */
export function intervalText({ amount, variance }, sample) {
  /** @type {(mean: number, variance: number, z: number) => number} */
  const quantile = (mean, variance, z) => {
    if (mean <= 0) return 0;
    const spread = variance / (9 * mean * mean);
    return mean * Math.max(1 - spread + z * Math.sqrt(spread), 0) ** 3;
  };
  const low = Math.min(quantile(amount, variance, -1.96), amount);
  const high = quantile(amount + sample, variance + sample ** 2, 1.96);
  return `${bytes(low)} to ${bytes(Math.max(high, amount))}`;
}

/** @param {number} seconds Since 1970. */
export function date(seconds) {
  const iso = new Date(1000 * seconds).toISOString();
  return `${iso.slice(0, 10)} ${iso.slice(11, 19)} UTC`;
}
