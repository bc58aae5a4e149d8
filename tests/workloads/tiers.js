// Keeps a buffer from each kind of frame that V8 has, each of a size of its own. On the line that allocates it, it takes
// node's own stack trace. At the end it writes those to a file, by size, for a test to compare with.
//
// usage: node tiers.js SCENARIO FILE
'use strict';
const fs = require('fs');
const v8 = require('v8');
const vm = require('vm');
const threads = require('worker_threads');

const kept = [];
const traces = {};

// As work.h's step() does.
function step() {
  if (!process.env.GATE) return;
  fs.writeSync(1, '.');
  fs.readSync(0, Buffer.alloc(1));
}

Error.stackTraceLimit = Infinity;
Error.prepareStackTrace = (error, sites) => sites
  .filter((site) => !site.isAsync() && site.getFileName() && !site.getFileName().startsWith('wasm:'))
  .map((site) => ({ function: site.getFunctionName(), file: site.getFileName(), line: site.getLineNumber() }));

function keep(size) {
  kept.push(Buffer.allocUnsafeSlow(size)); traces[size] = new Error().stack;
}

// V8's own tests have these, to choose a tier without waiting for a function to get hot.
v8.setFlagsFromString('--allow-natives-syntax');
v8.setFlagsFromString('--expose-gc');
const native = (name) => new Function('f', `return %${name}(f)`);
const collect = vm.runInNewContext('gc');
const deoptimise = native('DeoptimizeFunction');
const hasMaglev = process.config.variables.v8_enable_maglev && parseInt(process.versions.node) >= 22;
const tiers = {
  interpreted() {},
  baseline: native('CompileBaseline'),
  maglev: native(hasMaglev ? 'OptimizeMaglevOnNextCall' : 'OptimizeFunctionOnNextCall'),
  turbofan: native('OptimizeFunctionOnNextCall'),
};
const WARM_UP = 100;

// `make` returns a function that takes a size, and then those that it calls.
function runInTier(tier, size, make) {
  const functions = make();
  functions.forEach(native('PrepareFunctionForOptimization'));
  for (let i = 0; i < 3; i++) functions[0](WARM_UP);
  for (const each of tier === 'baseline' ? functions : [functions[0]]) tiers[tier](each);
  functions[0](size);
}

let scripts = 0;

// Each call makes new functions, which have not been run yet.
function compile(source, options = {}) {
  const filename = `/made/script${scripts++}.js`;
  return () => vm.runInThisContext(`(function (keep, other) {${source}})`, { filename, ...options })(keep, options.other);
}

const repeat = (count, text) => Array.from({ length: count }, (_, i) => text(i)).join('');

const SHAPES = [
  `function inner(size) {
     keep(size);
   }
   function middle(size) {
     if (size < 0)
       inner(1);
     inner(size);
     return size;
   }
   function outer(size) {
     let sum = 1;
     sum += middle(size);
     return sum;
   }
   return [outer, middle, inner, keep];`,
  `class Cart {
     constructor(size) {
       this.size = size;
       this.add();
     }
     add() {
       return this.total;
     }
     get total() {
       return keep(this.size);
     }
   }
   const open = (size) =>
     new Cart(size);
   return [open, Cart, Cart.prototype.add];`,
  // Through a builtin, and through C++.
  `function throughOthers(size) {
     [size].map(function each(item) {
       return JSON.stringify({ toJSON() {
         keep(item);
       } });
     });
   }
   return [throughOthers];`,
  `function* produce(size) {
     yield 1;
     yield keep(size);
   }
   function consume(size) {
     for (const item of produce(size));
   }
   return [consume, produce];`,
  `function descend(size, depth = 3) {
     if (depth)
       return 1 + descend(size, depth - 1);
     keep(size);
   }
   return [descend];`,
  // Its scope has a table for its variables, and its bytecodes have wide operands.
  `function großeFunktion(size) {
     ${repeat(300, (i) => `let v${i} = size + ${i * 1000};\n`)}
     const sum = () => 0 ${repeat(300, (i) => `+ v${i}`)};
     keep(size);
     return sum;
   }
   return [großeFunktion];`,
  `const 表 = {};\r\n\u2028表.inferred = function (size) {\r\n
     keep(size);
   };
   return [表.inferred];`,
  // Its code is thrown away while it runs.
  `function doomed(size) {
     other(size > 100 ? doomed : other);
     keep(size);
   }
   return [doomed];`,
  `${repeat(9000, (i) => `// This is line ${i} of a long script.\n`)}
   function farDown(size) {
     keep(size);
   }
   return [farDown];`,
];

// It imports a function of one number, and exports one that calls it.
const WASM = Buffer.from('0061736d0100000001050160017f00020701016101620000030201000705010163' +
                         '00010a08010600200010000b', 'hex');

function hotLoop(size) {
  let sum = 0;
  for (let i = 0; i < 3e6; i++) {
    sum += i % 7;
    if (i % 1e6 === 999999) keep(i < 2.5e6 ? WARM_UP : size);
  }
  return sum;
}

const scenarios = {
  async kinds() {
    let size = 70001;
    for (const tier of Object.keys(tiers)) {
      for (const shape of SHAPES) runInTier(tier, size++, compile(shape, { other: deoptimise, lineOffset: size % 3 }));
    }
    hotLoop(size++);
    new WebAssembly.Instance(new WebAssembly.Module(WASM), { a: { b: keep } }).exports.c(79001);
    await new Promise(setImmediate);
    keep(size++);
  },

  // Functions come and go at the same addresses, and the collector moves those that stay.
  churn() {
    const survivors = [];
    for (let i = 0; i < 120; i++) {
      const source = `${'\n'.repeat(i % 17)} function inner${i}(size) { keep(size); }
                      ${'\n'.repeat(i % 5)} function outer${i}(size) { inner${i}(size); }
                      return [outer${i}, inner${i}];`;
      const functions = compile(source)();
      runInTier(Object.keys(tiers)[i % 4], 70001 + i, () => functions);
      if (i % 3 === 0) survivors.push(functions[0]);
      if (i % 10 === 9) collect();
    }
    survivors.forEach((survivor, i) => survivor(71001 + i));
  },

  // Each worker gives its scripts the same numbers.
  async workers() {
    for (const size of [70001, 70002]) {
      const worker = new threads.Worker(__filename, { workerData: size });
      Object.assign(traces, await new Promise((resolve) => worker.once('message', resolve)));
      worker.unref();
    }
  },

  objects() {
    for (let i = 0; i < 1e6; i++) kept.push({ i, name: `user${i}` });
    kept.push(Buffer.alloc(24 << 20, 1));
    collect();
    const statistics = v8.getHeapSpaceStatistics();
    for (const space of statistics) traces[space.space_name] = space.physical_space_size;
  },
};

async function main() {
  step();
  await scenarios[process.argv[2]]();
  delete traces[WARM_UP];
  fs.writeFileSync(process.argv[3], JSON.stringify(traces));
  step();
}

if (threads.isMainThread) {
  main();
} else {
  const size = threads.workerData;
  runInTier('turbofan', size, compile(`${'\n'.repeat(size % 10)} return [function in${size}(size) { keep(size); }];`));
  threads.parentPort.postMessage(traces);
  setInterval(() => kept, 1e6);
}
