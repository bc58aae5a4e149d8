// A busy service, for the benchmark. It reads a number of requests from each line of stdin, serves them, and prints
// "done". A request renders a page, compresses it, and reads it back. One in a hundred leaks a buffer.
'use strict';
const readline = require('readline');
const zlib = require('zlib');

const kept = [];

function render(request) {
  const rows = Array.from({ length: 200 }, (_, row) => `<tr><td>${request * 31 + row}</td></tr>`);
  return Buffer.from(rows.join(''));
}

function remember() {
  kept.push(Buffer.alloc(16384, 1));
}

async function main() {
  for await (const job of readline.createInterface({ input: process.stdin })) {
    for (let request = 0; request < Number(job); request++) {
      zlib.gunzipSync(zlib.gzipSync(render(request)));
      if (request % 100 === 0) remember();
      // A real server returns to its event loop, which is when node frees what zlib has used.
      if (request % 10 === 0) await new Promise(setImmediate);
    }
    console.log('done');
  }
}

main();
