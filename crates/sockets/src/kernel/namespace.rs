//! What a process's stacks share of their network namespace. It is set up with the first ring, which
//! is usually on the service thread, so no call of the program's pays for it.

use std::sync::Arc;

use shunt_handover::Handover;
use shunt_policy::Policy;
use shunt_sys::Result;

use super::Replay;
use crate::Reviewer;

/// The sockets that a stack needs in order to give anything back to the kernel.
pub(super) struct Tools {
    pub(super) handover: Handover,
    pub(super) replay: Replay,
}

impl Tools {
    pub(super) fn open() -> Result<Self> {
        Ok(Self { replay: Replay::open()?, handover: Handover::open()? })
    }
}

/// Empty until the process has a ring.
#[derive(Default)]
pub struct Namespace {
    /// `SO_NETNS_COOKIE`.
    cookie: Option<u64>,
    policy: Option<Arc<Policy>>,
    /// Until the service thread takes it.
    reviewer: Option<Box<Reviewer>>,
    /// Until the first stack takes them.
    tools: Option<Box<Tools>>,
    /// What [`Loopback`](crate::Loopback) last read. That needs no ring.
    pub(crate) loopback_policy: Option<Result<Arc<Policy>>>,
}

impl Namespace {
    pub(super) fn new(cookie: u64, policy: Arc<Policy>, reviewer: Reviewer, tools: Tools) -> Self {
        let (reviewer, tools) = (Some(Box::new(reviewer)), Some(Box::new(tools)));
        Self { cookie: Some(cookie), policy: Some(policy), reviewer, tools, loopback_policy: None }
    }

    pub(super) fn cookie(&self) -> Option<u64> {
        self.cookie
    }

    pub(super) fn policy(&self) -> Option<Arc<Policy>> {
        self.policy.clone()
    }

    pub(super) fn replace_policy(&mut self, policy: Arc<Policy>) {
        self.policy = Some(policy);
    }

    pub(super) fn take_tools(&mut self) -> Option<Box<Tools>> {
        self.tools.take()
    }

    /// The reviewer, for the service thread to run from now on.
    pub fn take_reviewer(&mut self) -> Option<Box<Reviewer>> {
        self.reviewer.take()
    }
}
