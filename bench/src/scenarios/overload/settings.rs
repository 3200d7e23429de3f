//! What the command line says of the overload cases.

use std::time::Duration;

use crate::cgroup::Hierarchy;

pub struct Settings<'a> {
    /// For one case.
    pub time: Duration,
    /// How many ConfigMaps the costly selectors meet.
    pub small_objects: usize,
    /// Present if the kernel is to enforce the bounds.
    pub cgroups: Option<&'a Hierarchy>,
}
