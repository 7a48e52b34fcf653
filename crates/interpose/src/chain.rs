//! Sharing libc's functions with another preloaded library, which lies between Shunt and libc.
//!
//! That library looks "the real function" up in libc's table, and so may be given Shunt's, which
//! would pass the call to it again without end. Here libc's table names an entry of its own for each
//! function, and the thread remembers the route that its call has taken:
//!
//! | The call starts at | Its route |
//! |---|---|
//! | Shunt's symbol | Shunt, the other library, the entry, libc |
//! | The entry | Shunt, libc |

use std::ffi::CStr;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;

use crate::next::Symbol;
use crate::thread;

/// The values of a thread's route.
const NO_CALL: u8 = 0;
const PASSED_ON: u8 = 1;
const FROM_ENTRY: u8 = 2;

/// Every function here takes at most this many arguments, all integers or pointers. On both
/// supported ABIs, the words that a caller did not pass are harmless to read and to pass on.
type Words = [usize; 7];
pub type Stub =
    unsafe extern "C-unwind" fn(usize, usize, usize, usize, usize, usize, usize) -> usize;

/// Defines a [`Stub`] that calls `$method` of `$link`.
#[macro_export]
macro_rules! stub {
    ($link:path, $method:ident) => {{
        unsafe extern "C-unwind" fn stub(
            a: usize,
            b: usize,
            c: usize,
            d: usize,
            e: usize,
            f: usize,
            g: usize,
        ) -> usize {
            // SAFETY: the caller meets the contract of the function that the link stands for.
            unsafe { $link.$method([a, b, c, d, e, f, g]) }
        }
        stub
    }};
}

/// Shunt's place in the chain of one function's definitions.
pub struct Link {
    /// What Shunt calls to pass a call on.
    pub symbol: Symbol,
    /// The stubs for [`enter`](Self::enter) and [`pass_on`](Self::pass_on).
    entry: Stub,
    exit: Stub,
    own: AtomicUsize,
    next: AtomicUsize,
    libc: AtomicUsize,
}

impl Link {
    pub const fn new(symbol: Symbol, entry: Stub, exit: Stub) -> Self {
        let [own, next, libc] = [const { AtomicUsize::new(0) }; 3];
        Self { symbol, entry, exit, own, next, libc }
    }

    pub(crate) fn name(&self) -> &'static CStr {
        self.symbol.name()
    }

    /// What libc's table is to name, after [`join`](Self::join).
    pub(crate) fn entry(&self) -> usize {
        self.entry as usize
    }

    /// Takes the addresses of Shunt's definition, the one after it, and libc's.
    pub(crate) fn join(&self, own: usize, next: usize, libc: usize) {
        self.own.store(own, Relaxed);
        self.next.store(next, Relaxed);
        self.libc.store(libc, Relaxed);
        if next != libc {
            self.symbol.set_address(self.exit as *mut _);
        }
    }

    /// Serves a call that came by way of libc's table.
    pub unsafe fn enter(&self, words: Words) -> usize {
        let is_shared = self.next.load(Relaxed) != self.libc.load(Relaxed);
        let (function, route) = match thread::current().route.load(Relaxed) {
            PASSED_ON => (&self.libc, PASSED_ON),
            _ => (&self.own, if is_shared { FROM_ENTRY } else { NO_CALL }),
        };
        // SAFETY: the caller's contract.
        unsafe { call(function, route, words) }
    }

    /// Passes a call on from Shunt.
    pub unsafe fn pass_on(&self, words: Words) -> usize {
        let (function, route) = match thread::current().route.load(Relaxed) {
            FROM_ENTRY => (&self.libc, NO_CALL),
            _ => (&self.next, PASSED_ON),
        };
        // SAFETY: the caller's contract.
        unsafe { call(function, route, words) }
    }
}

unsafe fn call(function: &AtomicUsize, route: u8, [a, b, c, d, e, f, g]: Words) -> usize {
    type Function = unsafe extern "C-unwind" fn(usize, ...) -> usize;
    let current = &thread::current().route;
    let outer = current.load(Relaxed);
    current.store(route, Relaxed);
    // SAFETY: `join` stored a function's address, and the caller meets its contract.
    let result = unsafe {
        std::mem::transmute::<usize, Function>(function.load(Relaxed))(a, b, c, d, e, f, g)
    };
    current.store(outer, Relaxed);
    result
}
