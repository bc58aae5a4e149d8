//! Chooses a trace that will have something to report.

#[derive(Clone, Copy)]
pub struct NextTrace {
    /// None for a core.
    pub pid: Option<i32>,
    pub is_growing: bool,
}

impl NextTrace {
    pub fn faults(self, does: &str) -> String {
        let tool = "malloc-stacks --source faults";
        self.step(tool, tool, &format!("the code that {does}"))
    }

    /// `--peak`, because a program may free all that it has as it ends.
    pub fn blocks(self, filter: &str) -> String {
        self.step(
            "mem-leak",
            &format!("mem-leak --peak{filter}"),
            "the code that asks for the blocks",
        )
    }

    pub fn step(self, attaching: &str, from_start: &str, what: &str) -> String {
        let Some(pid) = self.pid else {
            return format!(
                "To name {what}, start the program again as `{from_start} -- COMMAND` and give it \
                 the same work."
            );
        };
        if self.is_growing {
            return format!("It is growing now, so `{attaching} -p {pid} -d 30s` names {what}.");
        }
        format!(
            "It was not seen to grow, and a trace shows only what happens after it begins. To \
             name {what}, start the program again as `{from_start} -- COMMAND` and give it the \
             same work. Or put -p {pid} in place of the command, and press Ctrl-C once it has \
             grown."
        )
    }
}
