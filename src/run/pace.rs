//! When the live view is to get its next moment. Making one must not take much from the target.

use std::time::{Duration, Instant};

const LONGEST_REST: Duration = Duration::from_secs(10);

pub struct Pace {
    period: Duration,
    due: Instant,
    /// When the moment that is being made was begun.
    begun: Option<Instant>,
}

impl Pace {
    /// `interval` is the user's.
    pub fn new(interval: Option<Duration>) -> Self {
        Self {
            period: interval.unwrap_or(Duration::from_secs(1)),
            due: Instant::now(),
            begun: None,
        }
    }

    /// Ask only when the last moment is finished.
    pub fn is_due(&mut self) -> bool {
        // Naming frames takes CPU time too, but the first time is by far the slowest.
        if let Some(begun) = self.begun.take() {
            self.due = self
                .due
                .max(begun + (begun.elapsed() * 4).min(LONGEST_REST));
        }
        Instant::now() >= self.due
    }

    pub fn rest(&self) -> Duration {
        self.due.saturating_duration_since(Instant::now())
    }

    /// The target may have had to wait since `begun`, which it is to do for a twentieth of its time
    /// at most.
    pub fn note_snapshot(&mut self, begun: Instant) {
        self.due = begun + self.period.max(begun.elapsed() * 20);
        self.begun = Some(begun);
    }
}
