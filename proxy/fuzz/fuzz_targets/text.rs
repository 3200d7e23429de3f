#![no_main]

libfuzzer_sys::fuzz_target!(|input: &str| kubeveil_fuzz::text(input));
