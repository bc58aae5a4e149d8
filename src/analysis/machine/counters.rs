//! The kernel's own figures for the machine, from the text of their files in `/proc`.

use foldhash::HashMap;

/// A line of `/proc/slabinfo`.
#[derive(Default)]
pub struct SlabCache {
    pub name: String,
    /// The kernel merges caches that are alike, and lists them under the first one's name.
    pub aliases: Vec<String>,
    pub bytes: u64,
    pub is_reclaimable: bool,
}

#[derive(Default)]
pub struct Counters {
    meminfo: HashMap<String, u64>,
    /// Free pages that wait on the CPUs' own lists, which `MemFree` leaves out.
    pub free_on_cpus: u64,
    /// What zram and zswap keep their compressed pages in.
    pub zsmalloc: u64,
    /// What TCP and UDP have been charged for.
    pub internet_buffers: u64,
    pub caches: Vec<SlabCache>,
    /// The bytes that each function has from vmalloc.
    pub callers: HashMap<String, u64>,
}

/// No machine has more, and no sum of such figures overflows.
const MOST: u64 = 1 << 40;

fn number(word: &str) -> Option<u64> {
    word.parse().ok().filter(|&number| number < MOST)
}

/// Adds up the number after the word `key` in each line.
fn sum_after<'a>(key: &str, lines: impl Iterator<Item = &'a str>) -> u64 {
    let after = |line: &str| number(line.split_whitespace().skip_while(|it| *it != key).nth(1)?);
    lines.filter_map(after).sum::<u64>().min(MOST)
}

fn meminfo_line(line: &str) -> Option<(String, u64)> {
    let (name, value) = line.split_once(':')?;
    let kibibytes = number(value.trim().strip_suffix(" kB")?)?;
    Some((name.into(), kibibytes << 10))
}

/// `NAME active all size per-slab pages-per-slab : tunables ... : slabdata active all shared`
fn slabinfo_line(line: &str, page_size: u64) -> Option<SlabCache> {
    let (line, slabs) = line.rsplit_once(": slabdata")?;
    let mut words = line.rsplit_once(": tunables")?.0.split_whitespace();
    let pages_per_slab = number(words.next_back()?)?;
    words.nth_back(3)?;
    let pages = pages_per_slab.checked_mul(number(slabs.split_whitespace().nth(1)?)?)?;
    Some(SlabCache {
        name: words.collect::<Vec<_>>().join(" "),
        bytes: pages.min(MOST) * page_size,
        ..SlabCache::default()
    })
}

/// `START-END size caller+0x1/0x2 [module] pages=N vmalloc`. Other lines only map what is there.
fn vmallocinfo_line(line: &str) -> Option<(&str, u64)> {
    let mut words = line.split_whitespace().skip(2).peekable();
    let caller = words.peek().filter(|it| !it.starts_with("pages="));
    let caller = caller.map_or("[no caller]", |it| {
        it.split(['+', '.']).next().unwrap_or(it)
    });
    let pages = words.find_map(|word| number(word.strip_prefix("pages=")?))?;
    words
        .any(|word| word == "vmalloc")
        .then_some((caller, pages))
}

impl Counters {
    /// `read` gets a file's name under `/proc`. One that cannot be read is empty.
    pub fn parse(mut read: impl FnMut(&str) -> String, page_size: u64) -> Self {
        // These two come first and together, since pages move between them all the time.
        let meminfo = read("meminfo").lines().filter_map(meminfo_line).collect();
        let free_on_cpus = sum_after("count:", read("zoneinfo").lines()) * page_size;
        let mut callers = HashMap::<String, u64>::default();
        for (caller, pages) in read("vmallocinfo").lines().filter_map(vmallocinfo_line) {
            let bytes = callers.entry(caller.into()).or_default();
            *bytes = bytes.saturating_add(pages * page_size);
        }
        let slabinfo = read("slabinfo");
        let caches = slabinfo.lines();
        Self {
            meminfo,
            free_on_cpus,
            zsmalloc: sum_after("nr_zspages", read("vmstat").lines()) * page_size,
            internet_buffers: sum_after("mem", read("net/sockstat").lines()) * page_size,
            caches: caches
                .filter_map(|line| slabinfo_line(line, page_size))
                .collect(),
            callers,
        }
    }

    /// The sum of some lines of `/proc/meminfo`, in bytes. One that this kernel lacks is 0.
    pub fn meminfo(&self, names: &[&str]) -> u64 {
        names
            .iter()
            .filter_map(|name| self.meminfo.get(*name))
            .sum()
    }
}
