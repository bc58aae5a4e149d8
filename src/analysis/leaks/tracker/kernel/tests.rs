use super::super::tests::plain_options;
use super::*;
use crate::analysis::leaks::{LeakOptions, SpaceSnapshot};
use crate::analysis::stacks::tests::new_stack;
use crate::image::NoProcesses;
use crate::limits::Limits;
use crate::model::*;
use crate::objects::Objects;
use proptest::prelude::*;
use std::time::Duration;

/// The ids of the stacks that `Kernel` has.
const PIPES: StackId = 1;
const DENTRIES: StackId = 2;
const LARGE_OBJECTS: StackId = 3;
const PERCPU: StackId = 4;

const PAGE: u64 = 4096;
const BASE: u64 = 0xffff_8880_0000_0000;

struct Kernel(Tracker);

impl Kernel {
    fn new() -> Self {
        let options = LeakOptions {
            kernel: true,
            ..plain_options()
        };
        let mut kernel = Self(Tracker::new(options, &Limits::default(), &NoProcesses));
        kernel.0.page_size = PAGE;
        for (id, kind, cache) in [
            (PIPES, KernelKind::Pipes, None),
            (DENTRIES, KernelKind::Slab, Some("dentry".into())),
            (LARGE_OBJECTS, KernelKind::Slab, None),
            (PERCPU, KernelKind::Percpu, None),
        ] {
            let mut event = new_stack(id, id.into(), None);
            if let StackEvent::New {
                stack: Some(stack), ..
            } = &mut event
            {
                stack.memory = Some(KernelMemory { kind, cache });
            }
            kernel
                .0
                .apply(Event::Stack(event), Duration::ZERO, &Objects::default());
        }
        kernel
    }

    fn tell(&mut self, change: HeapChange) {
        let space = KERNEL_SPACE;
        let event = Event::Heap(HeapEvent { space, change });
        self.0.apply(event, Duration::ZERO, &Objects::default());
    }

    fn allocate(&mut self, stack: StackId, offset: u64, size: u64) {
        let block = Allocation {
            size,
            slack: 0,
            stack: StackRef::Id(stack),
            weight: Weight::EXACT,
        };
        self.tell(HeapChange::Allocated {
            address: BASE + offset,
            block: Some(block),
        });
    }

    fn free_pages(&mut self, offset: u64, size: u64) {
        let range = BASE + offset..BASE + offset + size;
        self.tell(HeapChange::PagesFreed { range });
    }

    /// The bytes in a report, which the running total has to agree with.
    fn bytes(&self) -> u64 {
        let spaces = self.0.snapshot(Duration::ZERO).into_iter();
        let rows = spaces.flat_map(SpaceSnapshot::into_rows);
        let reported = rows.map(|row| row.totals.bytes).sum();
        assert_eq!(reported, self.0.kernel_bytes());
        reported
    }
}

#[test]
fn only_the_objects_that_a_census_shows_to_be_free_are_dropped() {
    let mut kernel = Kernel::new();
    // Each has a size of its own, so the total tells which are left.
    let [live, free, off_the_grid, slab_gone, not_looked_at] = [0, 192, 400, PAGE, 2 * PAGE];
    for (offset, size) in [
        (live, 1),
        (free, 2),
        (off_the_grid, 4),
        (slab_gone, 8),
        (not_looked_at, 16),
    ] {
        kernel.allocate(DENTRIES, offset, size);
    }
    kernel.allocate(LARGE_OBJECTS, 4 * PAGE, 32);
    kernel.allocate(PERCPU, 8 * PAGE, 64);
    kernel.allocate(PIPES, 9 * PAGE, PAGE);
    assert_eq!(kernel.0.slab_pages(), [BASE, BASE + PAGE, BASE + 2 * PAGE]);

    let mut census = SlabCensus::default();
    let objects = SlabPage::Objects {
        first: BASE,
        stride: 192,
    };
    census.pages.insert(BASE, objects);
    census
        .pages
        .extend([1, 4, 8, 9].map(|page| (BASE + page * PAGE, SlabPage::NoSlab)));
    census.free_objects.insert(BASE + free);
    kernel.0.drop_freed(&census);
    assert_eq!(kernel.bytes(), 1 + 16 + 32 + 64 + PAGE);

    kernel.free_pages(4 * PAGE, 4 * PAGE);
    let by_kind = kernel.0.kernel_bytes_by_kind();
    let kinds = [KernelKind::Slab, KernelKind::Percpu, KernelKind::Pages];
    assert_eq!(kinds.map(|kind| by_kind[&kind]), [17, 64, PAGE]);
}

proptest! {
    #![proptest_config(crate::seeded())]

    #[test]
    fn pages_can_be_freed_in_other_portions_than_they_came_in(
        steps in prop::collection::vec((any::<bool>(), 0..64usize, 0..6u32), 0..100),
    ) {
        let mut kernel = Kernel::new();
        let mut is_used = [false; 64];
        for (allocates, page, order) in steps {
            let count = 1 << order;
            let first = page / count * count;
            let pages = &mut is_used[first..first + count];
            if !allocates {
                kernel.free_pages(first as u64 * PAGE, count as u64 * PAGE);
                pages.fill(false);
            } else if !pages.contains(&true) {
                kernel.allocate(PIPES, first as u64 * PAGE, count as u64 * PAGE);
                pages.fill(true);
            }
            let used = is_used.iter().filter(|&&is_used| is_used).count() as u64;
            prop_assert_eq!(kernel.bytes(), used * PAGE);
        }
    }
}
