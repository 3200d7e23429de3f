//! The benchmark's command; `bench/run` builds and runs it.

fn main() -> anyhow::Result<std::process::ExitCode> {
    kubeveil_bench::main()
}
