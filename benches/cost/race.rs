//! Runs contenders in turn, round after round, and compares them within each round: a shared
//! machine's speed drifts over seconds, and neighbours in time see the same drift.

pub type Contender<'a> = (&'a str, &'a dyn Fn() -> f64);

/// One figure for each round.
#[derive(Clone)]
pub struct Rounds(Vec<f64>);

impl From<f64> for Rounds {
    fn from(value: f64) -> Self {
        Self(vec![value])
    }
}

impl Rounds {
    pub fn with(&self, other: &Self, combine: impl Fn(f64, f64) -> f64) -> Self {
        Self(
            self.0
                .iter()
                .zip(&other.0)
                .map(|(&a, &b)| combine(a, b))
                .collect(),
        )
    }

    pub fn over(&self, other: &Self) -> Self {
        // Noise can make a small cost seem to be none, and that must not turn a ratio negative.
        self.with(other, |a, b| a / b.max(f64::MIN_POSITIVE))
    }

    pub fn median(&self) -> f64 {
        median(self.0.clone())
    }

    /// The median, and the ranks between which it lies with 95% confidence.
    fn describe(&self, decimals: usize) -> String {
        let mut sorted = self.0.clone();
        sorted.sort_by(f64::total_cmp);
        let count = sorted.len();
        let outer = (count as f64 / 2.0 - (count as f64).sqrt()).max(0.0) as usize;
        let show = |value: f64| {
            format!(
                "{:.decimals$}",
                if value > 1e12 { f64::INFINITY } else { value }
            )
        };
        let [middle, low, high] =
            [count / 2, outer, count - 1 - outer].map(|rank| show(sorted[rank]));
        if count > 1 {
            format!("{middle} ({low} to {high})")
        } else {
            middle
        }
    }
}

pub fn median(mut values: Vec<f64>) -> f64 {
    values.sort_by(f64::total_cmp);
    values[values.len() / 2]
}

/// The first contender is the untraced one. Returns its times, and what each of the others adds to
/// them.
pub fn race<const N: usize>(
    title: &str,
    unit: &str,
    rounds: usize,
    contenders: [Contender<'_>; N],
) -> [Rounds; N] {
    let rounds = std::env::var("MEMTAP_ROUNDS").map_or(rounds, |it| it.parse().unwrap());
    let mut times = [(); N].map(|()| Rounds(Vec::new()));
    for round in 0..rounds {
        // Every other round runs backwards, so that no contender gains by its place.
        for index in (0..N).map(|turn| if round % 2 == 0 { turn } else { N - 1 - turn }) {
            times[index].0.push(contenders[index].1());
        }
    }
    let decimals = usize::from(times[0].median() < 100.0);
    println!("\n{title} ({unit}; median of {rounds} rounds, and its 95% interval)");
    println!("  {:<42}{}", contenders[0].0, times[0].describe(decimals));
    std::array::from_fn(|index| {
        if index == 0 {
            return times[0].clone();
        }
        let added = times[index].with(&times[0], |a, b| a - b);
        let factor = times[index].over(&times[0]).median();
        println!(
            "  {:<42}{:<32}{factor:>8.2}x",
            contenders[index].0,
            format!("adds {}", added.describe(decimals))
        );
        added
    })
}

fn judge(what: &str, value: &Rounds, met: bool, target: String) {
    println!(
        "  {}: {what} is {}; the target is {target}",
        if met { "met" } else { "MISSED" },
        value.describe(2)
    );
}

pub fn at_most(what: &str, value: impl Into<Rounds>, limit: f64) {
    let value = value.into();
    judge(
        what,
        &value,
        value.median() <= limit,
        format!("at most {limit}"),
    );
}

pub fn at_least(what: &str, value: impl Into<Rounds>, limit: f64) {
    let value = value.into();
    judge(
        what,
        &value,
        value.median() >= limit,
        format!("at least {limit}"),
    );
}
