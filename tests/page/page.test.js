import assert from "node:assert/strict";
import { readFileSync, statSync } from "node:fs";
import { test } from "node:test";
import {
  box,
  makePage,
  newPath,
  report,
  rows,
  run,
  save,
  stack,
  visit,
  widthOf,
} from "./common.js";

const KIB = 1024;
const THREE = [
  stack(600 * KIB, 3, ["malloc:1", "load:12", "serve:20", "main:30"]),
  stack(300 * KIB, 50, ["malloc:1", "parse:7", "main:31"]),
  stack(100 * KIB, 1, ["calloc:1", "load:12", "retry:40", "main:32"]),
];

const pageOf = (saved, ...more) => makePage("mem-leak", "--input", save(saved), ...more);
const text = (page, id) => page.locator(`#${id}`).textContent();

test("the finding has the lines and every warning, even without the script", async () => {
  const warnings = ["one was lost", "give `--sample 4k`"];
  const path = pageOf(report(THREE, { warnings, target: "pid 812 (app)" }));
  await visit(path, async (page) => {
    assert.equal(await page.title(), "mem-leak: memory not freed, pid 812 (app)");
    assert.match(await text(page, "finding"), /Total: 1000.0 KiB in 54 blocks/);
    assert.deepEqual(await page.locator(".warning").allTextContents(), [
      "Warning: one was lost",
      "Warning: give --sample 4k",
    ]);
  });
  assert.match(readFileSync(path, "utf8"), /70.0%<td[^>]*>700.0 KiB<td[^>]*>load /);
});

test("the flame graph zooms, searches and turns over", () =>
  visit(pageOf(report(THREE)), async (page) => {
    assert.equal(await widthOf(page, "serve"), 60);
    await box(page, "parse").click();
    assert.equal(await widthOf(page, "parse"), 100);
    assert.equal(await box(page, "serve").count(), 0);
    await page.click("#reset-zoom");
    assert.equal(await widthOf(page, "parse"), 30);

    await page.fill("#search", "LOAD");
    assert.equal(await text(page, "found"), "700.0 KiB (70.0%) matches");
    assert.equal(await page.locator("#flame .match").count(), 2);

    const top = async (name) => (await box(page, name).boundingBox()).y;
    assert.ok((await top("main")) < (await top("serve")));
    await page.check("#upside-down");
    assert.ok((await top("main")) > (await top("serve")));
    await page.check("#reversed");
    assert.equal(await widthOf(page, "malloc"), 90);
  }));

test("the table sorts, filters, groups and opens", () =>
  visit(pageOf(report(THREE)), async (page) => {
    const load = "700.0 KiB | 70.0% | load | app.c:12 | 4";
    const parse = "300.0 KiB | 30.0% | parse | app.c:7 | 50";
    assert.deepEqual(await rows(page), [load, parse]);
    await page.getByRole("button", { name: "Blocks" }).click();
    assert.deepEqual(await rows(page), [parse, load]);
    await page.fill("#filter", "c:12");
    assert.deepEqual(await rows(page), [load]);
    await page.getByRole("button", { name: "load" }).click();
    assert.match(await page.locator(".paths").textContent(), /^600.0 KiB.*serve app.c:20.*retry/);
    await page.fill("#filter", "main");
    await page.selectOption("#grouping", "function");
    assert.deepEqual(await rows(page), ["1000.0 KiB | 100.0% | main | app.c | 54"]);
  }));

test("the keys alone reach the graph and the table", () =>
  visit(pageOf(report(THREE)), async (page) => {
    const press = async (...keys) => {
      for (const key of keys) await page.keyboard.press(key);
    };
    await press("Tab", "Tab", "Tab", "Tab", "ArrowDown", "ArrowDown", "ArrowDown", "ArrowRight");
    assert.equal(await text(page, "detail"), "300.0 KiB (30.0%), 50 blocks: parse app.c");
    await press("Enter");
    assert.equal(await widthOf(page, "parse"), 100);
    await press("Escape", "Tab", "Tab", "Tab", "Enter");
    assert.match((await rows(page))[0], /parse/);
  }));

test("an estimate has the interval that JSON gives it", async () => {
  const sampled = report([stack(900 * KIB, 9, ["load:12"], { bytes_variance: 9e10 })], {
    estimated: true,
    sample: 100 * KIB,
  });
  sampled.totals.bytes_variance = 9e10;
  const json = newPath(".json");
  run("mem-leak", "--input", save(sampled), "-o", json);
  const [{ bytes_low, bytes_high }] = JSON.parse(readFileSync(json, "utf8")).stacks;
  const interval = `${(bytes_low / KIB).toFixed(1)} KiB to ${(bytes_high / KIB ** 2).toFixed(1)} MiB`;
  await visit(pageOf(sampled), async (page) => {
    assert.ok((await rows(page))[0].endsWith(` | ${interval}`));
    assert.ok((await text(page, "detail")).includes(`95% interval ${interval}`));
  });
});

test("a baseline shows what grew, and what shrank apart from it", () => {
  const before = [
    { ...THREE[0], bytes: 590 * KIB },
    { ...THREE[1], bytes: 350 * KIB },
  ];
  return visit(pageOf(report(THREE), "--baseline", save(report(before))), async (page) => {
    assert.deepEqual(await rows(page), ["110.0 KiB | 100.0% | load | app.c:12"]);
    assert.equal(await widthOf(page, "retry"), 91);
    await page.getByText("Shrank", { exact: true }).click();
    assert.deepEqual(await rows(page), ["50.0 KiB | 100.0% | parse | app.c:7"]);
  });
});

/** `leak` gains 1 KiB in each interval. `batch` gains 4 MiB in the 1000th, and loses it later. */
function week() {
  const start = Date.parse("2026-03-01T00:00:00Z");
  return Array.from({ length: 2016 }, (_, index) => {
    const batch = (at) => (at >= 1000 && at < 1500 ? 4096 * KIB : 0);
    const of = (bytes) => ({ bytes, count: bytes / KIB });
    const changed = (name, now, before) => stack(now, now / KIB, [name], { baseline: of(before) });
    const stacks = [changed("leak:1", (index + 1) * KIB, index * KIB)];
    if (batch(index) !== batch(index - 1)) {
      stacks.push(changed("batch:2", batch(index), batch(index - 1)));
    }
    const tracked = (index + 1) * KIB + batch(index);
    return report(stacks, {
      totals: of(tracked),
      baseline: of(index * KIB + batch(index - 1)),
      processes: [{ pid: 812, comm: "app", rss_bytes: tracked + 9000 * KIB }],
      delta: true,
      duration_s: 300,
      trace: "0x1",
      number: index + 1,
      end_time: new Date(start + 300_000 * (index + 1)).toISOString(),
    });
  });
}

test("a span of a week of deltas narrows the rest", () =>
  visit(makePage("mem-leak", "--input", save(...week())), async (page) => {
    assert.match(await text(page, "peak"), /^Peak: 5.5 MiB at 2026-03-06 0[45]:/);
    const legend = await page.locator(".u-legend").textContent();
    assert.match(legend, /Tracked2.0 MiBRSS10.8 MiBbatch app.c:20 Bleak app.c:12.0 MiB/);
    assert.deepEqual(await rows(page), ["2.0 MiB | 100.0% | leak | app.c:1"]);

    const plot = await page.locator(".u-over").boundingBox();
    await page.mouse.move(plot.x + 0.4 * plot.width, plot.y + 50);
    await page.mouse.down();
    await page.mouse.move(plot.x + 0.6 * plot.width, plot.y + 50, { steps: 4 });
    await page.mouse.up();
    const [from, to] = (await text(page, "span")).split(" to ").map(Date.parse);
    assert.ok(Math.abs((to - from) / 300_000 - 0.2 * 2016) < 20);
    const [batch, leak] = await rows(page);
    assert.match(batch, /^4.0 MiB .* batch/);
    assert.ok(leak.startsWith(`${(to - from) / 300_000}.0 KiB`), leak);
    assert.equal(await widthOf(page, "batch"), 91);

    await page.locator("#from").press("Home");
    await page.locator("#to").press("End");
    assert.equal((await rows(page)).length, 1);
  }));

test("hosts add up while they run, and a restart does not", async () => {
  const moved = (deltas, seconds, more) =>
    deltas.map((delta) => {
      const end_time = new Date(Date.parse(delta.end_time) + 1000 * seconds).toISOString();
      return { ...delta, end_time, trace: "0x2", ...more };
    });
  const peakOf = async (tool, deltas, pattern) =>
    visit(makePage(tool, "--input", save(...deltas)), async (page) => {
      assert.match(await text(page, "peak"), pattern);
    });
  const first = week().slice(0, 20);
  await peakOf("mem-leak", [...first, ...moved(first, 5, { host: "b" })], /: 40.0 KiB/);
  await peakOf("mem-leak", [...first, ...moved(first, 6001, { target: "new" })], /: 20.0 KiB/);

  const gained = report([stack(300 * KIB, 1, ["grow:1"])], { tool: "malloc-stacks" });
  const calls = first.map((it) => ({ ...it, ...gained, duration_s: 300, baseline: undefined }));
  await peakOf("malloc-stacks", [...calls, ...moved(calls, 5, { host: "b" })], /: 2.0 KiB\/s/);
});

test("a name stays text, whatever is in it", () => {
  const names = [
    "</script><script>alert(1)</script>",
    "<img src=x onerror=alert(2)>",
    "`<svg/onload=alert(3)>`",
    "\"'&amp;<!--(",
    "__proto__",
  ];
  const all = names.join("");
  const stacks = names.map((name, index) => {
    const made = stack(1000 - index, 1, [`${name}:1`], { comm: name });
    Object.assign(made.frames[0], { file: name.replaceAll("/", ""), kind: "python" });
    return made;
  });
  const curves = stacks.map((it) => ({ frame: it.frames[0], bytes: [1, 900, 3] }));
  const timeline = { seconds: [0, 1, 2], tracked_bytes: [1, 2000, 3], stacks: curves };
  const hostile = report(stacks, {
    target: all,
    host: all,
    warnings: [`${all}\u202e\x1b`],
    timeline,
  });
  return visit(pageOf(hostile), async (page) => {
    assert.ok((await page.title()).endsWith(all));
    for (const [index, name] of names.entries()) {
      assert.equal((await rows(page))[index].split(" | ")[2], name);
      assert.ok((await page.locator(".u-legend").textContent()).includes(name));
      await page.fill("#search", name);
      assert.match(await text(page, "found"), /\((19|20).\d%\) matches/);
      await page.locator("#flame rect").nth(index).hover();
      await page.locator("#table td button").nth(index).click();
    }
    assert.equal(await page.locator("main :is(img, script, svg svg)").count(), 0);
    assert.doesNotMatch(await text(page, "finding"), /\u202e/);
  });
});

test("it fits a narrow window, and follows a dark one", () =>
  visit(
    makePage("mem-leak", "--input", save(...week().slice(0, 20))),
    async (page) => {
      assert.ok((await page.evaluate(() => document.documentElement.scrollWidth)) <= 360);
      const paper = () => page.evaluate(() => getComputedStyle(document.body).backgroundColor);
      assert.equal(await paper(), "rgb(255, 255, 255)");
      await page.emulateMedia({ colorScheme: "dark" });
      assert.equal(await paper(), "rgb(20, 24, 29)");
    },
    { viewport: { width: 360, height: 700 } },
  ));

test("an empty report says so", () =>
  visit(pageOf(report([])), async (page) => {
    assert.equal(await text(page, "flame"), "There is nothing to draw.");
  }));

test("100,000 stacks take under 10 MB, and are all there", async (context) => {
  const stacks = Array.from({ length: 100_000 }, (_, index) => {
    const step = (depth) => `step${(index * 7919 ** depth) % 4001}:${depth}`;
    return stack(KIB, 1, [`leaf${index}:1`, step(1), step(2), `part${index % 7}:1`, "main:1"]);
  });
  const path = pageOf(report(stacks));
  context.diagnostic(`${statSync(path).size} bytes`);
  assert.ok(statSync(path).size < 10e6);
  await visit(path, async (page) => {
    assert.equal(await text(page, "listed"), "20 of 100,000");
    await page.fill("#filter", "leaf99999");
    assert.deepEqual(await rows(page), ["1.0 KiB | 0.0% | leaf99999 | app.c:1 | 1"]);
  });
});

test("every kind of report has a page, and its saved JSON gives the same one", async () => {
  const perl = ["--", "perl", "-e", "@a = map { 'x' x 1e6 } 1..30; select undef, undef, undef, .3"];
  for (const [[tool, ...words], title, firstRow] of [
    [["mem-leak", "--peak", ...perl], "Stacks", /^(28|29|30|57|58)\.\d MiB .*Perl_/],
    [
      ["pfaults", "--summary", "--only", ...perl],
      "All faults",
      /faults .* \[(anon|heap)\] \| perl/,
    ],
    [["mmfilepage", ...perl], "Allocated", /^[\d,]{3,} pages \| 100.0% \| perl/],
    [["mmfilepage", "--cached", process.execPath], "Cached", /100.0% \| node/],
    [["mem-leak", "--explain", "-p", `${process.pid}`], /resident|heap/, /MiB/],
    [["mem-leak", "--explain"], "The memory in use", /[MG]iB/],
  ]) {
    const json = newPath(".json");
    run(tool, "-o", json, ...words);
    for (const path of [makePage(tool, ...words), makePage(tool, "--input", json)]) {
      await visit(path, async (page) => {
        assert.match(await text(page, "tree-title"), new RegExp(title));
        assert.match((await rows(page))[0], firstRow);
        assert.equal(await page.locator("#chart canvas").count(), Number(title === "Stacks"));
      });
    }
  }
});
