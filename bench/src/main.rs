//! Measures kubeveil beside kube-apiserver.

fn main() {}
