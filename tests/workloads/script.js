// A server of sorts, whose function `remember` keeps 300 buffers of 70,001 bytes. It waits as work.h's step() does.
const fs = require('fs');
/** @type {Buffer[]} */
const kept = [];

function step() {
  fs.writeSync(1, '.');
  fs.readSync(0, Buffer.alloc(1));
}

function remember() {
  kept.push(Buffer.allocUnsafeSlow(70001));
}

step();
for (let i = 0; i < 300; i++) remember();
step();
