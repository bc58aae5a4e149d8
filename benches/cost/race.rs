//! Runs contenders in turn, round after round, and prints their medians.

pub type Contender<'a> = (&'a str, &'a dyn Fn() -> f64);

pub fn median(mut values: Vec<f64>) -> f64 {
    values.sort_by(f64::total_cmp);
    values[values.len() / 2]
}

/// The first contender is the untraced one. Returns what each of the others adds to it.
pub fn race<const N: usize>(title: &str, unit: &str, rounds: usize, contenders: [Contender<'_>; N]) -> [f64; N] {
    let rounds: Vec<[f64; N]> = (0..rounds).map(|_| contenders.map(|(_, run)| run())).collect();
    let of = |index: usize| rounds.iter().map(|round| round[index]).collect::<Vec<_>>();
    let untraced = median(of(0));
    println!("\n{title} ({unit}; median of {}, and range)", rounds.len());
    std::array::from_fn(|index| {
        let (all, middle) = (of(index), median(of(index)));
        let (least, most) = all.iter().fold((f64::MAX, 0f64), |(least, most), &it| (least.min(it), most.max(it)));
        println!(
            "  {:<42}{middle:>10.0} {:>+10.0} {:>8.2}x   {least:.0} to {most:.0}",
            contenders[index].0,
            middle - untraced,
            middle / untraced
        );
        middle - untraced
    })
}

pub fn at_most(what: &str, value: f64, limit: f64) {
    println!(
        "  {}: {what} is {value:.2}; the target is at most {limit}",
        if value <= limit { "met" } else { "MISSED" }
    );
}

pub fn at_least(what: &str, value: f64, limit: f64) {
    println!(
        "  {}: {what} is {value:.2}; the target is at least {limit}",
        if value >= limit { "met" } else { "MISSED" }
    );
}
