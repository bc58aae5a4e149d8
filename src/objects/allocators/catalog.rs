//! The standard allocator functions, and the form in which each allocator adds its own.
//!
//! Each row is a signature, in the notation of `signature.rs`, and the names that have it. A
//! signature is a kind, then a word for each argument: `size`, `count` (multiplies the size),
//! `ptr`, or `_`. A kind ending in `!` may throw or longjmp.

/// A signature, and lists of parts. A name is a stem from the first list, then any ending from each
/// other in turn.
pub type Forms = &'static [(&'static str, &'static [&'static [&'static str]])];
pub type Rows = &'static [(&'static str, &'static str)];

/// These names are also looked for after each family's prefixes.
pub const FUNCTIONS: Rows = &[
    ("alloc(size)", "malloc valloc pvalloc"),
    ("alloc(count,size)", "calloc"),
    ("alloc(_,size)", "memalign aligned_alloc"),
    ("alloc-into(ptr,_,size)", "posix_memalign"),
    ("realloc(ptr,size)", "realloc"),
    ("realloc(ptr,count,size)", "reallocarray recalloc"),
    ("realloc-or-free(ptr,size)", "reallocf"),
    (
        "free(ptr)",
        "free cfree vfree free_sized free_aligned_sized",
    ),
    ("measure(ptr)", "malloc_usable_size malloc_size usable_size"),
];

/// Functions that usually call one of the others, as the C library's `strdup` does. They are probed
/// only in a file that has an allocator, and only where they take a block by themselves. They too
/// may have a prefix.
pub const WRAPPERS: Rows = &[
    ("alloc-string(string)", "strdup"),
    ("alloc-string(string,limit)", "strndup"),
    ("realloc-into(ptr,count,size)", "reallocarr"),
];

/// What an allocator that replaces the C library's defines, to catch that library's own calls. In
/// glibc they are aliases, and in musl the inner workings of the public functions.
pub const OVERRIDES: Rows = &[
    ("alloc(size)", "__libc_malloc __libc_valloc __libc_pvalloc"),
    ("alloc(count,size)", "__libc_calloc"),
    ("alloc(_,size)", "__libc_memalign"),
    ("alloc-into(ptr,_,size)", "__posix_memalign"),
    ("realloc(ptr,size)", "__libc_realloc"),
    ("free(ptr)", "__libc_free __libc_cfree"),
];

/// These take no prefix.
pub const EXACT: Rows = &[
    ("alloc(_,size)", "malloc_zone_malloc malloc_zone_valloc"),
    ("alloc(_,count,size)", "malloc_zone_calloc"),
    ("alloc(_,_,size)", "malloc_zone_memalign"),
    ("realloc(_,ptr,size)", "malloc_zone_realloc"),
    ("free(_,ptr)", "malloc_zone_free"),
];

/// Functions that come in many forms.
pub const FORMS: Forms = &[
    (
        "alloc!(size)",
        &[
            &["_Znwm", "_Znam"],
            OPERATOR_ENDINGS,
            &["", "12__hot_cold_t", "N8tcmalloc10hot_cold_tE"],
        ],
    ),
    (
        "free(ptr)",
        &[
            &["_ZdlPv", "_ZdaPv", "_ZdlPvm", "_ZdaPvm"],
            OPERATOR_ENDINGS,
        ],
    ),
    (
        "alloc!(size)",
        &[
            &[
                "__size_returning_new",
                "tcmalloc_size_returning_operator_new",
            ],
            &["", "_aligned"],
            &["", "_hot_cold"],
            &["", "_nothrow"],
        ],
    ),
];
const OPERATOR_ENDINGS: &[&str] = &[
    "",
    "RKSt9nothrow_t",
    "St11align_val_t",
    "St11align_val_tRKSt9nothrow_t",
];

/// How the names end by which Rust code reaches a global allocator in another file, such as a
/// shared `libstd`.
pub const RUST_IMPORTS: &[&str] = &[
    "__rust_alloc",
    "__rust_alloc_zeroed",
    "__rust_realloc",
    "__rdl_alloc",
    "__rdl_alloc_zeroed",
    "__rdl_realloc",
];

/// Clang's `-fsanitize=alloc-token` calls a standard function by its name after this, and maybe a
/// number.
pub const TOKEN_PREFIX: &str = "__alloc_token_";

/// One allocator's names. Each folder of `crate::allocators` has one.
#[derive(Clone, Copy, Default)]
pub struct Family {
    pub name: &'static str,
    /// The symbols that give it away. A `*` stands for any start or any end.
    pub symbols: &'static [&'static str],
    /// It is part of a C library, and so `OVERRIDES` are its own aliases or inner workings.
    pub is_c_library: bool,
    /// A prefix counts only if the file has both a way to allocate and a way to free under it.
    pub prefixes: &'static [&'static str],
    /// For an allocator that can be built with any prefix: whatever comes before one of these names
    /// is taken for one.
    pub names_after_any_prefix: &'static [&'static str],
    /// What it adds to `FUNCTIONS`.
    pub functions: Rows,
    /// What it adds to `WRAPPERS`.
    pub wrappers: Rows,
    /// What it adds to `EXACT`.
    pub exact: Rows,
    /// More of those, which it has once after each of these starts.
    pub exact_after: (&'static [&'static str], Rows),
    /// Functions that are an allocator only in the releases that lack this symbol.
    pub until_symbol: Option<(&'static str, Rows)>,
}
