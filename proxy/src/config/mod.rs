//! The files that an operator supplies, and the rules that are in force.

pub mod files;
pub mod rules;
