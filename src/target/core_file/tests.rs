use super::*;
use crate::image::{PageMap, WordReader, field};
use object::elf;
use proptest::prelude::*;

/// These count pages.
const PROGRAM: u64 = 0x100;
const HEAP: u64 = 0x200;
const LEFT_OUT: u64 = 0x300;
const STACK: u64 = 0x400;
const BUILD_ID: [u8; 4] = [0xab, 0xcd, 0xef, 0x01];

fn page(number: u64) -> u64 {
    number * procfs::page_size()
}

fn bytes_of(words: &[u64]) -> Vec<u8> {
    words.iter().flat_map(|word| word.to_le_bytes()).collect()
}

fn note(name: &[u8], kind: elf::NoteType, bytes: &[u8]) -> Vec<u8> {
    let sizes = [name.len() as u32 + 1, bytes.len() as u32, kind.0];
    let mut note = sizes.map(u32::to_le_bytes).concat();
    for part in [&[name, b"\0"].concat()[..], bytes] {
        note.extend(part);
        note.resize(note.len().next_multiple_of(4), 0);
    }
    note
}

/// Each segment is its type, its flags, its offset, its address, and its sizes in the file and in
/// memory.
fn elf_headers(kind: elf::FileType, segments: &[[u64; 6]]) -> Vec<u8> {
    let identity = u64::from_le_bytes(*b"\x7fELF\x02\x01\x01\0");
    let kinds = u64::from(kind.0) | u64::from(dumped::MACHINE.0) << 16 | 1 << 32;
    let sizes = 64 << 32 | 56 << 48;
    let mut words = vec![identity, 0, kinds, 0, 64, 0, sizes, segments.len() as u64];
    for &[kind, flags, offset, address, in_file, in_memory] in segments {
        words.extend([
            kind | flags << 32,
            offset,
            address,
            0,
            in_file,
            in_memory,
            4,
        ]);
    }
    bytes_of(&words)
}

/// A page of headers, and some code.
fn program(build_id: [u8; 4], code: u8) -> Vec<u8> {
    let id = note(b"GNU", elf::NT_GNU_BUILD_ID, &build_id);
    let notes = [4, 4, 176, 176, id.len() as u64, id.len() as u64];
    let mut bytes = elf_headers(elf::ET_DYN, &[[1, 5, 0, 0, page(2), page(2)], notes]);
    bytes.extend(id);
    bytes.resize(page(1) as usize, 0);
    bytes.resize(page(1) as usize + 100, code);
    bytes
}

/// As the kernel writes it. Of the heap's four pages, the first has data, the second zeros, the
/// third a hole and the last data.
fn pieces() -> Vec<(u64, Vec<u8>)> {
    let auxv = [
        [libc::AT_PAGESZ, page(1)],
        [libc::AT_ENTRY, page(PROGRAM + 1)],
        [libc::AT_RANDOM, page(STACK) + 512],
        [0, 0],
    ];
    let auxv = auxv.as_flattened();
    let mut process = [0; 136];
    process[24] = 77;
    process[40..43].copy_from_slice(b"app");
    let mut files = bytes_of(&[1, page(1), page(PROGRAM), page(PROGRAM + 2), 0]);
    files.extend(b"/opt/app\0");
    let notes = [
        note(b"CORE", elf::NT_PRSTATUS, &[1; 400]),
        note(b"CORE", elf::NT_PRPSINFO, &process),
        note(b"CORE", elf::NT_AUXV, &bytes_of(auxv)),
        note(b"CORE", elf::NT_FILE, &files),
    ]
    .concat();
    let segments = [
        [4, 0, 344, 0, notes.len() as u64, 0],
        [1, 5, page(2), page(PROGRAM), page(1), page(2)],
        [1, 6, page(3), page(HEAP), page(4), page(4)],
        [1, 6, page(7), page(LEFT_OUT), 0, page(3)],
        [1, 6, page(7), page(STACK), page(1), page(1)],
    ];
    let one_page = page(1) as usize;
    let argument = page(STACK) + 600;
    let mut stack = bytes_of(&[&[9, 9, 1, argument, 0, argument, 0], auxv].concat());
    stack.resize(one_page, 0);
    vec![
        (0, [elf_headers(elf::ET_CORE, &segments), notes].concat()),
        (page(2), program(BUILD_ID, 0)[..one_page].into()),
        (page(3), [vec![3; one_page], vec![0; one_page]].concat()),
        (page(6), vec![6; one_page]),
        (page(7), stack),
    ]
}

fn open_in(dir: &Path, pieces: &[(u64, Vec<u8>)], length: u64) -> Result<Core> {
    let path = dir.join("core");
    let file = File::create(&path).unwrap();
    for (offset, bytes) in pieces {
        file.write_all_at(bytes, *offset).unwrap();
    }
    file.set_len(length).unwrap();
    Core::open(&path, &Places::new(&path, Some(&dir.join("root")), &[]))
}

fn open(pieces: &[(u64, Vec<u8>)], length: u64) -> Result<Core> {
    open_in(tempfile::tempdir().unwrap().path(), pieces, length)
}

#[test]
fn a_mapping_between_a_files_segments_is_not_its_zeroed_data() {
    for (data, missing) in [(LEFT_OUT, 0), (LEFT_OUT + 16, page(3))] {
        let code = [1, 5, 0, 0, page(2), page(2)];
        let zeroed = [1, 6, 0, page(data - PROGRAM), 0, page(3)];
        let mut pieces = pieces();
        pieces[1].1 = elf_headers(elf::ET_DYN, &[code, zeroed]);
        assert_eq!(open(&pieces, page(8)).unwrap().missing_bytes(), missing);
    }
}

#[test]
fn a_core_has_the_mappings_and_the_memory_of_its_process() {
    let core = open(&pieces(), page(8)).unwrap();
    let summary = core.summary().unwrap();
    assert_eq!(
        (summary.pid, &*summary.comm, summary.threads),
        (77, "app", 1)
    );
    assert_eq!(core.program().unwrap(), Path::new("/opt/app"));
    assert_eq!(core.stack_start(), Some(page(STACK) + 16));
    let mappings = core.exact_mappings().unwrap();
    let paths: Vec<_> = mappings.iter().map(|it| from_bytes(&it.path)).collect();
    assert_eq!(paths, ["/opt/app", "[heap]", "", "[stack]"]);
    assert_eq!(&mappings[0].permissions, b"r-xp");

    let mut reader = WordReader::of(&core).unwrap();
    let words = [0, 1, 2, 3].map(|index| reader.word(page(HEAP + index)).unwrap() as u8);
    assert_eq!(words, [3, 0, 0, 6]);
    assert!(reader.word(page(LEFT_OUT)).is_err());
    assert_eq!(core.read_some(page(LEFT_OUT), &mut [0; 8]), 0);
    assert_eq!(core.missing_bytes(), page(3));
}

#[test]
fn a_page_of_zeros_is_resident_only_where_the_holes_can_be_believed() {
    let resident = |pieces: &[(u64, Vec<u8>)]| {
        let core = open(pieces, page(8)).unwrap();
        let heap = &core.detailed_mappings().unwrap()[1];
        (core.knows_what_was_resident(), field(heap, "Rss"))
    };
    let mut pieces = pieces();
    assert_eq!(resident(&pieces), (true, page(3)));
    pieces.push((page(5), vec![0; page(1) as usize]));
    assert_eq!(resident(&pieces), (false, page(2)));
}

#[test]
fn what_is_cut_off_is_unreadable_and_not_zero() {
    let core = open(&pieces(), page(4) + 100).unwrap();
    assert_eq!(core.truncation(), Some((page(4) + 100, page(8))));
    let mut bytes = vec![0; page(4) as usize];
    assert_eq!(core.read_some(page(HEAP), &mut bytes) as u64, page(1));
    let mut reader = WordReader::of(&core).unwrap();
    for number in [HEAP + 1, HEAP + 2, STACK] {
        assert!(reader.word(page(number)).is_err());
    }
    assert_eq!(core.missing_bytes(), page(3 + 3 + 1));
}

#[test]
fn a_file_is_used_only_if_it_has_the_build_id() {
    let code_with = |files: &[(&str, Vec<u8>)]| {
        let dir = tempfile::tempdir().unwrap();
        for (name, bytes) in files {
            let path = dir.path().join(name);
            std::fs::create_dir_all(path.parent().unwrap()).unwrap();
            std::fs::write(path, bytes).unwrap();
        }
        let core = open_in(dir.path(), &pieces(), page(8)).unwrap();
        let mut code = [9; 200];
        let is_found = core.read_some(page(PROGRAM + 1), &mut code) == code.len();
        assert!(!is_found || code[100..] == [0; 100]);
        assert_eq!(core.files_not_found().is_empty(), is_found);
        is_found.then_some(code[0])
    };
    let other = ("root/opt/app", program([9; 4], 1));
    assert_eq!(code_with(std::slice::from_ref(&other)), None);
    for place in ["root/opt/app", "app", "root/usr/lib/.build-id/ab/cdef01"] {
        assert_eq!(
            code_with(&[other.clone(), (place, program(BUILD_ID, 2))]),
            Some(2)
        );
    }
}

proptest! {
    #![proptest_config(crate::seeded())]

    #[test]
    fn a_damaged_core_is_refused_or_can_be_read_throughout(
        changes in prop::collection::vec(
            (0..2usize, 0..1200usize, prop_oneof![any::<u64>(), 0..300u64, (0..64u32).prop_map(|bit| 1 << bit), Just(u64::MAX)]),
            1..4,
        ),
        pages in 0..24u64,
    ) {
        let mut pieces = pieces();
        for (piece, offset, word) in changes {
            let bytes = &mut pieces[piece].1;
            let offset = offset % [bytes.len() - 8, 200][piece] / 4 * 4;
            bytes[offset..offset + 8].copy_from_slice(&word.to_le_bytes());
        }
        if let Ok(core) = open(&pieces, page(pages.min(8))) {
            core.stack_start();
            let page_map = PageMap::of(&core).unwrap();
            for mapping in core.detailed_mappings().unwrap() {
                let (start, end) = mapping.address;
                let mut bytes = vec![0; (end - start).min(page(8)) as usize];
                let read = core.read_some(start, &mut bytes) as u64;
                let missing = page_map.runs(start..start + bytes.len() as u64, Page::is_swapped).unwrap();
                prop_assert!(missing.iter().all(|run| run.start >= start + read));
                prop_assert!(field(&mapping, "Rss") <= page(8));
            }
        }
    }
}
