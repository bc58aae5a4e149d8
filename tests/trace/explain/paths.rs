//! The names of the paths from a variable to its blocks, in programs with debug information.

use super::{big, explain};
use crate::common::*;
use serde_json::Value;

/// Each path in the workloads ends in this many blocks, of this size.
const ITEMS: u64 = 40;
const PAYLOAD: u64 = 50_000;

fn steps(holders: &Value) -> Vec<&Value> {
    let with_children = list(holders).iter().flat_map(|holder| {
        let mut all = steps(&holder["children"]);
        all.push(holder);
        all
    });
    with_children.collect()
}

/// `payloads` has each path that ends in the large blocks, and `containers` has some of the steps on
/// the way, each with its type.
#[track_caller]
fn assert_paths(program: &str, class: &str, payloads: &[&str], containers: &[(&str, &str)]) {
    let target = big(program);
    let process = explain(target.pid(), "--pause -t 100");
    let steps = steps(&process["holders"]);
    let is_payload = |step: &Value| step["block_size"].as_u64() >= Some(PAYLOAD);
    for path in payloads {
        let here = steps
            .iter()
            .filter(|it| it["name"] == *path && is_payload(it));
        let here = here.filter(|it| it["type"] == class);
        let count: u64 = here.map(|it| number(&it["own_count"])).sum();
        assert_eq!(count, ITEMS, "{path}: {}", process["holders"]);
    }
    for (path, class) in containers {
        let is_it = |step: &&Value| step["name"] == *path && step["type"] == *class;
        assert!(steps.iter().any(is_it), "{path}: {}", process["holders"]);
    }
}

#[test]
fn a_path_in_c_has_the_names_of_the_members() {
    let payloads = [
        "server.db.dict.table[].text",
        "server.store.items.text",
        "server.row.cells[]",
        "server.old_row.cells[]",
        "server.slots[][].name",
        "remember::cache[]",
        "scratch[]",
    ];
    let containers = [("server.db.dict", "dict"), ("server.store.items", "item")];
    assert_paths("@paths-c", "char[]", &payloads, &containers);
}

#[test]
fn a_path_in_cpp_leads_through_the_containers_to_their_elements() {
    let payloads = [
        "in_vector[].note",
        "in_deque[].note",
        "in_queue[].note",
        "in_list[].note",
        "in_forward_list[].note",
        "in_map[].note",
        "in_set[]",
        "in_hash_map[].<key>",
        "in_hash_map[].note",
        "in_hash_set[]",
        "in_shared[].note",
        "in_optional[]",
        "in_derived.goods[].note",
        "in_tree[].label",
        "in_thread[].note",
        "shop::Catalog::all[].note",
        "shop::recent::orders[].note",
    ];
    let containers = [
        ("in_vector", "Order[]"),
        ("in_hash_map[]", "Order"),
        ("in_derived", "shop::Shelf<Order, 40>"),
    ];
    assert_paths("@paths-cpp", "std::string", &payloads, &containers);
}

#[test]
fn a_path_in_rust_leads_through_the_collections_and_their_wrappers() {
    let payloads = [
        "paths::SHOP.by_name[].<key>",
        "paths::SHOP.by_name[].note",
        "paths::SHOP.names[]",
        "paths::SHOP.by_id[].note",
        "paths::SHOP.sorted[]",
        "paths::SHOP.queue[].note",
        "paths::SHOP.list[].note",
        "paths::SHOP.shared[].note",
        "paths::SHOP.slice[].note",
        "paths::SHOP.shared_slice[].note",
        "paths::SHOP.events[].Placed.note",
        "paths::SHOP.wrapped[].note",
        "paths::LAZY[].note",
        "paths::ONCE[].note",
        "paths::LOCAL[].note",
    ];
    let containers = [
        ("paths::SHOP.by_name", "(String, Order)[]"),
        ("paths::SHOP.shared[]", "Order"),
    ];
    assert_paths("@paths-rust", "String", &payloads, &containers);
}

#[test]
fn a_block_behind_a_void_pointer_does_not_take_the_type_of_its_list() {
    let target = big("@paths-c");
    let process = explain(target.pid(), "--pause");
    let steps = steps(&process["holders"]);
    let cells = steps.iter().filter(|it| it["type"] == "cell");
    let count: u64 = cells.map(|it| number(&it["own_count"])).sum();
    assert_eq!(count, ITEMS, "{}", process["holders"]);
}
