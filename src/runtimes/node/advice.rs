//! What to do about a node process, by the kind of memory that it has most of.

use super::YOUNG_GENERATION;
use crate::model::{Advice, Holder, HolderKind, PartKind, PartName};
use crate::runtimes::{Launch, Situation};
use crate::text::human_bytes;

const SIGNAL_OPTION: &str = "--heapsnapshot-signal";

pub fn advice(situation: &Situation<'_>) -> Option<Advice> {
    let size = human_bytes(situation.bytes);
    let cause = match situation.kind {
        PartKind::RuntimeHeap => return Some(for_heap(situation)),
        PartKind::HeapUsed => return for_native_blocks(situation),
        PartKind::CompiledCode => format!(
            "{size} is JavaScript that V8 has compiled. That much usually comes of functions that \
             are made as it runs, with `eval`, `new Function` or `vm`, and then kept."
        ),
        PartKind::Anonymous if situation.runtime.version.is_none() => format!(
            "{size} is in mappings with no name. JavaScript's objects are among them, but cannot \
             be told apart in this build of node."
        ),
        _ => return None,
    };
    let next = snapshot(situation);
    Some(Advice { cause, next })
}

/// None unless V8 has most of `malloc`'s heap. Its own variables would tell the reader nothing.
fn for_native_blocks(situation: &Situation<'_>) -> Option<Advice> {
    let holders = situation.usage.holders.iter().flatten();
    let is_v8s = |it: &&Holder| {
        matches!(it.kind, HolderKind::Mapping | HolderKind::Stack)
            || ["v8::", "node::"]
                .iter()
                .any(|start| it.name.starts_with(start))
    };
    let bytes: u64 = holders.filter(is_v8s).map(|it| it.bytes).sum();
    let target = situation.pid.map_or("PID".into(), |pid| pid.to_string());
    (bytes > situation.bytes / 2).then(|| Advice {
        cause: format!(
            "{} is blocks from malloc that node itself holds. They are mostly the contents of \
             buffers and typed arrays, which stay for as long as JavaScript keeps their objects.",
            human_bytes(bytes)
        ),
        next: format!(
            "Run `mem-leak -p {target}` while it grows, for the JavaScript lines that ask for them."
        ),
    })
}

fn for_heap(situation: &Situation<'_>) -> Advice {
    let size = human_bytes(situation.bytes);
    let name = PartName::OfRuntime(YOUNG_GENERATION.into());
    let parts = situation.usage.parts.iter();
    let young: u64 = parts
        .filter(|part| part.kind == PartKind::RuntimeHeap && part.name == name)
        .map(|part| part.bytes)
        .sum();
    if young > situation.bytes / 2 {
        return Advice {
            cause: format!(
                "{size} is V8's heap, and {} of that is its young generation. V8 enlarges that, up \
                 to a limit, for a program that makes many objects. It is not a leak.",
                human_bytes(young)
            ),
            next: "Look again later: objects that are kept move on to the part named \"node\". \
                   Starting it with `--max-semi-space-size=8` keeps the young generation to about \
                   16 MiB, at the cost of more collections."
                .into(),
        };
    }
    Advice {
        cause: format!(
            "{size} is V8's heap, which has JavaScript's objects, and garbage that has yet to be \
             collected. They do not come from malloc, so a trace does not show them."
        ),
        next: snapshot(situation),
    }
}

/// The signal that its options name for writing a snapshot. Of several, the last holds.
fn snapshot_signal<'a>(options: impl Iterator<Item = &'a str>) -> Option<&'a str> {
    let mut words = options.flat_map(|option| option.splitn(2, '='));
    let mut signal = None;
    while let Some(word) = words.next() {
        if word.replace('_', "-") == SIGNAL_OPTION {
            signal = words.next();
        }
    }
    let name = signal?.strip_prefix("SIG")?;
    let is_plain = !name.is_empty() && name.bytes().all(|byte| byte.is_ascii_alphanumeric());
    is_plain.then_some(name)
}

/// Those that are certainly node's own. After the script's name they are the script's, and a
/// signal that node is not waiting for would end it.
fn options_of(launch: &Launch) -> impl Iterator<Item = &str> {
    let in_environment = launch.variable("NODE_OPTIONS").unwrap_or_default();
    let arguments = launch.arguments.iter().skip(1).map(String::as_str);
    let before_script = arguments.take_while(|it| it.starts_with("--") && *it != "--");
    in_environment.split_whitespace().chain(before_script)
}

fn snapshot(situation: &Situation<'_>) -> String {
    const COST: &str = "The process stands still meanwhile, for seconds to minutes, and can need \
                        ten times its heap in more memory, so first take it out of service and \
                        check its limit. Chrome's DevTools opens the file, under Memory.";
    let Some(pid) = situation.pid else {
        return "A heap snapshot shows what keeps the objects, but only a running process can \
                write one. `mem-leak --explain -p PID` gives the command for it."
            .into();
    };
    let launch = Launch::of(pid);
    if let Some(signal) = snapshot_signal(options_of(&launch)) {
        return format!(
            "A heap snapshot shows what keeps the objects. `kill -{signal} {pid}` has the process \
             write one in its working directory. {COST}"
        );
    }
    format!(
        "A heap snapshot shows what keeps the objects. Run `node inspect -p {pid}`, in its \
         container if it has one, and type `takeHeapSnapshot()`. That opens its debugger's port, \
         127.0.0.1:9229, to every local user, until you type `exec process._debugEnd()`. {COST}"
    )
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_signal_is_found_however_the_option_is_spelt_and_only_a_name_is_repeated() {
        for (options, signal) in [
            ("--heapsnapshot-signal=SIGUSR2", Some("USR2")),
            ("--heapsnapshot_signal SIGHUP --no-warnings", Some("HUP")),
            ("--heapsnapshot-signal=SIGUSR2;reboot", None),
            ("--heapsnapshot-signal", None),
            ("--report-signal=SIGUSR2", None),
        ] {
            assert_eq!(snapshot_signal(options.split(' ')), signal, "{options}");
        }
    }
}
