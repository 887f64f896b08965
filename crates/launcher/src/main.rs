//! The `baton` program.

fn main() -> std::process::ExitCode {
    baton::main()
}
