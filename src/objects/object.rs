//! One file of code, parsed once for every process that maps it.

use super::CodeTables;
use super::allocators::{Plan, Policy, Pools};
use super::elf::Image;
use super::symbols::DebugFiles;
use super::unwind::{Rules, Table};
use crate::files::Root;
use crate::model::Region;
use foldhash::HashMap;
use std::any::Any;
use std::ops::Range;
use std::os::unix::fs::MetadataExt;
use std::sync::{Arc, OnceLock};

pub type Objects = HashMap<Region, Arc<Object>>;

#[derive(Default)]
pub struct Object {
    /// As its process spells it.
    pub path: Vec<u8>,
    pub root: Option<Arc<Root>>,
    /// None if it is not an ELF file, or is unreadable.
    pub image: Option<Image>,
    /// Why some of it could not be used.
    pub damage: Option<String>,
    pub table: Table,
    pub plan: Arc<Plan>,
    /// It has LeakSanitizer, which stops the process's threads with ptrace.
    pub has_leak_sanitizer: bool,
    /// See `is_loader`.
    pub has_loaders_symbols: bool,
    pub runtime: Option<RuntimeBuild>,
}

/// One build of a language's runtime.
pub struct RuntimeBuild {
    pub name: &'static str,
    /// What that runtime's own code has read from the file, such as the layout of its structures.
    pub details: Box<dyn Any + Send + Sync>,
    /// The addresses of the file's code whose frames the runtime steps through. They get no rules.
    pub generated_code: Vec<Range<u64>>,
    /// Found when they are first asked for.
    pub pools: OnceLock<Option<Result<Arc<Pools>, String>>>,
    pub tables: Option<Box<dyn CodeTables>>,
}

impl Object {
    /// Fills in an object that has only its path and its root. With a `policy`, also plans the
    /// probes of any allocator in it, which may be named only in its debug file.
    pub fn parse(self, mut image: Image, policy: Option<(&Policy, &DebugFiles)>) -> Self {
        // A static program has much of the loader in it, but the C library too.
        let defines = |name: &[u8]| image.symbols.iter().any(|it| it.name == name);
        let has_loaders_symbols = defines(b"_dl_rtld_di_serinfo") && !defines(b"__libc_start_main");
        // The loader's own `malloc` serves only its start, or calls the program's.
        if let Some((policy, debug_files)) = policy
            && !has_loaders_symbols
            && policy.needs_debug_file(&image.symbols)
            && let Some(debug) = debug_files.find_on_disk(&self, &image)
            && policy.has_work_in(&debug.symbols)
        {
            image.symbols.merge(debug.symbols);
        }
        let mut rules = Rules::with_tables(&image, self.code_tables());
        let damage = rules.damage.clone();
        let plan = match policy {
            Some((policy, _)) => Plan::new(&image, &rules, policy)
                .unwrap_or_else(|error| Plan::of_unreadable(&error)),
            None => Plan::default(),
        };
        for range in self.runtime.iter().flat_map(|it| &it.generated_code) {
            rules.leave_out(range);
        }
        let table = Table::new(&image, rules, &plan.marks, &plan.entries);
        let has_leak_sanitizer = policy.is_some()
            && image
                .symbols
                .iter()
                .any(|it| it.name == b"__lsan_do_leak_check");
        Self {
            image: Some(image),
            has_leak_sanitizer,
            has_loaders_symbols,
            damage,
            table,
            plan: Arc::new(plan),
            ..self
        }
    }

    pub fn code_tables(&self) -> Option<&dyn CodeTables> {
        self.runtime.as_ref()?.tables.as_deref()
    }

    /// Many libraries can call ptrace, and seldom do, so that counts only in the program itself.
    pub fn uses_ptrace(&self, is_program: bool) -> bool {
        self.has_leak_sanitizer
            || (is_program
                && self
                    .image
                    .as_ref()
                    .is_some_and(|it| it.symbols.imports("ptrace")))
    }

    /// Whether it has the usual means to put a copy of some code in that code's place. One way is
    /// to move the copy there. The other is to find the code, map huge pages over it, and fill
    /// them. What a static program uses cannot be told. There are other means, so this can only be
    /// a reason to refuse.
    pub fn can_move_code(&self, is_program: bool) -> bool {
        let Some(Image { symbols, .. }) = &self.image else {
            return false;
        };
        let imports_all = |names: &[&str]| names.iter().all(|name| symbols.imports(name));
        let can_protect = symbols.imports("mprotect") || symbols.imports("pkey_mprotect");
        let can_replace = symbols.imports("mremap") || imports_all(&["dl_iterate_phdr", "madvise"]);
        (can_protect && can_replace) || (is_program && !symbols.has_imports && !self.is_loader())
    }

    /// Whether it makes such system calls by itself, as only a C library has reason to. This reads
    /// all of its code.
    pub fn has_own_calls_to_move_code(&self) -> bool {
        let is_c_library = |image: &Image| image.symbols.iter().any(|it| it.name == b"mprotect");
        self.image.as_ref().is_some_and(|image| {
            !self.is_loader() && !is_c_library(image) && super::moves::has_own_calls(image)
        })
    }

    /// Whether it has the routine by which C++ or Rust code catches an exception, or cleans up
    /// after one.
    pub fn catches_exceptions(&self) -> bool {
        let is_personality =
            |name: &[u8]| name == b"__gxx_personality_v0" || name.ends_with(b"rust_eh_personality");
        self.image.as_ref().is_some_and(|image| {
            image
                .symbols
                .iter()
                .any(|symbol| is_personality(symbol.name))
        })
    }

    /// Whether it is the file that `/proc/PID/maps` lists with this path and inode.
    pub fn is_mapped_by(&self, path: &[u8], inode: u64) -> bool {
        let has_inode = |image: &Image| {
            let metadata = image.file.metadata();
            metadata.is_ok_and(|it| it.ino() as u32 == inode as u32)
        };
        path.ends_with(&self.path) && self.image.as_ref().is_some_and(has_inode)
    }

    /// Whether more has to be done for a process that maps it than to load its table.
    pub fn needs_tool(&self) -> bool {
        let has_allocator = !self.plan.probes.is_empty() || !self.plan.gaps.is_empty();
        has_allocator
            || self.has_leak_sanitizer
            || self.runtime.is_some()
            || self.can_move_code(false)
    }

    /// What to add to the file's own addresses, if its code is mapped at `start` from this offset
    /// on.
    pub fn bias_of(&self, start: u64, offset: u64) -> Option<u64> {
        let segment = self
            .image
            .as_ref()?
            .segments
            .iter()
            .find(|segment| offset < segment.offset + segment.size)?;
        Some(
            start
                .wrapping_sub(offset)
                .wrapping_add(segment.offset)
                .wrapping_sub(segment.address),
        )
    }

    /// Where its first byte of code is in the file.
    pub fn code_offset(&self) -> u64 {
        let segments = self.image.iter().flat_map(|image| &image.segments);
        segments
            .min_by_key(|segment| segment.address)
            .map_or(0, |segment| segment.offset)
    }

    /// The memory that it takes, here and in the kernel.
    pub fn bytes(&self) -> u64 {
        (self.table.bytes() + self.image.as_ref().map_or(0, |image| image.symbols.bytes())) as u64
    }

    fn file_name(&self) -> &[u8] {
        self.path
            .rsplit(|&byte| byte == b'/')
            .next()
            .unwrap_or_default()
    }

    /// Whether the file is an allocator and nothing else, such as `libjemalloc.so`.
    pub fn is_allocator_library(&self) -> bool {
        self.plan.allocator.is_some_and(|(_, family)| {
            self.file_name()
                .starts_with(format!("lib{family}").as_bytes())
        })
    }

    /// Whether it is glibc's dynamic loader, which a bundled program may have under any name.
    pub fn is_loader(&self) -> bool {
        self.has_loaders_symbols || self.file_name().starts_with(b"ld-linux")
    }
}
