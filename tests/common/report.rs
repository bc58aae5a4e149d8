use serde_json::Value;

/// A JSON report, read as a script would read it.
#[derive(Debug)]
pub struct Report(pub Value);

impl std::ops::Deref for Report {
    type Target = Value;

    fn deref(&self) -> &Value {
        &self.0
    }
}

pub fn number(value: &Value) -> u64 {
    value
        .as_u64()
        .unwrap_or_else(|| panic!("{value} is not a count"))
}

pub fn list(value: &Value) -> &[Value] {
    value
        .as_array()
        .unwrap_or_else(|| panic!("{value} is not a list"))
}

/// Bytes and count.
pub fn figures(value: &Value) -> (u64, u64) {
    (number(&value["bytes"]), number(&value["count"]))
}

pub fn sum<'a>(stacks: impl IntoIterator<Item = &'a Value>) -> (u64, u64) {
    stacks
        .into_iter()
        .map(figures)
        .fold((0, 0), |sum, it| (sum.0 + it.0, sum.1 + it.1))
}

/// The sum of an explained process's parts of one kind.
pub fn bytes_of(process: &Value, kind: &str) -> u64 {
    list(&process["parts"])
        .iter()
        .filter(|part| part["kind"] == kind)
        .map(|part| number(&part["bytes"]))
        .sum()
}

pub fn functions(stack: &Value) -> Vec<&str> {
    list(&stack["frames"])
        .iter()
        .map(|frame| frame["function"].as_str().unwrap_or("?"))
        .collect()
}

pub fn frame<'a>(stack: &'a Value, function: &str) -> &'a Value {
    list(&stack["frames"])
        .iter()
        .find(|frame| frame["function"] == function)
        .unwrap_or_else(|| panic!("no {function} in {stack}"))
}

/// The stack is complete, and has these frames in a row.
#[track_caller]
pub fn assert_frames(stack: &Value, expected: &[&str]) {
    let found = functions(stack);
    assert!(
        found.windows(expected.len()).any(|run| run == expected),
        "wanted {expected:?} in {found:?}"
    );
    assert_eq!(stack["complete"], true, "{found:?}");
}

impl Report {
    pub fn parse(line: &str) -> Self {
        Self(serde_json::from_str(line).unwrap_or_else(|error| panic!("{error}: {line}")))
    }

    pub fn stacks(&self) -> &[Value] {
        list(&self["stacks"])
    }

    pub fn totals(&self) -> (u64, u64) {
        figures(&self["totals"])
    }

    #[track_caller]
    pub fn lossless(self) -> Self {
        assert_eq!(
            self["lost"],
            serde_json::json!({"events": 0, "stacks": 0}),
            "{}",
            self["warnings"]
        );
        self
    }

    pub fn through(&self, function: &str) -> Vec<&Value> {
        self.stacks()
            .iter()
            .filter(|stack| functions(stack).contains(&function))
            .collect()
    }

    pub fn under(&self, function: &str) -> (u64, u64) {
        sum(self.through(function))
    }

    #[track_caller]
    pub fn only(&self, function: &str) -> &Value {
        let all: Vec<_> = self.stacks().iter().map(functions).collect();
        let [stack] = self.through(function)[..] else {
            panic!("not one stack through {function}: {all:?}")
        };
        stack
    }

    #[track_caller]
    pub fn of_size(&self, bytes: u64) -> &Value {
        self.stacks()
            .iter()
            .find(|stack| stack["bytes"] == bytes)
            .unwrap_or_else(|| panic!("no stack of {bytes} bytes: {}", self.0))
    }

    pub fn percent_complete(&self) -> f64 {
        100.0
            * sum(self
                .stacks()
                .iter()
                .filter(|stack| stack["complete"] == true))
            .1 as f64
            / self.totals().1 as f64
    }

    pub fn warns(&self, text: &str) -> bool {
        list(&self["warnings"])
            .iter()
            .any(|warning| warning.as_str().unwrap().contains(text))
    }

    /// mmfilepage's row.
    pub fn process(&self, pid: u32) -> &Value {
        list(&self["processes"])
            .iter()
            .find(|row| row["pid"] == pid)
            .unwrap_or_else(|| panic!("no row for {pid}: {}", self.0))
    }
}

/// The sum of the counts in pfaults's warnings.
pub fn warned_losses(stderr: &str) -> u64 {
    stderr
        .lines()
        .filter_map(|line| {
            line.strip_prefix("pfaults: warning: ")?
                .split(' ')
                .next()?
                .parse::<u64>()
                .ok()
        })
        .sum()
}

#[track_caller]
pub fn assert_near(found: u64, expected: u64, percent: u64) {
    assert!(
        found.abs_diff(expected) * 100 <= expected * percent,
        "{found} is not within {percent}% of {expected}"
    );
}
