// For the benchmark: prints the seconds until a page has drawn its graph, and then until a zoom has.
// usage: node time.js FILE

import { execFileSync } from "node:child_process";
import { chromium } from "playwright-core";

const executablePath = execFileSync("sh", ["-c", "command -v chromium"]).toString().trim();
const browser = await chromium.launch({ executablePath, args: ["--disable-quic"] });
const page = await (await browser.newContext({ offline: true })).newPage();
const painted = () =>
  page.evaluate(() => new Promise((resolve) => requestAnimationFrame(() => setTimeout(resolve))));

const opened = performance.now();
await page.goto(`file://${process.argv[2]}`);
await page.locator("#flame .d3-flame-graph-label").getByText("main").waitFor();
await painted();
console.log((performance.now() - opened) / 1000);

const clicked = performance.now();
await page.locator('#flame g[name="main"] rect').dispatchEvent("click");
await painted();
console.log((performance.now() - clicked) / 1000);
await browser.close();
