//! The variables from which the walk starts, and their order.
//!
//! An object that many can reach should go to the name that a programmer would give it. So the
//! application comes before its libraries, and a global before a frame, which mostly borrows. No
//! path leads through a module or a class, or through what another global names itself.

use super::census::Census;
use super::frames::Frame;
use super::names::{NOTHING, Scope, Word};
use super::tree::{Head, Place};
use super::walk::{Pending, Walk};
use crate::runtimes::python::is_library;
use anyhow::{Result, ensure};
use foldhash::HashMap;

const MODULE_DICT: u64 = 16;

/// A module or a class.
struct Namespace {
    object: u64,
    dict: u64,
    name: String,
    file: Option<String>,
    is_library: bool,
    /// When its module finished loading.
    order: usize,
}

struct Roots<'w, 'a> {
    walk: &'w mut Walk<'a>,
    /// By their dictionaries.
    module_names: HashMap<u64, String>,
    /// By the code object, and the step that names the variable.
    locals: HashMap<(u64, Word), Place>,
}

/// Gives every object a place. `bias` is that of the interpreter's file.
pub fn walk_from_all(walk: &mut Walk<'_>, bias: u64, is_running: bool) -> Result<()> {
    let mut census = Census::take(walk);
    // What points to the state of a thread or an interpreter does not own it.
    let states = [walk.interpreters(bias), walk.thread_states(bias)].concat();
    for state in states {
        if let Some(block) = walk.blocks.find(state) {
            walk.blocks.set_aside(block);
        }
    }
    census.coroutines.retain(|&coroutine| walk.claim(coroutine));
    let mut roots = Roots {
        walk,
        module_names: HashMap::default(),
        locals: HashMap::default(),
    };
    let modules = roots.modules(&census.modules);
    ensure!(
        !modules.is_empty(),
        "no modules were found, as happens while it starts or ends, and with PYTHONMALLOC=mimalloc"
    );
    let classes = roots.classes(&census.types, &modules);
    let namespaces = modules.into_iter().chain(classes).collect();
    let globals = roots.claim_globals(namespaces, &census);
    for (of_library, pending) in [false, true].into_iter().zip(globals) {
        roots.walk.pending = pending;
        roots.walk.go_on()?;
        roots.add_frames(&census, bias, of_library)?;
    }
    walk.finish()?;
    census.add_the_rest(walk, is_running)
}

impl Roots<'_, '_> {
    fn modules(&mut self, objects: &[u64]) -> Vec<Namespace> {
        let reader = &mut self.walk.objects.reader;
        let mut modules = Vec::new();
        for &object in objects {
            let dict = reader.memory.field(object, MODULE_DICT);
            let Some(name) = reader.get_string(dict, "__name__") else {
                continue;
            };
            let file = reader.get_string(dict, "__file__");
            self.module_names.insert(dict, name.clone());
            modules.push(Namespace {
                object,
                dict,
                is_library: name != "__main__" && file.as_deref().is_none_or(is_library),
                name,
                file,
                order: usize::MAX,
            });
        }
        // After `from a import X` both modules have X. `a` has finished loading first, and a module
        // is moved to the end of `sys.modules` as it finishes. `__main__` never does.
        let mut orders = HashMap::default();
        for sys in modules.iter().filter(|it| it.name == "sys") {
            let loaded = reader.get(sys.dict, "modules").unwrap_or(0);
            let loaded = reader.entries(loaded).into_iter();
            orders.extend(loaded.map(|(_, module)| module).zip(0..));
        }
        for module in modules.iter_mut().filter(|it| it.name != "__main__") {
            module.order = orders.get(&module.object).copied().unwrap_or(usize::MAX);
        }
        modules
    }

    fn classes(&mut self, types: &[u64], modules: &[Namespace]) -> Vec<Namespace> {
        let Walk {
            objects, blocks, ..
        } = &mut *self.walk;
        // If `malloc`'s heap cannot be read, the census has no types.
        let globals = modules
            .iter()
            .flat_map(|it| objects.reader.entries(it.dict));
        let globals: Vec<u64> = globals.map(|(_, value)| value).collect();
        for &address in types.iter().chain(&globals) {
            objects.type_at(address, blocks);
        }
        let by_name: HashMap<_, _> = modules.iter().map(|it| (&it.name, it)).collect();
        let mut classes = Vec::new();
        for known in objects.types.values() {
            let Some(class) = &known.class else {
                continue;
            };
            let module = by_name.get(&class.module);
            classes.push(Namespace {
                object: known.address,
                dict: class.dict,
                name: objects.names.text(known.name).into(),
                file: module.and_then(|it| it.file.clone()),
                is_library: module.is_none_or(|it| it.is_library),
                order: module.map_or(usize::MAX, |it| it.order),
            });
        }
        classes.sort_by_key(|class| class.object);
        classes
    }

    /// Returns what is to be followed of the application's, and of the libraries'.
    fn claim_globals(
        &mut self,
        mut namespaces: Vec<Namespace>,
        census: &Census,
    ) -> [Vec<Pending>; 2] {
        let walk = &mut *self.walk;
        walk.objects.reader.memory.forget_all();
        namespaces.sort_by_key(|it| it.order);
        namespaces.retain(|it| walk.claim(it.object) && walk.claim(it.dict));
        let mut globals = [Vec::new(), Vec::new()];
        for namespace in namespaces {
            let holder = |walk: &mut Walk<'_>, step: Word| {
                walk.tree.holder(Head {
                    name: format!("{}{}", namespace.name, walk.objects.names.text(step)),
                    file: namespace.file.clone(),
                    line: None,
                })
            };
            let scope = match &namespace.file {
                Some(file) if census.files_with_top_code.contains(file) => Scope::Attribute,
                _ => Scope::Global,
            };
            let own = holder(walk, NOTHING);
            walk.add_claimed(namespace.object, own, NOTHING);
            let of_dict = walk.add_part(namespace.dict, own);
            walk.add_dict_storage(namespace.dict, of_dict);
            for (name, value) in walk.objects.reader.entries(namespace.dict) {
                walk.follow(name, own, NOTHING);
                if walk.claim(value) {
                    let step = walk.step(name, scope);
                    let place = holder(walk, step);
                    walk.add_claimed(value, place, NOTHING);
                }
            }
            globals[usize::from(namespace.is_library)].append(&mut walk.pending);
        }
        globals
    }

    /// A generator that a variable leads to is under that. A coroutine would only ever be under the
    /// plumbing of an event loop.
    fn add_frames(&mut self, census: &Census, bias: u64, of_library: bool) -> Result<()> {
        self.walk.objects.reader.memory.forget_all();
        let is_due = |frame: &Frame| is_library(&frame.code.file) == of_library;
        for frame in self.walk.running_frames(bias).into_iter().filter(is_due) {
            self.add_locals(&frame);
        }
        for &coroutine in &census.coroutines {
            match self.walk.suspended_frame(coroutine) {
                Some(frame) if is_due(&frame) => self.add_suspended(coroutine, &frame),
                None if of_library => {
                    let head = Head::named("(coroutines that have finished)");
                    let place = self.walk.tree.holder(head);
                    self.walk.add_claimed(coroutine, place, NOTHING);
                }
                _ => {}
            }
        }
        self.walk.go_on()?;
        for &generator in &census.generators {
            if let Some(frame) = self.walk.suspended_frame(generator).filter(is_due)
                && self.walk.claim(generator)
            {
                self.add_suspended(generator, &frame);
            }
        }
        self.walk.go_on()
    }

    fn add_suspended(&mut self, owner: u64, frame: &Frame) {
        self.add_locals(frame);
        let place = holder_in(
            self.walk,
            &self.module_names,
            &mut self.locals,
            frame,
            NOTHING,
        );
        self.walk.add_claimed(owner, place, NOTHING);
    }

    fn add_locals(&mut self, frame: &Frame) {
        self.walk.follow_locals(frame, |walk, step| {
            let place = holder_in(walk, &self.module_names, &mut self.locals, frame, step);
            (place, NOTHING)
        });
    }
}

/// One variable, in all the frames of a function.
fn holder_in(
    walk: &mut Walk<'_>,
    module_names: &HashMap<u64, String>,
    known: &mut HashMap<(u64, Word), Place>,
    frame: &Frame,
    step: Word,
) -> Place {
    *known.entry((frame.code_address, step)).or_insert_with(|| {
        let module = module_names.get(&frame.globals);
        let module = module.map(|name| format!("{name}.")).unwrap_or_default();
        let variable = match step {
            NOTHING => ".<locals>",
            _ => walk.objects.names.text(step),
        };
        walk.tree.holder(Head {
            name: format!("{module}{}{variable}", frame.code.name),
            file: Some(frame.code.file.clone()),
            line: Some(frame.code.first_line),
        })
    })
}
