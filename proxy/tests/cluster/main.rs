//! Black-box tests of the `kubeveil` binary in front of a real control plane.
//!
//! They are one test binary so that they can share that control plane. Start with [`support`].

pub mod support;

mod demo;
mod filters;
mod harness;
mod identity;
mod kubeconfigs;
mod reads;
mod startup;
mod transport;
