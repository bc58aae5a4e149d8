fn main() -> std::process::ExitCode {
    memtap::cli::main::<memtap::cli::Mmfilepage>()
}
