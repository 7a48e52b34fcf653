//! The service thread's part: it hands back what other processes need, and searches for the holders
//! of what has been inherited. Times are in microseconds.

use rustix::time::ClockId;
use shunt_sockets::{Inheritance, SocketHandle};
use shunt_sys::Clock;

use super::holders::{self, Effort, Wanted};
use super::{arrivals, micros};
use crate::process::Process;
use crate::walk::Walk;

/// Most spawned programs end within this time, and then cost their parent no hand-back.
const LONGEST_LOAN: u64 = 100_000;
/// A program takes longer to start and to end with each descriptor that it inherits.
const LOAN_PER_DESCRIPTOR: u64 = 10;
/// The pause after a search is at least this many times the processor time that the search took.
const PAUSE_FACTOR: u64 = 20;
/// The pause also doubles with each search.
const SHORTEST_PAUSE: u64 = 10_000;
const LONGEST_PAUSE: u64 = 10_000_000;

/// Where the process's loans stand.
#[derive(Default)]
enum Loans {
    #[default]
    None,
    /// Those that a program still holds at this time are handed back.
    Until(u64),
    Overdue(Walk),
}

#[derive(Default)]
pub(crate) struct Recalls {
    /// The walk that answers requests for hand-back, and whether another must follow it.
    answering: Option<Walk>,
    is_requested: bool,
    loans: Loans,
    searches: Searches,
}

impl Recalls {
    /// A relative has asked for hand-backs, or something new may have been inherited.
    pub(crate) fn note_request(&mut self) {
        self.searches.reset_back_off();
        self.is_requested = true;
    }

    /// Takes a step of whatever is due. Returns whether another should follow soon.
    pub(crate) fn advance(&mut self, process: &'static Process) -> bool {
        self.answer_requests(process);
        let now = Clock::exact();
        let is_expiring = matches!(self.loans, Loans::Until(end) if now >= end);
        if is_expiring || self.searches.is_due(now) {
            self.search(process);
        }
        match &mut self.loans {
            Loans::Until(_) if is_expiring => self.loans = Loans::Overdue(Walk::default()),
            Loans::Overdue(walk) => {
                if !walk.step(process.stacks(), |mut socket| socket.end_loan()) {
                    // A socket that the walk had passed may have been lent since.
                    (self.loans, self.is_requested) = (Loans::None, true);
                }
            }
            Loans::None | Loans::Until(_) => {}
        }
        self.is_requested || self.answering.is_some() || matches!(self.loans, Loans::Overdue(_))
    }

    fn answer_requests(&mut self, process: &Process) {
        if self.answering.is_none() && std::mem::take(&mut self.is_requested) {
            self.answering = Some(Walk::default());
        }
        let mut has_loans = false;
        let mut answer = |mut socket: SocketHandle<'_>| {
            socket.yield_to_holders();
            has_loans = has_loans || socket.is_on_loan();
        };
        self.answering.take_if(|walk| !walk.step(process.stacks(), &mut answer));
        if has_loans && matches!(self.loans, Loans::None) {
            let extra = LOAN_PER_DESCRIPTOR * process.descriptors().end() as u64;
            self.loans = Loans::Until(Clock::exact() + LONGEST_LOAN + extra);
        }
    }

    /// Ends the inheritance of all that no other process holds, if anything waits for that.
    fn search(&mut self, process: &'static Process) {
        let requests = process.inheritances();
        let effort = match self.loans {
            _ if requests.is_spawning() => return,
            _ if requests.take_request() => Effort::Thorough,
            Loans::None => return,
            Loans::Until(_) | Loans::Overdue(_) => Effort::Quick,
        };
        let before = micros(ClockId::ThreadCPUTime);
        let mut files: Vec<_> =
            process.descriptors().sets().filter_map(|set| set.inheritance()).collect();
        process.stacks().each_socket(|mut socket| files.extend(socket.inheritance()));
        // A spawn that begins after this check marks its files anew, which `end` respects.
        if !requests.is_spawning() {
            let describe = |file: &Inheritance| Wanted {
                identity: file.identity,
                since: file.since(),
                among_other_users: file.concerns_other_users(),
            };
            let watcher = process.host().watch().pid();
            // A process's descriptors can be read only with every capability that it has.
            let _raised = process.host().raise();
            holders::retain_unheld(&mut files, describe, watcher, effort);
            arrivals::retain_undivided(&mut files, process.descriptors());
            files.iter().for_each(Inheritance::end);
            if !files.is_empty() && !has_loans(process) {
                self.loans = Loans::None;
            }
        }
        self.searches.record(Clock::exact(), micros(ClockId::ThreadCPUTime) - before);
    }
}

fn has_loans(process: &Process) -> bool {
    let mut found = false;
    process.stacks().each_socket(|mut socket| found = found || socket.is_on_loan());
    found
}

/// When the next search may run.
#[derive(Default)]
struct Searches {
    ended: u64,
    cost: u64,
    back_off: u64,
}

impl Searches {
    /// The earlier searches say nothing of what has been inherited since.
    fn reset_back_off(&mut self) {
        self.back_off = 0;
    }

    fn is_due(&self, now: u64) -> bool {
        now >= self.ended + self.back_off.max(PAUSE_FACTOR * self.cost)
    }

    fn record(&mut self, now: u64, cost: u64) {
        let back_off = (2 * self.back_off).clamp(SHORTEST_PAUSE, LONGEST_PAUSE);
        *self = Self { ended: now, cost, back_off };
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn searches_back_off_until_a_new_inheritance_but_never_outrun_their_cost() {
        let mut searches = Searches::default();
        (0..3).for_each(|_| searches.record(0, 100));
        assert!(!searches.is_due(4 * SHORTEST_PAUSE - 1) && searches.is_due(4 * SHORTEST_PAUSE));

        searches.reset_back_off();

        assert!(!searches.is_due(100 * PAUSE_FACTOR - 1) && searches.is_due(100 * PAUSE_FACTOR));
    }
}
