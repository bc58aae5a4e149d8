//! The allocator functions that are known by name. A new allocator is a few rows here.
//!
//! Each row is a signature, in the notation of `signature.rs`, and the names that have it. A signature is a kind, then
//! a word for each argument: `size`, `count` (multiplies the size), `ptr`, or `_`. A kind ending in `!` may throw or
//! longjmp.

pub type Rows = &'static [(&'static str, &'static str)];

/// These names are also looked for after each of the prefixes below.
pub const FUNCTIONS: Rows = &[
    ("alloc(size)", "malloc valloc pvalloc mallocx malloc_skip_new_handler"),
    ("alloc(count,size)", "calloc"),
    ("alloc(_,size)", "memalign aligned_alloc"),
    ("alloc-into(ptr,_,size)", "posix_memalign allocm"),
    ("realloc(ptr,size)", "realloc rallocx"),
    ("realloc(ptr,count,size)", "reallocarray recalloc"),
    ("realloc-or-free(ptr,size)", "reallocf"),
    ("realloc-into(ptr,_,size)", "rallocm"),
    ("resize(ptr,size)", "xallocx"),
    ("free(ptr)", "free cfree vfree dallocx dallocm sdallocx sdallocx_noflags free_sized free_aligned_sized"),
    ("measure(ptr)", "malloc_usable_size malloc_size sallocx usable_size"),
];

/// A prefix counts only if the file has both a way to allocate and a way to free under it.
/// Any prefix of `mallocx` or `sdallocx` is added, since jemalloc can be built with any.
pub const PREFIXES: &[&str] = &["je_", "_rjem_", "tc_", "mi_", "dl", "rp", "sn_"];

/// Functions that usually call one of the others, as the C library's `strdup` does. They are probed only in a file
/// that has an allocator, and only where they take a block by themselves. They too may have a prefix.
pub const WRAPPERS: Rows = &[
    ("alloc-string(string)", "strdup mi_mbsdup"),
    ("alloc-string(string,limit)", "strndup"),
    ("alloc-string(_,string)", "mi_heap_strdup mi_theap_strdup"),
    ("alloc-string(_,string,limit)", "mi_heap_strndup mi_theap_strndup"),
    ("alloc-string(string,buffer)", "mi_realpath"),
    ("alloc-string(_,string,buffer)", "mi_heap_realpath"),
    ("realloc-into(ptr,count,size)", "reallocarr"),
    ("alloc(size)", "g_slice_alloc0 g_slice_copy"),
    // Releases of mimalloc differ in the width of a character, and in the order of the last one's arguments.
    ("unreadable(_)", "mi_wcsdup mi_dupenv_s _aligned_malloc"),
];

/// What an allocator that replaces the C library's defines, to catch that library's own calls. In glibc they are
/// aliases, and in musl the inner workings of the public functions.
pub const OVERRIDES: Rows = &[
    ("alloc(size)", "__libc_malloc __libc_valloc __libc_pvalloc"),
    ("alloc(count,size)", "__libc_calloc"),
    ("alloc(_,size)", "__libc_memalign"),
    ("alloc-into(ptr,_,size)", "__posix_memalign"),
    ("realloc(ptr,size)", "__libc_realloc"),
    ("free(ptr)", "__libc_free __libc_cfree"),
];

/// GLib carves these out of slabs of its own. From 2.76 it hands each on to `malloc`.
pub const SLICES: Rows = &[
    ("alloc(size)", "g_slice_alloc"),
    ("free(_,ptr)", "g_slice_free1"),
    ("free-chain(_,ptr,link)", "g_slice_free_chain_with_offset"),
];
pub const NEW_IN_GLIB_2_76: &str = "g_string_free_and_steal";

/// Names that only one library has.
pub const EXACT: Rows = &[
    ("alloc(_,size)", "malloc_zone_malloc malloc_zone_valloc"),
    ("alloc(_,count,size)", "malloc_zone_calloc"),
    ("alloc(_,_,size)", "malloc_zone_memalign"),
    ("realloc(_,ptr,size)", "malloc_zone_realloc"),
    ("free(_,ptr)", "malloc_zone_free"),
    // The tcmalloc of gperftools
    ("alloc!(size)", "tc_new tc_newarray tc_new_nothrow tc_newarray_nothrow tc_new_aligned tc_newarray_aligned"),
    ("alloc!(size)", "tc_new_aligned_nothrow tc_newarray_aligned_nothrow"),
    ("free(ptr)", "tc_delete tc_deletearray tc_delete_sized tc_deletearray_sized tc_delete_aligned"),
    ("free(ptr)", "tc_deletearray_aligned tc_delete_sized_aligned tc_deletearray_sized_aligned"),
    ("free(ptr)", "tc_delete_nothrow tc_deletearray_nothrow tc_delete_aligned_nothrow tc_deletearray_aligned_nothrow"),
    // Google's tcmalloc. The rest of its TCMallocInternal names are aliases of the standard ones.
    ("alloc(size)", "alloc_at_least TCMallocInternalAllocAtLeast"),
    ("alloc(_,size)", "aligned_alloc_at_least TCMallocInternalAlignedAllocAtLeast"),
    ("measure(ptr)", "MallocExtension_Internal_GetAllocatedSize"),
    // snmalloc's interface for Rust
    ("alloc(_,size)", "sn_rust_alloc sn_rust_alloc_zeroed"),
    ("realloc(ptr,_,_,size)", "sn_rust_realloc"),
    ("free(ptr)", "sn_rust_dealloc"),
    ("measure(ptr)", "sn_rust_usable_size"),
    // mimalloc
    ("alloc(size)", "mi_malloc_small mi_zalloc mi_zalloc_small mi_malloc_aligned mi_malloc_aligned_at"),
    ("alloc(size)", "mi_zalloc_aligned mi_zalloc_aligned_at mi_malloc_reserve mi_zalloc_reserve"),
    ("alloc(size)", "mi_umalloc mi_umalloc_small mi_umalloc_aligned mi_uzalloc mi_uzalloc_small mi_uzalloc_aligned"),
    ("alloc(count,size)", "mi_mallocn mi_calloc_aligned mi_calloc_aligned_at mi_ucalloc"),
    ("alloc-words(size)", "mi_wmalloc_small mi_wzalloc_small"),
    ("alloc!(size)", "mi_new mi_new_aligned mi_new_nothrow mi_new_aligned_nothrow"),
    ("alloc!(count,size)", "mi_new_n"),
    ("realloc(ptr,size)", "mi_rezalloc mi_realloc_aligned mi_realloc_aligned_at mi_rezalloc_aligned"),
    ("realloc(ptr,size)", "mi_rezalloc_aligned_at mi_urealloc mi_urealloc_aligned mi_expand mi__expand"),
    ("realloc(ptr,_,size)", "mi_rezalloc_sized mi_rezalloc_aligned_sized mi_rezalloc_aligned_at_sized"),
    ("realloc(ptr,count,size)", "mi_reallocn mi_recalloc_aligned mi_recalloc_aligned_at"),
    ("realloc(ptr,count,size)", "mi_aligned_recalloc mi_aligned_offset_recalloc"),
    ("realloc(ptr,_,count,size)", "mi_recalloc_sized mi_recalloc_aligned_sized mi_recalloc_aligned_at_sized"),
    ("realloc!(ptr,size)", "mi_new_realloc"),
    ("realloc!(ptr,count,size)", "mi_new_reallocn"),
    ("free(ptr)", "mi_free_size mi_free_size_aligned mi_free_sized_aligned mi_free_aligned mi_ufree"),
    ("free(ptr)", "mi_free_small mi_free_small_nonnull mi_free_small_local mi_free_small_local_nonnull"),
    ("free-all(_)", "mi_heap_destroy mi_subproc_destroy"),
];

/// mimalloc has these for a heap, and from release 3 for one thread's part of a heap.
pub const HEAP_PREFIXES: [&str; 2] = ["mi_heap_", "mi_theap_"];
pub const OF_HEAPS: Rows = &[
    ("alloc(_,size)", "malloc malloc_small malloc_aligned malloc_aligned_at malloc_reserve"),
    ("alloc(_,size)", "zalloc zalloc_small zalloc_aligned zalloc_aligned_at zalloc_reserve"),
    ("alloc(_,count,size)", "calloc mallocn calloc_aligned calloc_aligned_at"),
    ("alloc-words(_,size)", "wmalloc_small wzalloc_small"),
    ("alloc!(_,size)", "alloc_new alloc_new_nothrow"),
    ("alloc!(_,count,size)", "alloc_new_n"),
    ("realloc(_,ptr,size)", "realloc realloc_aligned realloc_aligned_at rezalloc rezalloc_aligned rezalloc_aligned_at"),
    ("realloc(_,ptr,_,size)", "rezalloc_sized rezalloc_aligned_sized rezalloc_aligned_at_sized"),
    ("realloc(_,ptr,count,size)", "reallocn recalloc recalloc_aligned recalloc_aligned_at"),
    ("realloc(_,ptr,_,count,size)", "recalloc_sized recalloc_aligned_sized recalloc_aligned_at_sized"),
    ("realloc-or-free(_,ptr,size)", "reallocf"),
];

/// Functions that come in many forms. A name is a stem, then any of the endings of each list in turn.
pub const FORMS: [(&str, &[&[&str]]); 3] = [
    ("alloc!(size)", &[&["_Znwm", "_Znam"], OPERATOR_ENDINGS, &["", "12__hot_cold_t", "N8tcmalloc10hot_cold_tE"]]),
    ("free(ptr)", &[&["_ZdlPv", "_ZdaPv", "_ZdlPvm", "_ZdaPvm"], OPERATOR_ENDINGS]),
    (
        "alloc!(size)",
        &[
            &["__size_returning_new", "tcmalloc_size_returning_operator_new"],
            &["", "_aligned"],
            &["", "_hot_cold"],
            &["", "_nothrow"],
        ],
    ),
];
const OPERATOR_ENDINGS: &[&str] = &["", "RKSt9nothrow_t", "St11align_val_t", "St11align_val_tRKSt9nothrow_t"];

/// How the names end by which Rust code reaches a global allocator in another file, such as a shared `libstd`.
pub const RUST_IMPORTS: &[&str] =
    &["__rust_alloc", "__rust_alloc_zeroed", "__rust_realloc", "__rdl_alloc", "__rdl_alloc_zeroed", "__rdl_realloc"];

/// Clang's `-fsanitize=alloc-token` calls a standard function by its name after this, and maybe a number.
pub const TOKEN_PREFIX: &str = "__alloc_token_";

/// Allocators by the symbols that give each away, in the order in which they overrule one another. A `*` stands for
/// any start or any end. The first two come early because they offer parts of jemalloc's interface.
pub const FAMILIES: &[(&str, &[&str])] = &[
    ("Google tcmalloc", &["TCMallocInternalMalloc", "MallocExtension_Internal_*"]),
    ("snmalloc", &["*__malloc_end_pointer", "sn_rust_alloc", "_ZN8snmalloc*"]),
    ("jemalloc", &["*mallocx", "*je_sdallocx", "_rjem_*"]),
    ("tcmalloc", &["tc_malloc"]),
    ("mimalloc", &["mi_malloc", "mi_malloc_aligned", "mi_free"]),
    ("glibc", &["__malloc_fork_lock_parent", "_int_malloc", "gnu_get_libc_version"]),
    ("musl", &["__libc_malloc_impl", "_dlstart", "__dls2b", "__simple_malloc"]),
    ("GLib slices", &["g_slice_alloc"]),
    ("a Rust global allocator", &["*__rust_alloc"]),
];
