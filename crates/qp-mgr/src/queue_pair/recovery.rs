//! A queue pair's life: up, down on an error or a lost link, and up again.
//!
//! ```text
//! Running ──error, link down──▶ Draining ──all completed──▶ Stopped ──link up──▶ Running
//! ```
//! Frames that arrived before the fault can still be received while it drains.
//! Each step is short, so housekeeping never waits for the card. Any state may end in `Failed`.

use std::io;

use shunt_cq_mgr::ReceiveSlots;
use shunt_device::{Device, Health};
use shunt_sys::Clock;
use shunt_verbs::State;

use super::{Gate, QueuePair};
use crate::{Control, DataPath, Link, Notice};

/// How long the card gets to complete what is outstanding before a reset takes it back by force.
pub(super) const DRAIN_MICROS: u64 = 500_000;
/// How long the frames that had arrived wait to be read.
const READING_MICROS: u64 = 1_000_000;
/// This many errors within one window have a cause that restarting does not cure.
const MOST_ERRORS: u32 = 32;
const ERROR_WINDOW_MICROS: u64 = 1_000_000;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Phase {
    Running,
    /// In the error state, where the card completes every request.
    Draining {
        /// When the wait for the card ends.
        deadline: u64,
        /// When the wait for the program to read the frames that had arrived ends.
        reading_deadline: u64,
    },
    /// In the reset state, with every buffer back.
    Stopped,
    Failed,
}

/// Where a queue pair is in that life, and how often it has lately failed.
pub(super) struct Status {
    phase: Phase,
    link_up: bool,
    /// Why it is to fail once its frames have been read.
    fatal: Option<String>,
    errors: u32,
    window_start: u64,
}

impl Status {
    pub(super) fn new(link_up: bool) -> Self {
        Self { phase: Phase::Stopped, link_up, fatal: None, errors: 0, window_start: 0 }
    }

    pub(super) fn is_running(&self) -> bool {
        self.phase == Phase::Running
    }

    /// Whether the card may still read and complete what has been posted.
    pub(super) fn owns_sends(&self) -> bool {
        matches!(self.phase, Phase::Running | Phase::Draining { .. })
    }

    /// Counts an error, and returns false if there have been too many.
    fn count_error(&mut self) -> bool {
        let now = Clock::exact();
        if now - self.window_start > ERROR_WINDOW_MICROS {
            (self.window_start, self.errors) = (now, 0);
        }
        self.errors += 1;
        self.errors < MOST_ERRORS
    }
}

impl<C: Control, D: DataPath, S: ReceiveSlots> QueuePair<C, D, S> {
    pub(super) fn bring_up(&mut self) -> io::Result<()> {
        for state in [State::Init, State::Receiving, State::Sending] {
            self.control.enter(state)?;
        }
        if self.out.pacing.is_some() {
            self.control.pace(self.out.pacing)?;
        }
        let limit = u8::try_from(self.out.plan.inline_limit + 1).unwrap_or(u8::MAX);
        let fast_below = if matches!(self.out.link, Link::Ethernet) { limit } else { 0 };
        self.gate = Gate { is_open: true, fast_below };
        self.reaper.open();
        self.receiver.open();
        self.status.phase = Phase::Running;
        Ok(())
    }

    /// Stops accepting sends and posting receives.
    pub(super) fn close(&mut self) {
        self.gate = Gate::default();
        self.receiver.close();
    }

    /// The first error since it came up.
    fn fault(&self) -> Option<String> {
        let completion =
            self.receiver.tally().fault.as_ref().or(self.reaper.tally().fault.as_ref());
        completion.cloned().or_else(|| self.path.fault())
    }

    /// Moves through the phases as far as it can without waiting. A healthy queue pair reads the
    /// card's events only if `thorough`, because that takes a system call.
    pub fn recover(&mut self, thorough: bool) -> Health {
        let healthy = self.status.is_running() && self.fault().is_none();
        if (thorough || !healthy)
            && self.status.phase != Phase::Failed
            && let Err(error) = self.advance()
        {
            self.fail(&error);
        }
        match self.status.phase {
            Phase::Running => Health::Up,
            Phase::Draining { .. } | Phase::Stopped => Health::Down,
            Phase::Failed => Health::Failed,
        }
    }

    fn advance(&mut self) -> io::Result<()> {
        let mut error = self.fault();
        // Reading stops at a fatal notice, because the card may repeat that one for ever.
        while self.status.fatal.is_none()
            && let Some(notice) = self.control.next_notice()
        {
            match notice {
                Notice::Link(up) => self.status.link_up = up,
                Notice::QueueError => error = error.or(Some("the card reported an error".into())),
                Notice::Lost(reason) => self.status.fatal = Some(reason.into()),
            }
        }
        let must_stop = error.is_some() || !self.status.link_up || self.status.fatal.is_some();
        if self.status.is_running() && must_stop {
            let can_restart = error.is_none() || self.report_error();
            match error {
                _ if self.status.fatal.is_some() => {}
                Some(error) if !can_restart => self.status.fatal = Some(error),
                Some(error) if !self.status.count_error() => self.status.fatal = Some(error),
                Some(error) => tracing::warn!("restarting a queue pair: {error}"),
                None => tracing::info!("the port is down"),
            }
            self.close();
            // A queue pair that has failed may refuse the command. It is then reset with no wait.
            let wait = self.control.enter(State::Error).map_or(0, |()| DRAIN_MICROS);
            let now = Clock::exact();
            self.status.phase =
                Phase::Draining { deadline: now + wait, reading_deadline: now + READING_MICROS };
        }
        if let Phase::Draining { reading_deadline, .. } = self.status.phase
            && self.peek().is_some()
            && Clock::exact() < reading_deadline
        {
            return Ok(());
        }
        if let Some(reason) = self.status.fatal.take() {
            return Err(io::Error::other(reason));
        }
        if let Phase::Draining { deadline, .. } = self.status.phase {
            self.reclaim();
            let drained = self.receiver.drain() && self.path.incomplete().is_empty();
            if drained || Clock::exact() >= deadline {
                self.stop()?;
            }
        }
        if self.status.phase == Phase::Stopped && self.status.link_up {
            self.bring_up()?;
        }
        Ok(())
    }

    /// Tells the control plane which half has failed, and returns whether a restart is possible.
    fn report_error(&mut self) -> bool {
        self.reap();
        if self.reaper.tally().fault.is_some() {
            self.path.note_send_error();
        }
        // A receive queue that has failed flushes its buffers.
        self.peek();
        let only_receiving =
            self.receiver.tally().fault.is_some() && self.reaper.tally().fault.is_none();
        self.control.note_error(only_receiving)
    }

    fn stop(&mut self) -> io::Result<()> {
        self.close();
        self.control.enter(State::Reset)?;
        self.take_back_buffers();
        self.status.phase = Phase::Stopped;
        Ok(())
    }

    /// The queue pair has been reset, or is dead.
    fn take_back_buffers(&mut self) {
        self.reap();
        self.receiver.reset();
        self.path.reset(&self.out);
        self.out.buffers.release_before(self.out.buffers.mark());
    }

    #[cold]
    fn fail(&mut self, cause: &io::Error) {
        tracing::warn!("giving up a queue pair: {cause}");
        // A card that refuses even this is dead, and touches no buffer either.
        if self.stop().is_err() {
            self.take_back_buffers();
        }
        self.status.phase = Phase::Failed;
    }
}
