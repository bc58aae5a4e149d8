//! Takes the tool's orders, and carries out those that need no wait.

use super::changes::{LONGEST_STOPPING, SLOW, STUCK, is_asleep_in_kernel};
use super::{Server, Waiting};
use crate::target::ptracer::protocol::{Message, News, Order, Reason, Reply};
use crate::target::ptracer::sleepers::{Sleepers, current_sleep};
use crate::target::ptracer::waits::Wait;
use crate::target::ptracer::{Witness, handover, ptrace};
use crate::target::{is_alive, is_frozen};
use std::fs::File;
use std::io::{ErrorKind, Read, Write};
use std::os::fd::AsRawFd;
use std::time::{Duration, Instant};

/// After this the tool ends, and the ptracer finishes them alone.
const LONGEST_WAIT_FOR_SWEEPS: Duration = Duration::from_secs(5);

impl Server {
    pub(super) fn take_orders(&mut self) {
        let Some(tool) = &mut self.tool else { return };
        let is_open = tool
            .read_to_end(&mut self.incoming)
            .is_err_and(|error| error.kind() == ErrorKind::WouldBlock);
        while let Some(end) = self.incoming.iter().position(|&byte| byte == b'\n') {
            let line: Vec<u8> = self.incoming.drain(..=end).collect();
            self.is_tool_away = false;
            for (_, missed) in std::mem::take(&mut self.missed) {
                self.send(&Message::News(News::Missed(missed)));
            }
            if let Some(reply) = serde_json::from_slice(&line)
                .ok()
                .and_then(|order| self.obey(order))
            {
                self.send(&Message::Reply(reply));
            }
        }
        self.flush();
        if !is_open {
            self.tool = None;
        }
    }

    fn obey(&mut self, order: Order) -> Option<Reply> {
        // BPF tells the tool of a fork before the kernel tells us. We would take the child for one
        // that is not held, and let it go after the order.
        if let Some(pid) = order.pid() {
            self.tracees.adopt(pid);
        }
        match order {
            Order::Seize { pid, scope } => {
                self.cancel_sweep(pid);
                let seized = self.seize(pid, scope);
                if seized.is_err() {
                    self.tracees.release(pid);
                } else if !self.has_deadlines && scope.witness == Witness::Nothing {
                    self.sleepers.insert(pid, Sleepers::of(pid));
                    self.serve_until(LONGEST_STOPPING, |server| {
                        server.sleepers.get(&pid).is_none_or(Sleepers::are_known)
                    });
                }
                return Some(Reply::Seized(seized.map_err(|error| error.to_string())));
            }
            Order::Resume { serial, then } => {
                let Waiting {
                    pid, tid, reason, ..
                } = self.waiting.remove(&serial)?;
                self.resume(pid, tid, reason, then);
            }
            Order::Pause { pid } => return Some(self.pause(pid)),
            Order::PauseSome {
                pid,
                tids,
                wakes_sleepers,
            } => return Some(self.pause_some(pid, &tids, wakes_sleepers)),
            Order::Unpause { pid } => {
                let was_paused = self.paused.remove(&pid).is_some() && self.tracees.is_paused(pid);
                // A process that is exiting stays as it is until the tool has dealt with that.
                if !self
                    .waiting
                    .values()
                    .any(|stop| stop.pid == pid && stop.reason == Reason::Exit)
                {
                    self.tracees.unpause(pid);
                }
                return Some(Reply::Unpaused(was_paused));
            }
            Order::Peek {
                tid,
                address,
                count,
            } => return Some(Reply::Peeked(ptrace::peek(tid, address, count))),
            Order::Guard {
                pid,
                breakpoints,
                spared,
            } => {
                self.cancel_sweep(pid);
                self.tracees
                    .guard(pid, breakpoints, spared.into_iter().collect());
                return Some(Reply::Guarded);
            }
            Order::Release { pid } => self.release_after_sweep(pid),
            Order::RunRoutine { pid, boot } => {
                return Some(self.change(pid, Some(boot.program), |server| {
                    server.run_routine(pid, &boot)
                }));
            }
            Order::Edit {
                pid,
                program,
                edits,
            } => return Some(self.edit(pid, program, &edits)),
            Order::LendFile => return Some(Reply::Lent(self.lent.as_ref().map(File::as_raw_fd))),
            Order::Sync => return Some(Reply::Synced),
            Order::StillBusy => self.last_heartbeat = Instant::now(),
            Order::LetGo => {
                let are_swept = self.sweep_all(LONGEST_WAIT_FOR_SWEEPS);
                if are_swept {
                    self.let_go();
                }
                self.send(&Message::Reply(Reply::LetGo {
                    lingers: !are_swept || self.has_work_left(),
                }));
                if let Some(mut tool) = self.tool.take() {
                    let _ = tool
                        .set_nonblocking(false)
                        .and_then(|()| tool.write_all(&self.outgoing));
                }
            }
        }
        None
    }

    pub(super) fn let_go(&mut self) {
        // Our exit would break the wait of a thread that had just stopped at its start. So each is
        // stopped once more, and goes on without its steps.
        for pid in self.tracees.stepped() {
            self.pause(pid);
        }
        self.waiting.clear();
        self.paused.clear();
        self.tracees.release_all();
        // Our exit would break a wait that is being restarted. One that is nearly over may as well
        // end on time.
        let start = Instant::now();
        let end = start + LONGEST_STOPPING / 2;
        let cannot_go_on = |tid| start.elapsed() > SLOW && is_frozen(tid);
        let is_stuck = |tid| start.elapsed() > STUCK && is_asleep_in_kernel(tid);
        let is_excused = |tid| cannot_go_on(tid) || is_stuck(tid) || !is_alive(tid);
        self.serve_until(self.longest_stopping(), |server| {
            let is_settled = |tid, wait: &Wait| {
                wait.is_inside
                    && !wait.is_due
                    && wait.deadline > end
                    && current_sleep(tid).is_some()
            };
            server.tracees.loans.is_empty()
                && server
                    .tracees
                    .due_to_stop
                    .iter()
                    .all(|&tid| is_excused(tid))
                && server
                    .tracees
                    .waits
                    .iter()
                    .all(|(&tid, wait)| is_settled(tid, wait) || cannot_go_on(tid))
        });
        self.tracees.due_to_stop.retain(|&tid| !is_excused(tid));
        for (&tid, wait) in self.tracees.waits.iter().filter(|(_, wait)| wait.is_inside) {
            handover::leave(tid, wait.deadline);
        }
    }
}
