//! Holds memory through each of the standard library's collections and wrappers. Each path ends in
//! `ITEMS` blocks of `PAYLOAD` bytes.
#![allow(dead_code)]

use std::alloc::{GlobalAlloc, Layout, System};
use std::cell::RefCell;
use std::collections::{BTreeMap, BTreeSet, HashMap, HashSet, LinkedList, VecDeque};
use std::io::{Read, Write};
use std::rc::Rc;
use std::sync::{Arc, LazyLock, Mutex, OnceLock, RwLock};

const ITEMS: usize = 40;
const PAYLOAD: usize = 50_000;

/// A pointer that is left over in a reused block would be a second path to some payload.
struct NeverReused;

unsafe impl GlobalAlloc for NeverReused {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        System.alloc(layout)
    }

    unsafe fn dealloc(&self, block: *mut u8, layout: Layout) {
        block.write_bytes(0, layout.size());
    }
}

#[global_allocator]
static ALLOCATOR: NeverReused = NeverReused;

struct Order {
    id: usize,
    note: String,
}

enum Event {
    Placed(Box<Order>),
    Idle,
}

struct Wrapper(Vec<Order>);

struct Shop {
    by_name: HashMap<String, Order>,
    names: HashSet<String>,
    by_id: BTreeMap<usize, Order>,
    sorted: BTreeSet<String>,
    queue: VecDeque<Order>,
    list: LinkedList<Order>,
    shared: Vec<Arc<Order>>,
    slice: Box<[Order]>,
    shared_slice: Arc<[Order]>,
    events: Vec<Event>,
    pairs: Vec<(usize, Box<str>)>,
    wrapped: Wrapper,
}

static SHOP: Mutex<Option<Shop>> = Mutex::new(None);
static LAZY: LazyLock<RwLock<Vec<Order>>> = LazyLock::new(|| RwLock::new(each(order)));
static ONCE: OnceLock<Vec<Order>> = OnceLock::new();

thread_local! {
    static LOCAL: RefCell<Vec<Rc<Order>>> = RefCell::new(Vec::new());
}

fn text(id: usize) -> String {
    char::from(b'A' + id as u8).to_string().repeat(PAYLOAD)
}

fn order(id: usize) -> Order {
    Order { id, note: text(id) }
}

fn each<T, All: FromIterator<T>>(make: impl Fn(usize) -> T) -> All {
    (0..ITEMS).map(make).collect()
}

#[inline(never)]
fn fill() {
    *SHOP.lock().unwrap() = Some(Shop {
        by_name: each(|id| (text(id), order(id))),
        names: each(text),
        by_id: each(|id| (id, order(id))),
        sorted: each(text),
        queue: each(order),
        list: each(order),
        shared: each(|id| Arc::new(order(id))),
        slice: each(order),
        shared_slice: each(order),
        events: each(|id| Event::Placed(Box::new(order(id)))),
        pairs: each(|id| (0, text(id).into())),
        wrapped: Wrapper(each(order)),
    });
    LazyLock::force(&LAZY);
    ONCE.get_or_init(|| each(order));
    LOCAL.set(each(|id| Rc::new(order(id))));
}

/// Reports on stdout, and waits for a byte or the end of stdin.
fn step() {
    std::io::stdout().write_all(b"\n").unwrap();
    let _ = std::io::stdin().read(&mut [0]);
}

fn main() {
    step();
    fill();
    step();
}
