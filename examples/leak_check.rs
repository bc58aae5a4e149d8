//! Embeds a leak check: attaches to a process for a few seconds, and fails if it keeps too much.
//!
//! usage: leak_check PID SECONDS MOST_BYTES

use memtap::LeakCheck;
use std::error::Error;
use std::process::ExitCode;
use std::time::Duration;

fn main() -> Result<ExitCode, Box<dyn Error>> {
    let numbers: Vec<u64> = std::env::args()
        .skip(1)
        .map(|word| word.parse())
        .collect::<Result<_, _>>()?;
    let [pid, seconds, most_bytes] = numbers[..] else {
        return Err("usage: leak_check PID SECONDS MOST_BYTES".into());
    };

    let check = LeakCheck::attach(pid.try_into()?)?;
    // A test harness would send its requests here.
    std::thread::sleep(Duration::from_secs(seconds));
    let report = check.finish()?;

    for warning in report.warnings() {
        eprintln!("warning: {warning}");
    }
    for stack in report.stacks().take(3) {
        let path: Vec<&str> = stack
            .frames()
            .take(3)
            .map(|frame| frame.function().unwrap_or("?"))
            .collect();
        println!(
            "{} bytes in {} blocks: {}",
            stack.bytes(),
            stack.count(),
            path.join(" < ")
        );
    }
    Ok(if report.is_exact() && report.bytes() <= most_bytes {
        ExitCode::SUCCESS
    } else {
        ExitCode::FAILURE
    })
}
