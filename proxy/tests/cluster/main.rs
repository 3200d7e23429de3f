//! Black-box tests of the `kubeveil` binary in front of a real control plane.
//!
//! They are one test binary so that they can share that control plane. Start with [`support`].

pub mod support;

mod demo;
mod deploy;
mod filters;
mod harness;
mod identity;
mod kubeconfigs;
mod operate;
mod reads;
mod startup;
mod transport;
