//! One trace, as the run loop sees it.

use super::assembly::Assembler;
use super::capture::{Allocators, Capture, OverBudget};
use super::code::CodeWatcher;
use super::cost::Costs;
use super::coverage::Coverage;
use super::either::Either;
use super::links::Closer;
use super::loader::Loader;
use super::probes::ProbeCapture;
use super::profiles::Profiles;
use super::ptracing::Ptracing;
use super::reader::Reader;
use super::stack_ids::StackIds;
use super::stops::Stops;
use super::stub::{Journals, StubCapture};
use super::tidying::Tidying;
use super::without_bpf::{Lookout, witness_for};
use super::{Observer, PtracePolicy, Request, Stacks, Way};
use crate::bpf::{Activity, Hook, Journal, Kernel, Program, Ring, kernel_depth};
use crate::limits::Limits;
use crate::log::Log;
use crate::model::*;
use crate::objects::Objects;
use crate::target::ptracer::Witness;
use crate::target::{self, Selection};
use anyhow::{Context, Result};
use std::rc::Rc;
use std::time::{Duration, Instant};

/// How long the start waits for a process that is in an exec, or is slow to stop.
const LONGEST_SETTLING: Duration = Duration::from_secs(1);
/// The same for one that has gone on to the next program at every look.
const LONGEST_PURSUIT: Duration = Duration::from_secs(5);
/// How long processes stay held after the trace, for the kernel to take their probes out.
const LONGEST_REMOVAL: Duration = Duration::from_secs(10);

/// Roughly what an entry in a stub's journal costs the target.
const ENTRY_NS: u64 = 60;

pub struct Tracer {
    pub program: Rc<Program>,
    reader: Reader,
    stops: Stops,
    tidying: Tidying,
    /// Whether all the targets were there at the start.
    is_finite: bool,
    /// It closes the probes by which a trap was timed, without holding up the start.
    _closer: Closer,
    log: Log,
}

impl Tracer {
    /// Loads the program and attaches its kernel hooks. `existing` is how many processes `select`
    /// will be given. With no `kernel` it does without BPF, which takes a request for the stub.
    pub fn load(
        request: Request,
        kernel: Option<&Kernel>,
        selection: &Selection,
        existing: usize,
        limits: &Limits,
        log: &Log,
    ) -> Result<Self> {
        let Request {
            mut setup,
            stacks,
            ptrace_policy,
            profiles,
        } = request;
        if ptrace_policy >= PtracePolicy::Children {
            setup.hooks.extend([Hook::PreciseTimer, Hook::CoarseTimer]);
        }
        if let Stacks::OfAllocators(_, way) = &stacks {
            setup.hooks.extend(way.may_probe().then_some(Hook::Call));
            setup.hooks.extend(way.stub().map(|_| Hook::Stub));
        }
        let (program, witness) = match kernel {
            Some(kernel) => {
                let program = Program::load(&setup, kernel, limits, selection, existing)?;
                (Rc::new(program), Witness::Nothing)
            }
            None => (Program::absent().into(), witness_for(&setup, &stacks)),
        };
        let ptracing = Rc::new(Ptracing::new(
            ptrace_policy,
            witness,
            selection,
            limits.hold,
            program.clone(),
            log,
        ));
        let ring = kernel.map(|_| Ring::start(&program, setup.sizes.sample, limits.queue_bytes()));
        let stack_ids = match stacks {
            Stacks::None => None,
            _ => Some(StackIds::new(&program, limits.stacks as usize)?),
        };
        let watch = |policy, allocators| -> Result<_> {
            let loader = Loader::new(
                &program,
                policy,
                limits.file_bytes(),
                ptracing.busy.clone(),
                log,
            )?;
            Ok(Some(CodeWatcher::new(
                program.clone(),
                ptracing.clone(),
                loader,
                allocators,
                log,
            )))
        };
        let mut closer = Closer::new();
        let mut code = match stacks {
            Stacks::None | Stacks::Kernel => None,
            Stacks::User => watch(None, None)?,
            Stacks::OfAllocators(policy, way) => {
                let capture = capture_by(way, limits, &mut closer, &program, &ptracing, log)?;
                let coverage = Coverage::new(
                    program.clone(),
                    &policy,
                    ptrace_policy != PtracePolicy::Never,
                    log,
                );
                watch(Some(*policy), Some(Allocators { capture, coverage }))?
            }
        };
        if let (Some(code), Some(options)) = (&mut code, profiles) {
            let depth = limits.depth as usize;
            code.profiles = Some(Profiles::new(options, depth, ptracing.clone(), log));
        }
        let reader = Reader {
            program: program.clone(),
            processes: ProcessTable::default(),
            ptracing: ptracing.clone(),
            code,
            ring: ring.transpose()?,
            lookout: kernel.is_none().then(|| Lookout::new(witness, selection)),
            assembler: Assembler::new(limits.depth as usize, kernel_depth()),
            stack_ids,
            may_have_unused_files: false,
            batches_before_mark: None,
            started: Instant::now(),
            stopped: None,
        };
        let stops = Stops::new(ptracing, log);
        Ok(Self {
            program,
            reader,
            stops,
            tidying: Tidying::new(log),
            is_finite: selection.is_finite(),
            _closer: closer,
            log: log.clone(),
        })
    }

    /// Takes in the processes that exist now, and a `command` from its exec on.
    pub fn select(
        &mut self,
        existing: &[i32],
        command: Option<i32>,
        observer: &mut dyn Observer,
    ) -> Result<()> {
        if self.reader.has_census() {
            self.reader.begin_census(&self.log, observer)?;
        } else if self.program.is_absent() {
            self.stops.hold_first(existing, command)?;
            self.reader.look_out_for(existing, observer)?;
        } else {
            self.stops.hold_first(existing, command)?;
            self.program.select(existing, command)?;
        }
        self.catch_up(observer)?;
        self.take_doubts();
        let start = Instant::now();
        let mut end = start + LONGEST_SETTLING;
        loop {
            // A process that sleeps has loaded its allocator, and the notice of that is read next.
            // But a look that then finds none may have been at the program after that one.
            let was_settled = !self.is_unsettled();
            self.catch_up(observer)?;
            let has_doubts = self.take_doubts();
            if has_doubts {
                end = (Instant::now() + LONGEST_SETTLING).min(start + LONGEST_PURSUIT);
            }
            if (was_settled && !has_doubts && !self.is_unsettled()) || Instant::now() >= end {
                break;
            }
            std::thread::park_timeout(Duration::from_millis(2));
            self.serve(observer)?;
        }
        if let Some(Allocators { capture, coverage }) = self.reader.allocators_mut() {
            capture.warn_of_skipped(coverage);
        }
        Ok(())
    }

    fn take_doubts(&mut self) -> bool {
        let code = self.reader.code.as_mut();
        code.is_some_and(CodeWatcher::take_doubts) && self.is_finite
    }

    /// Whether to wait a moment for some process. One that has just called exec has yet to load its
    /// allocator, and does not sleep until it has.
    fn is_unsettled(&self) -> bool {
        let Some(Allocators { capture, coverage }) = self.reader.allocators() else {
            return false;
        };
        let may_be_loading = |process: &Process| {
            let pid = process.pid;
            !coverage.has_allocator(pid) && target::is_awake(pid) && !target::is_frozen(pid)
        };
        capture.may_soon_succeed()
            || (self.is_finite && self.reader.processes.live().any(may_be_loading))
    }

    pub fn start(&mut self) -> Result<()> {
        self.reader.started = Instant::now();
        self.program.set_tracing(true)?;
        if let Some(allocators) = self.reader.allocators_mut() {
            allocators.capture.begin();
        }
        let code = self.reader.code.as_mut();
        if let Some((profiles, coverage)) = code.and_then(CodeWatcher::profiles_and_coverage) {
            profiles.begin(self.reader.started, coverage);
        }
        Ok(())
    }

    /// Shuts the hooks and removes the probes.
    pub fn stop(&mut self) -> Result<()> {
        // This comes first, so that BPF has sent the stack of every entry that counts.
        self.reader
            .journals_mut()
            .into_iter()
            .for_each(Journals::cut_all);
        self.program
            .set_tracing(false)
            .context("cannot stop tracing")?;
        self.reader.stopped = Some(Instant::now());
        if let Some(code) = &mut self.reader.code {
            for process in self.reader.processes.live() {
                code.warn_if_unprobed(process);
            }
            code.end();
        }
        if self.reader.stack_ids.is_some() {
            let Activity {
                events,
                walks,
                kernel_unwinds,
                ..
            } = self.activity();
            self.log.detail(&format!(
                "{events} events, for which {walks} user and {kernel_unwinds} kernel stacks had \
                 to be walked"
            ));
        }
        if let Some(traps) = self.reader.journals().map(|journals| journals.traps) {
            self.log
                .detail(&format!("the stub trapped for {traps} stacks"));
        }
        Ok(())
    }

    pub fn has_stopped(&self) -> bool {
        self.reader.stopped.is_some()
    }

    pub fn elapsed(&self) -> Duration {
        self.reader.elapsed()
    }

    pub fn processes(&self) -> &ProcessTable {
        &self.reader.processes
    }

    pub fn objects(&self) -> &Objects {
        self.reader.objects()
    }

    /// Tells some of the events that are waiting, and returns whether there are more.
    pub fn read_some(&mut self, observer: &mut dyn Observer) -> Result<bool> {
        self.reader.read_some(observer)
    }

    /// Tells every event that has happened so far.
    pub fn catch_up(&mut self, observer: &mut dyn Observer) -> Result<()> {
        self.reader.catch_up(observer)
    }

    /// Takes the processes that `is_gone` picks for exited, in case the notices of that were lost.
    pub fn drop_processes(
        &mut self,
        is_gone: impl Fn(i32) -> bool,
        observer: &mut dyn Observer,
    ) -> Result<()> {
        self.reader.drop_processes(is_gone, observer)
    }

    /// Whether a started command is held, and has libraries yet to map.
    pub fn is_loading(&self) -> bool {
        self.stops.is_loading()
    }

    /// Lets a command that is loaded run.
    pub fn release_command(&mut self) {
        self.stops.release_command(&self.reader);
    }

    /// Deals with the threads that have stopped for us.
    pub fn serve(&mut self, observer: &mut dyn Observer) -> Result<()> {
        self.stops.serve(&mut self.reader, observer)
    }

    /// For a report. It reads the runtimes' profiles, and with `PtracePolicy::Always` pauses each
    /// process in turn.
    pub fn pause_all(&mut self, observer: &mut dyn Observer) -> Result<()> {
        self.reader
            .tell_profiles(|profiles, coverage| profiles.read(true, coverage), observer);
        self.stops.pause_all(&mut self.reader, observer)
    }

    /// Lets every process go for good, and counts what the ptracer had missed.
    pub fn let_go(&mut self, observer: &mut dyn Observer) -> Result<()> {
        if let Some(code) = &mut self.reader.code {
            code.end();
        }
        let end = Instant::now() + LONGEST_REMOVAL;
        let is_ending =
            |reader: &Reader| reader.allocators().is_some_and(|it| it.capture.is_ending());
        while self.has_stopped() && is_ending(&self.reader) && Instant::now() < end {
            self.serve(observer)?;
            std::thread::park_timeout(Duration::from_millis(1));
        }
        self.reader.ptracing.let_go();
        self.serve(observer)
    }

    /// Call it often. About once a second, it releases what nothing uses.
    pub fn tidy(&mut self, observer: &mut dyn Observer) -> Result<()> {
        self.tidying.run_if_due(&mut self.reader, observer)
    }

    /// A report is about to drop the stacks of the dead, which may have kept their files since long
    /// ago.
    pub fn note_forgetting(&mut self) {
        self.tidying.note_forgetting(&mut self.reader);
    }

    /// Names the probed allocators. If `certain` that all the targets are known, finding none is an
    /// error.
    pub fn describe_allocators(&self, certain: bool) -> Result<String> {
        self.reader
            .allocators()
            .context("no allocator is probed")?
            .coverage
            .describe(certain)
    }

    /// Steers the capture. Call it when no events are waiting.
    pub fn tick(&mut self, observer: &mut dyn Observer) -> Result<()> {
        for event in self
            .reader
            .allocators_mut()
            .map(|allocators| allocators.capture.tick())
            .unwrap_or_default()
        {
            self.reader.tell(Event::Heap(event), observer);
        }
        self.finish_handovers(observer)?;
        self.reader.take_census(observer)?;
        self.reader.tell_profiles(
            |profiles, coverage| profiles.read(false, coverage),
            observer,
        );
        // A process that is over its budget should not have to wait for the next turn.
        self.reader.look_at_changed_code(observer)
    }

    fn finish_handovers(&mut self, observer: &mut dyn Observer) -> Result<()> {
        let allocators = self.reader.allocators_mut();
        for space in allocators
            .map(|it| it.capture.take_handovers())
            .unwrap_or_default()
        {
            self.catch_up(observer)?;
            let floor = self
                .reader
                .journals()
                .map_or(0, |journals| journals.floor(space));
            let (blocks, floor) = observer.hand_over(space, floor, Journal::ADOPTEES);
            if let Some(allocators) = self.reader.allocators_mut() {
                allocators.capture.adopt(space, &blocks, floor);
            }
        }
        Ok(())
    }

    /// If so, the trace has to end.
    pub fn over_budget(&self) -> Option<&OverBudget> {
        self.reader.allocators()?.capture.over_budget()
    }

    /// Whether events are coming that will not wake this thread, so that it should not wait long.
    pub fn is_busy(&self) -> bool {
        self.reader.journals().is_some_and(Journals::is_busy)
    }

    /// How much tracing has done so far, roughly.
    pub fn activity(&self) -> Activity {
        let mut activity = self.program.activity();
        let entries = self.reader.journals().map_or(0, |journals| journals.events);
        activity.events += entries;
        activity.probe_ns += entries * ENTRY_NS;
        if let Some(clerk) = self.reader.journals().and_then(|it| it.clerk.as_ref()) {
            activity.probe_ns += clerk.all_waits().as_nanos() as u64;
        }
        activity
    }

    /// If a stub has left any call out: the most bytes for each sample.
    pub fn sparsest_sampling(&self) -> Option<u64> {
        self.reader.allocators()?.capture.sparsest_sampling()
    }

    /// What the kernel has added up under each lasting stack id, and for the stacks that did not
    /// fit.
    pub fn stack_counts(&self) -> Result<Vec<(StackRef, Totals)>> {
        let counts = self
            .reader
            .stack_ids
            .as_ref()
            .map(StackIds::counts)
            .transpose()?
            .unwrap_or_default();
        let counts = counts
            .into_iter()
            .map(|(id, totals)| (StackRef::Id(id), totals));
        Ok(counts
            .chain([(StackRef::Overflow, self.program.overflow())])
            .collect())
    }

    pub fn losses(&self) -> Losses {
        let mut losses = self.program.losses();
        if let Some(Allocators { capture, coverage }) = self.reader.allocators() {
            capture.add_losses(&mut losses);
            coverage.add_losses(&mut losses);
        }
        losses
    }

    /// The CPU time of the live targets.
    pub fn cpu_time(&self) -> Duration {
        self.reader
            .processes
            .live()
            .filter_map(|process| target::cpu_time(process.pid))
            .sum()
    }
}

fn capture_by(
    way: Way,
    limits: &Limits,
    closer: &mut Closer,
    program: &Rc<Program>,
    ptracing: &Rc<Ptracing>,
    log: &Log,
) -> Result<Box<dyn Capture>> {
    let hook = if way.may_probe() {
        Hook::Call
    } else {
        Hook::Stub
    };
    // If probes do not work at all, the first real one says why.
    let costs = if program.is_absent() {
        Costs::WITHOUT_BPF
    } else {
        Costs::measure(program, hook, closer).unwrap_or_default()
    };
    let stub = |options| {
        StubCapture::new(
            options,
            costs,
            limits,
            program.clone(),
            ptracing.clone(),
            log,
        )
    };
    let probes = || ProbeCapture::new(costs, program.clone(), ptracing.clone(), log);
    Ok(match way {
        Way::Probes { budget: None } => Box::new(probes()?),
        Way::Stub(options) => Box::new(stub(options)?),
        _ => {
            let stub = way.stub().map(stub).transpose()?;
            Box::new(Either::new(
                probes()?,
                stub,
                way.budget(),
                program.clone(),
                log,
            ))
        }
    })
}
