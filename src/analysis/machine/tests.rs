use super::*;
use proptest::prelude::*;
use std::path::PathBuf;

const MIB: u64 = 1 << 20;

/// A machine of 1,000 MiB, of which 50 are in no figure.
fn file(name: &str) -> String {
    match name {
        "meminfo" => {
            let lines = [
                ("MemTotal", 1000),
                ("MemFree", 300),
                ("Buffers", 10),
                ("Cached", 190),
                ("Shmem", 40),
                ("Active(file)", 150),
                ("AnonPages", 200),
                ("Slab", 200),
                ("KernelStack", 8),
                ("VmallocUsed", 30),
            ];
            let lines = lines.map(|(name, size)| format!("{name}:    {} kB\n", size << 10));
            return lines.concat() + "HugePages_Total:  7\n";
        }
        "zoneinfo" => "  cpu: 0\n     count:    4096\n     high:  9\n  cpu: 1\n     count: 1024\n",
        "slabinfo" => {
            "slabinfo - version: 2.1\n\
             # name <active_objs> : tunables <limit> : slabdata <active_slabs> <num_slabs>\n\
             dentry 9 9 192 21 1 : tunables 0 0 0 : slabdata 1 25600 0\n\
             kmalloc-cg-1k 9 9 1024 32 8 : tunables 0 0 0 : slabdata 1 1920 0\n\
             kmalloc-512 9 9 512 32 4 : tunables 0 0 0 : slabdata 1 1920 0\n"
        }
        "vmallocinfo" => {
            "0x1-0x2 9 copy_process+0x3/0x15 pages=2048 vmalloc N0=4\n\
             0x1-0x2 9 __bpf_map_area_alloc+0x3/0x15 pages=4096 vmalloc vpages N0=4\n\
             0x1-0x2 9 drive.isra.0+0x3/0x15 [driver] pages=1536 vmalloc N0=4\n\
             0x1-0x2 9 map_device+0x2b/0x80 phys=0xeec00000 ioremap\n"
        }
        _ => "",
    }
    .into()
}

fn holding(part: MemoryKind, mebibytes: u64, drawn: &[(Pool, u64)]) -> Holding {
    Holding {
        part,
        holder: MachineHolder::process(7, "found", mebibytes * MIB),
        drawn: drawn
            .iter()
            .map(|&(pool, size)| (pool, size * MIB))
            .collect(),
    }
}

/// Like `30: a 20, b 10`, in MiB.
fn summary(machine: &MachineUsage, kind: MemoryKind) -> String {
    let part = machine.parts.iter().find(|part| part.kind == kind).unwrap();
    let holders = part.holders.iter();
    let holders: Vec<_> = holders
        .map(|it| format!("{} {}", it.name, it.bytes / MIB))
        .collect();
    format!("{}: {}", part.bytes / MIB, holders.join(", "))
}

#[test]
fn what_a_holder_has_is_in_no_cache_and_no_other_part() {
    let holdings = vec![
        holding(Slab, 90, &[(Pool::Cache("dentry"), 90)]),
        holding(Sockets, 70, &[(Pool::Kmalloc(1000), 55)]),
        holding(Pipes, 25, &[]),
        holding(Vmalloc, 16, &[(Pool::BpfAreas, 16)]),
    ];
    let machine = account(&Counters::parse(file, 4096), holdings, 0);
    for (kind, expected) in [
        (
            Slab,
            "145: found 90, kmalloc-512 30, dentry 10, large kmalloc blocks 10, kmalloc-cg-1k 5",
        ),
        (Sockets, "70: found 70"),
        (Vmalloc, "22: found 16, drive 6"),
        (PageCache, "160: "),
        (Free, "320: "),
        (Unknown, "10: "),
    ] {
        assert_eq!(summary(&machine, kind), expected);
    }
}

#[test]
fn buffers_with_no_process_come_only_out_of_the_remainder() {
    let machine = account(&Counters::parse(file, 4096), Vec::new(), 80 * MIB);
    assert!(summary(&machine, Sockets).starts_with("50: TCP and UDP"));
    assert_eq!(summary(&machine, Free), "320: ");
}

#[test]
fn small_directories_add_up_in_their_parents() {
    let tally = |bytes| Tally { count: 1, bytes };
    let found = [("/a/b/c", 6), ("/a/b.d", 6), ("/a/b/e", 10), ("/f", 1)];
    let kept = roll_up(found.map(|(path, bytes)| (path.into(), tally(bytes))), 10);
    let kept: Vec<_> = kept
        .into_iter()
        .map(|(path, it)| (path, it.bytes))
        .collect();
    let expected = [("/a/b/e", 10), ("/a", 12), ("/", 1)];
    assert_eq!(
        kept,
        expected.map(|(path, bytes)| (PathBuf::from(path), bytes))
    );
}

#[test]
fn a_crowd_of_directories_is_one_holder_but_for_those_that_stand_out() {
    let directory = |name, bytes| (format!("/cache/{name}").into(), Tally { count: 1, bytes });
    let crowd = (0..100).map(|name| directory(name, if name == 7 { 500 } else { 10 }));
    let kept: Vec<_> = roll_up(crowd, 10)
        .into_iter()
        .map(|(path, it)| (path, it.bytes))
        .collect();
    assert_eq!(kept, [("/cache/7".into(), 500), ("/cache".into(), 990)]);
}

proptest! {
    #![proptest_config(crate::seeded())]

    #[test]
    fn the_parts_add_up_whatever_the_kernel_and_the_walks_say(
        changes in prop::collection::vec((0..80usize, "0|1|1099511627775|18446744073709551615|-1|x|"), 0..4),
        found in prop::collection::vec((0..4usize, 0..2000u64, 0..2000u64), 0..5),
        unowned in 0..2000 * MIB,
    ) {
        let digits = regex::Regex::new(" [0-9]+").unwrap();
        let mut index = 0..;
        let damaged = |name: &str| {
            let replace = |number: &regex::Captures<'_>| {
                let index = index.next();
                let change = changes.iter().find(|(place, _)| Some(*place) == index);
                change.map_or(number[0].into(), |(_, word)| format!(" {word}"))
            };
            digits.replace_all(&file(name), replace).into_owned()
        };
        let holdings = found.iter().map(|&(kind, size, drawn)| {
            holding([Slab, Sockets, Pipes, Shared][kind], size, &[(Pool::Kmalloc(size), drawn)])
        });
        let machine = account(&Counters::parse(damaged, 4096), holdings.collect(), unowned);
        prop_assert_eq!(machine.parts.len(), 14);
        prop_assert_eq!(machine.parts.iter().map(|it| it.bytes).sum::<u64>(), machine.total_bytes);
        for part in &machine.parts {
            prop_assert!(sum(&part.holders) <= part.bytes && part.reclaimable_bytes <= part.bytes);
        }
    }
}
