//! Names the methods that `bpf/java_methods.h` has identified.

use super::lines::line_at;
use super::tables::number;
use crate::bpf::types::{java_layout, java_part};
use crate::image::Memory;
use crate::runtimes::{Excerpts, GeneratedFrame, Source};
use crate::text::from_bytes;
use foldhash::HashMap;
use std::sync::Arc;

/// Beyond this many, all are forgotten, and named again from their excerpts as they are needed.
const MOST_METHODS: usize = 20_000;
const MOST_LINE_BYTES: u64 = 16_384;

struct Method {
    name: Arc<str>,
    file: Option<Arc<str>>,
    lines: Vec<u8>,
    /// Java's own stack traces leave it out.
    is_hidden: bool,
}

impl Method {
    fn new(class: &[u8], name: &[u8], file: &[u8], lines: Vec<u8>) -> Self {
        let class = from_bytes(class).replace('/', ".");
        // The JVM makes such classes for lambdas and method handles, and ends their names with
        // their addresses. It has some of them ready made.
        let is_hidden = class.contains("+0x")
            || (class.starts_with("java.lang.invoke.") && class.ends_with("$Holder"));
        Self {
            name: format!("{class}.{}", from_bytes(name)).into(),
            file: (!file.is_empty()).then(|| from_bytes(file).into()),
            lines,
            is_hidden,
        }
    }
}

/// The methods of one JVM.
pub struct Methods {
    layout: java_layout,
    memory: Box<dyn Memory>,
    /// By identity.
    known: HashMap<u64, Method>,
}

impl Methods {
    pub fn new(layout: java_layout, memory: Box<dyn Memory>) -> Self {
        Self {
            layout,
            memory,
            known: HashMap::default(),
        }
    }

    /// None if the frame is not to be shown. Its `file` is the address of its Method.
    pub fn name(&mut self, frame: &GeneratedFrame, excerpts: &Excerpts) -> Option<Source> {
        if !self.known.contains_key(&frame.function) {
            let part = |part: java_part| excerpts.part(frame.function, part.0 as u8);
            let found = from_excerpts(part)
                .or_else(|| self.read_method(frame.file, part(java_part::JAVA_HEAD)));
            let Some(method) = found else {
                return Some(Source::default());
            };
            if self.known.len() >= MOST_METHODS {
                self.known.clear();
            }
            self.known.insert(frame.function, method);
        }
        let method = &self.known[&frame.function];
        let excluded = self.layout.excluded_bytes.into();
        (!method.is_hidden).then(|| Source {
            name: Some(method.name.clone()),
            file: method.file.clone(),
            line: line_at(&method.lines, excluded, frame.position),
        })
    }

    /// BPF cannot read a page that is not resident, as many of the shared archive's are not. Its
    /// classes are there for good. Any other may have been unloaded by now, so its ConstMethod must
    /// still begin with `head`, which is what BPF saw.
    fn read_method(&self, method: u64, head: Option<&[u8]>) -> Option<Method> {
        let layout = &self.layout;
        let const_method = self.field(method, layout.const_method, 8)?;
        let shared_start = self.field(layout.shared_start_at, 0, 8).unwrap_or(0);
        let shared_end = self.field(layout.shared_end_at, 0, 8).unwrap_or(0);
        if !(shared_start..shared_end).contains(&method)
            && self.bytes(const_method, layout.method_bytes.into())? != head?
        {
            return None;
        }
        let pool = self.field(const_method, layout.method_pool, 8)?;
        let entry = |index: u64| self.field(pool.wrapping_add(8 * index), layout.pool_bytes, 8);
        let class = self.field(pool, layout.pool_holder, 8)?;
        let class = self.symbol(self.field(class, layout.class_name, 8)?)?;
        let name = self.symbol(entry(self.field(const_method, layout.method_name, 2)?)?)?;
        let file = match self.field(pool, layout.pool_file, 2)? {
            0 => Vec::new(),
            index => self.symbol(entry(index)?)?,
        };
        Some(Method::new(&class, &name, &file, self.lines(const_method)?))
    }

    /// The table follows the bytecodes, which follow the ConstMethod.
    fn lines(&self, const_method: u64) -> Option<Vec<u8>> {
        const HAS_LINES: u64 = 1;
        let layout = &self.layout;
        if self.field(const_method, layout.method_flags, 1)? & HAS_LINES == 0 {
            return Some(Vec::new());
        }
        let code_bytes = self.field(const_method, layout.method_code_bytes, 2)?;
        let start = u64::from(layout.method_bytes) + code_bytes;
        let end = 8 * self.field(const_method, layout.method_words, 4)?;
        let length = end.checked_sub(start)?.min(MOST_LINE_BYTES);
        self.bytes(const_method.wrapping_add(start), length)
    }

    fn field(&self, address: u64, offset: u16, bytes: usize) -> Option<u64> {
        number(&*self.memory, address.wrapping_add(offset.into()), bytes).ok()
    }

    fn bytes(&self, address: u64, length: u64) -> Option<Vec<u8>> {
        let mut bytes = vec![0; length as usize];
        let read = self.memory.read_some(address, &mut bytes);
        (read == bytes.len()).then_some(bytes)
    }

    fn symbol(&self, address: u64) -> Option<Vec<u8>> {
        let length = self.field(address, self.layout.symbol_length, 2)?;
        self.bytes(address.wrapping_add(self.layout.symbol_body.into()), length)
    }
}

fn from_excerpts<'a>(part: impl Fn(java_part) -> Option<&'a [u8]>) -> Option<Method> {
    Some(Method::new(
        part(java_part::JAVA_CLASS)?,
        part(java_part::JAVA_NAME)?,
        part(java_part::JAVA_FILE)?,
        part(java_part::JAVA_LINES)?.to_vec(),
    ))
}
