//! The `kubeveil` command.

#[global_allocator]
static ALLOCATOR: mimalloc::MiMalloc = mimalloc::MiMalloc;

fn main() -> std::process::ExitCode {
    // By default mimalloc gives back only whole huge pages, and so keeps most of what a fill frees.
    mimalloc::option_set(mimalloc::sys::mi_option_arena_purge_min_size, 64);
    // Huge pages make lists a tenth cheaper, but waste more than the bound on memory allows.
    let _ = rustix::thread::disable_transparent_huge_pages(true);
    kubeveil::run()
}
