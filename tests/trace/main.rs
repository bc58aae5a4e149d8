//! The tools on workloads whose answer is known. These need root. tests/in-guests.txt says which
//! also run in guests.

#[path = "../common/mod.rs"]
mod common;

mod accounting;
mod allocators;
mod catalog;
mod cores;
mod debug_files;
mod explain;
mod explain_again;
mod explain_jemalloc;
mod failures;
mod fleet;
mod gate;
mod generated;
mod go;
mod growth;
mod handover;
mod harm;
mod holders;
mod holding;
mod in_process;
mod java;
mod journal;
mod kernel;
mod leak_or_cache;
mod live;
mod long_run;
mod names;
mod node;
mod old_kernels;
mod pages;
mod patching;
mod processes;
mod python;
mod repeats;
mod running;
mod runtimes;
mod stub;
mod timeline;
mod unwinding;
mod without_bpf;
