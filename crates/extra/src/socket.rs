//! What the API keeps for each socket.

use std::any::Any;
use std::ffi::c_int;

use shunt_interpose::enter::on_socket;
use shunt_sockets::{Attachment, LentBuffers};

use crate::callback::Filter;
use crate::completions::Membership;

/// It is attached to the socket at first use, and ends with it.
#[derive(Default)]
pub(crate) struct State {
    pub(crate) filter: Filter,
    pub(crate) membership: Membership,
    /// What the socket's completions carry in place of its descriptor.
    pub(crate) user_data: Option<u64>,
}

impl Attachment for State {
    fn filters_receives(&self) -> bool {
        self.filter.has_callback()
    }

    fn reset_after_fork(&mut self) {
        self.filter.reset_after_fork();
    }
}

/// Runs `work` on a socket's state, and tells it whether the socket is a stream.
pub(crate) fn with_state<T>(fd: c_int, work: impl FnOnce(&mut State, bool) -> T) -> Option<T> {
    on_socket(fd, |socket| {
        let mut socket = socket.view()?;
        let (extra, is_stream) = socket.extra();
        let state: &mut dyn Any =
            &mut **extra.attachment.get_or_insert_with(|| Box::<State>::default());
        Some(work(state.downcast_mut()?, is_stream))
    })?
}

/// Runs `work` on the buffers that a socket has lent, and tells it whether the socket is a stream.
pub(crate) fn with_loans<T>(
    fd: c_int,
    work: impl FnOnce(&mut LentBuffers, bool) -> T,
) -> Option<T> {
    on_socket(fd, |socket| {
        let mut socket = socket.view()?;
        let (extra, is_stream) = socket.extra();
        let result = work(&mut extra.loans, is_stream);
        socket.publish_loans();
        Some(result)
    })?
}
