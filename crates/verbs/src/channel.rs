//! The channel that carries completion queues' events.

use std::mem::offset_of;
use std::os::fd::{AsFd, BorrowedFd, RawFd};
use std::ptr::{self, NonNull};
use std::sync::Arc;

use shunt_sys::hidden;

use crate::context::adopt_event_descriptor;
use crate::error::created;
use crate::ffi::*;
use crate::owned::Owned;
use crate::{Context, Result};

/// A descriptor that turns readable when an armed completion queue gets an entry.
#[derive(Debug)]
pub struct CompletionChannel {
    pub(crate) raw: Owned<ibv_comp_channel>,
    context: Arc<Context>,
}

impl CompletionChannel {
    /// Makes a channel.
    pub fn new(context: &Arc<Context>) -> Result<Arc<Self>> {
        // SAFETY: the context is open.
        let raw = unsafe { (context.verbs.ibv_create_comp_channel)(context.raw.as_ptr()) };
        let raw = created("create a completion channel", raw)?;
        let destroy = context.verbs.ibv_destroy_comp_channel;
        // SAFETY: the channel is new, and every queue on it holds it alive.
        let raw = unsafe { Owned::new(raw, destroy, "destroy a completion channel") };
        let channel = Self { raw, context: Arc::clone(context) };
        // SAFETY: libibverbs reads the field at each use, and the channel's drop unprotects it.
        unsafe { adopt_event_descriptor(channel.descriptor()) }?;
        Ok(Arc::new(channel))
    }

    fn descriptor(&self) -> NonNull<RawFd> {
        // SAFETY: the channel is live, and this is its field.
        unsafe { self.raw.byte_add(offset_of!(ibv_comp_channel, fd)).cast() }
    }

    /// Consumes the events that have come, and returns their number. Never blocks.
    pub fn read_events(&self) -> u32 {
        let verbs = &self.context.verbs;
        let (mut queue, mut cookie, mut events) = (ptr::null_mut(), ptr::null_mut(), 0);
        // SAFETY: the channel is live, and a queue is not destroyed while an event on it is open.
        unsafe {
            while (verbs.ibv_get_cq_event)(self.raw.as_ptr(), &mut queue, &mut cookie) == 0 {
                (verbs.ibv_ack_cq_events)(queue, 1);
                events += 1;
            }
        }
        events
    }
}

impl AsFd for CompletionChannel {
    fn as_fd(&self) -> BorrowedFd<'_> {
        // SAFETY: the channel is live, and keeps its descriptor open.
        unsafe { BorrowedFd::borrow_raw(self.raw.as_ref().fd) }
    }
}

impl Drop for CompletionChannel {
    fn drop(&mut self) {
        hidden::unprotect(self.descriptor());
    }
}
