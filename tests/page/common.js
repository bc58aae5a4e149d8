// Makes pages with the real tools, and opens them in Chromium with the network off.

import assert from "node:assert/strict";
import { execFileSync } from "node:child_process";
import { mkdtempSync, rmSync, writeFileSync } from "node:fs";
import { tmpdir } from "node:os";
import { join } from "node:path";
import { after } from "node:test";
import { chromium } from "playwright-core";

const folder = mkdtempSync(join(tmpdir(), "memtap-page-"));
const executablePath = execFileSync("sh", ["-c", "command -v chromium"]).toString().trim();
const browser = await chromium.launch({ executablePath, args: ["--disable-quic"] });
let files = 0;

after(async () => {
  await browser.close();
  rmSync(folder, { recursive: true });
});

export function newPath(extension) {
  return join(folder, `${files++}${extension}`);
}

export function run(tool, ...words) {
  execFileSync(join(process.env.MEMTAP_TOOLS, tool), words, { stdio: "pipe" });
}

export function save(...reports) {
  const path = newPath(".json");
  writeFileSync(path, reports.map((report) => JSON.stringify(report)).join("\n"));
  return path;
}

export function makePage(tool, ...words) {
  const path = newPath(".html");
  run(tool, "-o", path, ...words);
  return path;
}

/** Each frame is `function:line`, innermost first. */
export function stack(bytes, count, frames, more = {}) {
  const frame = (text) => {
    const [, name, line] = text.match(/^(.*):(\d+)$/s);
    return { function: name, module: "/opt/app", file: "app.c", line: Number(line) };
  };
  return {
    pid: 812,
    comm: "app",
    bytes,
    count,
    complete: true,
    frames: frames.map(frame),
    ...more,
  };
}

export function report(stacks, more = {}) {
  const sum = (field) => stacks.reduce((total, it) => total + it[field], 0);
  const totals = { bytes: sum("bytes"), count: sum("count") };
  return { schema: 1, tool: "mem-leak", duration_s: 2, totals, stacks, ...more };
}

/** Fails if the page has had an error, or has asked for anything but itself. */
export async function visit(path, use, options = {}) {
  const context = await browser.newContext({ offline: true, ...options });
  const page = await context.newPage();
  const faults = [];
  page.on("pageerror", (error) => faults.push(error));
  page.on("console", (message) => faults.push(message.text()));
  page.on("dialog", (dialog) => faults.push(dialog.message()) && dialog.dismiss());
  page.on("request", (request) => {
    if (request.url() !== `file://${path}`) faults.push(request.url());
  });
  await page.goto(`file://${path}`);
  await Promise.race([
    page.locator("#loading").waitFor({ state: "detached" }),
    new Promise((resolve) => page.on("pageerror", resolve)),
  ]);
  assert.deepEqual(faults, []);
  await use(page);
  assert.deepEqual(faults, []);
  await context.close();
}

/** The cells of each row of the table, with bars between them. */
export function rows(page) {
  return page
    .locator("#table tbody tr:not(.paths)")
    .evaluateAll((all) => all.map((row) => [...row.cells].map((it) => it.textContent).join(" | ")));
}

export function box(page, name) {
  return page.locator(`#flame g[name="${name}"] rect`);
}

/** Of the whole width of the graph, in percent. */
export async function widthOf(page, name) {
  const widths = [name, "all"].map((it) => box(page, it).getAttribute("width"));
  const [own, whole] = await Promise.all(widths);
  return Math.round((100 * own) / whole);
}
