use super::*;
use crate::analysis::stacks::tests::new_stack;
use crate::image::NoProcesses;

pub fn plain_options() -> LeakOptions {
    LeakOptions {
        older: Duration::ZERO,
        sizes: 0..=u64::MAX,
        growing: false,
        peak: false,
        unreachable: false,
        mmap: false,
        kernel: false,
        has_every_block: true,
        least_interval: None,
    }
}

/// The process table and the tracker, wired as a source would.
struct Trace(ProcessTable, Tracker);

impl Trace {
    fn new() -> Self {
        Self(
            ProcessTable::default(),
            Tracker::new(plain_options(), &Limits::default(), &NoProcesses),
        )
    }

    fn tell(&mut self, event: Event) {
        self.1.apply(event, Duration::ZERO, &Objects::default());
    }

    /// Each space gets one stack, whose id is the space's.
    fn change(&mut self, pid: i32, space: SpaceId, change: Change) {
        for transition in self.0.apply(&Notice {
            pid,
            serial: pid as u32,
            space,
            comm: "app".into(),
            held: false,
            change,
        }) {
            let Transition::Space(event) = transition else {
                continue;
            };
            if let SpaceEvent::Opened { space, .. } = &event {
                self.tell(Event::Stack(new_stack(space.id, 0xa, Some(space.clone()))));
            }
            self.tell(Event::Space(event));
        }
    }

    fn allocate(&mut self, space: SpaceId, address: u64, size: u64, weight: Weight) {
        let block = Some(Allocation {
            size,
            slack: 0,
            stack: StackRef::Id(space),
            weight,
        });
        self.tell(Event::Heap(HeapEvent {
            space,
            change: HeapChange::Allocated { address, block },
        }));
    }

    fn free(&mut self, space: SpaceId, address: u64) {
        self.tell(Event::Heap(HeapEvent {
            space,
            change: HeapChange::Freed { address },
        }));
    }

    fn snapshot(&self) -> Vec<SpaceSnapshot> {
        self.1.snapshot(Duration::ZERO)
    }
}

/// Each row's PID, bytes and count.
fn rows(snapshot: Vec<SpaceSnapshot>) -> Vec<(i32, u64, u64)> {
    let describe = |row: Row| {
        (
            row.stack.unwrap().space.as_ref().unwrap().pid,
            row.totals.bytes,
            row.totals.count,
        )
    };
    let mut rows: Vec<_> = snapshot
        .into_iter()
        .flat_map(SpaceSnapshot::into_rows)
        .map(describe)
        .collect();
    rows.sort();
    rows
}

#[test]
fn an_exit_keeps_the_blocks_an_exec_discards_them_and_a_child_has_its_own() {
    let mut trace = Trace::new();
    trace.change(10, 1, Change::Join);
    trace.allocate(1, 0x100, 1000, Weight::EXACT);
    trace.change(11, 2, Change::Fork { parent: 1 });
    trace.free(2, 0x100);
    trace.allocate(2, 0x200, 50, Weight::EXACT);
    let before_exec = trace.snapshot();
    trace.change(
        11,
        3,
        Change::Exec {
            old: 2,
            by_other_thread: false,
        },
    );
    trace.allocate(3, 0x200, 7, Weight::EXACT);
    trace.change(11, 3, Change::Exit(None));
    trace.change(11, 3, Change::Reaped);
    assert_eq!(rows(before_exec), [(10, 1000, 1), (11, 50, 1)]);
    assert_eq!(rows(trace.snapshot()), [(10, 1000, 1), (11, 7, 1)]);
}

#[test]
fn each_sample_keeps_the_weight_that_it_came_with() {
    let mut trace = Trace::new();
    trace.change(10, 1, Change::Join);
    for (address, interval) in [(0x100, 1000), (0x200, 4000), (0x300, 0), (0x400, 9000)] {
        trace.allocate(1, address, 100, Weight::in_proportion(100, interval));
    }
    trace.free(1, 0x400);
    trace.allocate(1, 0x400, 100, Weight::EXACT);
    assert_eq!(rows(trace.snapshot()), [(10, 5200, 52)]);
}
