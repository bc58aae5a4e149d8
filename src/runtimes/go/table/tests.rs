use super::*;
use crate::runtimes::go::blocks::Laid;
use proptest::prelude::*;

pub const TEXT: u64 = 0x1000;

/// Two functions of 32 bytes each. From its byte 8 to 16, `main.outer` has `main.inner` inlined,
/// which it calls at its byte 4. It has a frame of 24 bytes from there on. The second function is
/// the outermost of a stack.
pub fn sample(release: u32) -> (Module, Laid) {
    let module = Module {
        release,
        quantum: 1,
        names: 0x100,
        units: 0x180,
        files: 0x1c0,
        values: 0x200,
        functions: 0x300,
        index: 0x280,
        count: 2,
        text: TEXT,
        function_data: 0x500,
    };
    let mut file = Laid::default();
    let mut put = |address, numbers: &[u32]| {
        let bytes: Vec<u8> = numbers.iter().flat_map(|it| it.to_le_bytes()).collect();
        file.put(address, &bytes);
    };
    put(module.index, &[0, 0, 32, 0x100, 64, 0]);
    put(module.units, &[0, 5]);
    let fixed = module.record_bytes();
    put(0x300, &[0, 0, 0, 0, 1, 0x10, 0x20, 3, 0]);
    put(0x300 + fixed - 4, &[4 << 24, 0, 0, 0x30, 0, 0, 0, 0]);
    put(0x400, &[32, 22, 0, 0, 0x40, 0x40, 0x40, 0, 0]);
    put(0x400 + fixed - 4, &[1 << 8]);
    put(0x500 + if release >= 20 { 4 } else { 12 }, &[11, 4]);
    file.put(module.names, b"main.outer\0main.inner\0runtime.goexit\0");
    file.put(module.files, b"a.go\0b.go\0");
    file.put(0x201, &[2, 4, 48, 28, 0]);
    file.put(0x210, &[2, 8, 2, 8, 1, 16, 0]);
    file.put(0x220, &[22, 8, 0xc8, 1, 8, 0xc5, 1, 16, 0]);
    file.put(0x230, &[0, 8, 2, 8, 1, 16, 0]);
    file.put(0x240, &[2, 32, 0]);
    (module, file)
}

pub fn sample_table(release: u32) -> Table<'static> {
    let (module, file) = sample(release);
    Table::new(module, Blocks::new(file))
}

#[test]
fn an_address_has_its_inlined_calls_and_their_lines() {
    for release in [19, 20] {
        let table = sample_table(release);
        let at = |offset| -> Vec<String> {
            let places = table.places_at(TEXT + offset).into_iter();
            let text = |it: Place| Some(format!("{} {}:{}", it.function?, it.file?, it.line?));
            places.filter_map(text).collect()
        };
        assert_eq!(at(7), ["main.outer a.go:10"]);
        assert_eq!(at(8), ["main.inner b.go:110", "main.outer a.go:10"]);
        assert_eq!(at(16), ["main.outer a.go:11"]);
        assert!(at(64).is_empty() && table.places_at(TEXT - 1).is_empty());
        assert_eq!(table.inlining_callers(TEXT + 9), [TEXT + 4]);

        let functions: Vec<_> = table.functions().collect();
        let sizes: Vec<_> = table.frame_sizes(&functions[0]).collect();
        assert_eq!(sizes, [(TEXT..TEXT + 4, 0), (TEXT + 4..TEXT + 32, 24)]);
        assert!(!table.is_outermost(&functions[0]) && table.is_outermost(&functions[1]));
    }
}

proptest! {
    #![proptest_config(crate::seeded())]

    #[test]
    fn a_damaged_table_gives_bounded_answers(
        release in 19..21u32,
        damage in prop::collection::vec((0x100..0x520u64, any::<u8>()), 1..40),
    ) {
        let (module, mut file) = sample(release);
        for (address, byte) in damage {
            file.put(address, &[byte]);
        }
        let table = Table::new(module, Blocks::new(file));
        for address in TEXT..TEXT + 70 {
            prop_assert!(table.places_at(address).len() <= MOST_INLINED_CALLS + 1);
        }
        for function in table.functions() {
            for (code, _) in table.frame_sizes(&function) {
                prop_assert!(function.code.start <= code.start && code.end <= function.code.end);
            }
        }
    }
}
