//! The kubeveil command.

fn main() {}
