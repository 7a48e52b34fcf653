//! The members of one epoll set, in one stack, that may be ready.

use std::collections::VecDeque;

use crate::SocketId;

/// A socket, and the serial of its entry in the set.
pub(crate) type Member = (SocketId, u32);

/// A queue of members. Most waits find one at most, so the first is kept apart, where it is
/// quickest to reach.
#[derive(Debug, Default)]
pub(crate) struct ReadyList {
    first: Option<Member>,
    /// It is empty unless there is a first.
    rest: VecDeque<Member>,
}

impl ReadyList {
    #[inline(always)]
    pub(crate) fn len(&self) -> usize {
        usize::from(self.first.is_some()) + self.rest.len()
    }

    #[inline(always)]
    pub(crate) fn has_several(&self) -> bool {
        !self.rest.is_empty()
    }

    #[inline(always)]
    pub(crate) fn front(&self) -> Option<Member> {
        self.first
    }

    #[inline(always)]
    pub(crate) fn push_back(&mut self, member: Member) {
        match self.first {
            None => self.first = Some(member),
            Some(_) => self.rest.push_back(member),
        }
    }

    #[inline(always)]
    pub(crate) fn pop_front(&mut self) {
        self.first = self.rest.pop_front();
    }

    /// As [`pop_front`](Self::pop_front), if it has no more than one.
    #[inline(always)]
    pub(crate) fn pop_lone(&mut self) {
        debug_assert!(!self.has_several());
        self.first = None;
    }

    /// Removes `member` if it is the last.
    pub(crate) fn retract(&mut self, member: Member) {
        if self.rest.back() == Some(&member) {
            self.rest.pop_back();
        } else if !self.has_several() && self.first == Some(member) {
            self.first = None;
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn members_leave_in_order_and_only_the_last_can_be_retracted() {
        let (mut list, [a, b, c]) = (ReadyList::default(), [1, 2, 3].map(|id| (SocketId(id), 0)));
        [a, b, c].into_iter().for_each(|member| list.push_back(member));

        [a, b, c].into_iter().for_each(|member| list.retract(member));
        assert_eq!((list.front(), list.len()), (Some(a), 2));
        list.pop_front();
        assert_eq!((list.front(), list.has_several()), (Some(b), false));
        list.retract(b);
        assert_eq!((list.front(), list.len()), (None, 0));
    }
}
