//! Completion queues.

use std::ffi::{CStr, c_int};
use std::ptr::{self, NonNull};
use std::sync::Arc;

use crate::error::{created, provided, status};
use crate::ffi::*;
use crate::owned::Owned;
use crate::{CompletionChannel, Context, Error, Result};

/// An armed queue's event waits for this many entries, or this long after the first. The default
/// does not wait.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Moderation {
    /// The entries.
    pub count: u16,
    /// The time.
    pub micros: u16,
}

/// A completion queue. Read it through [`poll`](Self::poll) or directly, never both.
#[derive(Debug)]
pub struct CompletionQueue {
    pub(crate) raw: Owned<ibv_cq>,
    /// Whether it is an extended queue that gives each completion's time.
    stamped: bool,
    _channel: Option<Arc<CompletionChannel>>,
    context: Arc<Context>,
}

impl CompletionQueue {
    /// The smallest size that is tried if the device refuses a larger one.
    const SMALLEST: u32 = 64;

    /// Makes a queue of at least `entries`. If the device refuses that many, it warns and tries half.
    pub fn new(
        context: &Arc<Context>,
        entries: u32,
        channel: Option<&Arc<CompletionChannel>>,
    ) -> Result<Arc<Self>> {
        let events = channel.map_or(ptr::null_mut(), |channel| channel.raw.as_ptr());
        let vector = channel.map_or(0, |_| context.next_vector() as c_int);
        let mut size = entries.min(c_int::MAX as u32);
        let raw = loop {
            // SAFETY: the context is open, and the channel is null or live.
            let raw = unsafe {
                let create = context.verbs.ibv_create_cq;
                create(context.raw.as_ptr(), size as c_int, ptr::null_mut(), events, vector)
            };
            match created("create a completion queue", raw) {
                Err(error) if error.is_about_size() && size > Self::SMALLEST => size /= 2,
                outcome => break outcome?,
            }
        };
        if size < entries {
            tracing::warn!("the device refused a completion queue of {entries}; using {size}");
        }
        Ok(Self::own(raw, false, channel, context))
    }

    /// As [`new`](Self::new), but with a time in each completion if the driver can give one.
    pub fn stamped(
        context: &Arc<Context>,
        entries: u32,
        channel: Option<&Arc<CompletionChannel>>,
    ) -> Result<Arc<Self>> {
        let mut request = ibv_cq_init_attr_ex {
            cqe: entries,
            channel: channel.map_or(std::ptr::null_mut(), |channel| channel.raw.as_ptr()),
            comp_vector: channel.map_or(0, |_| context.next_vector()),
            wc_flags: IBV_WC_EX_WITH_BYTE_LEN | IBV_WC_EX_WITH_COMPLETION_TIMESTAMP,
            ..Default::default()
        };
        let create = context.extended().and_then(|all| all.create_cq_ex);
        // SAFETY: the context is open, and the channel is live.
        let raw = create.map(|create| unsafe { create(context.raw.as_ptr(), &mut request) });
        match raw.and_then(NonNull::new) {
            Some(raw) => Ok(Self::own(raw, true, channel, context)),
            None => Self::new(context, entries, channel),
        }
    }

    /// Makes a queue of at least `entries` and no channel, by the extended call if there is one.
    pub fn extended(context: &Arc<Context>, entries: u32) -> Result<Arc<Self>> {
        let Some(create) = context.extended().and_then(|all| all.create_cq_ex) else {
            return Self::new(context, entries, None);
        };
        let wc_flags = IBV_WC_EX_WITH_BYTE_LEN | IBV_WC_EX_WITH_IMM;
        let mut request = ibv_cq_init_attr_ex { cqe: entries, wc_flags, ..Default::default() };
        // SAFETY: the context is open.
        let raw = unsafe { create(context.raw.as_ptr(), &mut request) };
        match created("create a completion queue", raw) {
            Err(Error::Call { errno: libc::EOPNOTSUPP, .. }) => Self::new(context, entries, None),
            raw => Ok(Self::own(raw?, false, None, context)),
        }
    }

    fn own(
        raw: NonNull<ibv_cq>,
        stamped: bool,
        channel: Option<&Arc<CompletionChannel>>,
        context: &Arc<Context>,
    ) -> Arc<Self> {
        let destroy = context.verbs.ibv_destroy_cq;
        // SAFETY: the queue is new, its queue pairs hold it alive, and every event is acknowledged.
        let raw = unsafe { Owned::new(raw, destroy, "destroy a completion queue") };
        Arc::new(Self { raw, stamped, _channel: channel.cloned(), context: Arc::clone(context) })
    }

    /// Whether [`poll_stamped`](Self::poll_stamped) gives times.
    pub fn is_stamped(&self) -> bool {
        self.stamped
    }

    /// Why `completion` failed, in libibverbs' words.
    pub fn explain(&self, completion: &ibv_wc) -> String {
        let ibv_wc { status, vendor_err, .. } = *completion;
        // SAFETY: it returns a static C string for any value.
        let name = unsafe { CStr::from_ptr((self.context.verbs.ibv_wc_status_str)(status)) };
        format!("{} (status {status}, vendor {vendor_err:#04x})", name.to_string_lossy())
    }

    /// How many entries it holds.
    pub fn capacity(&self) -> u32 {
        // SAFETY: the queue is live, and this field does not change.
        unsafe { (*self.raw.as_ptr()).cqe.max(0) as u32 }
    }

    /// Fills the start of `completions` and returns how many there were.
    #[inline]
    pub fn poll(&self, completions: &mut [ibv_wc]) -> Result<usize> {
        const ACTION: &str = "read completions";
        let room = completions.len().min(c_int::MAX as usize) as c_int;
        // SAFETY: the context and the queue are live, and `completions` has `room` entries.
        let count = unsafe {
            let poll = provided(ACTION, (*self.context.raw.as_ptr()).poll_cq)?;
            poll(self.raw.as_ptr(), room, completions.as_mut_ptr())
        };
        usize::try_from(count).map_err(|_| Error::Call { action: ACTION, errno: libc::EIO })
    }

    /// As [`poll`](Self::poll) for receives, and gives each one's time in `ticks` if it can.
    #[inline]
    pub fn poll_stamped<const N: usize>(
        &self,
        completions: &mut [ibv_wc; N],
        ticks: &mut [u64; N],
    ) -> Result<usize> {
        const ACTION: &str = "read completions";
        if !self.stamped {
            return self.poll(completions);
        }
        let (queue, mut count) = (self.raw.cast::<ibv_cq_ex>().as_ptr(), 0);
        // SAFETY: the queue is live and stamped, and has a current completion after each success.
        unsafe {
            let mut outcome =
                provided(ACTION, (*queue).start_poll)?(queue, &mut Default::default());
            let started = outcome == 0;
            while outcome == 0 && count < N {
                read_current(queue, &mut completions[count], &mut ticks[count]);
                count += 1;
                if count < N {
                    outcome = (*queue).next_poll.map_or(libc::ENOENT, |next| next(queue));
                }
            }
            if let Some(end) = (*queue).end_poll.filter(|_| started) {
                end(queue);
            }
            match outcome {
                0 | libc::ENOENT => Ok(count),
                _ => Err(Error::Call { action: ACTION, errno: libc::EIO }),
            }
        }
    }

    /// Asks for one event at the next entry.
    pub fn arm(&self) -> Result<()> {
        const ACTION: &str = "arm a completion queue";
        // SAFETY: the context and the queue are live.
        unsafe {
            let notify = provided(ACTION, (*self.context.raw.as_ptr()).req_notify_cq)?;
            status(ACTION, notify(self.raw.as_ptr(), 0))
        }
    }

    /// Delays its events, but not its entries. It is a firmware command.
    pub fn moderate(&self, Moderation { count, micros }: Moderation) -> Result<()> {
        const ACTION: &str = "moderate a completion queue";
        let modify = provided(ACTION, self.context.extended().and_then(|all| all.modify_cq))?;
        let mut change = ibv_modify_cq_attr {
            attr_mask: IBV_CQ_ATTR_MODERATE,
            cq_count: count,
            cq_period: micros,
        };
        // SAFETY: the queue is live.
        status(ACTION, unsafe { modify(self.raw.as_ptr(), &mut change) })
    }

    /// Where an mlx5 queue lies. From now on libmlx5 leaves its entries alone.
    pub fn expose(&self) -> Result<mlx5dv_cq> {
        let mut layout = mlx5dv_cq::default();
        let request =
            mlx5dv_obj { cq_in: self.raw.as_ptr(), cq_out: &mut layout, ..Default::default() };
        // SAFETY: the queue is live, and so is `layout`.
        unsafe { self.context.expose("map an mlx5 completion queue", MLX5DV_OBJ_CQ, request) }?;
        Ok(layout)
    }
}

/// Copies out the completion that an extended poll has reached.
///
/// # Safety
/// `queue` is live, was made to give lengths and times, and has a current completion.
#[inline(always)]
unsafe fn read_current(queue: *mut ibv_cq_ex, completion: &mut ibv_wc, ticks: &mut u64) {
    // SAFETY: this function's contract.
    unsafe {
        (completion.wr_id, completion.status) = ((*queue).wr_id, (*queue).status);
        if completion.status == IBV_WC_SUCCESS {
            completion.byte_len = (*queue).read_byte_len.map_or(0, |read| read(queue));
            completion.wc_flags = (*queue).read_wc_flags.map_or(0, |read| read(queue));
            *ticks = (*queue).read_completion_ts.map_or(0, |read| read(queue));
        } else {
            completion.vendor_err = (*queue).read_vendor_err.map_or(0, |read| read(queue));
        }
    }
}
