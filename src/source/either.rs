//! Captures each process by probes or by the stub, and changes from one to the other.
//!
//! An exact trace tries the stub, and uses probes where that is refused. Any other begins with
//! probes, which write nothing into a process, and *hands it over* to the stub if they cost too
//! much, or cannot keep up with its children:
//!
//! 1. The stub goes in while the probes are still there, since they take a while to remove. It
//!    tells every release, and from its first trap on BPF ignores new calls at the probes.
//! 2. Once the probes are out, the analysis gives the blocks that they have seen. If those are too
//!    many, it keeps a sample of them.
//! 3. The stub enters those in its table, and from then on tells only the releases of the blocks
//!    that are there.

use super::budget::{Budget, Times};
use super::capture::{Capture, OverBudget};
use super::coverage::Coverage;
use super::loader::Loader;
use super::look::{Look, NewCode};
use super::probes::{ProbeCapture, Removal};
use super::stub::{Journals, Refusal, StubCapture, Withdrawal, is_patched};
use crate::bpf::Program;
use crate::log::Log;
use crate::model::{HeapEvent, Losses, SpaceId};
use crate::target::{self, Mapping};
use anyhow::{Result, anyhow};
use foldhash::HashMap;
use std::rc::Rc;
use std::time::Instant;

/// A process may fail this often to stop for the stub before the trace ends.
const MOST_TRIES: u32 = 3;
/// A process gets the stub once this many of its children have had to wait for their probes.
const MOST_DELAYED_CHILDREN: u32 = 2;
const POOLS: &str = "only that sees its runtime's small objects; --probes writes nothing into it";

/// Why a process should have the stub in place of its probes.
#[derive(Clone, Copy)]
enum Burden {
    /// They are taking this share of its time.
    Share(f64),
    /// Its children wait for theirs, and would inherit a stub.
    Children,
}

enum State {
    Probed {
        failed_tries: u32,
    },
    /// The next look brings the stub.
    Dear {
        burden: Burden,
        failed_tries: u32,
    },
    HandingOver(SpaceId, Removal),
    Stubbed,
    /// The stub has been refused, and the next look brings probes.
    Refused(Withdrawal),
}

pub struct Either {
    probes: ProbeCapture,
    /// None if it is forbidden.
    stub: Option<StubCapture>,
    /// None if the stub is tried first.
    budget: Option<Budget>,
    states: HashMap<i32, State>,
    /// The processes that are due for a look at all their files.
    due: Vec<i32>,
    /// By parent.
    delayed_children: HashMap<i32, u32>,
    over_budget: Option<OverBudget>,
    cost_at_last_tick: u64,
    program: Rc<Program>,
    log: Log,
}

impl Either {
    pub fn new(
        probes: ProbeCapture,
        stub: Option<StubCapture>,
        budget: Option<f64>,
        program: Rc<Program>,
        log: &Log,
    ) -> Self {
        Self {
            probes,
            stub,
            budget: budget.map(Budget::new),
            states: HashMap::default(),
            due: Vec::new(),
            delayed_children: HashMap::default(),
            over_budget: None,
            cost_at_last_tick: 0,
            program,
            log: log.clone(),
        }
    }

    fn both(&mut self) -> impl Iterator<Item = &mut dyn Capture> {
        let stub = self.stub.as_mut().map(|stub| stub as &mut dyn Capture);
        stub.into_iter().chain([&mut self.probes as _])
    }

    fn is_probed(&self, pid: i32) -> bool {
        matches!(
            self.states.get(&pid),
            Some(State::Probed { .. } | State::Dear { .. })
        )
    }

    fn hand_over(&mut self, look: &Look<'_>, burden: Burden) {
        let pid = look.process.pid;
        let space = look.process.space.id;
        let removal = self.probes.hand_over(pid);
        self.states.insert(pid, State::HandingOver(space, removal));
        let cause = match burden {
            Burden::Share(share) => format!(
                "probes were taking about {:.0}% of the time of process {pid}",
                100.0 * share.min(0.99)
            ),
            Burden::Children => {
                format!("this kernel cannot move probes as fast as process {pid} makes children")
            }
        };
        self.log.say(&format!(
            "{cause}, so it now has the stub, which samples its calls if they are many; --exact \
             counts them all"
        ));
    }

    /// For a process that keeps its probes.
    fn fail_to_hand_over(
        &mut self,
        pid: i32,
        burden: Burden,
        tries: u32,
        refusal: Option<Refusal>,
    ) {
        // No budget is broken by children that wait, so the trace goes on.
        let Burden::Share(share) = burden else {
            if let Some(refusal) = refusal {
                self.log.say(&format!(
                    "the children of process {pid} still wait for their probes, because the stub \
                     is refused: {}",
                    refusal.cause()
                ));
            }
            let failed_tries = tries;
            self.states.insert(pid, State::Probed { failed_tries });
            return;
        };
        let failed_tries = tries + 1;
        self.states.insert(pid, State::Probed { failed_tries });
        if failed_tries >= MOST_TRIES || refusal.as_ref().is_none_or(|it| !it.may_pass) {
            self.over_budget.get_or_insert(OverBudget {
                pid,
                share,
                budget: self.budget.as_ref().map_or(0.0, |budget| budget.share),
                refusal: refusal.map(|refusal| refusal.cause()),
            });
        }
    }

    /// The process gets probes instead, at a second look.
    fn fall_back(&mut self, look: &Look<'_>, refusal: &Refusal) {
        let pid = look.process.pid;
        self.log.say(&format!(
            "process {pid} gets probes, which cost more, because the stub is refused: {}",
            refusal.cause()
        ));
        let withdrawal = self
            .stub
            .as_mut()
            .map_or(Withdrawal::Unused, |stub| stub.withdraw(look));
        self.states.insert(pid, State::Refused(withdrawal));
    }

    /// For a new process that has to wait for its probes.
    fn note_delayed(&mut self, pid: i32) {
        let Some(parent) = target::stat(pid).map(|stat| stat.ppid) else {
            return;
        };
        let Some(state @ &mut State::Probed { failed_tries: 0 }) = self.states.get_mut(&parent)
        else {
            return;
        };
        let delayed = self.delayed_children.entry(parent).or_default();
        *delayed += 1;
        // The stub may be refused, so each try comes twice as late as the last.
        if *delayed >= MOST_DELAYED_CHILDREN && delayed.is_power_of_two() {
            *state = State::Dear {
                burden: Burden::Children,
                failed_tries: 0,
            };
            self.due.push(parent);
        }
    }

    fn check_budget(&mut self) {
        let cost = self.program.activity().probe_ns;
        if self.budget.is_none() || std::mem::replace(&mut self.cost_at_last_tick, cost) == cost {
            return;
        }
        let now = Instant::now();
        for (pid, cost) in self.program.probe_costs() {
            let (Some(&State::Probed { failed_tries }), Some(budget)) =
                (self.states.get(&pid), &mut self.budget)
            else {
                continue;
            };
            let times = || Times {
                running: target::cpu_time(pid).unwrap_or_default(),
                run_delays: target::run_delays(pid),
            };
            let Some(share) = budget.note(pid, now, cost, times) else {
                continue;
            };
            let burden = Burden::Share(share);
            if self.stub.is_none() || failed_tries >= MOST_TRIES {
                let refusal = self
                    .stub
                    .as_ref()
                    .map(|_| anyhow!("it has had to be taken out").into());
                self.fail_to_hand_over(pid, burden, failed_tries, refusal);
                continue;
            }
            let state = State::Dear {
                burden,
                failed_tries,
            };
            self.states.insert(pid, state);
            self.due.push(pid);
        }
    }
}

impl Capture for Either {
    fn claim(&mut self, look: &Look<'_>, mappings: &[Mapping]) -> Result<()> {
        let pid = look.process.pid;
        let may_hand_over = self.stub.is_some() && self.budget.is_some();
        if may_hand_over && !self.states.contains_key(&pid) && self.probes.is_congested() {
            self.note_delayed(pid);
        }
        let Some(stub) = &mut self.stub else {
            let probed = State::Probed { failed_tries: 0 };
            self.states.entry(pid).or_insert(probed);
            return self.probes.claim(look, mappings);
        };
        // Jumps would lead calls past any probes. A child has its parent's, and a killed tool leaves
        // its own.
        let state = self.states.entry(pid).or_insert_with(|| {
            if self.budget.is_none() || is_patched(look.tid, mappings) {
                State::Stubbed
            } else {
                State::Probed { failed_tries: 0 }
            }
        });
        match *state {
            State::Probed { .. } | State::Refused(_) => {}
            State::Dear {
                burden,
                failed_tries,
            } => {
                self.probes.give_up_claim(pid);
                let Err(error) = stub.claim(look, mappings) else {
                    return Ok(());
                };
                self.fail_to_hand_over(pid, burden, failed_tries, Some(error.into()));
            }
            State::HandingOver(..) => return stub.claim(look, mappings),
            // Any number of tools can probe a process, so probes may do if another tool has some.
            State::Stubbed => match stub.claim(look, mappings) {
                Ok(()) => return Ok(()),
                Err(_) => *state = State::Probed { failed_tries: 0 },
            },
        }
        self.probes.claim(look, mappings)
    }

    fn add(
        &mut self,
        look: &Look<'_>,
        code: NewCode<'_>,
        coverage: &mut Coverage,
        loader: &mut Loader,
    ) -> Result<()> {
        let pid = look.process.pid;
        let (Some(stub), Some(state)) = (&mut self.stub, self.states.get_mut(&pid)) else {
            return self.probes.add(look, code, coverage, loader);
        };
        if matches!(state, State::Probed { failed_tries: 0 })
            && self.budget.is_some()
            && !self.probes.has(pid)
            && let Some(objection) = (self.probes.objection(&code))
                .or_else(|| stub.has_pools(look, &code).then_some(POOLS))
        {
            self.probes.give_up_claim(pid);
            if stub.claim(look, &[]).is_ok() {
                self.log.say(&format!(
                    "process {pid} gets the stub, and no probes, because {objection}"
                ));
                *state = State::Stubbed;
            }
        }
        match *state {
            State::Probed { .. } => self.probes.add(look, code, coverage, loader)?,
            State::Refused(withdrawal) => {
                // A second stub would not know the samples of the first.
                let was_in_use = withdrawal != Withdrawal::Unused;
                let failed_tries = if was_in_use { MOST_TRIES } else { 0 };
                *state = State::Probed { failed_tries };
                let added = self.probes.add(look, code, coverage, loader);
                if was_in_use && !(withdrawal == Withdrawal::Paused && stub.let_run(pid)) {
                    coverage.note_interruption();
                }
                added?;
            }
            State::Dear {
                burden,
                failed_tries,
            } => match stub.try_add(look, code, true, coverage, loader)? {
                None => self.hand_over(look, burden),
                Some(refusal) => {
                    stub.forget(pid);
                    self.fail_to_hand_over(pid, burden, failed_tries, Some(refusal));
                    // This takes the claim back, and probes any file that is new.
                    self.due.push(pid);
                }
            },
            State::HandingOver(..) | State::Stubbed => {
                stub.try_to_hold(pid, &code);
                if let Some(refusal) = stub.try_add(look, code, false, coverage, loader)? {
                    self.fall_back(look, &refusal);
                }
            }
        }
        Ok(())
    }

    fn wants_second_look(&self, pid: i32) -> bool {
        matches!(self.states.get(&pid), Some(State::Refused(_)))
    }

    fn sees_pools(&self, space: SpaceId) -> bool {
        self.stub.as_ref().is_some_and(|it| it.sees_pools(space))
    }

    fn forget(&mut self, pid: i32) {
        self.states.remove(&pid);
        self.delayed_children.remove(&pid);
        self.budget.iter_mut().for_each(|budget| budget.forget(pid));
        self.both().for_each(|capture| capture.forget(pid));
    }

    fn begin(&mut self) {
        self.both().for_each(|capture| capture.begin());
    }

    fn end(&mut self) {
        self.both().for_each(|capture| capture.end());
    }

    fn is_ending(&self) -> bool {
        let has_probes =
            |state: &State| matches!(state, State::HandingOver(_, it) if !it.is_done());
        self.probes.is_ending() || self.states.values().any(has_probes)
    }

    fn outlasts_exec(&self, pid: i32) -> bool {
        self.probes.outlasts_exec(pid)
    }

    fn executed(&mut self, pid: i32, by_other_thread: bool) {
        match self.states.get_mut(&pid) {
            Some(state @ State::HandingOver(..)) => *state = State::Stubbed,
            // What was refused for one program may do for the next.
            Some(state) if self.budget.is_none() && self.probes.outlasts_exec(pid) => {
                self.probes.remove_now(pid);
                *state = State::Stubbed;
            }
            _ => {}
        }
        self.probes.executed(pid, by_other_thread);
    }

    fn exiting(&mut self, space: SpaceId) {
        self.both().for_each(|capture| capture.exiting(space));
    }

    fn close(&mut self, space: SpaceId) {
        self.both().for_each(|capture| capture.close(space));
    }

    fn depends_on(&self, pid: i32, tid: i32) -> bool {
        self.is_probed(pid) && self.probes.depends_on(pid, tid)
    }

    fn replace_thread(&mut self, pid: i32, coverage: &mut Coverage) {
        self.probes.replace_thread(pid, coverage);
    }

    fn thread_gone(&mut self, pid: i32, tid: i32, coverage: &mut Coverage) {
        self.probes.thread_gone(pid, tid, coverage);
    }

    fn take_retries(&mut self) -> Vec<i32> {
        let mut due = std::mem::take(&mut self.due);
        due.extend(self.both().flat_map(|capture| capture.take_retries()));
        due
    }

    fn may_soon_succeed(&self) -> bool {
        self.stub.as_ref().is_some_and(Capture::may_soon_succeed)
    }

    fn warn_of_skipped(&self, coverage: &mut Coverage) {
        if let Some(stub) = &self.stub {
            stub.warn_of_skipped(coverage);
        }
    }

    fn has_caused(&self, event: &HeapEvent) -> bool {
        self.stub
            .as_ref()
            .is_some_and(|stub| stub.has_caused(event))
    }

    fn journals(&self) -> Option<&Journals> {
        self.stub.as_ref()?.journals()
    }

    fn journals_mut(&mut self) -> Option<&mut Journals> {
        self.stub.as_mut()?.journals_mut()
    }

    fn tick(&mut self) -> Vec<HeapEvent> {
        self.check_budget();
        self.both().flat_map(|capture| capture.tick()).collect()
    }

    fn take_handovers(&mut self) -> Vec<SpaceId> {
        let mut spaces = Vec::new();
        for state in self.states.values_mut() {
            if let State::HandingOver(space, removal) = state
                && removal.is_done()
            {
                spaces.push(*space);
                *state = State::Stubbed;
            }
        }
        spaces
    }

    fn adopt(&mut self, space: SpaceId, blocks: &[(u64, u8)], floor: u8) {
        if let Some(stub) = &mut self.stub {
            let count = blocks.len();
            self.log.detail(&format!(
                "a stub has been given {count} blocks that its probes have seen"
            ));
            stub.adopt(space, blocks, floor);
        }
    }

    fn over_budget(&self) -> Option<&OverBudget> {
        self.over_budget.as_ref()
    }

    fn sparsest_sampling(&self) -> Option<u64> {
        self.stub.as_ref()?.sparsest_sampling()
    }

    fn add_losses(&self, losses: &mut Losses) {
        if let Some(stub) = &self.stub {
            stub.add_losses(losses);
        }
    }
}
