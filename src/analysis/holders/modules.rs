//! The program and its libraries: where each is loaded, its variables and its functions.

use super::stack_copies::Threads;
use crate::allocators::ALLOCATORS;
use crate::analysis::mapped_elf;
use crate::files::Root;
use crate::image::ProcessImage;
use crate::model::Region;
use crate::objects::elf::Image;
use crate::objects::symbols::{DebugFiles, demangle, demangle_bare};
use crate::objects::variables::Variables;
use crate::objects::{Object, Objects};
use crate::text::from_bytes;
use foldhash::HashSet;
use procfs::process::{MMPermissions, MMapPath, MemoryMap};
use std::os::unix::ffi::OsStrExt;
use std::path::Path;
use std::sync::Arc;

pub type ModuleId = u32;

pub struct Module {
    /// That of its file, without the folder.
    pub name: String,
    pub object: Arc<Object>,
    /// What to add to an address as it was linked.
    pub bias: u64,
    pub variables: Variables,
    pub is_program: bool,
}

impl Module {
    pub fn is_c_library(&self) -> bool {
        let starts = [
            "libc.so",
            "libc-2.",
            "libpthread",
            "ld-musl",
            "libstdc++.so",
        ];
        starts.iter().any(|start| self.name.starts_with(start))
    }

    pub fn is_allocator(&self) -> bool {
        let mut libraries = ALLOCATORS.iter().filter_map(|it| it.library());
        !self.is_c_library() && libraries.any(|start| self.name.starts_with(start))
    }

    /// For what has no symbol. The address is as it was linked.
    pub fn name_of_address(&self, address: u64) -> String {
        format!("{}+{address:#x}", self.name)
    }

    /// The name of the function at an offset in the file.
    pub fn function_at(&self, offset: u32) -> Option<String> {
        let image = self.object.image.as_ref()?;
        let address = image.address_of(offset.into())?;
        Some(match image.symbols.find(address) {
            Some(symbol) => {
                let name = demangle(symbol.name);
                // Rust's names have no parameters to begin with.
                let bare = demangle_bare(&from_bytes(symbol.name)).filter(|_| name.contains('('));
                bare.unwrap_or_else(|| name.to_string())
            }
            None => self.name_of_address(address),
        })
    }
}

/// How to get at the files.
pub struct Files {
    pub debug_files: DebugFiles,
    /// The process's own, in which it may have debug files.
    pub root: Option<Arc<Root>>,
    /// The most that one reading of a file may hold in memory.
    pub budget: u64,
}

pub struct Modules(pub Vec<Module>);

impl Modules {
    /// Only those that the threads may be in are made ready for unwinding. This can take seconds.
    pub fn of(
        process: &dyn ProcessImage,
        mappings: &[MemoryMap],
        threads: &Threads,
        files: &mut Files,
    ) -> Self {
        let file_of = |mapping: &MemoryMap| (mapping.dev, mapping.inode);
        let is_code = |it: &&MemoryMap| it.inode != 0 && it.perms.contains(MMPermissions::EXECUTE);
        let code: Vec<_> = mappings.iter().filter(is_code).collect();
        let file_at = |word: u64| {
            let address = word & crate::arch::code_address_mask();
            let mapping = code.get(code.partition_point(|it| it.address.1 <= address))?;
            (mapping.address.0 <= address).then(|| file_of(mapping))
        };
        let on_stacks: HashSet<_> = threads.words().filter_map(file_at).collect();
        let program = process.program();

        // A file can also be mapped just to be read, so a module is known by its code. It starts at
        // the last mapping of its beginning before that.
        let mut modules = Vec::new();
        let mut first = None;
        for mapping in mappings {
            if mapping.offset == 0
                && mapping.inode != 0
                && first.is_none_or(|it: &MemoryMap| {
                    file_of(it) != file_of(mapping) || it.address.1 != mapping.address.0
                })
            {
                first = Some(mapping);
            }
            let MMapPath::Path(path) = &mapping.pathname else {
                continue;
            };
            let Some(first) =
                first.take_if(|it| is_code(&mapping) && file_of(it) == file_of(mapping))
            else {
                continue;
            };
            let image =
                mapped_elf(process, mapping).and_then(|file| Image::open(file, files.budget).ok());
            let found = Found {
                path,
                start: first.address.0,
                is_program: program.as_ref() == Some(path),
                is_on_stacks: on_stacks.contains(&file_of(mapping)),
            };
            modules.extend(image.and_then(|image| found.read(image, files)));
        }
        Self(modules)
    }

    pub fn iter(&self) -> impl Iterator<Item = (ModuleId, &Module)> {
        (0..).zip(&self.0)
    }

    /// For the unwinder. A region's number is that of its module.
    pub fn objects(&self) -> Objects {
        self.iter()
            .map(|(id, module)| (Region::File(id), module.object.clone()))
            .collect()
    }

    pub fn of_region(&self, region: Region) -> Option<&Module> {
        match region {
            Region::File(id) => self.0.get(id as usize),
            _ => None,
        }
    }
}

struct Found<'a> {
    path: &'a Path,
    start: u64,
    is_program: bool,
    is_on_stacks: bool,
}

impl Found<'_> {
    fn read(self, mut image: Image, files: &mut Files) -> Option<Module> {
        let path = self.path.as_os_str().as_bytes();
        let blank = Object {
            path: path.strip_suffix(b" (deleted)").unwrap_or(path).to_vec(),
            root: files.root.clone(),
            ..Object::default()
        };
        // To ask a server about each of a hundred libraries would take minutes.
        let debug = match image.symbols.is_stripped {
            false => None,
            true if self.is_program => files.debug_files.find(&blank, &image),
            true => files.debug_files.find_on_disk(&blank, &image),
        };
        let variables = Variables::read(&image, debug.as_ref()).ok()?;
        if let Some(debug) = debug {
            image.symbols.merge(debug.symbols);
        }
        let name = from_bytes(blank.path.rsplit(|&byte| byte == b'/').next()?);
        let object = if self.is_on_stacks {
            blank.parse(image, None)
        } else {
            Object {
                image: Some(image),
                ..blank
            }
        };
        Some(Module {
            name,
            object: Arc::new(object),
            bias: self.start.wrapping_sub(variables.first_address),
            variables,
            is_program: self.is_program,
        })
    }
}
