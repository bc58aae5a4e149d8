//! Memory, and what large heaps cost.

use crate::common::*;
use crate::overhead::nanoseconds;
use crate::race::at_most;
use nix::sys::signal::Signal;

/// The peak of the tool's resident memory, with a report made, plus what its maps hold.
fn peak_bytes(tool: &Running, log: &str) -> f64 {
    tool.signal(Signal::SIGUSR1);
    until("there is a report", || {
        std::fs::read(log).is_ok_and(|text| text.ends_with(b"\n"))
    });
    let mut maps = std::collections::HashMap::new();
    for entry in std::fs::read_dir(format!("/proc/{}/fdinfo", tool.pid())).unwrap() {
        let info = std::fs::read_to_string(entry.unwrap().path()).unwrap_or_default();
        let field = |name: &str| {
            info.lines()
                .find_map(|line| line.strip_prefix(name)?.trim().parse::<u64>().ok())
        };
        maps.extend(field("map_id:").zip(field("memlock:")));
    }
    (kibibytes(tool.pid(), "VmHWM") * 1024 + maps.values().sum::<u64>()) as f64
}

pub fn memory() {
    println!("\nmemory of a tool and its maps, on a small program (MiB)");
    for tool in [
        "malloc-stacks",
        "malloc-stacks --source calls",
        "mem-leak",
        "kmalloc-top",
        "pfaults",
        "mmfilepage",
    ] {
        let dir = scratch();
        let mut target = Gated::start(if tool == "kmalloc-top" {
            "@pages-glibc pipes 9"
        } else {
            "@heap-glibc chain"
        });
        let log = path_in(&dir, "log");
        let running = tracer(&format!("{tool} -o {log} -p {}", target.pid()));
        target.advance();
        at_most(tool, peak_bytes(&running, &log) / f64::from(1 << 20), 64.0);
    }

    println!("\nmem-leak on large heaps");
    let [small, large] = [1_000_000, 10_000_000].map(|blocks| {
        let dir = scratch();
        let mut target = Gated::start(&format!("@load-glibc loop_on_heap 1 1000000 {blocks}"));
        let log = path_in(&dir, "log.json");
        let tool = tracer(&format!("mem-leak --exact -o {log} -p {}", target.pid()));
        target.advance();
        target.advance();
        let bytes = peak_bytes(&tool, &log);
        assert_eq!(
            Report::parse(&std::fs::read_to_string(&log).unwrap())
                .lossless()
                .totals()
                .1,
            blocks + 1000
        );
        let time = nanoseconds(&target.finish());
        println!(
            "  {blocks} blocks: {:.0} MiB at the peak, and {time:.0} ns a pair",
            bytes / f64::from(1 << 20)
        );
        (bytes / blocks as f64, time)
    });
    at_most("the bytes a block at 10 million", large.0, 128.0);
    at_most(
        "a pair's cost at 10 million against 1 million",
        large.1 / small.1,
        1.5,
    );
}

pub fn pause() {
    println!("\nthe pause of --unreachable, on a list of 200-byte blocks (s)");
    let [quarter, whole] = [1_300_000, 5_200_000].map(|blocks| {
        let mut target = Gated::start(&format!("@load-glibc big_heap {blocks}"));
        let tool = tracer(&format!(
            "mem-leak --unreachable -f json -p {}",
            target.pid()
        ));
        target.advance();
        let report = tool.interrupt().report().lossless();
        assert_eq!(report.totals(), (100, 1));
        let pause = report["processes"][0]["paused_s"].as_f64().unwrap();
        println!(
            "  {blocks} blocks in {} MiB: {pause:.2}",
            kibibytes(target.pid(), "RssAnon") >> 10
        );
        pause
    });
    at_most("the pause for 1 GiB", whole, 2.0);
    println!(
        "  four times the heap takes {:.1} times as long",
        whole / quarter
    );
}
