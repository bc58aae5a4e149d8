//! What a socket's buffers are made of, and what to call the socket.

use crate::bpf::walks::Socket;
use crate::model::Pool;
use crate::text::{from_bytes, from_c_string};
use std::net::{IpAddr, SocketAddr};

fn is_internet(socket: &Socket) -> bool {
    [libc::AF_INET, libc::AF_INET6].contains(&socket.found.family.into())
}

/// With their overhead, as the kernel counts them against the socket's limits.
fn queued_bytes(socket: &Socket) -> u64 {
    let mean = socket.sample.bytes / socket.sample.count.max(1);
    socket.found.received
        + socket.found.unsent
        + socket.unaccepted
        + u64::from(socket.found.queue_length) * mean
}

/// What `/proc/net/sockstat` has for it, or a little less.
pub fn charged_bytes(socket: &Socket) -> u64 {
    if is_internet(socket) {
        queued_bytes(socket)
    } else {
        0
    }
}

/// Its bytes, and which of them are in the slab.
pub fn weigh(socket: &Socket) -> (u64, Vec<(Pool, u64)>) {
    /// The caches of kmalloc are not used for a head of this size, from Linux 6.3.
    const SMALL_HEAD: u64 = 704;
    let queued = queued_bytes(socket);
    let share = |sampled: u64| {
        let whole = u128::from(socket.sample.bytes.max(sampled).max(1));
        (u128::from(queued) * u128::from(sampled) / whole) as u64
    };
    let own = queued - share(socket.sample.borrowed);
    let headers = share(socket.sample.headers).min(own);
    let heads = share(socket.sample.heads).min(own - headers);
    let header_cache = match socket.found.protocol.into() {
        libc::IPPROTO_TCP if is_internet(socket) => "skbuff_fclone_cache",
        _ => "skbuff_head_cache",
    };
    let head_pool = match socket.sample.heads / socket.sample.head_count.max(1) {
        size if size <= SMALL_HEAD && !size.is_power_of_two() => Pool::Cache("skbuff_small_head"),
        size => Pool::Kmalloc(size),
    };
    (
        own + socket.found.ring_pages * procfs::page_size(),
        vec![(Pool::Cache(header_cache), headers), (head_pool, heads)],
    )
}

fn address(socket: &Socket, bytes: [u8; 16], port: u16) -> SocketAddr {
    let [a, b, c, d, ..] = bytes;
    let host = match socket.found.family.into() {
        libc::AF_INET => IpAddr::from([a, b, c, d]),
        _ => IpAddr::from(bytes).to_canonical(),
    };
    SocketAddr::new(host, port)
}

fn describe_internet(socket: &Socket) -> String {
    let protocol = match socket.found.protocol.into() {
        libc::IPPROTO_TCP => "TCP",
        libc::IPPROTO_UDP => "UDP",
        _ => "IP",
    };
    let local = address(socket, socket.found.local, socket.found.local_port);
    let remote = address(socket, socket.found.remote, socket.found.remote_port);
    if socket.unaccepted > 0 {
        format!("{protocol} {local}, in connections that are not accepted")
    } else if socket.found.unsent > socket.found.received {
        format!("{protocol} {local}, not yet taken by {remote}")
    } else if socket.found.remote_port == 0 {
        format!("{protocol} {local}, unread")
    } else {
        format!("{protocol} {local}, unread from {remote}")
    }
}

pub fn describe(socket: &Socket) -> String {
    let path = socket.found.path.get(..socket.found.path_length as usize);
    match (socket.found.family.into(), path.unwrap_or_default()) {
        (libc::AF_INET | libc::AF_INET6, _) => describe_internet(socket),
        (libc::AF_UNIX, []) => "Unix, unread".into(),
        (libc::AF_UNIX, [0, name @ ..]) => format!("Unix @{}, unread", from_bytes(name)),
        (libc::AF_UNIX, path) => format!("Unix {}, unread", from_c_string(path)),
        (libc::AF_PACKET, _) if socket.found.ring_pages > 0 => "a packet socket's ring".into(),
        (libc::AF_PACKET, _) => "a packet socket, unread".into(),
        (libc::AF_NETLINK, _) => "netlink, unread".into(),
        (family, _) => format!("of address family {family}"),
    }
}
