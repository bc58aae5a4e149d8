//! What is done to an explanation before it is written: `--baseline`, and then the cut.

use crate::report::explanation::{Cut, Explanation};
use crate::report::{Render, SavedFiles, load_explanations};
use crate::run::Run;
use crate::tools::common::args::ViewArgs;
use anyhow::{Result, ensure};

#[derive(Default)]
pub struct View {
    cut: Cut,
    baseline: Option<Explanation>,
}

impl View {
    pub fn of(args: Option<&ViewArgs>) -> Result<Self> {
        let Some(args) = args else {
            return Ok(Self::default());
        };
        let cut = args.cut_of_holders()?;
        let baseline = load_explanations(SavedFiles::at(args.baseline.as_slice()))?.pop();
        if let Some(baseline) = &baseline {
            check_whole("the baseline", baseline)?;
        }
        Ok(Self { cut, baseline })
    }

    pub fn apply(&self, explanation: &mut Explanation, run: &Run) -> Result<()> {
        if let Some(baseline) = &self.baseline {
            check_whole("an input", explanation)?;
            explanation.compare_with(baseline, &run.log);
        }
        explanation.cut_to(self.cut);
        explanation.labels.clone_from(&run.labels);
        Ok(())
    }

    pub fn render(&self, mut explanation: Explanation, run: &Run) -> Result<Render<'static>> {
        self.apply(&mut explanation, run)?;
        let format = run.format;
        Ok(Box::new(move |out| explanation.write(format, out)))
    }
}

/// A holder that has been cut would be taken for one that is new, or gone.
fn check_whole(name: &str, explanation: &Explanation) -> Result<()> {
    ensure!(
        explanation.cut.is_none(),
        "{name} lacks some of its holders, and --baseline needs them all; use an explanation \
         that was saved without -t, -m and --depth"
    );
    Ok(())
}
