//! Has a thread lend the ptracer a socket or a terminal, where `pidfd_getfd` is forbidden.
//!
//! These cannot be opened through `/proc`, so the thread sends its own over a Unix socket. It makes
//! those calls from the routine that maps the stub, which takes it back to its own code even if the
//! ptracer dies.

use super::boot::{self, Detour, Ending};
use super::descriptors::Descriptors;
use super::patching::write_code;
use super::seccomp;
use crate::arch::{BootCall, Registers, boot_routine};
use crate::target::{Mapping, Memory, mappings_of_stopped, proc_path};
use anyhow::{Context, Result, ensure};
use nix::sys::socket::{
    self, AddressFamily, ControlMessageOwned, MsgFlags, SockFlag, SockType, UnixAddr,
};
use object::LittleEndian as LE;
use object::elf::{FileHeader64, PT_LOAD};
use object::read::elf::{FileHeader, ProgramHeader};
use std::fs::File;
use std::os::fd::{AsRawFd, FromRawFd, OwnedFd, RawFd};
use std::os::unix::fs::MetadataExt;
use std::time::Instant;

/// A `msghdr`, a `cmsghdr` with one descriptor, and a `sockaddr_un` with a short name.
const MESSAGE_WORDS: usize = 7 + 3 + 1;
const MESSAGE_BYTES: u64 = 8 * MESSAGE_WORDS as u64;

/// A broken call that can be mended only with its socket.
#[derive(Clone)]
pub struct Loan {
    pub pid: i32,
    pub descriptor: u64,
    /// As they were when the call was found broken.
    pub registers: Registers,
    /// The call has begun no earlier.
    pub start: Instant,
}

impl Loan {
    /// The thread must be stopped where it would take a signal.
    pub fn take(&self, tid: i32, detour: &mut Detour<'_>) -> Result<File> {
        let network = |tid| std::fs::read_link(proc_path(tid, "ns/net"));
        // In another namespace, our address could be anybody's.
        ensure!(network(tid)? == network(std::process::id() as i32)?);
        let kind = (libc::SOCK_DGRAM | libc::SOCK_CLOEXEC) as u64;
        let flags = libc::MSG_DONTWAIT as u64;
        let domain = libc::AF_UNIX as u64;
        let calls = [
            BootCall::new("socket", libc::SYS_socket, &[domain, kind, 0].map(Some)),
            BootCall::new("sendmsg", libc::SYS_sendmsg, &[None, None, Some(flags)]),
            BootCall::new("close", libc::SYS_close, &[]),
        ];
        seccomp::check(tid, &calls)?;

        let memory = Memory::writable(tid)?;
        let spares = spares(tid, &memory, self.registers.ip())?;
        let spare = boot::spare_for(tid, &spares).context("it has no spare bytes")?;
        let (inbox, name) = open_inbox()?;
        let address = spare - MESSAGE_BYTES;
        let mut old_bytes = [0; MESSAGE_BYTES as usize];
        memory.read(address, &mut old_bytes)?;
        write_code(&memory, address, &self.message(address, name))?;
        let sent = detour.make_calls(spare, |call| {
            let sender = call(libc::SYS_socket, [domain, kind, 0])?? as u64;
            let sent = call(libc::SYS_sendmsg, [sender, address, flags])?;
            call(libc::SYS_close, [sender, 0, 0])??;
            Ok(sent.map(drop)?)
        });
        if !matches!(detour.ending, Ending::OnItsOwn) {
            let _ = memory.write(address, &old_bytes);
        }
        sent?;

        // Any process can send to our address.
        let original = Descriptors::of(self.pid, tid).metadata(self.descriptor);
        let original = original.context("it has closed the socket")?;
        let file = receive(&inbox)?;
        let copy = file.metadata()?;
        ensure!((copy.dev(), copy.ino()) == (original.dev(), original.ino()));
        Ok(file)
    }

    /// What the thread sends, laid out for this address. It has no bytes but the descriptor.
    fn message(&self, address: u64, name: u64) -> Vec<u8> {
        let control = address + 7 * 8;
        let header = [control + 3 * 8, 8, 0, 0, control, 3 * 8, 0];
        let level_and_type = libc::SOL_SOCKET as u64 | (libc::SCM_RIGHTS as u64) << 32;
        let rights = [2 * 8 + 4, level_and_type, u64::from(self.descriptor as u32)];
        let words = header.into_iter().chain(rights).chain([name]);
        words.flat_map(u64::to_le_bytes).collect()
    }
}

/// Also returns its `sockaddr_un`. The kernel chooses an abstract name, which has five bytes.
fn open_inbox() -> Result<(OwnedFd, u64)> {
    let flags = SockFlag::SOCK_NONBLOCK;
    let inbox = socket::socket(AddressFamily::Unix, SockType::Datagram, flags, None)?;
    socket::bind(inbox.as_raw_fd(), &UnixAddr::new_unnamed())?;
    let address: UnixAddr = socket::getsockname(inbox.as_raw_fd())?;
    let name = address.as_abstract().unwrap_or_default();
    let bytes = [&[libc::AF_UNIX as u8, 0, 0], name].concat();
    Ok((inbox, u64::from_le_bytes(bytes[..].try_into()?)))
}

fn receive(inbox: &OwnedFd) -> Result<File> {
    let mut control = nix::cmsg_space!(RawFd);
    let flags = MsgFlags::empty();
    let message = socket::recvmsg::<()>(inbox.as_raw_fd(), &mut [], Some(&mut control), flags)?;
    let descriptors = match message.cmsgs()?.next() {
        Some(ControlMessageOwned::ScmRights(descriptors)) => descriptors,
        _ => Vec::new(),
    };
    // SAFETY: the kernel has just made each of them.
    let own = |descriptor| unsafe { File::from_raw_fd(descriptor) };
    let mut files: Vec<File> = descriptors.into_iter().map(own).collect();
    files.pop().context("no descriptor has come")
}

/// Places for the routine, with room for the message before it: the unused end of the vDSO, or of
/// the code that the thread is in. The tool may not have looked at the process yet, and other files
/// could be slow to read.
fn spares(tid: i32, memory: &Memory, ip: u64) -> Result<Vec<u64>> {
    let routine_bytes = boot_routine().len() as u64;
    let mappings = mappings_of_stopped(tid)?;
    let has_room = |code: &Mapping| -> Option<bool> {
        let is_head = |it: &&Mapping| it.offset == 0 && it.path == code.path;
        let mut head = [0; 4096];
        let start = mappings.iter().find(is_head)?.range.start;
        memory.read(start, &mut head).ok()?;
        let header = FileHeader64::<LE>::parse(&head[..]).ok()?;
        let end = code.offset + (code.range.end - code.range.start);
        let first = end - routine_bytes - MESSAGE_BYTES;
        let segments = header.program_headers(LE, &head[..]).ok()?;
        let mut code_ranges = segments
            .iter()
            .filter(|it| it.p_type(LE) == PT_LOAD && it.p_flags(LE).contains(object::elf::PF_X))
            .map(|it| it.file_range(LE));
        Some(code_ranges.all(|(start, size)| start >= end || start.saturating_add(size) <= first))
    };
    let vdso = mappings.iter().filter(|it| it.path == b"[vdso]");
    let is_own = |it: &&Mapping| it.range.contains(&ip) && it.inode != 0 && it.allows(b'p');
    let roomy = vdso
        .chain(mappings.iter().filter(is_own))
        .filter(|code| has_room(code) == Some(true));
    Ok(roomy.map(|it| it.range.end - routine_bytes).collect())
}
