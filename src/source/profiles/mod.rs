//! Follows the profiles that runtimes keep of their collected heaps, and has each on for the trace.

mod follower;
mod restore;
mod switch;

pub use restore::restore_profile;

use super::coverage::Coverage;
use super::look::Look;
use super::ptracing::Ptracing;
use crate::log::Log;
use crate::model::{ProfileReading, Region, SpaceId};
use crate::objects::Object;
use crate::runtimes::{self, is_our_interval, our_interval};
use crate::task::own_cpu_time;
use crate::text::human_bytes;
use anyhow::{Context, Result, bail, ensure};
use foldhash::HashMap;
use follower::{Follower, Program};
use std::rc::Rc;
use std::sync::Arc;
use std::time::{Duration, Instant};
use switch::Switch;

/// Between two collections a profile is read this often, to learn when its samples were taken.
const READING_PERIOD: Duration = Duration::from_millis(200);
/// Reading may take one part in this many of the time.
const READING_SHARE: u32 = 200;
const LONGEST_REST: Duration = Duration::from_secs(10);

#[derive(Clone, Copy, Default)]
pub struct ProfileOptions {
    /// The option that leaves collected heaps out, if one was given.
    pub left_out_by: Option<&'static str>,
    /// The same for turning a profile on.
    pub writing_forbidden_by: Option<&'static str>,
    /// The bytes for each sample that the user has asked for.
    pub sample: Option<u64>,
}

struct Followed {
    pid: i32,
    /// The address by which its file is known again.
    bias: u64,
    follower: Follower,
    switch: Switch,
    /// Whether the program began within the trace, so that nothing in its profile is from before.
    is_new: bool,
    /// None until the runtime is ready. Then the last that was not zero.
    interval: Option<u64>,
    last_read: Instant,
}

pub struct Profiles {
    options: ProfileOptions,
    most_frames: usize,
    /// A space has several only if it has loaded several libraries with a runtime each.
    followed: HashMap<SpaceId, Vec<Followed>>,
    /// Those that have yet to be told.
    readings: Vec<ProfileReading>,
    /// Until then, only a report is reason enough to read.
    rests_until: Instant,
    /// The same for the glances that come between readings.
    next_look: Instant,
    /// When tracing began.
    started: Option<Instant>,
    ptracing: Rc<Ptracing>,
    log: Log,
}

impl Profiles {
    pub fn new(
        options: ProfileOptions,
        most_frames: usize,
        ptracing: Rc<Ptracing>,
        log: &Log,
    ) -> Self {
        Self {
            options,
            most_frames,
            followed: HashMap::default(),
            readings: Vec::new(),
            rests_until: Instant::now(),
            next_look: Instant::now(),
            started: None,
            ptracing,
            log: log.clone(),
        }
    }

    /// A process has mapped a file, which may have such a runtime. Nothing is written yet.
    pub fn add(
        &mut self,
        look: &Look<'_>,
        (region, object): (Region, &Arc<Object>),
        bias: u64,
        is_new: bool,
        coverage: &mut Coverage,
    ) {
        let space = &look.process.space;
        let pid = look.process.pid;
        let mut known = self.followed.get(&space.id).into_iter().flatten();
        // A vfork child has only borrowed its space.
        if space.pid != pid || known.any(|it| it.bias == bias) {
            return;
        }
        let Some(profile) = runtimes::heap_profile(object, bias) else {
            return;
        };
        let followed = profile.and_then(|profile| {
            let title = profile.title();
            if let Some(option) = self.options.left_out_by {
                self.log.warn(format!(
                    "{title} is left out with {option}; to see it, trace without that"
                ));
                return Ok(None);
            }
            let switch = Switch::open(pid, look.tid, profile.interval_address())?;
            if profile.is_ready(&switch.memory) && switch.interval() == Some(0) {
                self.check_may_write(title)?;
            }
            let program = Program {
                space: space.clone(),
                object: object.clone(),
                region,
                bias,
                most_frames: self.most_frames,
            };
            Ok(Some(Followed {
                pid,
                bias,
                follower: Follower::new(profile, program),
                switch,
                is_new,
                interval: None,
                last_read: Instant::now(),
            }))
        });
        match followed {
            Ok(Some(followed)) => {
                coverage.note_profile(pid, followed.follower.profile.title());
                coverage.unread_profiles += 1;
                self.followed.entry(space.id).or_default().push(followed);
            }
            Ok(None) => {}
            Err(error) => self.give_up(pid, &error, coverage),
        }
    }

    fn check_may_write(&self, title: &str) -> Result<()> {
        if let Some(option) = self.options.writing_forbidden_by {
            bail!("{title} is not watched: its profile is off, and {option} forbids turning it on");
        }
        Ok(())
    }

    fn give_up(&self, pid: i32, error: &anyhow::Error, coverage: &mut Coverage) {
        // There is nothing to say of one that has just exited.
        if crate::target::live_thread(pid, 0).is_some() {
            self.log.warn(format!("process {pid}: {error:#}"));
            coverage.note_unwatched(format!(
                "the collected heap of process {pid} is not watched"
            ));
        }
    }

    pub fn begin(&mut self, started: Instant, coverage: &mut Coverage) {
        self.started = Some(started);
        self.read(true, coverage);
    }

    /// Reads those that are due, or all of them if a report `is_urgent`.
    pub fn read(&mut self, is_urgent: bool, coverage: &mut Coverage) {
        let Some(started) = self.started else { return };
        let start = Instant::now();
        if self.followed.is_empty() || (!is_urgent && start < self.next_look) {
            return;
        }
        let cpu_start = own_cpu_time();
        let rest = || start + own_cpu_time().saturating_sub(cpu_start) * READING_SHARE;
        let mut all = std::mem::take(&mut self.followed);
        let mut due = Vec::new();
        for followed in all.values_mut().flatten() {
            let interval = followed.interval.and_then(|_| followed.switch.interval());
            let Some(interval) = interval else { continue };
            let memory = &followed.switch.memory;
            let has_news = followed.follower.look(memory, started.elapsed());
            if is_urgent || has_news || followed.last_read.elapsed() >= READING_PERIOD {
                due.push((followed, interval));
            }
        }
        self.next_look = rest();
        if is_urgent || (start >= self.rests_until && !due.is_empty()) {
            for (followed, interval) in due {
                self.read_one(followed, interval, coverage);
            }
            self.rests_until = rest().min(start + LONGEST_REST);
        }
        for followed in all.values_mut() {
            followed.retain_mut(|followed| {
                let was_unread = followed.interval.is_none();
                let begun = self.begin_one(followed, coverage);
                if was_unread && (begun.is_err() || followed.interval.is_some()) {
                    coverage.unread_profiles -= 1;
                }
                if let Err(error) = &begun {
                    self.give_up(followed.pid, error, coverage);
                    self.put_back(followed);
                }
                begun.is_ok()
            });
        }
        self.followed = all;
    }

    /// Does nothing unless the runtime has just become ready.
    fn begin_one(&mut self, followed: &mut Followed, coverage: &mut Coverage) -> Result<()> {
        let Followed {
            pid,
            follower,
            switch,
            ..
        } = followed;
        if followed.interval.is_some()
            || switch.interval().is_none()
            || !follower.profile.is_ready(&switch.memory)
            || (self.options.writing_forbidden_by.is_none() && !switch.join_users())
        {
            return Ok(());
        }
        let title = follower.profile.title();
        let cannot_read = || format!("the profile of {title} cannot be read");
        if !followed.is_new {
            let past = follower.leave_out_the_past(&switch.memory);
            past.with_context(cannot_read)?;
        }
        let mut interval = switch.interval().with_context(cannot_read)?;
        if interval == 0 {
            self.check_may_write(title)?;
            let wanted = our_interval(self.options.sample);
            let ptracer = self.ptracing.start();
            ptracer
                .and_then(|ptracer| switch.change(ptracer, 0, wanted))
                .with_context(|| format!("{title} is not watched: cannot turn its profile on"))?;
            interval = switch.interval().with_context(cannot_read)?;
            if interval == wanted {
                let threads = crate::target::threads(*pid).len();
                let processors = libbpf_rs::num_possible_cpus().unwrap_or(1);
                follower.expect_forced_samples(threads.min(processors));
                self.log.say(&format!(
                    "turned on the profile of {title} in process {pid} until the trace ends, by \
                     writing one word; --probes forbids that"
                ));
            }
        } else if self.options.sample.is_some() && interval != our_interval(self.options.sample) {
            self.log.warn(format!(
                "--sample does not apply to {title} in process {pid}, whose profile already takes \
                 a sample every {}",
                human_bytes(interval)
            ));
        }
        // No heap is as large as that.
        ensure!(
            (1..1 << 48).contains(&interval),
            "{title} is not watched: the program has turned its profile off"
        );
        followed.interval = Some(interval);
        self.read_one(followed, interval, coverage);
        Ok(())
    }

    fn read_one(&mut self, followed: &mut Followed, interval: u64, coverage: &mut Coverage) {
        let (Some(started), Some(known)) = (self.started, &mut followed.interval) else {
            return;
        };
        let title = followed.follower.profile.title();
        if (1..1 << 48).contains(&interval) {
            *known = interval;
        } else {
            let error = anyhow::anyhow!(
                "the profile of {title} has been turned off, so what was allocated there since is \
                 missing"
            );
            self.give_up(followed.pid, &error, coverage);
        }
        followed.last_read = Instant::now();
        let memory = &followed.switch.memory;
        match followed.follower.read(memory, *known, started.elapsed()) {
            Ok(reading) => self.readings.push(reading),
            // It may have called exec meanwhile.
            Err(_) if followed.switch.interval().is_none() => {}
            Err(error) => {
                let error = error.context(format!("the profile of {title} cannot be read"));
                self.give_up(followed.pid, &error, coverage);
            }
        }
    }

    /// For a process that is held on its way out.
    pub fn read_last(&mut self, space: SpaceId, coverage: &mut Coverage) {
        for mut followed in self.followed.remove(&space).unwrap_or_default() {
            if let Some(interval) = followed.switch.interval() {
                self.read_one(&mut followed, interval, coverage);
            }
        }
    }

    pub fn take_readings(&mut self) -> Vec<ProfileReading> {
        std::mem::take(&mut self.readings)
    }

    /// Its process has exited, called exec, or left the selection.
    pub fn close(&mut self, space: SpaceId) {
        for followed in self.followed.remove(&space).unwrap_or_default() {
            self.put_back(&followed);
        }
    }

    pub fn end(&mut self) {
        for followed in std::mem::take(&mut self.followed).values().flatten() {
            self.put_back(followed);
        }
    }

    /// A value of ours that another tool has left behind is put back too.
    fn put_back(&self, followed: &Followed) {
        let Followed { pid, switch, .. } = followed;
        let title = followed.follower.profile.title();
        if self.started.is_none() || self.options.writing_forbidden_by.is_some() {
            return;
        }
        let Some(interval) = switch.interval().filter(|&it| is_our_interval(it)) else {
            return;
        };
        if !followed.follower.profile.is_ready(&switch.memory) || !switch.leave_users() {
            return;
        }
        let ptracer = self.ptracing.start();
        match ptracer.and_then(|ptracer| switch.change(ptracer, interval, 0)) {
            Ok(()) => self.log.say(&format!(
                "turned off the profile of {title} in process {pid}"
            )),
            Err(_) if switch.interval().is_none() => {}
            Err(error) => self.log.warn(format!(
                "the profile of {title} is still on in process {pid}, which does no harm \
                 ({error:#}); `mem-leak --restore -p {pid}` turns it off"
            )),
        }
    }
}

impl Drop for Profiles {
    fn drop(&mut self) {
        self.end();
    }
}
