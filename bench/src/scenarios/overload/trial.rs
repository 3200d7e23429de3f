//! What the load of a case works with.

use std::cell::RefCell;

use tokio::time::Instant;

use super::{settings::Settings, tally::Tally};
use crate::{client::Endpoint, meter::Meter, servers::Running, session::Session};

/// What the cases share.
pub struct Stage<'a> {
    pub settings: &'a Settings<'a>,
    pub bystander_token: String,
    /// Of kube-apiserver alone.
    pub apiserver: Meter,
}

/// What a load works with.
pub struct Trial<'a> {
    pub session: &'a Session,
    pub stage: &'a Stage<'a>,
    pub proxy: &'a Running,
    /// The proxy, for the overloading user.
    pub endpoint: Endpoint,
    pub tally: Tally,
    pub deadline: Instant,
    pub notes: RefCell<Vec<String>>,
}

impl Trial<'_> {
    pub fn note(&self, text: String) {
        self.notes.borrow_mut().push(text);
    }
}
