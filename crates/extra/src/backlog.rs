//! The order in which SocketXtreme serves sockets.

use std::collections::VecDeque;
use std::os::fd::RawFd;

/// The sockets that may have a completion, in turn, with their epoll events.
#[derive(Debug, Default)]
pub(crate) struct Backlog {
    turns: VecDeque<RawFd>,
    /// By descriptor; 0 for one that is not waiting.
    events: Vec<u32>,
}

impl Backlog {
    /// Adds to a socket's events, which are not 0. It gets a turn unless it has one.
    pub(crate) fn add(&mut self, fd: RawFd, events: u32) {
        let index = fd as usize;
        self.events.resize(self.events.len().max(index + 1), 0);
        if self.events[index] == 0 {
            self.turns.push_back(fd);
        }
        self.events[index] |= events;
    }

    /// The socket whose turn it is.
    pub(crate) fn take(&mut self) -> Option<(RawFd, u32)> {
        self.turns.pop_front().map(|fd| (fd, std::mem::take(&mut self.events[fd as usize])))
    }

    /// How many sockets wait.
    pub(crate) fn waiting(&self) -> usize {
        self.turns.len()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_socket_keeps_its_one_turn_as_its_events_add_up() {
        let mut backlog = Backlog::default();
        [(7, 1), (3, 1), (7, 4)].into_iter().for_each(|(fd, events)| backlog.add(fd, events));
        assert_eq!((backlog.waiting(), backlog.take()), (2, Some((7, 5))));

        backlog.add(7, 1);

        assert_eq!([(); 3].map(|()| backlog.take()), [Some((3, 1)), Some((7, 1)), None]);
    }
}
