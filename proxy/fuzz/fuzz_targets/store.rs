#![no_main]

libfuzzer_sys::fuzz_target!(|input: &[u8]| kubeveil_fuzz::store(input));
