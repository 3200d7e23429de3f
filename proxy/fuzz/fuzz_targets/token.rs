#![no_main]

libfuzzer_sys::fuzz_target!(|input: ((u16, u8), &[u8])| kubeveil_fuzz::token(input.0, input.1));
