//! Explains the whole machine.

use super::advice;
use crate::analysis::machine::shorten;
use crate::report::explanation::Explanation;
use crate::run::Run;
use crate::source::machine::survey;
use crate::target;
use anyhow::Result;
use std::time::SystemTime;

pub fn explain(run: &Run) -> Result<Explanation> {
    let time = humantime::format_rfc3339_seconds(SystemTime::now()).to_string();
    let mut machine = survey(&run.log)?;
    // A thousand small workers can be the cause, so this comes before the list is shortened.
    let machine_advice = advice::for_machine(&machine);
    shorten(&mut machine.parts);
    Ok(Explanation {
        target: "the machine".into(),
        host: target::host_name(),
        time: Some(time),
        machine: Some(machine),
        machine_advice,
        warnings: run.log.warnings(false),
        ..Explanation::default()
    })
}
