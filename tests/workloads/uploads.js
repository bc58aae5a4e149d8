// A service that keeps every upload by mistake, and does innocent work beside that.
//
// usage: node uploads.js COUNT...    handles that many uploads at each step, waiting as work.h's step() does
//        node uploads.js serve PORT
'use strict';
const fs = require('fs');

const uploads = [];

function step() {
  if (!process.env.GATE) return;
  fs.writeSync(1, '.');
  fs.readSync(0, Buffer.alloc(1));
}

function keepUpload(bytes) {
  uploads.push(Buffer.alloc(bytes, 1)); // planted
}

function render(id) {
  const rows = Array.from({ length: 100 }, (_, row) => ({ row, text: `row ${id}` }));
  return Buffer.from(JSON.stringify(rows));
}

if (process.argv[2] === 'serve') {
  let requests = 0;
  require('http').createServer((request, response) => {
    if (++requests % 16 === 0) keepUpload(8192);
    response.end(render(requests));
  }).listen(Number(process.argv[3]), '127.0.0.1');
} else {
  step();
  for (const count of process.argv.slice(2)) {
    for (let id = 0; id < Number(count); id++) {
      render(id);
      keepUpload(32768);
    }
    step();
  }
  // An ordinary end would free the buffers.
  process.exit();
}
