//! The messages of a `sendmmsg` or a `recvmmsg`.

use std::marker::PhantomData;

use libc::{mmsghdr, msghdr};
use shunt_sys::probe;

use crate::request::{Addressee, Spelling};
use crate::{RecvRequest, SendRequest};

/// The messages of one call, and how far it has come.
#[derive(Debug)]
pub struct Batch<'a> {
    next: *mut mmsghdr,
    count: usize,
    left: usize,
    flags: i32,
    memory: PhantomData<&'a mut [mmsghdr]>,
}

impl<'a> Batch<'a> {
    /// It is empty unless all the messages can be written. The caller then takes them one by one.
    ///
    /// # Safety
    /// As for sendmmsg(2) or recvmmsg(2), whichever it is used for, while the value lives.
    #[inline(always)]
    pub unsafe fn new(messages: *mut mmsghdr, count: usize, flags: i32) -> Self {
        // SAFETY: the messages are this call's to change.
        let count = if unsafe { probe::can_write(messages, count) } { count } else { 0 };
        Self { next: messages, count, left: count, flags, memory: PhantomData }
    }

    /// How many messages have been sent or received.
    #[inline(always)]
    pub fn done(&self) -> usize {
        self.count - self.left
    }

    /// Runs `work` on the next message, and moves past that if it returns a length.
    #[inline(always)]
    fn step(&mut self, work: impl FnOnce(*mut msghdr, i32) -> Option<usize>) -> bool {
        if self.left == 0 {
            return false;
        }
        let Some(len) = work(self.next.cast(), self.flags) else { return false };
        // SAFETY: the constructor has found it writable.
        unsafe { (*self.next).msg_len = len as u32 };
        (self.next, self.left) = (self.next.wrapping_add(1), self.left - 1);
        true
    }

    /// The address argument of the next message, if there is such a message.
    #[inline(always)]
    pub(crate) fn next_addressee(&self) -> Option<Addressee<'a>> {
        // SAFETY: the constructor's caller vouched for each message.
        (self.left != 0).then(|| unsafe { Addressee::of_message(&(*self.next).msg_hdr) })
    }

    /// Gives `send` each next message that is for `to` and has one vector or two, until it returns
    /// no length.
    #[inline(always)]
    pub(crate) fn send_each(
        &mut self,
        to: &Spelling,
        mut send: impl FnMut(SendRequest<'a>) -> Option<usize>,
    ) {
        while self.step(
            #[inline(always)]
            // SAFETY: the constructor's caller vouched for each message.
            |header, flags| unsafe {
                Addressee::of_message(&*header).is(to, 0).then_some(())?;
                match ((*header).msg_controllen, (*header).msg_iovlen) {
                    (0, 1) => send(SendRequest::exactly::<1>(&*header, flags)?),
                    (0, 2) => send(SendRequest::exactly::<2>(&*header, flags)?),
                    _ => None,
                }
            },
        ) {}
    }

    /// Gives `send` each next message that has one vector and control messages, until it returns no
    /// length.
    #[inline(always)]
    pub(crate) fn send_each_with_controls(
        &mut self,
        mut send: impl FnMut(SendRequest<'a>) -> Option<usize>,
    ) {
        while self.step(
            #[inline(always)]
            // SAFETY: the constructor's caller vouched for each message.
            |header, flags| unsafe {
                ((*header).msg_iovlen == 1).then_some(())?;
                send(SendRequest::with_controls(&*header, flags)?)
            },
        ) {}
    }

    /// Whether there is a next message, and it has control messages.
    #[inline(always)]
    pub(crate) fn has_controls(&self) -> bool {
        // SAFETY: the constructor's caller vouched for each message.
        self.left != 0 && unsafe { (*self.next).msg_hdr.msg_controllen } != 0
    }

    /// Gives `send` the next message, whatever it is like. Returns whether that has gone.
    pub(crate) fn send_one(&mut self, send: impl FnOnce(SendRequest<'a>) -> Option<usize>) -> bool {
        // SAFETY: the constructor's caller vouched for each message.
        self.step(|header, flags| send(unsafe { SendRequest::from_message(&*header, flags) }))
    }

    /// Gives `receive` each next message that has one vector or two, until it returns no length.
    #[inline(always)]
    pub(crate) fn receive_each(
        &mut self,
        mut receive: impl FnMut(RecvRequest<'a>) -> Option<usize>,
    ) {
        while self.step(
            #[inline(always)]
            // SAFETY: the constructor's caller vouched for each message.
            |header, flags| unsafe {
                match (*header).msg_iovlen {
                    1 => receive(RecvRequest::exactly::<1>(header, flags)?),
                    2 => receive(RecvRequest::exactly::<2>(header, flags)?),
                    _ => None,
                }
            },
        ) {}
    }
}
