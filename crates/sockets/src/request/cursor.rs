//! A position in a program's buffer, or in its list of buffers.

use std::marker::PhantomData;
use std::ptr;

use libc::iovec;
use shunt_sys::{copy_any, probe};

/// The kernel moves at most this much in one call (`MAX_RW_COUNT`).
pub(crate) const LONGEST_TRANSFER: usize = 0x7fff_f000;
/// Stands for a number of vectors that is not known when a call is compiled.
pub const ANY_COUNT: usize = 0;
/// Stands for one vector that comes with control messages.
pub const WITH_CONTROLS: usize = usize::MAX;
/// Nothing is ever mapped here, so such a pointer is a null one with an offset.
const FIRST_PAGE: usize = 4096;

#[derive(Clone, Copy, Debug)]
pub(crate) struct IovCursor<'a> {
    current: *mut u8,
    current_len: usize,
    later: &'a [iovec],
    /// The bytes from the position on.
    pub(crate) remaining: usize,
    /// The bytes before it.
    pub(crate) done: usize,
    /// The call has something wrong, which the current buffer may not show.
    pub(crate) faulty: bool,
    memory: PhantomData<&'a mut [u8]>,
}

#[inline(always)]
fn is_invalid(start: *const u8, len: usize) -> bool {
    len > LONGEST_TRANSFER || (!is_plausible(start) && len != 0)
}

#[inline(always)]
fn is_plausible(start: *const u8) -> bool {
    start.addr() as isize >= FIRST_PAGE as isize
}

impl<'a> IovCursor<'a> {
    /// # Safety
    /// Unless it is plainly invalid, the range stays accessible for `'a`.
    #[inline(always)]
    pub(crate) unsafe fn one(start: *mut u8, len: usize) -> Self {
        Self {
            current: start,
            current_len: len,
            later: &[],
            remaining: len,
            done: 0,
            faulty: false,
            memory: PhantomData,
        }
    }

    /// # Safety
    /// Unless they are plainly invalid, the list and each of its ranges stay accessible for `'a`.
    #[inline]
    pub(crate) unsafe fn many(vectors: *const iovec, count: usize) -> Self {
        // SAFETY: an empty range is always accessible.
        let empty = unsafe { Self::one(ptr::null_mut(), 0) };
        if count == 0 {
            return empty;
        }
        if count > libc::UIO_MAXIOV as usize || !probe::can_read(vectors, count) {
            return Self { faulty: true, ..empty };
        }
        // SAFETY: the list has just been found readable.
        let later = unsafe { std::slice::from_raw_parts(vectors, count) };
        let (mut remaining, mut faulty) = (0_usize, false);
        for vector in later {
            remaining = remaining.saturating_add(vector.iov_len);
            if !is_plausible(vector.iov_base.cast()) {
                shunt_sys::cold_path();
                faulty |= vector.iov_len != 0;
            }
        }
        Self { later, remaining, faulty: faulty || remaining > LONGEST_TRANSFER, ..empty }
    }

    /// A list of `COUNT` buffers, if they are plainly valid. Where this is inlined, the loops over
    /// the list fold away.
    ///
    /// # Safety
    /// As for [`many`](Self::many).
    #[inline(always)]
    pub(crate) unsafe fn exactly<const COUNT: usize>(vectors: *const iovec) -> Option<Self> {
        match COUNT {
            1 => probe::can_read_one(vectors),
            2 => probe::can_read_one(vectors.cast::<[iovec; 2]>()),
            _ => probe::can_read(vectors, COUNT),
        }
        .then_some(())?;
        // SAFETY: the list has just been found readable.
        let (first, later) = unsafe { std::slice::from_raw_parts(vectors, COUNT) }.split_first()?;
        let (start, mut remaining) = (first.iov_base.cast(), first.iov_len);
        for vector in later {
            is_plausible(vector.iov_base.cast()).then_some(())?;
            remaining = remaining.checked_add(vector.iov_len)?;
        }
        (is_plausible(start) && remaining <= LONGEST_TRANSFER).then_some(())?;
        // SAFETY: the caller vouches for the ranges.
        Some(Self { later, remaining, ..unsafe { Self::one(start, first.iov_len) } })
    }

    /// Whether the kernel would refuse these buffers, or cut them short.
    #[inline(always)]
    pub(crate) fn is_invalid(&self) -> bool {
        self.faulty || is_invalid(self.current, self.current_len)
    }

    /// The start of invalid buffers, as far as the kernel would fill them, and whether it would then
    /// fault. `None` if it would refuse them before it took a datagram.
    pub(crate) fn valid_start(&self) -> Option<(Self, bool)> {
        let later = self.later.iter().map(|vector| (vector.iov_base.cast(), vector.iov_len));
        let all = || [(self.current, self.current_len)].into_iter().chain(later.clone());
        let is_null = |&(start, len): &(*mut u8, usize)| len != 0 && !is_plausible(start);
        let faults = all().any(|piece| is_null(&piece));
        if all().any(|(start, len)| ((start.addr() | len) as isize) < 0)
            || !(faults || self.remaining > LONGEST_TRANSFER)
        {
            return None;
        }
        let lens = all().take_while(|piece| !is_null(piece)).map(|(_, len)| len);
        let remaining = lens.fold(0, usize::saturating_add).min(LONGEST_TRANSFER);
        let current_len = self.current_len.min(remaining);
        Some((Self { remaining, current_len, faulty: false, ..*self }, faults))
    }

    /// Whether the buffers are valid and have nothing left.
    pub(crate) fn is_empty(&self) -> bool {
        self.remaining == 0 && !self.is_invalid()
    }

    /// The opposite of [`is_invalid`](Self::is_invalid) by fewer tests, except that it also refuses
    /// a single null buffer of no length.
    #[inline(always)]
    pub(crate) fn is_plainly_valid(&self) -> bool {
        !self.faulty
            && self.remaining <= LONGEST_TRANSFER
            && (is_plausible(self.current) || !self.later.is_empty())
    }

    /// How many bytes lie in a row from the position on; none only at the end.
    #[inline(always)]
    fn contiguous_len(&mut self) -> usize {
        while self.current_len == 0
            && let Some((next, later)) = self.later.split_first()
        {
            (self.current, self.current_len, self.later) =
                (next.iov_base.cast(), next.iov_len, later);
        }
        self.current_len
    }

    /// Moves past `len` bytes and returns their start, if the current piece has that many.
    #[inline(always)]
    fn advance_within_piece(&mut self, len: usize) -> Option<*mut u8> {
        let start = self.current;
        self.current_len = self.current_len.checked_sub(len)?;
        (self.current, self.remaining, self.done) =
            (start.wrapping_add(len), self.remaining - len, self.done + len);
        Some(start)
    }

    /// Moves past up to `limit` contiguous bytes and returns them; none only at the end.
    #[inline(always)]
    pub(crate) fn advance(&mut self, limit: usize) -> (*mut u8, usize) {
        let (len, start) = (self.contiguous_len().min(limit), self.current);
        self.advance_within_piece(len);
        (start, len)
    }

    /// All that is left of valid buffers, if that is the current one and at most one more.
    #[inline(always)]
    pub(crate) fn as_pair(&self) -> Option<[&'a [u8]; 2]> {
        let piece = |start: *mut u8, len| {
            // SAFETY: the constructor's caller vouched for each piece.
            is_plausible(start).then(|| unsafe { std::slice::from_raw_parts(start, len) })
        };
        let second = match self.later {
            [] => &[],
            [last] => piece(last.iov_base.cast(), self.remaining - self.current_len)?,
            _ => return None,
        };
        Some([piece(self.current, self.current_len)?, second])
    }

    /// Copies as much of `bytes` as there is room for, and moves past it.
    ///
    /// # Safety
    /// The buffers are valid and writable.
    #[inline(always)]
    pub(crate) unsafe fn scatter(&mut self, bytes: &[u8]) {
        let mut bytes = &bytes[..bytes.len().min(self.remaining)];
        (self.remaining, self.done) = (self.remaining - bytes.len(), self.done + bytes.len());
        while bytes.len() > self.current_len {
            let Some((next, later)) = self.later.split_first() else { return };
            let (head, rest) = bytes.split_at(self.current_len);
            // SAFETY: this function's contract. The piece is not Shunt's memory.
            unsafe { copy_any(head, self.current) };
            (self.current, self.current_len) = (next.iov_base.cast(), next.iov_len);
            (self.later, bytes) = (later, rest);
        }
        // SAFETY: as above.
        unsafe { copy_any(bytes, self.current) };
        self.current = self.current.wrapping_add(bytes.len());
        self.current_len -= bytes.len();
    }

    /// Moves past up to `len` bytes, and returns a copy of them. Invalid buffers give none.
    pub(crate) fn copy_out(&mut self, len: usize) -> Vec<u8> {
        let mut bytes = Vec::with_capacity(len);
        while !self.is_invalid()
            && let (start, piece @ 1..) = self.advance(len - bytes.len())
        {
            // SAFETY: the constructor's caller vouched for each piece.
            bytes.extend_from_slice(unsafe { std::slice::from_raw_parts(start, piece) });
        }
        bytes
    }

    pub(crate) fn skip(&mut self, len: usize) {
        let end = self.done + len.min(self.remaining);
        while self.done < end {
            self.advance(end - self.done);
        }
    }

    /// The rest, for a system call.
    pub(crate) fn vectors(&self) -> smallvec::SmallVec<[iovec; 4]> {
        let current = (self.current_len != 0)
            .then_some(iovec { iov_base: self.current.cast(), iov_len: self.current_len });
        current.into_iter().chain(self.later.iter().copied()).collect()
    }
}
