//! The card's clock register, which `ibv_query_rt_values_ex` reads.
//!
//! An ordinary page of memory cannot act as a running clock. Nor does reading it flush the card's
//! earlier writes, as a read across PCIe does. So the stand-in replaces this one libmlx5 function
//! when libmlx5 registers its operations.

use std::ffi::{c_int, c_void};
use std::sync::atomic::Ordering::Relaxed;

use shunt_sys::realtime_nanos;

use crate::mailbox::Mailbox;
use crate::request::Request;

/// In words: the size of `ibv_context`, and the place of its `cmd_fd`.
const CONTEXT_WORDS: usize = (280 + size_of::<libc::pthread_mutex_t>() + 8) / 8;
const COMMAND_FD: usize = 33;
/// How far `query_rt_values` lies before `sz`, in words.
const BEFORE_SIZE: usize = 15;
/// `verbs_context` grows at its front with each release, but is far from this many words.
const LONGEST_TABLE: usize = 256;
const RAW_CLOCK: u32 = 1;

/// `ibv_values_ex`.
#[repr(C)]
struct Values {
    comp_mask: u32,
    raw_clock: libc::timespec,
}

/// # Safety
/// As for libibverbs' function of this name, which is loaded.
#[unsafe(no_mangle)]
unsafe extern "C" fn verbs_set_ops(table: *mut usize, operations: *const c_void) {
    type SetOps = unsafe extern "C" fn(*mut usize, *const c_void);
    // SAFETY: the caller's promise. The table ends in its own size and then the `ibv_context`.
    unsafe {
        let library = libc::dlopen(c"libibverbs.so.1".as_ptr(), libc::RTLD_NOW | libc::RTLD_NOLOAD);
        let real: Option<SetOps> =
            std::mem::transmute(libc::dlsym(library, c"verbs_set_ops".as_ptr()));
        real.inspect(|real| real(table, operations));
        let is_size = |&at: &usize| table.add(at).read() == 8 * (at + 1 + CONTEXT_WORDS);
        if let Some(size) = (BEFORE_SIZE..LONGEST_TABLE).find(is_size) {
            table.add(size - BEFORE_SIZE).cast::<*const ()>().write(read_clock as *const ());
        }
    }
}

/// # Safety
/// As for `ibv_query_rt_values_ex`.
unsafe extern "C" fn read_clock(context: *const usize, values: *mut Values) -> c_int {
    // SAFETY: the caller's promise.
    let (fd, values) = unsafe { (context.add(COMMAND_FD).cast::<c_int>().read(), &mut *values) };
    let clock = Mailbox::of(fd).and_then(|mailbox| Some((mailbox, mailbox.epoch()?)));
    let Some((mailbox, epoch)) = clock.filter(|_| values.comp_mask == RAW_CLOCK) else {
        return libc::EOPNOTSUPP;
    };
    // Submit a dummy command. The card processes every frame that has arrived before it looks at a
    // command, even one that it refuses.
    if mailbox.clock_flushes.load(Relaxed) {
        let _ = mailbox.submit(fd, Request::unknown());
    }
    let ticks = realtime_nanos().wrapping_sub(epoch) as i64;
    values.raw_clock = libc::timespec { tv_sec: 0, tv_nsec: ticks };
    0
}
