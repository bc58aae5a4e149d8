//! Finishes a blocking write, or a read with `MSG_WAITALL`, that a stop has cut short.
//!
//! Such a call has moved some bytes, so it cannot be restarted. To make the thread ask for the rest
//! would mean changing its arguments and adding up the results, and the stream would be corrupt if
//! the ptracer died in between. So the thread stays stopped, and the ptracer moves the rest through
//! a copy of its descriptor. After each piece it updates the call's result, which is therefore
//! right, if short, whenever the thread goes on.

use super::alarm::Alarm;
use super::descriptors::{Descriptors, open_without_blocking};
use super::ptrace::signal_bit;
use crate::arch::Registers;
use crate::target::{Memory, Status, proc_path};
use nix::errno::Errno;
use nix::fcntl::{FcntlArg, OFlag, fcntl};
use nix::poll::{PollFd, PollFlags, PollTimeout, poll};
use nix::sys::socket::{
    self, AddressFamily, MsgFlags, SockType, SockaddrLike, SockaddrStorage, sockopt,
};
use nix::unistd::Pid;
use std::collections::VecDeque;
use std::fs::File;
use std::io::{IoSliceMut, IsTerminal};
use std::ops::Range;
use std::os::fd::{AsFd, AsRawFd};
use std::os::unix::fs::FileTypeExt;
use std::time::{Duration, Instant};

/// A signal for the thread does not wake the ptracer, so it looks this often.
pub const SIGNAL_CHECK: Duration = Duration::from_millis(10);
const PIECE_BYTES: u64 = 64 << 10;
/// The most that the kernel moves in one call.
const MOST_BYTES: u64 = 0x7fff_f000;

#[derive(Clone, Copy, PartialEq)]
enum Direction {
    Send,
    Receive,
    /// From a Unix socket, by a call that has room for descriptors.
    ReceiveUpToDescriptors,
    /// To a pipe or a terminal that we have opened anew, and so could make non-blocking.
    Write,
    /// To a terminal that cannot be opened anew.
    BlockingWrite,
}

pub struct Transfer {
    call: Cut,
    file: File,
    direction: Direction,
    deadline: Option<Instant>,
    last_signal_check: Instant,
}

/// The buffers of an array of `iovec`.
fn vectors(memory: &Memory, address: u64, count: u64) -> Option<VecDeque<Range<u64>>> {
    let words = memory.words(address, 2 * count.min(1024) as usize).ok()?;
    words
        .chunks(2)
        .map(|vector| Some(vector[0]..vector[0].checked_add(vector[1])?))
        .collect()
}

/// Whether the thread has just left a call of a kind that can be cut short, having moved something.
pub fn may_be_cut(registers: &Registers) -> bool {
    use libc::*;
    let kinds = [
        SYS_write,
        SYS_writev,
        SYS_sendto,
        SYS_sendmsg,
        SYS_recvfrom,
        SYS_recvmsg,
    ];
    registers.result() > 0
        && registers
            .syscall()
            .is_some_and(|number| kinds.contains(&number))
}

/// A `recvmsg`'s buffer for control messages, such as descriptors.
#[derive(Clone, Copy, PartialEq)]
enum Control {
    Absent,
    Empty,
    Filled,
}

/// A call that has been cut short.
pub struct Cut {
    tid: i32,
    number: i64,
    descriptor: u64,
    control: Control,
    memory: Memory,
    /// The parts of the thread's buffers that are still to be moved.
    rest: VecDeque<Range<u64>>,
    done: u64,
}

/// To ask any other file could be a request to its server.
fn is_terminal(file: &File) -> bool {
    let is_device = file
        .metadata()
        .is_ok_and(|it| it.file_type().is_char_device());
    is_device && file.is_terminal()
}

fn is_receiving(number: i64) -> bool {
    matches!(number, libc::SYS_recvfrom | libc::SYS_recvmsg)
}

impl Cut {
    /// None if the call is whole, or its flags let it return short anyway.
    pub fn of(tid: i32, registers: &Registers) -> Option<Self> {
        let number = registers.syscall().filter(|_| may_be_cut(registers))?;
        let [descriptor, buffer, third, fourth, ..] = registers.syscall_arguments();
        let memory = Memory::of(tid).ok()?;
        let one_buffer = || Some(std::iter::once(buffer..buffer.checked_add(third)?).collect());
        let mut control = Control::Absent;
        let (mut rest, flags) = match number {
            libc::SYS_write => (one_buffer()?, 0),
            libc::SYS_sendto | libc::SYS_recvfrom => (one_buffer()?, fourth),
            libc::SYS_writev => (vectors(&memory, buffer, third)?, 0),
            _ => {
                let header = memory.words(buffer, 6).ok()?;
                control = match (number, header[4], header[5]) {
                    (libc::SYS_sendmsg, ..) | (_, 0, _) => Control::Absent,
                    (_, _, 0) => Control::Empty,
                    _ => Control::Filled,
                };
                (vectors(&memory, header[2], header[3])?, third)
            }
        };
        let flags = MsgFlags::from_bits(flags as i32)?;
        let done = registers.result() as u64;
        advance(&mut rest, done);
        let has_plain_flags = (MsgFlags::MSG_WAITALL | MsgFlags::MSG_NOSIGNAL).contains(flags);
        if rest.is_empty()
            || !has_plain_flags
            || (is_receiving(number) && !flags.contains(MsgFlags::MSG_WAITALL))
        {
            return None;
        }
        Some(Self {
            tid,
            number,
            descriptor,
            control,
            memory,
            rest,
            done,
        })
    }

    /// None if the file is one on which the call may return short anyway. `deadline` is that of the
    /// call's time-out.
    pub fn into_transfer(self, files: &Descriptors, deadline: Option<Instant>) -> Option<Transfer> {
        let file = files.copy_for_transfer(self.descriptor)?;
        let flags = OFlag::from_bits_truncate(fcntl(&file, FcntlArg::F_GETFL).ok()?);
        if flags.contains(OFlag::O_NONBLOCK) {
            return None;
        }
        // Opened anew, it can be non-blocking for us alone.
        let own = std::process::id() as i32;
        let own_path = proc_path(own, &format!("fd/{}", file.as_raw_fd()));
        let (file, direction) = match open_without_blocking(&own_path) {
            Some(reopened) => (reopened, Direction::Write),
            None if is_terminal(&file) => (file, Direction::BlockingWrite),
            None if !self.can_go_on_with_socket(&file, deadline) => return None,
            None => {
                let direction = self.direction_on_socket(&file)?;
                (file, direction)
            }
        };
        Some(Transfer {
            call: self,
            file,
            direction,
            deadline,
            last_signal_check: Instant::now(),
        })
    }

    fn direction_on_socket(&self, socket: &File) -> Option<Direction> {
        let address = socket::getsockname::<SockaddrStorage>(socket.as_raw_fd());
        let is_unix = address.is_ok_and(|it| it.family() == Some(AddressFamily::Unix));
        match self.control {
            _ if !is_receiving(self.number) => Some(Direction::Send),
            // The kernel ends the call where descriptors have come.
            Control::Filled if is_unix => None,
            Control::Empty if is_unix => Some(Direction::ReceiveUpToDescriptors),
            _ => Some(Direction::Receive),
        }
    }

    fn can_go_on_with_socket(&self, socket: &File, deadline: Option<Instant>) -> bool {
        if socket::getsockopt(socket, sockopt::SockType) != Ok(SockType::Stream) {
            return false;
        }
        // With a time-out and no wait that was broken, it is the time-out that has ended the call.
        let timeout = if is_receiving(self.number) {
            socket::getsockopt(socket, sockopt::ReceiveTimeout)
        } else {
            socket::getsockopt(socket, sockopt::SendTimeout)
        };
        deadline.is_some()
            || timeout.is_ok_and(|timeout| timeout.tv_sec() == 0 && timeout.tv_usec() == 0)
    }
}

impl Transfer {
    pub fn poll_fd(&self) -> PollFd<'_> {
        let ready = if is_receiving(self.call.number) {
            PollFlags::POLLIN
        } else {
            PollFlags::POLLOUT
        };
        PollFd::new(self.file.as_fd(), ready)
    }

    /// Moves a piece, if that can be done at once. Returns whether the call is over.
    pub fn go_on(&mut self) -> bool {
        // An error is left for the thread's next call to find.
        let mut polled = [self.poll_fd()];
        let events = poll(&mut polled, PollTimeout::ZERO)
            .ok()
            .and(polled[0].revents());
        let Some(events) = events.filter(|it| !it.contains(PollFlags::POLLERR)) else {
            return true;
        };
        if self.has_signal() {
            return true;
        }
        if self.direction == Direction::BlockingWrite && !events.contains(PollFlags::POLLOUT) {
            // A terminal whose other side has closed would wake us for ever.
            return events.contains(PollFlags::POLLHUP);
        }
        match self.move_piece() {
            Ok(0) => true,
            Ok(bytes) => {
                self.call.done += bytes as u64;
                advance(&mut self.call.rest, bytes as u64);
                let thread = Pid::from_raw(self.call.tid);
                let Some(registers) = Registers::of(thread) else {
                    return true;
                };
                registers.set_result(thread, self.call.done as i64);
                self.call.rest.is_empty() || self.call.done >= MOST_BYTES
            }
            Err(Errno::EAGAIN | Errno::EINTR) => self
                .deadline
                .is_some_and(|deadline| Instant::now() >= deadline),
            Err(_) => true,
        }
    }

    fn move_piece(&mut self) -> nix::Result<usize> {
        let Some(next) = self.call.rest.front() else {
            return Ok(0);
        };
        let mut piece = vec![0; (next.end - next.start).min(PIECE_BYTES) as usize];
        let socket = self.file.as_raw_fd();
        let flags = MsgFlags::MSG_DONTWAIT | MsgFlags::MSG_NOSIGNAL;
        if is_receiving(self.call.number) {
            // Only what has reached the thread's buffer is taken from the socket.
            let buffers = &mut [IoSliceMut::new(&mut piece)];
            let peeked = socket::recvmsg::<()>(socket, buffers, None, flags | MsgFlags::MSG_PEEK)?;
            let length = peeked.bytes;
            // They would arrive in the ptracer, so they are left for the thread's next call.
            let has_descriptors = peeked.flags.contains(MsgFlags::MSG_CTRUNC);
            if has_descriptors && self.direction == Direction::ReceiveUpToDescriptors {
                return Ok(0);
            }
            let stored = self
                .call
                .memory
                .write_as_its_own(next.start, &piece[..length])?;
            return socket::recv(socket, &mut piece[..stored], flags);
        }
        self.call
            .memory
            .read(next.start, &mut piece)
            .map_err(|_| Errno::EFAULT)?;
        match self.direction {
            Direction::Write => nix::unistd::write(&self.file, &piece),
            Direction::BlockingWrite => {
                let _alarm = Alarm::for_write();
                nix::unistd::write(&self.file, &piece)
            }
            _ => socket::send(socket, &piece, flags),
        }
    }

    /// Whether a signal is waiting that would have ended the call in an untraced thread.
    fn has_signal(&mut self) -> bool {
        if self.last_signal_check.elapsed() < SIGNAL_CHECK {
            return false;
        }
        self.last_signal_check = Instant::now();
        let Some(status) = Status::of(self.call.tid) else {
            return true;
        };
        (status.mask("SigPnd") | status.mask("ShdPnd"))
            & !status.mask("SigBlk")
            & !ignored_signals(&status)
            != 0
    }
}

/// Drops the first `bytes` of the buffers, and any that are empty.
fn advance(buffers: &mut VecDeque<Range<u64>>, mut bytes: u64) {
    while let Some(first) = buffers.front_mut() {
        let taken = bytes.min(first.end - first.start);
        first.start += taken;
        bytes -= taken;
        if !first.is_empty() {
            return;
        }
        buffers.pop_front();
    }
}

/// The signals that would never have reached the thread untraced.
pub fn ignored_signals(status: &Status) -> u64 {
    let by_default: u64 = [libc::SIGCHLD, libc::SIGURG, libc::SIGWINCH, libc::SIGCONT]
        .into_iter()
        .map(signal_bit)
        .sum();
    status.mask("SigIgn") | (by_default & !status.mask("SigCgt"))
}
