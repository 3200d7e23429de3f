//! Black-box tests of the `kubeveil` binary in front of a real control plane.
//!
//! They are one test binary so that they can share that control plane. Start with [`support`].

pub mod support;

mod clients;
mod demo;
mod deploy;
mod faults;
mod filters;
mod freshness;
mod harness;
mod identity;
mod initializers;
mod kubeconfigs;
mod layers;
mod limits;
mod namespaces;
mod operate;
mod reads;
mod security;
mod startup;
mod transport;
mod webhooks;
